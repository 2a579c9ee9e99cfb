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
# Times the range of the middle four fifths of a column.
_FAR, _VAST = 10.0, 1e10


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

        A column with ties is taken to be rounded to a grid, which adds the variance of
        a uniform error. Without that, every repeated value would become a cluster of no width.

        :param pool: averages the variances of columns that must share a unit.
        """
        sample = table
        if len(table) > _SAMPLE:
            sample = table[np.random.default_rng(0).choice(len(table), _SAMPLE, replace=False)]
        ordered = np.sort(sample, axis=0)  # missing cells go last
        # The median keeps the bulk near zero, where floats are densest, whatever the outliers.
        middle = (~np.isnan(ordered)).sum(axis=0, keepdims=True) // 2
        centre = np.nan_to_num(np.take_along_axis(ordered, middle, axis=0)[0])
        squares = (table - centre) ** 2
        variance = np.mean(squares, axis=0)
        if np.isnan(variance).any():
            variance = np.nanmean(squares, axis=0)
        scale = np.sqrt(pool(variance)) * np.ones_like(variance)
        scale[scale == 0] = 1.0

        step = np.array([_resolution(column) for column in (ordered / scale).T])
        flat = ~(np.fmax.reduce(ordered) > ordered[0]) | _is_redundant(sample / scale)
        return cls(centre, scale), np.maximum(step**2 / 12, _FLAT * flat)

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

    def log_scales(self) -> Array:
        """Each column's share of the log Jacobian."""
        diagonal = self.scale if self.scale.ndim == 1 else self.scale.diagonal()
        return namespace(diagonal).log(diagonal)


def are_far(table: np.ndarray, ranges: float = _FAR, least_range: float = 0.0) -> np.ndarray:
    """The cells outside the middle four fifths of their column by so many times its range."""
    ordered = np.sort(table[:: 1 + len(table) // 1000], axis=0)
    tenth = (seen := (~np.isnan(ordered)).sum(axis=0, keepdims=True)) // 10
    low, high = (np.take_along_axis(ordered, at, axis=0) for at in (tenth, seen - 1 - tenth))
    reach = np.where(high > low, ranges * np.maximum(high - low, least_range), np.inf)
    return (table < low - reach) | (table > high + reach)


def are_vast(table: np.ndarray) -> np.ndarray:
    """The cells so far out that in any one unit the rest of their column would lose its digits."""
    # A bulk may be mere rounding errors about 0, so ordinary numbers are never too far from it.
    return are_far(table, _VAST, 0.1)


def without_outliers(table: np.ndarray) -> np.ndarray:
    """With NaN for the far cells, unless the rest of their column is too narrow to be a unit."""
    far = are_far(table)
    return np.where(far & ~are_far(table, _VAST).any(axis=0), np.nan, table) if far.any() else table


def _resolution(ordered: np.ndarray) -> float:
    """The step of the grid that a sorted column is rounded to, or 0 if it has no ties."""
    ordered = ordered[~np.isnan(ordered)]
    starts = np.flatnonzero(np.diff(ordered, prepend=-np.inf) > 1e-9)
    values, repeats = ordered[starts], np.diff(starts, append=len(ordered))
    if len(values) < 2 or repeats.max() == 1:
        return 0.0
    tied = values[repeats > 1]
    if len(tied) > 1 and repeats[repeats > 1].sum() > len(ordered) / 2:
        # The usual gap, so that a few values off the grid, such as imputed means, do not hide it.
        return float(np.quantile(np.diff(tied), 0.5, method="lower"))
    return float(np.diff(values).min())


def _is_redundant(x: np.ndarray) -> np.ndarray:
    """Which columns are a linear function of the others, in the rows that are complete."""
    x = x[~np.isnan(x).any(axis=1)]
    if len(x) <= x.shape[1]:
        return np.full(x.shape[1], len(x) > 1)
    x = x - x.mean(axis=0)
    # Rows of equal length keep one gross outlier from making all the others look like a line.
    x /= np.maximum(np.abs(x).max(axis=1, keepdims=True), np.finfo(float).tiny)
    variances, axes = np.linalg.eigh(x.T @ x)
    return (axes[:, variances <= 1e-13 * variances[-1]] ** 2).sum(axis=1) > 1e-6
