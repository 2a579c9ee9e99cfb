# SPDX-License-Identifier: Apache-2.0
"""Taking seasons off a series for as long as that explains it better than segments alone do."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.seasons import SHORT, Season, moves_of, strongest_season
from numpyro_nonparam.models.change_defaults import Trial, Trials

_MOST_SEASONS, _REFITS, _FEW_CYCLES = 3, 2, 6
# A season is not steady if taking it off leaves a segment with this many times the squared error.
_WORSE = 1.5
# Of the log of the errors' variance.
_CLEARLY = 0.2
# As a share of the season's variance.
_INEXACT = 1e-6


class Adjusted(NamedTuple):
    values: np.ndarray
    """The series less its seasons, with its outliers."""
    seasons: tuple[Season, ...]
    trials: Trials
    best: Trial


def adjust(
    current: Adjusted, trials_of: Callable[..., Trials], trends: tuple[bool, ...]
) -> Adjusted:
    """
    :param current: the series as it is.
    :param trials_of: gives the trials on a series like it, from its values and their blur.
    :param trends: as for :meth:`Trials.choose`.
    """
    values = current.values
    for _ in range(_MOST_SEASONS):
        source = current.values
        if current.trials.x is not None:  # the covariates may hold the season already
            source = current.trials.errors(np.zeros(0, int), True)
        if (season := strongest_season(source)) is None:
            break
        proposed = _without(current, season, trials_of, trends)
        if not _is_better(proposed, current):
            break
        current = proposed
    if not current.seasons:
        return current
    moves = moves_of(values)
    return current._replace(
        seasons=tuple(s._replace(origin=s.shift(moves)) for s in current.seasons)
    )


def _without(
    current: Adjusted,
    season: Season,
    trials_of: Callable[..., Trials],
    trends: tuple[bool, ...],
) -> Adjusted:
    """Alternate the segments of the series less the season, and the season given those."""
    steps, earlier = np.arange(len(current.values)), None
    for refits in range(_REFITS + 1):
        wave = season.waves().at(steps)
        values = current.values - wave
        # What is left is no more exact than the series was, or than the season's fit.
        blur = current.trials.blur + _INEXACT * wave.var(axis=0)
        trials = trials_of(values, blur)
        best = trials.choose(trends)
        if refits == _REFITS or (earlier is not None and np.array_equal(earlier, best.changes)):
            break
        earlier, trend = best.changes, best.setting.trend
        errors = np.nan_to_num(trials.errors(earlier, trend))
        season = season.fitted(errors, trials.cleaner(earlier, trend))
    return Adjusted(values, (*current.seasons, season), trials, best)


def _is_better(proposed: Adjusted, current: Adjusted) -> bool:
    season, changes, trend = proposed.seasons[-1], current.best.changes, current.best.setting.trend
    steps, scale = len(current.values), current.trials.units.scale
    starts = np.union1d(changes, np.arange(3) * steps // 3)
    after, before = (
        np.add.reduceat(np.nan_to_num(own.trials.errors(changes, trend) / scale) ** 2, starts).sum(
            1
        )
        for own in (proposed, current)
    )
    is_long = np.diff(starts, append=steps) >= max(2 * season.period, 20)
    if np.any(is_long & (after > _WORSE * before)):
        return False
    # The scores are of standardised values, and the two series differ in scale.
    stretch = np.log(proposed.trials.units.scale / scale).sum()
    # A line with a sawtooth is a staircase, and a few sharp cycles are as well called segments.
    cycles = steps / season.period
    share = (len(changes) + 1) / cycles
    is_rival = not trend and share > 0.7 and (share < 1.3 or cycles < _FEW_CYCLES)
    if is_rival or (season.period > SHORT and share > 0.9):
        # Segments follow the cycle. A wave is cheaper, so it must also fit better than they do.
        new, old = (
            own.trials.residuals(own.best.changes, own.best.setting.trend).log_error()
            for own in (proposed, current)
        )
        new -= len(scale) * np.log1p(-min(len(season.amplitudes) / steps, 0.5))
        is_closer = new + 2 * stretch < old - _CLEARLY * is_rival
        return is_closer and 2 * len(proposed.best.changes) < len(changes)
    # A step that one of them masks is counted at the mean of the others.
    gain = (proposed.best.score / proposed.trials.count - stretch) * current.trials.count
    return gain - current.best.score > np.size(season.amplitudes) + np.log(steps)
