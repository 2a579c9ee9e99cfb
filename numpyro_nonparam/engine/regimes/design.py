# SPDX-License-Identifier: Apache-2.0
"""Quick fits of Student-t regressions, to choose a default model or to start another fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.allocations.chain import Chain, Concentrations
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.regimes.ascent import State, Steps
from numpyro_nonparam.engine.regimes.moves import stretches
from numpyro_nonparam.engine.regimes.search import fit_chain
from numpyro_nonparam.families.robust_regression import RobustRegression
from numpyro_nonparam.ops.sequences import Design

_ROUGH = Stopping(1e-3, 60)
_TRIAL_STEPS, _TRIAL_STATES = 4000, 16
_MOST_LAGS = 2
# A design with more covariates must raise the bound by this much; and a trend that leaves as many
# changes as there were, by the second.
_MARGIN, _TREND_MARGIN = 2.0, 20.0
# A state flickers if it has more than this many visits, and they last under this many steps.
_FLICKER_VISITS, _FLICKER_STEPS = 5.0, 3.0
# Such states are more than skewed noise if steps are this sure of them, and each has this share.
_SURE, _LEAST_SHARE = 0.97, 0.15
# A restart and a switch coincide if they are within this share of a mean visit. The second is the
# share that may fail to.
_NEAR, _UNMATCHED = 0.15, 0.1
# A rough search often leaves a state too many, which costs the bound less than this.
_SLACK = 40.0


class _Manner(NamedTuple):
    """
    Noise that is not of the family's shape is fitted better by states that take turns at random.
    The gain grows with the length, so the stickiness that outweighs it must too.
    """

    tails: float
    stickiness_per_step: float

    def stickiness(self, steps: int) -> float:
        return max(50.0, float(self.stickiness_per_step * steps))


# The first outweighs the misfit of normal noise. The second is for noise that is far from either.
_USUAL, _FIRM = _Manner(8.0, 0.025), _Manner(3.0, 10.0)


class _Trial(NamedTuple):
    design: Design
    state: State
    ages: np.ndarray | None = None

    @property
    def changes(self) -> float:
        return self.state.counts.moves.sum() - self.state.counts.moves.trace()

    @property
    def _flickering(self) -> np.ndarray:
        moves = self.state.counts.moves
        steps = moves.sum(axis=1)
        visits = steps - moves.diagonal()
        return np.flatnonzero((visits > _FLICKER_VISITS) & (steps < _FLICKER_STEPS * visits))

    @property
    def flickers(self) -> bool:
        return bool(self._flickering.size)

    def has_modes(self, cells: np.ndarray) -> bool:
        """Whether the states that flicker are large, lie apart, and are not repeated values."""
        seen = ~np.isnan(cells).all(axis=1)
        probs = self.state.smoothed.probs[self._flickering][:, seen]
        sizes = probs.sum(axis=1)
        is_apart = np.all((probs**2).sum(axis=1) > _SURE * sizes)
        is_varied = len(np.unique(np.nan_to_num(cells[seen]), axis=0)) > min(seen.sum() / 4, 30)
        return bool(is_apart and is_varied and sizes.min() > _LEAST_SHARE * seen.sum())


class _Designs:
    """Short fits of candidates to the same cells of a series, so that their bounds compare."""

    def __init__(self, y: np.ndarray, positions: np.ndarray, x: Any, most_lags: int) -> None:
        self.y, self.table, self.positions, self.x = y, y.reshape(len(y), -1), positions, x
        self.rng, self.start = (
            np.random.default_rng(0),
            RobustRegression.from_data(None, y).units.centre,
        )
        self.cells = Design(most_lags).scored(self.table, positions)
        self.scored = ~np.isnan(self.cells).all(axis=1)
        if not self.scored.any():
            raise ValueError(f"No step of `y` follows {most_lags} that are present. Lower `lags`.")
        index = np.flatnonzero(self.scored)
        is_long = len(index) > _TRIAL_STEPS
        self.index = (
            index[stretches(self.rng, len(index), _TRIAL_STEPS)] if is_long else slice(None)
        )

    def family(
        self, design: Design, manner: _Manner, ages: Any = None
    ) -> tuple[RobustRegression, np.ndarray]:
        """The family, and the covariates that it was made for."""
        x = design.covariates(self.table, self.positions, self.x, self.start, ages)
        return RobustRegression.from_data(x if x.size else None, self.y, tails=manner.tails), x

    def fit(
        self,
        design: Design,
        manner: _Manner,
        limit: int = _TRIAL_STATES,
        ages: Any = None,
        is_rough: bool = True,
    ) -> _Trial:
        family, x = self.family(design, manner, ages)
        steps = Steps(family, family.encode(self.cells, x), self.scored, self.positions == 0)
        steps = steps.take(np.arange(len(steps))[self.index])
        chain = Chain(Concentrations(1.0, 1.0, manner.stickiness(steps.kept.sum())))
        found = fit_chain(self.rng, steps, chain, _ROUGH, limit=limit, is_rough=is_rough)
        return _Trial(design, found.state, ages)

    def best(self, orders: list[int], trend: bool | None, manner: _Manner) -> _Trial:
        trials = [self.fit(Design(order, bool(trend)), manner) for order in orders]
        best = max(trials, key=lambda trial: trial.state.bound - _MARGIN * trial.design.lags)
        for order in sorted({orders[0], best.design.lags}) if trend is None else ():
            trial = self.fit(Design(order, True), manner)
            # A trend can also pass for the step between two levels, and so fuse them.
            is_simpler = best.design.trend or trial.changes < best.changes - 0.5
            margin = _MARGIN if is_simpler else _TREND_MARGIN
            if trial.state.bound > best.state.bound + margin:
                best = trial
        return best

    def restarted(self, best: _Trial, order: int, manner: _Manner, ages: np.ndarray) -> _Trial:
        """A trend that restarts at every visit, if it beats ``best``; otherwise ``best``."""
        if np.sum(ages == 0) < 3 or np.array_equal(ages, self.positions):
            return best
        for lags in sorted({order, best.design.lags}):
            trial = self.fit(Design(lags, True), manner, ages=ages)
            if abs(trial.state.bound - best.state.bound) < _SLACK or (
                trial.state.bound > best.state.bound and not self._recurs(trial, ages)
            ):
                trial = self.fit(trial.design, manner, ages=ages, is_rough=False)
            margin = _MARGIN if trial.state.size < best.state.size else _TREND_MARGIN
            if trial.state.bound > best.state.bound + margin and self._recurs(trial, ages):
                best = trial
        return best

    def _recurs(self, trial: _Trial, ages: np.ndarray) -> bool:
        """
        Whether a regime comes back, and the trend restarts just where the chain switches. Only then
        has the bound paid for the restarts, which were fitted to the same steps.
        """
        steps = np.arange(len(ages))[self.index]
        follows = (np.diff(steps, prepend=-2) == 1) & (self.positions[steps] > 0)
        labels = trial.state.smoothed.probs.argmax(axis=0)
        switches = steps[follows & (labels != np.roll(labels, 1))]
        restarts = steps[follows & (ages[steps] == 0)]
        # Within a gap, neither can be placed.
        clock = np.cumsum(self.scored)
        near = np.abs(clock[switches, None] - clock[restarts]) <= _NEAR * clock[-1] / np.sum(
            ages == 0
        )
        unmatched = np.sum(~near.any(axis=0)) + np.sum(~near.any(axis=1))
        return bool(
            unmatched <= _UNMATCHED * len(restarts) and np.sum(ages == 0) > trial.state.size
        )


class Choice(NamedTuple):
    design: Design
    family: RobustRegression
    stickiness: float
    restarts: bool
    """Whether the trend counts from the start of each visit."""


def choose_design(
    y: np.ndarray,
    positions: np.ndarray,
    x: Any,
    lags: int | None,
    trend: bool | None,
    ages: np.ndarray | None = None,
) -> Choice:
    """
    The covariates, the family and the stickiness for a series.

    :param y: the sequences, end to end, with NaN in the gaps.
    :param lags: with ``trend``, what the user has fixed.
    :param ages: each step's place in its visit, if a trend in those is to be tried.
    """
    table = y.reshape(len(y), -1)
    present = ~np.isnan(table)

    def is_affordable(order: int) -> bool:
        """A lag costs the cells that follow a gap, and needs steps enough to be estimated."""
        left = np.sum(present & Design(order).has_past(table, positions))
        return not order or left >= max(0.4 * present.sum(), 10 * order * table.shape[1] ** 2)

    orders = list(filter(is_affordable, range(_MOST_LAGS + 1))) if lags is None else [lags]
    designs = _Designs(y, positions, x, orders[-1])
    best, manner = designs.best(orders, trend, _USUAL), _USUAL
    if ages is not None:
        best = designs.restarted(best, orders[0], manner, ages)
    if best.flickers and best.design.lags > orders[0]:
        # Among more levels than a trial has states, lags win by taking the jumps for outliers.
        roomy = designs.fit(Design(orders[0], bool(trend)), _USUAL, 4 * _TRIAL_STATES)
        best = max(best, roomy, key=lambda trial: trial.state.bound)
    if best.flickers and not best.has_modes(designs.cells[designs.index]):
        # States that outlast a firm hold are taken to be real.
        firm = designs.best(orders, trend, _FIRM)
        firm = firm if ages is None else designs.restarted(firm, orders[0], _FIRM, ages)
        if firm.state.size < best.state.size and not firm.flickers:
            best, manner = firm, _FIRM
    return Choice(
        best.design,
        designs.family(best.design, manner, best.ages)[0],
        manner.stickiness(present.any(axis=1).sum()),
        best.ages is not None,
    )


def guess_labels(
    rng: np.random.Generator,
    table: np.ndarray,
    covariates: np.ndarray | None,
    scored: np.ndarray,
    starts: np.ndarray,
    concentrations: Concentrations,
) -> tuple[np.ndarray, np.ndarray]:
    """
    Labels for a chain of any components, and positions ``(C, T)`` for proposing splits. Those are
    running means of the moments, so that steps near in time lie near each other.
    """
    table = np.where(np.isnan(table).all(axis=0), 0, table)
    family = RobustRegression.from_data(covariates, table)
    x = family.encode(table, np.zeros((len(table), 0)) if covariates is None else covariates)
    steps = Steps(family, x, scored, starts)
    chain = Chain(concentrations)
    state = fit_chain(rng, steps, chain, Stopping(1e-4, 200)).state
    if _Trial(Design(), state).flickers and concentrations.stickiness >= _USUAL.stickiness(0):
        firm = concentrations._replace(stickiness=_FIRM.stickiness(len(table)))
        state = fit_chain(rng, steps, replace(chain, start=firm), Stopping(1e-4, 200)).state

    x = family.coordinates(steps.x)
    moments = np.vstack([x[-family.size :], (x * x[-1]), x[-family.size : -1] ** 2])
    window = np.ones(min(1 + 2 * int(np.clip(concentrations.stickiness / 10, 0, 4)), len(table)))
    points = np.array([np.convolve(row, window, "same") for row in moments])
    return points / (points.std(axis=1, keepdims=True) + 1e-12), state.smoothed.probs.argmax(axis=0)
