# SPDX-License-Identifier: Apache-2.0
"""Multinomial components, for rows of counts such as the words of documents."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.sparse
import scipy.special
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from numpyro_nonparam.families.base import Incomplete, Scorer
from numpyro_nonparam.families.binomial import Binomial
from numpyro_nonparam.families.cells import against_atoms
from numpyro_nonparam.families.proportions import (
    ProportionFamily,
    log_proportions,
    summed_log_rising,
)
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_parameter, count_faults, row_number
from numpyro_nonparam.ops.samples import from_sample

_DIRECTIONS = 24


class Multinomial(ProportionFamily):
    r"""
    Rows of counts :math:`y \sim \mathrm{Multinomial}(n, p)`, with
    :math:`p \sim \mathrm{Dirichlet}(a)`. Each row is scored given its own total, or given the total
    of the cells that are present. ``StickVI`` keeps a SciPy sparse matrix sparse. The atom is named
    ``probs``.

    :param concentration: :math:`a`, with an entry for each column.
    :param total_count: the total of simulated rows, unless ``mix.given(total_count)`` says
        otherwise.
    """

    takes_covariates = True

    def __init__(self, concentration: Array, total_count: int = 1) -> None:
        self.concentration = as_parameter(concentration, "concentration", above=0)
        if self.concentration.ndim != 1:
            raise ValueError("`concentration` must have one entry for each column.")
        self.event_shape = self.sizes = self.concentration.shape
        self.total_count = int(total_count)

    @classmethod
    @from_sample("y")
    def from_data(cls, y: Any) -> Self:
        """A prior centred on the columns' overall shares, worth half a count for each column."""
        family = cls.__new__(cls)
        if scipy.sparse.issparse(y):
            family.event_shape = y.shape[1:]
            totals = family.check(y, "y").sum(axis=0)
        else:
            totals = np.nansum(family._shape_like(y), axis=0)
        if len(family.event_shape) != 1:
            raise ValueError("`y` must be a table, with a column for each outcome.")
        family.sizes, family.total_count = family.event_shape, round(totals.sum() / np.shape(y)[0])
        family.concentration = family._means(totals + 1) * family.size / 2
        return family

    def check(self, data: Any, name: str) -> Any:
        if not scipy.sparse.issparse(data):
            return super().check(data, name)
        matrix = scipy.sparse.csr_array(data, dtype=float, copy=True)
        matrix.sum_duplicates()
        if matrix.shape[0] == 0 or matrix.shape[1:] != self.event_shape:
            raise ValueError(
                f"`{name}` has shape {matrix.shape}, but the family expects rows of {self.size} "
                "columns."
            )
        ((bad, problem),) = count_faults(matrix.data)
        if (bad := bad | ~np.isfinite(matrix.data)).any():
            at, (rows, columns) = bad.argmax(), matrix.tocoo().coords
            raise ValueError(
                f"`{name}` holds {matrix.data[at]} at row {row_number(rows[at])}, "
                f"column {columns[at]}, {problem}."
            )
        return matrix

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        return count_faults(values)

    def check_covariates(self, covariates: Any) -> np.ndarray:
        return Binomial.check_trials(covariates)

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        return values.T

    def is_linear(self, x: np.ndarray) -> bool:
        return self.compiles(x)

    def compiles(self, x: np.ndarray) -> bool:
        return not (scipy.sparse.issparse(x) or np.isnan(x).any())

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        """Square roots of the rows' shares, in their main directions if there are many columns."""
        x = _present(x)[0]
        roots = (x * (1 / np.maximum(x.sum(axis=0), 1))) ** 0.5
        if self.size <= 2 * _DIRECTIONS:
            return roots.toarray() if scipy.sparse.issparse(roots) else roots
        basis = np.random.default_rng(0).normal(size=(x.shape[1], _DIRECTIONS))
        for _ in range(3):
            basis = roots.T @ (roots @ np.linalg.qr(basis)[0])
        values, vectors = np.linalg.eigh(basis.T @ basis)
        return (basis @ vectors / np.maximum(values, 1e-12 * values[-1] + 1e-300) ** 0.25).T

    def log_base(self, x: np.ndarray) -> Array:
        return super().log_base(_present(x)[0])

    def scorer(self, x: Array) -> Scorer:
        if namespace(x) is not np or self.compiles(x):
            return super().scorer(x)
        counts, missing = _present(x)
        totals = counts.sum(axis=0)

        def score(natural: np.ndarray) -> Any:
            # Missing cells hold the draws that were passed over on the way to the present ones.
            # Their number is a local latent variable, and sums out as a negative binomial series.
            chances = np.exp(natural[:, 1:])
            kept = np.maximum(1 - chances @ missing, 1e-12)

            def summarize(weights: np.ndarray) -> np.ndarray:
                passed_over = chances * ((weights * totals / kept) @ missing.T)
                return np.hstack([weights.sum(1, keepdims=True), weights @ counts.T + passed_over])

            return natural[:, 1:] @ counts - totals * np.log(kept), summarize

        return score

    def log_predictive(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        counts, missing = _present(x)
        kept = parameters.sum(axis=1, keepdims=True) - parameters @ missing + 1e-12
        normalizers = scipy.special.gammaln(kept + counts.sum(axis=0)) - scipy.special.gammaln(kept)
        return summed_log_rising(parameters, counts) - normalizers + self.log_base(x)

    def component(self, atoms: Array, covariates: Array = None) -> dist.Distribution:
        totals = (
            self.total_count if covariates is None else against_atoms(covariates, atoms)[..., 0]
        )
        return _Counts(log_proportions(atoms, self.sizes), totals)

    def impute(
        self, parameters: np.ndarray, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Missing counts in proportion to the present ones."""
        missing, totals = np.isnan(rows.values), np.nansum(rows.values, axis=1, keepdims=True)
        shares = (
            rows.probs.T @ self._means(parameters)
            if rng is None
            else self._drawn(parameters, rows.probs, rng)
        )
        kept = (shares * ~missing).sum(axis=1, keepdims=True)
        scale = totals if rng is None else rng.gamma(totals)
        means = shares * np.divide(
            scale, kept, out=np.full_like(kept, self.total_count), where=kept > 0
        )
        return means if rng is None else rng.poisson(means)


def _present(x: Any) -> tuple[Any, Any]:
    """The counts with zeros for missing cells, and a sparse mask of those cells."""
    if scipy.sparse.issparse(x):
        return x, scipy.sparse.csc_array(x.shape)
    return np.nan_to_num(x), scipy.sparse.csc_array(np.isnan(x), dtype=float)


class _Counts(dist.Distribution):
    """A multinomial that scores each row given the total of its present cells."""

    support = constraints.dependent(is_discrete=True, event_dim=1)
    pytree_data_fields = ("log_probs", "total_count")

    def __init__(self, log_probs: Array, total_count: Array) -> None:
        self.log_probs, self.total_count = log_probs, total_count
        shape = np.broadcast_shapes(log_probs.shape[:-1], np.shape(total_count))
        super().__init__(shape, log_probs.shape[-1:])

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = self.shape(sample_shape)
        totals, probs = jnp.asarray(self.total_count, float), jnp.exp(self.log_probs)
        return jax.random.multinomial(
            key, totals, jnp.broadcast_to(probs, shape), shape=shape
        ).astype(int)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        missing = jnp.isnan(value)
        counts = jnp.where(missing, 0.0, value)
        total = counts.sum(-1)
        kept = jnp.einsum("...v,...v->...", 1.0 - missing, jnp.exp(self.log_probs))
        log_prob = jnp.einsum("...v,...v->...", counts, self.log_probs, precision="highest")
        log_prob += gammaln(total + 1) - gammaln(counts + 1).sum(-1)
        return log_prob - total * jnp.log(jnp.where(missing.any(-1) & (total > 0), kept, 1))

    @property
    def mean(self) -> Array:
        return jnp.expand_dims(self.total_count, -1) * jnp.exp(self.log_probs)
