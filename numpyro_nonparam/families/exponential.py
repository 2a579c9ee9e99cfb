# SPDX-License-Identifier: Apache-2.0
"""Exponential components, for waiting times."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.families.cells import Cells
from numpyro_nonparam.families.rates import Gamma, RateFamily
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.samples import from_sample


class Exponential(RateFamily):
    r"""
    Times :math:`y_d \sim \mathrm{Exponential}(\lambda_d)`, with
    :math:`\lambda_d \sim \mathrm{Gamma}(a, b)`. Right censoring keeps the closed form. The atom is
    named ``rate``.

    :param concentration: :math:`a`: a number, or one for each column.
    :param rate: :math:`b`.
    """

    censors = True

    @classmethod
    @from_sample("y")
    def from_data(cls, y: Any) -> Self:
        """A broad prior around the reciprocal of each column's typical time, in any units."""
        family = cls.__new__(cls)
        table = family._shape_like(y)
        # A low quantile, because a gamma prior is forgiving only towards smaller rates.
        typical = [
            np.quantile(c[c > 0], 0.1) if np.any(c > 0) else 1.0
            for c in table[:: 1 + len(table) // 50_000].T
        ]
        family.gamma = Gamma(np.full(family.size, 0.3), 0.3 * np.array(typical))
        return family

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        return [(values < 0, "but times must not be negative")]

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        """:param covariates: whether each time is right censored."""
        times = values.reshape(len(values), -1).T
        missing, censored = np.isnan(times), 0 if covariates is None else covariates
        return np.vstack([~missing * (1.0 - censored), np.where(missing, 0, times)])

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return np.log(x[self.size :] / self.gamma.rate[:, None] + 1) / 2

    def log_base(self, x: np.ndarray) -> float:
        return 0.0

    def component(self, atoms: Array, covariates: Array = None) -> dist.Distribution:
        rate = jnp.maximum(jnp.exp(atoms), jnp.finfo(atoms.dtype).tiny ** 0.5)
        return Cells(dist.Exponential(rate, validate_args=False), self.event_shape)

    def impute(
        self, parameters: Gamma, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        if rng is not None:
            return rng.exponential(1 / self._drawn_rates(parameters, rows.probs, rng))
        # With under two events the mean time is huge or infinite, so the scale stands in for it.
        a, b = parameters
        return rows.probs.T @ (b / np.where(a > 2, a - 1, a))
