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
_TRIAL_STEPS, _TRIAL_STATES = 4000, 8
_MOST_LAGS = 2
# A design with more covariates must raise the bound by this much; and a trend that leaves as many
# changes as there were, by the second.
_MARGIN, _TREND_MARGIN = 2.0, 20.0
# Noise that is not of the family's shape is fitted better by states that take turns at random. The
# gain grows with the length, so the stickiness that outweighs it must too. If the states flicker
# all the same, the noise is far from that shape, and takes the second pair of settings.
_STICKINESS, _STICKINESS_PER_STEP, _TAILS = 50.0, 0.025, 8.0
_FIRM_STICKINESS_PER_STEP, _FIRM_TAILS = 10.0, 3.0
_FLICKER_STEPS, _FLICKER_VISITS = 3.0, 5.0


class Choice(NamedTuple):
    design: Design
    family: Any
    stickiness: float


class _Trial(NamedTuple):
    design: Design
    state: State

    @property
    def changes(self) -> float:
        return self.state.counts.moves.sum() - self.state.counts.moves.trace()

    @property
    def flickers(self) -> bool:
        moves = self.state.counts.moves
        steps = moves.sum(axis=1)
        visits = steps - moves.diagonal()
        return bool(np.any((visits > _FLICKER_VISITS) & (steps < _FLICKER_STEPS * visits)))


def choose_design(
    y: np.ndarray, positions: np.ndarray, x: Any, lags: int | None, trend: bool | None
) -> Choice:
    """
    The regression for a series, from short fits of each candidate to some of its steps.

    :param y: the sequences, end to end, with NaN in the gaps.
    :param lags: with ``trend``, what the user has fixed.
    """
    table, rng = y.reshape(len(y), -1), np.random.default_rng(0)
    present, start = ~np.isnan(table).all(axis=1), RobustRegression.from_data(None, y).units.centre

    def encoded(design: Design, tails: float, scored: np.ndarray) -> Steps:
        covariates = design.covariates(table, positions, x, start)
        family = RobustRegression.from_data(covariates if covariates.size else None, y, tails=tails)
        return Steps(family, family.encode(y, covariates), scored, positions == 0)

    # A lag costs the steps that follow a gap, and needs steps enough to estimate it from.
    orders = (
        [lags]
        if lags is not None
        else [
            order
            for order in range(_MOST_LAGS + 1)
            if not order
            or Design(order).scored(present, positions).sum()
            >= max(0.4 * present.sum(), 10 * order * table.shape[1])
        ]
    )
    scored = Design(max(orders)).scored(present, positions)
    if not scored.any():
        raise ValueError(f"No step of `y` follows {max(orders)} that are present. Lower `lags`.")
    index: Any = np.flatnonzero(scored)
    index = index[stretches(rng, len(index), _TRIAL_STEPS)] if len(index) > _TRIAL_STEPS else None

    def settings(steps: int, is_firm: bool) -> tuple[float, float]:
        per_step = _FIRM_STICKINESS_PER_STEP if is_firm else _STICKINESS_PER_STEP
        return max(_STICKINESS, per_step * steps), _FIRM_TAILS if is_firm else _TAILS

    def search(is_firm: bool) -> _Trial:
        def fit(design: Design) -> _Trial:
            steps = encoded(design, settings(0, is_firm)[1], scored)
            steps = steps if index is None else steps.take(index)
            chain = Chain(Concentrations(1.0, 1.0, settings(len(steps), is_firm)[0]))
            found = fit_chain(rng, steps, chain, _ROUGH, limit=_TRIAL_STATES, is_rough=True)
            return _Trial(design, found.state)

        trials = [fit(Design(order, bool(trend))) for order in orders]
        best = max(trials, key=lambda trial: trial.state.bound - _MARGIN * trial.design.lags)
        if trend is None:
            # A trend can also pass for the difference between two levels, and so fuse them.
            for order in sorted({orders[0], best.design.lags}):
                trial = fit(Design(order, True))
                is_simpler = best.design.trend or trial.changes < best.changes - 0.5
                if trial.state.bound > best.state.bound + (
                    _MARGIN if is_simpler else _TREND_MARGIN
                ):
                    best = trial
        return best

    best = search(False)
    is_firm = best.flickers
    if is_firm:
        firm = search(True)
        best, is_firm = (best, False) if firm.flickers else (firm, True)
    stickiness, tails = settings(present.sum(), is_firm)
    return Choice(best.design, encoded(best.design, tails, scored).family, stickiness)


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
    if _Trial(Design(), state).flickers and concentrations.stickiness >= _STICKINESS:
        firm = concentrations._replace(stickiness=_FIRM_STICKINESS_PER_STEP * len(table))
        state = fit_chain(rng, steps, replace(chain, start=firm), Stopping(1e-4, 200)).state

    x = family.coordinates(steps.x)
    moments = np.vstack([x[-family.size :], (x * x[-1]), x[-family.size : -1] ** 2])
    window = np.ones(min(1 + 2 * int(np.clip(concentrations.stickiness / 10, 0, 4)), len(table)))
    points = np.array([np.convolve(row, window, "same") for row in moments])
    return points / (points.std(axis=1, keepdims=True) + 1e-12), state.smoothed.probs.argmax(axis=0)
