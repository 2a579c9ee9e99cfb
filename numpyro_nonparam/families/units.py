# SPDX-License-Identifier: Apache-2.0
"""The working units in which real-valued families compute."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.ops.arrays import Array, invert_lower, namespace

# Rows enough to measure a column by.
_SAMPLE = 20_000
# The variance, in working units, given to a direction in which the data do not vary at all.
_FLAT = 1e-6


class Units(NamedTuple):
    """The map ``y = centre + scale @ x``. ``scale`` is lower triangular, or just a diagonal."""

    centre: Array
    scale: Array

    @classmethod
    def measure(
        cls, table: np.ndarray, pool: Callable[[np.ndarray], np.ndarray]
    ) -> tuple["Units", np.ndarray]:
        """
        Units that suit a table, and each column's rounding variance in those units.

        A column with ties is taken to be rounded to its smallest gap, which adds the variance of
        a uniform error. Without that, every repeated value would become a cluster of no width.

        :param pool: averages the variances of columns that must share a unit.
        """
        sample = table
        if len(table) > _SAMPLE:
            sample = table[np.random.default_rng(0).choice(len(table), _SAMPLE, replace=False)]
        ordered = np.sort(sample, axis=0)
        # The median keeps the bulk near zero, where floats are densest, whatever the outliers.
        centre = ordered[len(ordered) // 2]
        variance = np.mean((table - centre) ** 2, axis=0)
        scale = np.sqrt(pool(variance)) * np.ones_like(variance)
        scale[scale == 0] = 1.0

        gaps = np.diff(ordered, axis=0) / scale
        distinct = gaps > 1e-9
        step = np.min(gaps, axis=0, where=distinct, initial=np.inf)
        # One gap alone says nothing of a grid unless values repeat.
        step = np.where(distinct.all(axis=0), 0.0, step)
        step = np.where(distinct.any(axis=0), step, 0.0)
        return cls(centre, scale), np.maximum(step**2 / 12, _FLAT * _is_redundant(sample / scale))

    def standardize(self, y: Array) -> Array:
        """NumPy data is centred in float64 here, before JAX can round it to float32."""
        if self.scale.ndim == 1:
            return (y - self.centre) / self.scale
        return (y - self.centre) @ invert_lower(self.scale).T

    def restore(self, x: Array) -> Array:
        return self.centre + (x * self.scale if self.scale.ndim == 1 else x @ self.scale.T)

    def restore_covariance(self, covariance: Array) -> Array:
        if self.scale.ndim == 1:
            return covariance * self.scale * self.scale[:, None]
        return self.scale @ covariance @ self.scale.T

    def log_jacobian(self) -> Array:
        diagonal = self.scale if self.scale.ndim == 1 else self.scale.diagonal()
        return namespace(diagonal).log(diagonal).sum()


def _is_redundant(x: np.ndarray) -> np.ndarray:
    """Which columns are constant, or a linear function of the others."""
    x = x - x.mean(axis=0)
    # Rows of equal length keep one gross outlier from making all the others look like a line.
    x /= np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(float).tiny)
    variances, axes = np.linalg.eigh(x.T @ x)
    return (axes[:, variances <= 1e-13 * variances[-1]] ** 2).sum(axis=1) > 1e-6
