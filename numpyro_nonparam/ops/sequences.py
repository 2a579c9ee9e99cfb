# SPDX-License-Identifier: Apache-2.0
"""Sequences that lie end to end, and the covariates that their own past gives each step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_covariates, column_names, select_columns
from numpyro_nonparam.ops.series import lagged, split_times


def positions_in(lengths: Any) -> np.ndarray:
    """
    Each step's place in its own sequence.

    >>> positions_in([2, 3])
    array([0, 1, 0, 1, 2])
    """
    return np.arange(np.sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def ages_along(is_new: Array) -> Array:
    """
    The steps since the last that is flagged, or since the first, along the last axis.

    >>> ages_along(np.array([False, False, True, False]))
    array([0, 1, 0, 1])
    """
    xp, steps = namespace(is_new), np.arange(is_new.shape[-1])
    return steps - xp.maximum.accumulate(steps * is_new, axis=-1)


def named_covariates(x: Any, names: tuple[Any, ...] | None) -> tuple[Array, Any]:
    """Checked covariates, less any dates and in the order of ``names``; and their own names."""
    x = select_columns(split_times(x, "x")[0], names, "x")
    return as_covariates(x), column_names(x)


def on_host(function: Callable[..., np.ndarray], shape: tuple[int, ...], *arrays: Array) -> Array:
    """Steps of this shape, found by a NumPy function of float arrays that JAX may be tracing."""

    def call(*arrays: Array) -> np.ndarray:
        return function(*jax.tree.map(lambda own: np.asarray(own, float), arrays)).astype(np.int32)

    if namespace(*arrays) is np:
        return call(*arrays)
    result, constants = jax.ShapeDtypeStruct(shape, np.int32), jax.lax.stop_gradient(arrays)
    return jax.pure_callback(call, result, *constants, vmap_method="sequential")


class Design(NamedTuple):
    """A step's covariates are the ``lags`` steps before it, its position, and any others."""

    lags: int = 0
    trend: bool = False

    def outside(self, positions: Array, x: Array) -> Array:
        """The covariates that do not come from the series: ``(steps, 0 or more)``."""
        parts = [1.0 * positions[:, None][:, : int(self.trend)]]
        parts += [] if x is None else [x.reshape(len(x), -1)]
        return namespace(*parts).concatenate(parts, axis=1)

    def covariates(
        self, table: Array, positions: np.ndarray, x: Array, start: Array, ages: Array = None
    ) -> Array:
        """
        :param table: steps by columns. A missing cell stands at the column's last value, or at
            ``start`` if its sequence has had none.
        :param ages: what the trend counts, if not ``positions``.
        """
        outside = self.outside(positions if ages is None else ages, x)
        if not self.lags:
            return outside
        xp = namespace(table, outside, start)
        table = xp.where(xp.isnan(table) & (positions == 0)[:, None], start, table)
        return xp.concatenate([lagged(table, self.lags)[0], outside], axis=1)

    def has_past(self, table: Array, positions: np.ndarray) -> Array:
        """The cells whose column is present at every lag."""
        xp = namespace(table)
        known = xp.broadcast_to((positions >= self.lags)[:, None], table.shape)
        for lag in range(1, self.lags + 1):
            known = known & ~xp.isnan(xp.roll(table, lag, axis=0))
        return known

    def scored(self, table: Array, positions: np.ndarray) -> Array:
        """The table, with NaN in the cells that lack any of their own lags."""
        return namespace(table).where(self.has_past(table, positions), table, np.nan)


def _windows(table: Array, reach: int) -> Array:
    """The sorted cells within ``reach`` steps of each, missing ones last: ``(steps, width, D)``."""
    xp = namespace(table)
    padded = xp.pad(table, ((reach, reach), (0, 0)), constant_values=np.nan)
    return xp.sort(padded[np.arange(len(table))[:, None] + np.arange(2 * reach + 1)], axis=1)


def least_jump(table: np.ndarray) -> np.ndarray:
    """For each column, the median size of the differences between steps that are not zero."""
    jumps = [np.abs(np.diff(column[~np.isnan(column)])) for column in table.T]
    return np.array([np.median(own[own > 0]) if own.any() else 0.0 for own in jumps])


def _strays(table: Array) -> tuple[Array, Array]:
    """The median of each cell's five nearest, and the third largest of 21 distances from those."""
    xp, near = namespace(table), _windows(table, 2)
    middle = (xp.maximum((~xp.isnan(near)).sum(axis=1, keepdims=True), 1) - 1) / 2
    ends = [xp.take_along_axis(near, f(middle).astype(int), axis=1) for f in (xp.floor, xp.ceil)]
    median = (ends[0] + ends[1])[:, 0] / 2
    usual = -_windows(-xp.abs(table - median), 10)[:, 2]
    # With fewer than three cells, the median cannot tell which one strays.
    return xp.where(middle[:, 0] >= 1, median, table), usual


def tame(table: Array, least: np.ndarray, x: Array = None, jointly: bool = True) -> Array:
    """
    Pull in the gross outliers of a steps-by-columns array, which last one step or two.

    A cell may lie three times as far from the median of its five nearest steps as the third
    farthest of its 21 nearest does from theirs, or three times ``least``. For normal noise that is
    about five standard deviations. Jumps in level or in scale pass.

    :param x: covariates, as a table. Where one strays further than is usual for it, the step may
        stray as many times further, since that may be its effect.
    :param jointly: whether the cells that stray at one step share that distance. If each had it to
        itself, the step would lie far enough out to be a regime.

    >>> tame(np.array([[0.0, 1, 0, 1, 99, 1, 0, 1, 0]]).T, np.ones(1)).T
    array([[0., 1., 0., 1., 4., 1., 0., 1., 0.]])
    """
    xp, (median, usual) = namespace(table, x), _strays(table)
    reach = 3 * xp.fmax(usual, least)
    if x is not None and x.size:
        centre, spread = _strays(1.0 * x)
        distance = xp.abs(x - centre)
        leverage = xp.where(
            distance > spread, distance / xp.fmax(spread, 1e-12 * distance + 1e-30), 1
        )
        reach = reach * leverage.max(axis=1, keepdims=True)
    if jointly:
        strays = xp.abs(table - median) > reach
        reach = reach / xp.maximum(strays * strays.sum(axis=1, keepdims=True), 1)
    return xp.clip(table, median - reach, median + reach)
