# SPDX-License-Identifier: Apache-2.0
"""Telling a series' outliers from its changes, before either is modelled."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A running median of this many steps ignores up to three outliers, and follows a jump exactly.
_WINDOW = 7
_NEIGHBOURS = 15
_LIMIT = 4.5


def _running_median(values: np.ndarray, window: int) -> np.ndarray:
    """Of each full window, whose length is odd."""
    return np.sort(sliding_window_view(values, window), axis=-1)[:, window // 2]


def deviations(values: np.ndarray) -> np.ndarray:
    """How far each value of a column without gaps lies from the median of those around it."""
    if len(values) < _WINDOW:
        return 0 * values
    return np.abs(values - np.pad(_running_median(values, _WINDOW), _WINDOW // 2, "edge"))


def rounding_step(values: np.ndarray) -> float:
    """
    The step of the grid that a noisy column without gaps is rounded to, or 0. A few exact levels
    are no grid, unless the values flicker between them.
    """
    levels = np.unique(values)
    if 2 * len(levels) > len(values) or np.count_nonzero(deviations(values)) <= _WINDOW // 2:
        return 0.0
    return float(np.quantile(np.diff(levels), 0.25, method="lower"))


def is_ordinary(table: np.ndarray) -> np.ndarray:
    """
    False at each step of a steps-by-columns array at which a cell is an outlier: over 4.5 standard
    deviations from the median around it. The deviation is the largest of that before it, that after
    it and that of the whole column, so a noisy stretch is not taken for outliers.

    >>> is_ordinary(np.array([[0, 1, 0, 40, 1, 0, 1, 9, 8, 9, 8, 9, 8, 9.0]]).T).nonzero()[0].size
    13
    """
    ordinary = np.ones(len(table), bool)
    for column in np.asarray(table, float).T:
        seen = np.flatnonzero(~np.isnan(column))
        if len(seen) < _WINDOW:
            continue
        values = column[seen]
        moves = np.abs(np.diff(values))
        local = _running_median(np.pad(moves, _NEIGHBOURS, "reflect"), _NEIGHBOURS)
        # The median of a normal's absolute differences is 0.954 of its standard deviation.
        typical = np.maximum(local[: len(values)], local[_NEIGHBOURS:]) / 0.954
        floor = max(
            np.median(moves) / 0.954, rounding_step(values) / 2, 1e-9 * np.abs(values).min()
        )
        ordinary[seen] &= deviations(values) <= _LIMIT * np.maximum(typical, floor)
    return ordinary
