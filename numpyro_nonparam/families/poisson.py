# SPDX-License-Identifier: Apache-2.0
"""Poisson components, for counts."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.families.cells import Cells, against_atoms
from numpyro_nonparam.families.rates import Gamma, RateFamily
from numpyro_nonparam.ops.arrays import Array, log_factorial
from numpyro_nonparam.ops.inputs import as_covariates, count_faults, refuse
from numpyro_nonparam.ops.samples import from_sample


class Poisson(RateFamily):
    r"""
    Counts :math:`y_d \sim \mathrm{Poisson}(\lambda_d t)`, with
    :math:`\lambda_d \sim \mathrm{Gamma}(a, b)`. The exposure :math:`t` is 1 unless
    ``mix.given(exposure)`` gives one for each row or cell. The atom is named ``rate``.

    :param concentration: :math:`a`: a number, or one for each column.
    :param rate: :math:`b`.
    """

    takes_covariates = True

    @classmethod
    @from_sample("y", "exposure")
    def from_data(cls, y: Any, *, exposure: Any = None) -> Self:
        """A broad prior whose mean is each column's overall rate."""
        family = cls.__new__(cls)
        table = family._shape_like(y)
        exposure = None if exposure is None else family.check_covariates(exposure)
        events, time = family.encode(table, exposure).sum(axis=1).reshape(2, -1)
        family.gamma = Gamma(np.full(family.size, 0.5), 0.5 * time / (events + 0.5))
        return family

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        return count_faults(values)

    def check_covariates(self, covariates: Any) -> np.ndarray:
        exposure = as_covariates(covariates)
        if isinstance(exposure, np.ndarray):
            refuse(exposure <= 0, exposure, "exposure", "but exposures must be positive")
        return exposure

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        counts = values.reshape(len(values), -1).T
        exposure = 1.0 if covariates is None else covariates.reshape(len(covariates), -1).T
        missing = np.isnan(counts)
        return np.vstack([np.where(missing, 0, counts), ~missing * exposure])

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        # The square root evens out the noise. The prior's mean stands in for a missing cell.
        mean = (self.gamma.concentration / self.gamma.rate)[:, None]
        return 2 * np.sqrt((x[: self.size] + 1e-6) / (x[self.size :] * mean + 1e-6))

    def log_base(self, x: np.ndarray) -> np.ndarray:
        counts, exposure = x[: self.size], x[self.size :]
        return (counts * np.log(np.where(counts > 0, exposure, 1)) - log_factorial(counts)).sum(0)

    def component(self, atoms: Array, covariates: Array = None) -> dist.Distribution:
        rate = jnp.exp(atoms) * (1.0 if covariates is None else against_atoms(covariates, atoms))
        rate = jnp.maximum(rate, jnp.finfo(rate.dtype).tiny)
        return Cells(dist.Poisson(rate, validate_args=False), self.event_shape)

    def impute(
        self, parameters: Gamma, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        exposure = 1.0 if rows.covariates is None else rows.covariates.reshape(len(rows.values), -1)
        if rng is None:
            return exposure * (rows.probs.T @ (parameters.concentration / parameters.rate))
        return rng.poisson(exposure * self._drawn_rates(parameters, rows.probs, rng))
