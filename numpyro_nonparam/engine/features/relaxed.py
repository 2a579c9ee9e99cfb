# SPDX-License-Identifier: Apache-2.0
"""
Features under any likelihood.

The model is a black box with a fixed number of *slots* for features. Its continuous unknowns get
independent normals, fitted by quasi-Newton steps on draws of the binary matrix. Those draws begin
relaxed and are annealed until they are binary. Each entry's log odds come from flipping it.
"""

from itertools import combinations, islice, product
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit, log_expit, logit

from numpyro_nonparam.allocations.features import expected_log_odds, log_pattern_prior
from numpyro_nonparam.engine.gradient.descent import climb

DRAWS = 8
CERTAIN = 30.0
"""The log odds that stand for certainty."""

_TEMPERATURES = (0.5, 0.25, 0.1)


class Evaluation(NamedTuple):
    value: float
    gradient: np.ndarray
    rows: np.ndarray
    """Each row's share of the value."""


class BlackBox(Protocol):
    """A model as a function of a point, and of a binary matrix of shape ``(K, rows)``."""

    num_rows: int
    is_discrete: bool
    """Whether any of the data are."""
    slots: np.ndarray
    """Each slot's coordinates, ``(slots, P)``."""
    owners: np.ndarray
    """The row that each coordinate belongs to, or -1."""
    num_params: int
    """How many of a slot's coordinates have no prior."""

    def evaluate(self, point: np.ndarray, draws: np.ndarray, with_prior: bool) -> Evaluation:
        """The bound over ``DRAWS`` matrices, with or without their prior given the sticks."""

    def scores(self, loc: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Each row's log density."""

    def residuals(self, loc: np.ndarray, z: np.ndarray) -> np.ndarray:
        """The observed table less its mean."""


class State(NamedTuple):
    probs: np.ndarray
    """The chances of the first slots. The rest are vacant."""
    bound: float
    point: np.ndarray


class RelaxedFeatures:
    """The steps of a fit. They mirror those of the linear model."""

    def __init__(self, box: BlackBox, log_concentration: float = 0.0) -> None:
        self.box, self.num_rows, self.log_concentration = box, box.num_rows, log_concentration
        self.is_discrete, self.is_local = box.is_discrete, box.owners >= 0
        self.weighted = bool(self.is_local.any())
        self.tolerance = max(0.1, 1e-3 * self.num_rows)
        # Each entry's draws take one value in each stratum, and are the same in every step.
        strata = np.tile(np.arange(DRAWS)[:, None, None], (1, len(box.slots), self.num_rows))
        rng = np.random.default_rng(0)
        self.logistic = logit((rng.permuted(strata, axis=0) + rng.random(strata.shape)) / DRAWS)
        self.vacant = np.zeros((2, *box.slots.shape))

    def cost(self, size: int) -> float:
        return 500.0 * self.num_rows * size

    def start(self, point: np.ndarray) -> State:
        """The fit with no features, in which every slot learns its prior."""
        state = self.maximize(np.zeros((0, self.num_rows)), point, steps=200)
        self.vacant = state.point[:, self.box.slots]
        return state

    def anneal(self, state: State) -> State:
        """Alternate the two updates, with relaxed draws at ever lower temperatures."""
        for temperature in () if self.weighted else _TEMPERATURES:
            state = self.maximize(self._local(state, True)[0], state.point, temperature, steps=10)
        return self.maximize(state.probs, state.point)

    def refit(self, state: State, probs: np.ndarray, sources: np.ndarray) -> State:
        return self.maximize(probs, self.arrange(state.point, sources), steps=200)

    def arrange(self, point: np.ndarray, sources: np.ndarray) -> np.ndarray:
        """Put the features that ``sources`` lists in the first slots, and vacate the rest."""
        slots, arranged = self.box.slots, point.copy()
        arranged[:, slots] = self.vacant
        old, new = np.flatnonzero(sources >= 0), slots[np.flatnonzero(sources < 0)]
        arranged[:, slots[old]] = point[:, slots[sources[old]]]
        # A newborn starts narrow, and off the saddle that a product of two unknowns has at zero.
        arranged[1, new] -= np.log(10)
        arranged[0, new] += np.exp(arranged[1, new]) * np.random.default_rng(0).normal(
            size=new.shape
        )
        return arranged

    def step(self, state: State, thorough: bool) -> State:
        probs, point = self._local(state, thorough)
        if len(kept := np.flatnonzero(probs.sum(axis=1) >= 0.5)) < len(probs):
            probs, point = probs[kept], self.arrange(point, kept)
        return self.maximize(probs, point)

    def _local(self, state: State, thorough: bool) -> tuple[np.ndarray, np.ndarray]:
        if self.weighted and not thorough:
            return state.probs, state.point
        logits, point = self.infer(
            state.point, state.probs > 0.5, self._odds(state.probs), thorough
        )
        # A row's own unknowns are fitted for one pattern, so that pattern is held for certain.
        return 1.0 * (logits > 0) if self.weighted else expit(logits), point

    def _odds(self, probs: np.ndarray) -> np.ndarray:
        return expected_log_odds(probs.sum(axis=1).clip(0.5), self.num_rows)

    def draws(self, logits: np.ndarray, temperature: float = 0.0) -> np.ndarray:
        """Relaxed Bernoulli draws, made in logit space. At temperature 0 they are binary."""
        noisy = logits + self.logistic[:, : len(logits)]
        return expit(noisy / temperature) if temperature else 1.0 * (noisy > 0)

    def maximize(
        self,
        probs: np.ndarray,
        point: np.ndarray,
        temperature: float = 0.0,
        steps: int = 25,
        with_prior: bool = False,
    ) -> State:
        """Fit the normals. ``with_prior`` takes the model's sticks in place of collapsed ones."""
        logits = logit(probs).clip(-CERTAIN, CERTAIN)
        draws = self.draws(logits, temperature)
        point, evaluation = self._climb(point, draws, steps, with_prior=with_prior)
        # Scoring the draws themselves, not their expectation, cancels most of their noise.
        drawn, counts = draws.mean(axis=0), probs.sum(axis=1)
        bound = evaluation.value - np.sum(drawn * logits + log_expit(-logits))
        if not with_prior:
            bound += log_pattern_prior(counts.clip(0.5), self.num_rows)
            bound += self._odds(probs) @ (drawn.sum(axis=1) - counts)
            bound += len(probs) * self.log_concentration
            # A value without a prior pays what a prior of unit information would charge.
            bound -= self.box.num_params * (1 + np.log1p(counts)).sum() / 2
        return State(probs, bound, point)

    def _climb(
        self,
        point: np.ndarray,
        draws: np.ndarray,
        steps: int,
        free: np.ndarray | bool = True,
        with_prior: bool = False,
    ) -> tuple[np.ndarray, Evaluation]:
        def evaluate(point: np.ndarray, last: object = None) -> Evaluation:
            found = self.box.evaluate(point, draws, with_prior)
            return found._replace(gradient=found.gradient * free)

        best = point, evaluate(point)
        values = [best[1].value]
        for best in islice(climb(evaluate, *best), steps if np.isfinite(values[0]) else 0):  # noqa: B020
            values.append(best[1].value)
            if len(values) > 2 and values[-1] - values[-3] < self.tolerance:
                break
        return best

    def _rows(self, point: np.ndarray, z: np.ndarray, odds: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each row's log joint with this pattern, after refitting any unknowns of its own."""
        if not self.weighted:
            return self.box.scores(point[0], z) + odds @ z, point
        point, found = self._climb(point, np.broadcast_to(z, (DRAWS, *z.shape)), 15, self.is_local)
        return found.rows + odds @ z, point

    def infer(
        self, point: np.ndarray, on: np.ndarray, odds: np.ndarray, pairs: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Flip entries while that helps. Returns their log odds there, and the updated point."""
        z, logits = 1.0 * on, np.zeros(on.shape)
        best, point = self._rows(point, z, odds)
        singles: list[tuple[int, ...]] = [(k,) for k in range(len(z))]
        doubles = list(combinations(range(len(z)), 2)) if pairs and not self.weighted else []
        for flips in map(list, singles + doubles + ([] if self.weighted else singles)):
            trial = z.copy()
            trial[flips] = 1 - z[flips]
            scores, moved = self._rows(point, trial, odds)
            with np.errstate(invalid="ignore"):
                gains = np.nan_to_num(scores - best).clip(-CERTAIN, CERTAIN)
            if len(flips) == 1:
                logits[flips] = gains * (2 * trial[flips] - 1)
            z, best = np.where(gains > 0, trial, z), np.where(gains > 0, scores, best)
            if self.weighted:
                point = np.where(self.is_local & (gains > 0)[self.box.owners], moved, point)
        return logits, point

    def infer_afresh(
        self, point: np.ndarray, odds: np.ndarray, hints: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same for rows not seen before. Each starts from the best of several patterns."""
        on = np.ones((len(odds), self.num_rows), bool)
        if not self.weighted:
            patterns = list(product([0.0, 1.0], repeat=len(odds))) if len(odds) <= 8 else [0 * odds]
            best = np.full(self.num_rows, -np.inf)
            for z in [*(np.outer(pattern, np.ones(self.num_rows)) for pattern in patterns), *hints]:
                scores = self._rows(point, z, odds)[0]
                on, best = np.where(scores > best, z > 0.5, on), np.fmax(scores, best)
        for _ in range(3):
            logits, point = self.infer(point, on, odds, pairs=True)
            on = logits > 0
        return logits, point

    def residuals(self, state: State) -> np.ndarray:
        residuals = self.box.residuals(state.point[0], state.probs)
        return residuals / self._spread(residuals)

    def effects(self, state: State) -> np.ndarray:
        """A regression on the features of what they have to explain, in units of the residuals."""
        if self.weighted:
            # Weights of both signs cancel in a regression, so the shared parameters stand in.
            shared = self.box.slots[: len(state.probs), ~self.is_local[self.box.slots[0]]]
            return np.pad(state.point[0, shared], ((1, 0), (0, 0)))
        table = self.box.residuals(state.point[0], 0 * state.probs)
        table /= self._spread(self.box.residuals(state.point[0], state.probs))
        return np.linalg.lstsq(np.column_stack([np.ones(self.num_rows), state.probs.T]), table)[0]

    @staticmethod
    def _spread(residuals: np.ndarray) -> np.ndarray:
        spread = residuals.std(axis=0)
        return np.where(spread > 0, spread, 1.0)

    def strengths(self, state: State) -> np.ndarray:
        """How far each feature's parameters have moved from their prior, in their own widths."""
        size = len(state.probs)
        loc, log_scale = state.point[:, self.box.slots[:size]]
        return (((loc - self.vacant[0, :size]) / np.exp(log_scale)) ** 2).sum(axis=1) / 2
