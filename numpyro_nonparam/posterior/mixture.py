# SPDX-License-Identifier: Apache-2.0
"""The summary of a mixture."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import jax
import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.passes import Rows
from numpyro_nonparam.families.base import Parameters
from numpyro_nonparam.ops.arrays import normalize, take


def in_use(counts: np.ndarray, listed: np.ndarray) -> np.ndarray:
    """The components that the fit listed as clusters, largest first."""
    order = np.argsort(-counts, kind="stable")
    return order[listed[order] > 0.5]


class RowScores(Protocol):
    """What a summary needs from a fit, for the clusters in use and in their order."""

    def atoms(self) -> dict[str, np.ndarray]: ...

    def probs(self) -> np.ndarray: ...

    def labels(self) -> np.ndarray: ...

    def log_density(self) -> np.ndarray: ...


class MixtureSummary:
    """
    The clusters of a mixture that are in use, largest first. Results for rows are computed when
    first read. They follow the observed rows in order, site after site if there are several.

    :ivar weights: each cluster's share, of shape ``(num_clusters,)``. They sum to 1.
    """

    def __init__(self, weights: np.ndarray, scores: RowScores) -> None:
        self.weights = weights / weights.sum()
        self._scores = scores

    @property
    def num_clusters(self) -> int:
        return len(self.weights)

    @cached_property
    def atoms(self) -> dict[str, np.ndarray]:
        """Posterior estimates of the clusters' parameters, in the user's units, cluster first."""
        return self._scores.atoms()

    @cached_property
    def labels(self) -> np.ndarray:
        """Each row's most probable cluster."""
        return self._scores.labels()

    @cached_property
    def probs(self) -> np.ndarray:
        """Each row's chance of each cluster, of shape ``(rows, num_clusters)``."""
        return self._scores.probs()

    @cached_property
    def log_density(self) -> np.ndarray:
        """Each row's posterior predictive log density, which allows for clusters not yet seen."""
        return self._scores.log_density()

    def __repr__(self) -> str:
        return f"MixtureSummary(num_clusters={self.num_clusters}, weights={self.weights.round(3)})"


class ConjugateRows:
    """Exact scores under a conjugate family's posteriors, of which ``order`` lists those in use."""

    def __init__(
        self,
        rows: Rows,
        prior: Parameters,
        posteriors: Parameters,
        order: np.ndarray,
        counts: np.ndarray,
        sticks: Sticks,
    ) -> None:
        self.rows, self.family, self.prior = rows, rows.family, prior
        self.posteriors = take(posteriors, order)
        self.weights = sticks.mean_weights(counts)
        self.order, self.log_weights = order, sticks.expectations(counts)[0][order]

    def atoms(self) -> dict[str, np.ndarray]:
        return self.family.estimate(self.posteriors)

    @cached_property
    def _natural(self) -> np.ndarray:
        return self.family.natural(self.posteriors)

    def _logits(self, x: np.ndarray) -> np.ndarray:
        return self.family.scorer(x)(self._natural)[0] + self.log_weights[:, None]

    def probs(self) -> np.ndarray:
        return self._by_chunk(lambda x: normalize(self._logits(x))[0].T)

    def labels(self) -> np.ndarray:
        return self.rows.labels(self._natural, self.log_weights)

    def log_density(self) -> np.ndarray:
        # All the components without rows have the prior for their posterior, so they count as one.
        parameters = jax.tree.map(
            lambda a, b: np.concatenate([a, [b]]), self.posteriors, self.prior
        )
        spare = np.delete(self.weights, self.order).sum() + np.finfo(float).tiny
        log_weights = np.log(np.append(self.weights[self.order], spare))[:, None]
        return self._by_chunk(
            lambda x: normalize(self.family.log_predictive(parameters, x) + log_weights)[1]
        )

    def _by_chunk(self, function: Callable[[np.ndarray], Any]) -> np.ndarray:
        return self.rows.by_chunk(function, len(self.order))
