# SPDX-License-Identifier: Apache-2.0
"""The summary of a mixture."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
import scipy.sparse

from numpyro_nonparam.families.base import Family, Incomplete
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import empty_rows, loaded
from numpyro_nonparam.ops.inputs import as_numbers
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.posterior.estimates import atom_columns, shares
from numpyro_nonparam.posterior.forecast import Forecast, OverDraws
from numpyro_nonparam.posterior.modes import shared_modes
from numpyro_nonparam.posterior.summary import Summary, Table, central

_IMPUTE_ROWS = 4096


def in_use(counts: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The components that the fit listed as clusters, largest first."""
    order = np.argsort(-counts, kind="stable")
    return order[listed[order] > 0.5]


class RowScores(Protocol):
    """What a summary needs from a fit, for the components in use and in their order."""

    def atoms(self) -> dict[str, np.ndarray]: ...

    def atom_draws(self) -> dict[str, np.ndarray]:
        """Posterior draws of the same, along a new leading axis."""

    def probs(self) -> np.ndarray: ...

    def labels(self) -> np.ndarray: ...

    def log_density(self) -> np.ndarray: ...

    def log_density_at(self, values: np.ndarray) -> np.ndarray: ...

    def impute(self, rows: Incomplete, rng: np.random.Generator | None) -> np.ndarray: ...

    def mixtures(self, x: Any, gate_x: Any) -> tuple[OverDraws, np.ndarray]:
        """Posterior draws of the mixture at these covariates, and which components are in use."""


class Observed(NamedTuple):
    """The rows that a summary describes."""

    values: Any
    covariates: np.ndarray | None = None
    groups: np.ndarray | None = None
    frame: Any = None
    """The data frame that they came from, if any."""
    is_real: bool = False
    """Whether they are real numbers, and their density is just the mixture's."""
    is_transformed: bool = False


class MixtureSummary(Summary):
    """
    The clusters of a mixture that are in use, largest first; after an update, earlier ones lead.
    Results for rows are computed when first read. They follow the observed rows in order, site
    after site if there are several. After ``grouped``, ``labels``, ``probs`` and ``log_density``
    have a row for each group.

    :ivar weights: each cluster's share, of shape ``(num_clusters,)``. They sum to 1.
    :ivar family: the components' family, if they have one.
    """

    noun = "cluster"
    stored: tuple[str, ...] = ("weights", "atoms", "family")

    def __init__(
        self,
        weights: np.ndarray,
        scores: RowScores,
        family: Family | None,
        observed: Callable[[], Observed],
        joined: np.ndarray | None = None,
        counts: np.ndarray | None = None,
    ) -> None:
        """
        :param joined: which components make up each cluster, if not one each: ``(K, clusters)``.
        :param counts: the training rows in each component, if ``weights`` are not those.
        """
        self._shares = weights / weights.sum()
        self._counts = weights if counts is None else counts
        self.weights = self._shares if joined is None else self._shares @ joined
        self.family, self._scores, self._read, self._joined = family, scores, observed, joined

    @cached_property
    def _observed(self) -> Observed:
        return self._read()

    @cached_property
    def _empty(self) -> np.ndarray:
        """The rows that hold nothing. They get the weights, which no approximation then blurs."""
        values, _, groups, *_ = self._observed
        if groups is not None:
            return np.zeros(0, int)
        return empty_rows(values)

    @cached_property
    def _probs(self) -> np.ndarray:
        probs = self._scores.probs()
        probs[self._empty] = self._shares
        return probs

    @property
    def num_clusters(self) -> int:
        return len(self.weights)

    @cached_property
    def atoms(self) -> dict[str, np.ndarray]:
        """
        Posterior estimates of the clusters' parameters, in the user's units, cluster first. A
        joined cluster has its components' mean, with the spread of ``loc`` added to its covariance.
        """
        return self._pooled(self._scores.atoms())

    def _pooled(self, atoms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self._joined is None:
            return atoms
        portions = self._joined.T * self._shares / self.weights[:, None]
        pooled = {name: np.tensordot(portions, value, 1) for name, value in atoms.items()}
        for name in {"covariance", "scale_matrix"} & atoms.keys():
            offsets = (atoms["loc"] - np.tensordot(self._joined, pooled["loc"], 1)).reshape(
                len(self._shares), -1
            )
            pooled[name] += np.einsum("ck,ki,kj->cij", portions, offsets, offsets).reshape(
                pooled[name].shape
            )
        return pooled

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's most probable cluster."""
        if self._joined is not None:
            return self.probs.argmax(axis=1)
        labels = self._scores.labels()
        labels[self._empty] = self._shares.argmax()
        return labels

    @cached_property
    def probs(self) -> np.ndarray:
        """Each row's chance of each cluster, of shape ``(rows, num_clusters)``."""
        return self._probs if self._joined is None else self._probs @ self._joined

    @cached_property
    def log_density(self) -> np.ndarray:
        """Each row's posterior predictive log density, which allows for clusters not yet seen."""
        return self._scores.log_density()

    @cached_property
    def imputed(self) -> Any:
        """
        The rows, with each missing cell at its conditional mean, or at its most probable level if
        it is a category. A data frame comes back as a data frame.
        """
        return self._impute(None)

    def sample_imputed(self, rng_key: Array) -> Any:
        """Like :attr:`imputed`, with each row's missing cells drawn from their predictive."""
        return self._impute(np.random.default_rng(np.asarray(jax.random.key_data(rng_key))))

    def _impute(self, rng: np.random.Generator | None) -> Any:
        values, covariates, groups, frame, *_ = self._observed
        values, covariates = loaded(values), loaded(covariates)
        if scipy.sparse.issparse(values) or self.family is None:
            return values.copy()
        table, probs = values.reshape(len(values), -1).copy(), self._probs
        if rng is not None:
            chosen = (np.log(probs) + rng.gumbel(size=probs.shape)).argmax(axis=1)
            probs = 1.0 * (chosen[:, None] == np.arange(probs.shape[1]))
        incomplete = np.flatnonzero(np.isnan(table).any(axis=1))
        for start in range(0, len(incomplete), _IMPUTE_ROWS):
            rows = incomplete[start : start + _IMPUTE_ROWS]
            given = None if covariates is None else covariates[rows]
            own = Incomplete(values[rows], given, probs[rows if groups is None else groups[rows]].T)
            table[rows] = np.where(
                np.isnan(table[rows]), self._scores.impute(own, rng), table[rows]
            )
        filled = self.family.present(table.reshape(values.shape))
        if frame is None or self.family.columns is None:
            return filled
        return type(frame)(filled, frame.index, list(self.family.columns)).infer_objects()

    def predictive(self, x: Any = None, *, gate_x: Any = None) -> Forecast:
        """
        The distribution of a new row. The arguments are those of ``mix.given``, if it was used.
        """

        def check(y: Any) -> Any:
            return as_numbers(y, "y") if self.family is None else self.family.check(y, "y")

        if self._observed.is_transformed:
            raise ValueError(
                "The rows are a transform of the mixture, so use `Predictive` or `on`."
            )
        centre = getattr(getattr(self.family, "units", None), "centre", None)
        if not isinstance(centre, np.ndarray):
            return Forecast(*self._scores.mixtures(x, gate_x), check)
        return Forecast(
            *self._scores.mixtures(x, gate_x),
            check,
            centre.reshape(self._observed.values.shape[1:]),
        )

    def density_band(
        self, y: Any, prob: float = 0.9, *, x: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        The ends of a central credible interval for the density at each of some points.

        :param y: the points.
        :param prob: the interval's posterior probability.
        :param x: their covariates, if the model uses ``mix.given``.
        """
        return central(np.exp(self.predictive(x).log_density_draws(y)), prob)

    @cached_property
    def coclustering(self) -> np.ndarray:
        """The chance that each two rows share a cluster, of shape ``(rows, rows)``."""
        rows = len(self.labels)
        refuse_large("The co-clustering matrix", (rows, rows), 8, "Take fewer rows, with `on`.")
        return self._shared(slice(None))

    def _shared(self, rows: Any) -> np.ndarray:
        shared = self.probs[rows] @ self.probs[rows].T
        np.fill_diagonal(shared, 1)
        return shared

    def join_overlapping(self) -> "MixtureSummary":
        """
        This summary, with components that lie under one mode of the density joined into one
        cluster.

        A cluster that is not of the family's shape takes several components, and this puts them
        back together. It also joins true clusters that overlap too much to have a dip between them.
        """
        centres = self._scores.atoms().get("loc")
        if centres is None or not self._observed.is_real:
            raise ValueError(
                "Only mixtures of real-valued data, without covariates, and whose components "
                "have a `loc`, have modes to join by."
            )
        tops = shared_modes(
            centres.reshape(len(centres), -1),
            lambda points: self._scores.log_density_at(points.reshape(-1, *centres.shape[1:])),
        )
        joined = 1.0 * (tops[:, None] == np.unique(tops))
        joined = joined[:, np.argsort(-self._shares @ joined, kind="stable")]
        return MixtureSummary(
            self._shares, self._scores, self.family, self._read, joined, self._counts
        )

    def table(self) -> Table:
        """Each cluster's weight and parameters, with their intervals."""
        weights = shares(self._sizes)._replace(mean=self.weights)
        return {"weight": weights} | atom_columns(self.atoms, self._atom_draws(), self.family)

    @property
    def _sizes(self) -> np.ndarray:
        """The training rows in each cluster."""
        return self._counts if self._joined is None else self._counts @ self._joined

    def _atom_draws(self) -> dict[str, np.ndarray]:
        draws = self._scores.atom_draws()
        if self._joined is None:
            return draws
        each = zip(*draws.values(), strict=True)
        pooled = [self._pooled(dict(zip(draws, draw, strict=True))) for draw in each]
        return {name: np.array([draw[name] for draw in pooled]) for name in draws}

    def __repr__(self) -> str:
        family = f", family={self.family}" if self.family else ""
        weights = self.weights.round(3)
        return f"MixtureSummary(num_clusters={self.num_clusters}, weights={weights}{family})"
