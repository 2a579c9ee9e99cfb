# SPDX-License-Identifier: Apache-2.0
"""Taking seasons off a series for as long as that explains it better than segments alone do."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.phases import phases
from numpyro_nonparam.engine.segments.seasons import SHORT, Season, sinusoids, strongest_season
from numpyro_nonparam.models.change_defaults import Trial, Trials

_MOST_SEASONS, _REFITS, _FEW_CYCLES, _FEW_CHANGES = 3, 2, 6, 3
# A season is not steady if taking it off leaves a segment with this many times the squared error.
_WORSE = 1.5
# Of the log of the errors' variance.
_CLEARLY = 0.2
# As a share of the season's variance.
_INEXACT = 1e-6
# Seasons beat if the series holds fewer than this many more cycles of one than of the other.
_BEATS = 2
# Rayleigh's statistic is about exponential for steps that ignore the cycle.
_LOCKED = 7.0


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
    plain = current
    for _ in range(_MOST_SEASONS):
        source = current.values
        if current.trials.x is not None:  # the covariates may hold the season already
            source = current.trials.errors(np.zeros(0, int), True)
        if (season := strongest_season(source)) is None:
            break
        proposed = _without(current, season, trials_of, trends)
        if _slips(proposed, current) or not _is_better(proposed, current):
            break
        current = proposed
    if not current.seasons or _hides_a_jump(current, plain.best.changes):
        return plain
    origins = zip(current.seasons, phases(current.seasons, plain.values).tolist(), strict=True)
    return current._replace(seasons=tuple(s._replace(origin=origin) for s, origin in origins))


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
        season = season.refitted(errors, trials.cleaner(earlier, trend))
    return Adjusted(values, (*current.seasons, season), trials, best)


def _hides_a_jump(found: Adjusted, changes: np.ndarray) -> bool:
    """
    Seasons of nearly one period beat, and so imitate one whose size varies. That hides a change if
    a single season, with its own size between these changes, fits better than they do.
    """
    main, steps = found.seasons[0], np.arange(len(found.values))
    beating = [
        s for s in found.seasons if abs(1 / s.period - 1 / main.period) * len(steps) < _BEATS
    ]
    distances = np.abs(changes[:, None] - found.best.changes).min(axis=1, initial=len(steps))
    # Short segments follow the cycle itself, and a season of their own fits anything.
    is_long = np.median(np.diff(np.r_[0, changes, len(steps)])) >= 2 * main.period
    if len(beating) < 2 or not is_long or np.all(distances < main.period):
        return False
    errors = found.trials.errors(found.best.changes, found.best.setting.trend)
    seasonal = errors + sum(season.waves().at(steps) for season in beating)
    left = np.nan_to_num(errors)
    for own in np.split(steps, changes):
        own = own[~np.isnan(errors[own]).any(axis=1)]
        design = sinusoids(own, main.waves().frequencies)
        left[own] = seasonal[own] - design @ np.linalg.lstsq(design, seasonal[own])[0]
    free = len(steps) - (len(changes) + 1) * len(main.amplitudes)
    scale = found.trials.units.scale
    return np.sum((left / scale) ** 2) * len(steps) < np.nansum((errors / scale) ** 2) * free


def _slips(proposed: Adjusted, current: Adjusted) -> bool:
    """
    A sharp edge that comes early or late leaves bursts, which pass for changes. They are told from
    changes that the season hid by the shortest of them: outliers that keep to one phase.
    """
    if len(proposed.best.changes) <= len(current.best.changes) + _FEW_CHANGES:
        return False
    is_masked = (np.isnan(proposed.trials.values) & ~np.isnan(proposed.values)).any(axis=1)
    waves = sinusoids(np.flatnonzero(is_masked), np.array([1 / proposed.seasons[-1].period]))
    return np.sum(waves.sum(axis=0) ** 2) > _LOCKED * len(waves)


def _is_better(proposed: Adjusted, current: Adjusted) -> bool:
    season, changes, trend = proposed.seasons[-1], current.best.changes, current.best.setting.trend
    steps, scale = len(current.values), current.trials.units.scale
    starts = np.union1d(changes, np.arange(3) * steps // 3)
    errors = np.array([own.trials.errors(changes, trend) / scale for own in (proposed, current)])
    after, before = np.add.reduceat(np.nansum(errors**2, axis=-1), starts, axis=1)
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
