# SPDX-License-Identifier: Apache-2.0
"""Quick fits of Student-t regressions, to choose a default model or to start another fit."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.allocations.chain import Chain, Concentrations
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.regimes.ascent import State, Steps
from numpyro_nonparam.engine.regimes.moves import stretches
from numpyro_nonparam.engine.regimes.residuals import Regressions
from numpyro_nonparam.engine.regimes.search import QUICK, fit_chain
from numpyro_nonparam.families.robust_regression import RobustRegression
from numpyro_nonparam.ops.sequences import Design
from numpyro_nonparam.ops.series import fill_forward

_ROUGH = Stopping(1e-3, 60)
_TRIAL_STEPS = 4000
TRIAL_STATES = 16
# A state flickers if it has more than this many visits, and they last under this many steps.
_FLICKER_VISITS, _FLICKER_STEPS = 5.0, 3.0
# Such states are more than skewed noise if steps are this sure of them, and each has this share.
_SURE, _LEAST_SHARE = 0.95, 0.15
# A state is a repeated value if that has this share of its steps. It is still a regime if the chain
# predicts the labels by this many nats better than their shares do.
_REPEATED, _PREDICTED = 0.8, 20.0


class Manner(NamedTuple):
    """
    Noise that is not of the family's shape is fitted better by states that take turns at random.
    The gain grows with the length, so the stickiness that outweighs it must too.
    """

    tails: float
    least_stickiness: float
    stickiness_per_step: float

    def stickiness(self, steps: int) -> float:
        return max(self.least_stickiness, float(self.stickiness_per_step * steps))


# The first outweighs the misfit of normal noise. The second is for noise that is far from either,
# and the third for regimes that do take turns.
USUAL, FIRM, LOOSE = Manner(8.0, 50.0, 0.025), Manner(3.0, 50.0, 10.0), Manner(8.0, 0.0, 0.0)


def _flickering(state: State) -> np.ndarray:
    moves = state.counts.moves
    steps = moves.sum(axis=1)
    visits = steps - moves.diagonal()
    return (visits > _FLICKER_VISITS) & (steps < _FLICKER_STEPS * visits)


def has_modes(state: State, steps: Steps) -> bool:
    """Whether states flicker that are large, lie apart, and are not values repeated at random."""
    probs = state.smoothed.probs[_flickering(state)][:, steps.kept]
    sizes = probs.sum(axis=1)
    if not len(sizes) or sizes.min() < _LEAST_SHARE * steps.kept.sum():
        return False
    if np.any((probs**2).sum(axis=1) < _SURE * sizes):
        return False
    moves = state.counts.moves + 1e-12
    by_shares = np.outer(moves.sum(axis=1), moves.sum(axis=0)) / moves.sum()
    values = np.nan_to_num(steps.x[-steps.family.size :, steps.kept])
    kinds = np.unique(values, axis=1, return_inverse=True)[1].ravel()
    commonest = np.array([np.bincount(kinds, own).max() for own in probs])
    return bool(
        np.vdot(moves, np.log(moves / by_shares)) > _PREDICTED
        or np.all(commonest < _REPEATED * sizes)
    )


class Trial(NamedTuple):
    design: Design
    manner: Manner
    ages: np.ndarray | None
    steps: Steps
    state: State

    @property
    def changes(self) -> float:
        return self.state.counts.moves.sum() - self.state.counts.moves.trace()

    @property
    def shortest_stay(self) -> float:
        """The least of the states' mean lengths of a visit."""
        moves = self.state.counts.moves
        return np.min(moves.sum(axis=1) / np.maximum(moves.sum(axis=1) - moves.diagonal(), 1))

    @property
    def flickers(self) -> bool:
        return bool(_flickering(self.state).any())

    @property
    def has_modes(self) -> bool:
        return has_modes(self.state, self.steps)

    @property
    def sureness(self) -> float:
        """The chance that two draws agree on a step's label."""
        return (self.state.smoothed.probs[:, self.steps.kept] ** 2).sum(axis=0).mean()

    @property
    def labels(self) -> np.ndarray:
        return self.state.smoothed.probs.argmax(axis=0)


class Trials:
    """
    Short fits of candidates to the same cells of a series, so that their bounds compare.

    :ivar index: the steps that they read.
    """

    def __init__(self, y: np.ndarray, positions: np.ndarray, x: Any, most_lags: int) -> None:
        self.y, self.table, self.positions, self.x = y, y.reshape(len(y), -1), positions, x
        self.rng, self.units = np.random.default_rng(0), RobustRegression.from_data(None, y).units
        self.most_lags, self.cells = most_lags, Design(most_lags).scored(self.table, positions)
        self.scored = ~np.isnan(self.cells).all(axis=1)
        if not self.scored.any():
            raise ValueError(f"No step of `y` follows {most_lags} that are present. Lower `lags`.")
        index = np.flatnonzero(self.scored)
        self.index = np.arange(len(y))
        if len(index) > _TRIAL_STEPS:
            self.index = index[stretches(self.rng, len(index), _TRIAL_STEPS)]

    def fit(
        self,
        design: Design,
        manner: Manner,
        limit: int = TRIAL_STATES,
        ages: Any = None,
        is_rough: bool = True,
    ) -> Trial:
        x = design.covariates(self.table, self.positions, self.x, self.units.centre, ages)
        family = RobustRegression.from_data(x if x.size else None, self.y, tails=manner.tails)
        steps = Steps(family, family.encode(self.cells, x), self.scored, self.positions == 0)
        steps = steps.take(self.index)
        chain = Chain(Concentrations(1.0, 1.0, manner.stickiness(steps.kept.sum())))
        found = fit_chain(self.rng, steps, chain, _ROUGH, limit=limit, is_rough=is_rough)
        return Trial(design, manner, ages, steps, found.state)

    def regressions(self, trial: Trial) -> tuple[Regressions, np.ndarray]:
        """Those of a trial's labels, with any lags; and the positions of their steps."""
        kept, size = trial.steps.kept, self.table.shape[1]
        index, table = self.index[kept], fill_forward(self.units.standardize(self.table))
        past = table[index[:, None] - np.arange(1, self.most_lags + 1)].reshape(len(index), -1)
        outside = trial.steps.x[trial.design.lags * size : -size, kept].T
        outside = np.hstack([np.ones((len(index), 1)), outside])
        return Regressions(outside, past, table[index], trial.labels[kept]), self.positions[index]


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
    state = fit_chain(rng, steps, chain, QUICK).state
    is_sticky = concentrations.stickiness >= USUAL.least_stickiness
    if is_sticky and _flickering(state).any() and not has_modes(state, steps):
        firm = concentrations._replace(stickiness=FIRM.stickiness(len(table)))
        state = fit_chain(rng, steps, replace(chain, start=firm), QUICK).state

    x = family.coordinates(steps.x)
    moments = np.vstack([x[-family.size :], (x * x[-1]), x[-family.size : -1] ** 2])
    window = np.ones(min(1 + 2 * int(np.clip(concentrations.stickiness / 10, 0, 4)), len(table)))
    points = np.array([np.convolve(row, window, "same") for row in moments])
    return points / (points.std(axis=1, keepdims=True) + 1e-12), state.smoothed.probs.argmax(axis=0)
