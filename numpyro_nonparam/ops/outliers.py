# SPDX-License-Identifier: Apache-2.0
"""Telling a series' outliers from its changes, before either is modelled."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A running median of this many steps ignores up to three outliers, and follows a jump exactly.
_WINDOW = 7
_NEIGHBOURS, _RANK, _PASSES = 21, 7, 2
_LIMIT, _LEEWAY = 4.5, 1.5
_PIECE = 4096


def _running_rank(values: np.ndarray, window: int, rank: int) -> np.ndarray:
    """The value of this rank in each full window, sorted in pieces that stay in the cache."""
    windows = sliding_window_view(values, window)
    pieces = np.split(windows, np.arange(_PIECE, len(windows), _PIECE))
    return np.concatenate([np.sort(piece, axis=-1)[:, rank].copy() for piece in pieces])


def _running_median(values: np.ndarray, window: int) -> np.ndarray:
    """Of each full window, whose length is odd."""
    return _running_rank(values, window, window // 2)


def _around(moves: np.ndarray) -> np.ndarray:
    """
    For each step, the standard deviation that the moves before it or after it suggest, whichever
    is larger. An outlier makes two moves, so a rank below the median is used: the 8th of 21
    absolute differences of a normal is about 2/3 of its standard deviation.
    """
    scales = 1.5 * _running_rank(np.pad(moves, _NEIGHBOURS, "reflect"), _NEIGHBOURS, _RANK)
    return np.maximum(scales[:-_NEIGHBOURS], scales[_NEIGHBOURS:])


def _medians(values: np.ndarray) -> np.ndarray:
    """Of the values around each one, in a column without gaps."""
    if len(values) < _WINDOW:
        return values
    return np.pad(_running_median(values, _WINDOW), _WINDOW // 2, "edge")


def _deviations(values: np.ndarray) -> np.ndarray:
    return np.abs(values - _medians(values))


def _medians_among(values: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Of the trusted values alone. Any other value takes the nearer of its neighbours' medians."""
    medians, counts = _medians(values[trusted]), trusted.cumsum()
    before, after = medians[np.clip([counts - 1, counts - trusted], 0, len(medians) - 1)]
    return np.where(np.abs(values - before) < np.abs(values - after), before, after)


def rounding_step(values: np.ndarray) -> float:
    """
    The step of the grid that a noisy column without gaps is rounded to, or 0. A few exact levels
    are no grid, unless the values flicker between them.

    An intermittent column, such as rainfall, rests at one value and leaves it briefly. A run at
    rest is no more exact than a run of zero counts, so the step is the size of those departures.
    """
    (levels, counts), medians = np.unique(values, return_counts=True), _medians(values)
    rest = levels[counts.argmax()]
    resting = values[medians == rest] - rest
    departures = resting[resting != 0]
    is_brief = max(_WINDOW // 2, len(resting) / 20) < len(departures) < len(resting) / 2
    if 3 * counts.max() > len(values) and is_brief:
        return float(np.quantile(np.abs(departures), 0.75))
    if 2 * len(levels) > len(values) or np.count_nonzero(values - medians) <= _WINDOW // 2:
        return 0.0
    return float(np.quantile(np.diff(levels), 0.25, method="lower"))


def is_ordinary(table: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
    """
    False at each step of a steps-by-columns array at which a cell is an outlier: over 4.5 standard
    deviations from the median around it, once the local slope is taken off. The standard deviation
    is the column's, unless the steps on both sides are clearly quieter, or on either side noisier.

    :param covariates: steps at which one of these spikes are compared with each other too.

    >>> y = np.random.default_rng(0).normal(np.repeat([0.0, 10.0], 20))
    >>> y[5] = 10
    >>> np.flatnonzero(~is_ordinary(y[:, None]))
    array([5])
    """
    ordinary = np.ones(len(table), bool)
    spikes = np.zeros((0, len(table)), bool)
    if covariates is not None and len(table) >= _WINDOW:
        columns = np.asarray(covariates, float).reshape(len(table), -1).T
        spikes = np.array([_deviations(x) > 3 * _around(np.abs(np.diff(x))) for x in columns])
    for column in np.asarray(table, float).T:
        seen = np.flatnonzero(~np.isnan(column))
        if len(seen) >= _WINDOW:
            ordinary[seen] &= _is_near(column[seen], spikes[:, seen])
    return ordinary


def _is_near(values: np.ndarray, spikes: np.ndarray) -> np.ndarray:
    moves = np.diff(values)
    slopes = _running_median(np.pad(moves, _NEIGHBOURS // 2, "reflect"), _NEIGHBOURS)
    spreads = np.abs(moves - slopes)
    level = values - np.r_[0, slopes.cumsum()]
    medians = _medians(level)
    deviations = np.abs(level - medians)
    # The peak of a smooth curve is no outlier, nor is a flicker in the last digit.
    finest = max(rounding_step(values) / 2, 1e-12 * np.median(np.abs(values)))
    floor = np.maximum(_around(np.abs(moves)) / 3, finest)
    for own in spikes[spikes.any(axis=1)]:
        floor[own] = np.maximum(floor[own], np.quantile(deviations[own], 0.75, method="lower"))
    local, is_near = _around(spreads), np.ones(len(values), bool)
    for _ in range(_PASSES):
        # Outliers inflate the scale that they are judged by, so it is measured again without them.
        clean = spreads[is_near[1:] & is_near[:-1]]
        # Three quarters of a normal's differences are within 1.627 standard deviations.
        scale = np.quantile(clean if len(clean) else spreads, 0.75) / 1.627
        scale = np.maximum(np.clip(scale, local / _LEEWAY, local * _LEEWAY), floor)
        is_near = deviations <= _LIMIT * scale
    # Where outliers crowd together, a median is one of them. The values that are left show that.
    others = _medians_among(level, is_near) if is_near.any() else medians
    is_captured = np.abs(others - medians) > _LIMIT * scale
    return np.where(is_captured, np.abs(level - others) <= _LIMIT * scale, is_near)
