# SPDX-License-Identifier: Apache-2.0
"""Finding where in its seasons' cycles a series starts, before its changes are known."""

import numpy as np

from numpyro_nonparam.engine.segments.seasons import Season, Waves, moves_of, sinusoids

_SHIFTS, _ROUNDS, _WINDOWS_A_CYCLE = 360, 6, 16
# Tukey's biweight ignores what is this many median absolute deviations out.
_BIWEIGHT = 6.0


def aligned(seasons: tuple[Season, ...], values: np.ndarray | None = None) -> Waves:
    """The sum of the seasons, each in step with this series, or else with its own."""
    shifts = np.zeros(len(seasons))
    if values is not None:
        shifts = phases(seasons, values) - [season.origin for season in seasons]
    each = list(map(Season.waves, seasons, shifts))
    cosines, sines = zip(*(np.split(own.amplitudes, 2) for own in each), strict=True)
    return Waves(np.hstack([own.frequencies for own in each]), np.vstack([*cosines, *sines]))


def phases(seasons: tuple[Season, ...], values: np.ndarray) -> np.ndarray:
    """How many steps into each season's cycle a series of steps by columns seems to start."""
    steps, shifts = np.arange(len(values)), np.zeros(len(seasons))
    for place, season in enumerate(seasons):
        shifts[place] = _by_moves(season, moves_of(values))
        values = values - season.waves(shifts[place]).at(steps)
    for place, season in enumerate(seasons):
        if season.period % 1:
            values = values + season.waves(shifts[place]).at(steps)
            shifts[place] = _by_windows(season, values, shifts[place])
            values = values - season.waves(shifts[place]).at(steps)
    return shifts


def _by_moves(season: Season, moves: np.ndarray) -> float:
    """The best shift on a grid, which is of whole steps if the period is."""
    count = _SHIFTS if season.period % 1 else int(season.period)
    shifts = np.linspace(0, season.period, count, endpoint=False)
    design = np.diff(sinusoids(np.arange(len(moves) + 1), season.waves().frequencies), axis=0)
    each = np.array([season.waves(shift).amplitudes for shift in shifts])
    errors = each * (design.T @ design @ each - 2 * design.T @ moves)
    spreads = (moves**2).sum(axis=0)
    return shifts[(errors.sum(axis=1) / np.where(spreads, spreads, 1)).sum(axis=1).argmin()]


def _by_windows(season: Season, values: np.ndarray, shift: float) -> float:
    """
    Robust Gauss-Newton steps on the shift. A slow season moves so little in one step that a change
    among the moves turns its phase. Between the means of longer windows, a change stands out.
    """
    width = max(int(season.period / _WINDOWS_A_CYCLE), 1)
    if len(values) < 4 * width:
        return shift
    waves, seen = sinusoids(np.arange(len(values)), season.waves().frequencies), ~np.isnan(values)
    columns = [
        _contrasts(np.c_[column, waves], own, width)
        for column, own in zip(values.T, seen.T, strict=True)
    ]
    for _ in range(_ROUNDS):
        now, later = (season.waves(shift + step).amplitudes.T for step in (0, 1e-3))
        gradient, curvature = 0.0, 1e-300
        for table, own, rates in zip(columns, now, (later - now) / 1e-3, strict=True):
            if len(table):
                errors, slopes = table[:, 0] - table[:, 1:] @ own, table[:, 1:] @ rates
                errors -= np.median(errors)
                reach = _BIWEIGHT * np.median(np.abs(errors)) + 1e-6 * np.abs(table[:, 0]).max()
                reach = reach or 1.0
                weights = (np.maximum(1 - (errors / reach) ** 2, 0) / reach) ** 2
                gradient += weights @ (errors * slopes)
                curvature += weights @ slopes**2
        shift += np.clip(gradient / curvature, -width / 2, width / 2)
    return shift


def _contrasts(table: np.ndarray, seen: np.ndarray, width: int) -> np.ndarray:
    """Each window's means less those of the window before, where both are at least half seen."""
    sums = np.pad(np.where(seen[:, None], np.c_[seen, table], 0), ((1, 0), (0, 0))).cumsum(axis=0)
    sums = sums[width:] - sums[:-width]
    means, is_full = sums[:, 1:] / np.maximum(sums[:, :1], 1), 2 * sums[:, 0] >= width
    return (means[width:] - means[:-width])[is_full[width:] & is_full[:-width]]
