# SPDX-License-Identifier: Apache-2.0
"""
Choosing the lags, the trend and the stickiness for a series. Diagnostics of one trial fit propose
the next, and the bounds decide.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numpyro_nonparam.engine.regimes.residuals import is_smooth
from numpyro_nonparam.engine.regimes.trials import (
    FIRM,
    LOOSE,
    TRIAL_STATES,
    USUAL,
    Manner,
    Trial,
    Trials,
)
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.ops.sequences import Design

# Past the short lags, regimes with more lagged cells than this would be too dear to be brief.
_SHORT_LAGS, _MOST_LAGGED_CELLS = 2, 24
_MOST_TRIALS = 6
# Brief levels that only follow a wave leave steps less sure than the first, and long ones that only
# follow a wander less than the second.
_SHARP, _PLAIN = 0.93, 0.98
# Enough states to see whether a few levels take turns.
_FEW_STATES = 4
# A design with more covariates must raise the bound by this much; and a trend that leaves as many
# changes as there were, by the second.
_MARGIN, _TREND_MARGIN = 2.0, 20.0
# A restart and a switch coincide if they are within this share of a mean visit. The second is the
# share that may fail to.
_NEAR, _UNMATCHED = 0.15, 0.1
# A rough search often leaves a state too many, which costs the bound less than this.
_SLACK = 40.0

Ages = Callable[[], np.ndarray | None]


@serial_blas()
def choose_design(
    y: np.ndarray, positions: np.ndarray, x: Any, lags: int | None, trend: bool | None, ages: Ages
) -> Trial:
    """
    The trial whose covariates, family and manner suit a series best.

    :param y: the sequences, end to end, with NaN in the gaps.
    :param lags: with ``trend``, what the user has fixed.
    :param ages: finds each step's place in its visit, if a trend in those is to be tried.
    """
    most = _most_lags(y.reshape(len(y), -1), positions) if lags is None else lags
    choice = _Choice(Trials(y, positions, x, most), lags, trend, cache(ages))
    best, plain = choice.best(USUAL), choice.plain
    if not best.flickers and choice.trials.regressions(best)[0].is_skewed(best.design.lags):
        # A rough search may miss the states that the full one would cut such noise into.
        best = choice.trials.fit(best.design, USUAL, ages=best.ages, is_rough=False)
    is_lagged = best.design.lags > plain.lags
    if best.flickers and is_lagged:
        # Among more levels than a trial has states, lags win by taking the jumps for outliers.
        best = max(best, choice.trials.fit(plain, USUAL, 4 * TRIAL_STATES), key=_merit)
    if best.has_modes:
        return best._replace(manner=LOOSE)
    if best.flickers or (is_lagged and not choice.is_smooth):
        # Lags can also mimic levels that take turns, which the usual stickiness taxes.
        loose = choice.trials.fit(plain, LOOSE, _FEW_STATES)
        if loose.has_modes and _merit(loose) > _merit(best):
            return loose
    if best.flickers:
        # States that outlast a firm hold are taken to be real.
        firm = choice.best(FIRM)
        if firm.state.size < best.state.size and not firm.flickers:
            return firm
    return best


def _most_lags(table: np.ndarray, positions: np.ndarray) -> int:
    """A lag costs the cells that follow a gap, and needs steps enough to be estimated."""
    left, size = ~np.isnan(table), table.shape[1]
    present, total = left.copy(), left.sum()
    most = max(_MOST_LAGGED_CELLS // size, _SHORT_LAGS)
    for lag in range(1, most + 1):
        left &= np.roll(present, lag, axis=0) & (positions >= lag)[:, None]
        if left.sum() < max((0.4 if lag <= _SHORT_LAGS else 0.9) * total, 10 * lag * size**2):
            return lag - 1
    return most


def _merit(trial: Trial) -> float:
    return trial.state.bound - _MARGIN * trial.design.lags


def _swallows(longer: Trial, shorter: Trial) -> bool:
    """
    Long lags can follow any level, such as one under a season. They then fuse regimes that were
    plain to see, or leave some that only catch up after a jump.
    """
    reach = 2 * longer.design.lags
    if longer.changes > shorter.changes + 0.5 and longer.shortest_stay < reach:
        return True
    is_fewer = longer.state.size < shorter.state.size
    return bool(_is_plain(shorter, reach) and shorter.design.lags and is_fewer)


def _is_plain(trial: Trial, reach: int) -> bool:
    return bool(trial.state.size > 1 and trial.sureness > _PLAIN and trial.shortest_stay > reach)


class _Choice:
    def __init__(self, trials: Trials, lags: int | None, trend: bool | None, ages: Ages) -> None:
        self.trials, self.lags, self.trend, self.ages = trials, lags, trend, ages
        self.plain, self.is_smooth = Design(lags or 0, bool(trend)), is_smooth(trials.table)

    def best(self, manner: Manner) -> Trial:
        """The best lags; and then a trend, continuing or restarting, if that is better."""
        # Without lags, smooth noise is cut into as many levels as there is room for.
        is_hopeless = self.is_smooth and self.lags is None and self.trials.most_lags > 0
        first = self.trials.fit(self.plain, manner, _FEW_STATES if is_hopeless else TRIAL_STATES)
        best = first if self.lags is not None else self._lagged(first, is_hopeless)
        if self.trend is False:
            return best
        orders = sorted(self._sloping(best) | (set() if is_hopeless else self._sloping(first)))
        for lags in orders if self.trend is None else ():
            trial = self.trials.fit(Design(lags, True), manner)
            # A trend can also pass for the step between two levels, and so fuse them.
            is_simpler = best.design.trend or trial.changes < best.changes - 0.5
            if _merit(trial) > _merit(best) + (_MARGIN if is_simpler else _TREND_MARGIN):
                best = trial
        if not orders or (self.is_smooth and not best.design.trend):
            return best
        return self._restarted(best, sorted({orders[0], best.design.lags}))

    def _lagged(self, best: Trial, is_capped: bool) -> Trial:
        """:param is_capped: whether the trial without lags had too few states to count as tried."""
        tried, short = set() if is_capped else {0}, best
        for _ in range(_MOST_TRIALS):
            lags = next((own for own in self._orders(best) if own not in tried), None)
            if lags is None:
                break
            tried.add(lags)
            trial = self.trials.fit(self.plain._replace(lags=lags), best.manner)
            if lags <= _SHORT_LAGS:
                short = max(short, trial, key=_merit)
            elif _swallows(trial, best) or self._may_swallow(trial, short):
                continue
            best = max(best, trial, key=_merit)
        return best

    def _may_swallow(self, longer: Trial, short: Trial) -> bool:
        """
        Whether one regime with the long lags beats several that were plain with short ones. A trial
        may keep those apart, but fusing them is then a rival optimum, at which the fit may stop.
        """
        if longer.state.size == 1 or not _is_plain(short, 2 * longer.design.lags):
            return False
        return self.trials.fit(longer.design, longer.manner, 1).state.bound > short.state.bound

    def _orders(self, trial: Trial) -> list[int]:
        """The numbers of lags that a trial's labels and residuals point to."""
        regressions, lags = self.trials.regressions(trial)[0], trial.design.lags
        own = regressions.scores() + trial.state.counts.bound
        orders = [int(own.argmax()), regressions.hidden_lag(lags), lags]
        # Regimes that only make up for missing lags also hide the need for them. But long lags
        # would also predict distinct regimes that take turns regularly.
        pooled = regressions._replace(labels=0 * regressions.labels).scores()
        are_brief = trial.changes * self.trials.most_lags > 0.8 * len(regressions.y)
        is_settled = orders[0] == lags and are_brief and trial.sureness > _SHARP
        is_settled = is_settled and not trial.flickers and int(pooled.argmax()) > _SHORT_LAGS
        if pooled.max() > own.max() and not is_settled:
            orders.append(int(pooled.argmax()))
        # One lag shows the levels that long ones would hide, so it goes before them.
        return [1] * (not lags and max(orders) > _SHORT_LAGS) + orders

    def _sloping(self, trial: Trial) -> set[int]:
        """The numbers of lags with which a trend might improve on a trial."""
        (regressions, positions), lags = self.trials.regressions(trial), trial.design.lags
        # Regimes that never come back may be the stairs of a slope too gentle to show in each.
        are_stairs = 0.5 < trial.changes < trial.state.size - 0.5
        orders = (
            {lags} if self.trend or are_stairs or regressions.drifts(lags, positions) else set()
        )
        if lags and self.lags is None and self.trend is None:
            # Many lags can stand in for a trend.
            outside = np.c_[regressions.outside, positions / positions.max()]
            scores = regressions._replace(outside=outside).scores()
            if scores.max() > regressions.scores().max() + _TREND_MARGIN / 2:
                orders.add(int(scores.argmax()))
        return orders

    def _restarted(self, best: Trial, orders: list[int]) -> Trial:
        """A trend that restarts at every visit, if it beats ``best``; otherwise ``best``."""
        ages, manner = self.ages(), best.manner
        if ages is None or np.sum(ages == 0) < 3 or np.array_equal(ages, self.trials.positions):
            return best
        for lags in orders:
            trial = self.trials.fit(Design(lags, True), manner, ages=ages)
            if abs(trial.state.bound - best.state.bound) < _SLACK or (
                trial.state.bound > best.state.bound and not self._recurs(trial, ages)
            ):
                trial = self.trials.fit(trial.design, manner, ages=ages, is_rough=False)
            margin = _MARGIN if trial.state.size < best.state.size else _TREND_MARGIN
            if trial.state.bound > best.state.bound + margin and self._recurs(trial, ages):
                best = trial
        return best

    def _recurs(self, trial: Trial, ages: np.ndarray) -> bool:
        """
        Whether a regime comes back, and the trend restarts just where the chain switches. Only then
        has the bound paid for the restarts, which were fitted to the same steps.
        """
        steps, labels, visits = self.trials.index, trial.labels, np.sum(ages == 0)
        follows = ~trial.steps.starts
        switches = steps[follows & (labels != np.roll(labels, 1))]
        restarts = steps[follows & (ages[steps] == 0)]
        # Within a gap, neither can be placed.
        clock = np.cumsum(self.trials.scored)
        near = np.abs(clock[switches, None] - clock[restarts]) <= _NEAR * clock[-1] / visits
        unmatched = np.sum(~near.any(axis=0)) + np.sum(~near.any(axis=1))
        return bool(unmatched <= _UNMATCHED * len(restarts) and visits > trial.state.size)
