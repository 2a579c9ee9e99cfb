# SPDX-License-Identifier: Apache-2.0
r"""
Coordinate ascent for the linear-Gaussian feature model,

.. math:: y_{nd} \sim N(b_d + z_n^\top a_d, 1 / \tau_d),

with Bernoulli factors for :math:`z` and one normal for each column's :math:`(b_d, a_d)`. The
intercept is feature 0, which is always on.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.allocations.features import (
    Energy,
    expected_log_odds,
    harmonic,
    log_pattern_prior,
)
from numpyro_nonparam.engine.features.rows import Loadings, Statistics, Table, energies
from numpyro_nonparam.engine.features.scales import Belief, Known, Positive

NO_INTERCEPT = Known(np.array([1e100]))
"""The precision that pins the intercept to its prior mean."""


class Priors(NamedTuple):
    """Three precisions and the concentration; the prior means of the intercept and loadings."""

    noise: Positive
    intercept: Positive
    loadings: Positive
    concentration: Positive
    means: np.ndarray


class State(NamedTuple):
    probs: np.ndarray
    """Of shape ``(K, rows)``."""
    bound: float
    loadings: Loadings
    beliefs: list[Belief]
    """In the order of :class:`Priors`."""
    log_odds: np.ndarray
    statistics: Statistics
    """Of these rows and any earlier ones."""

    @classmethod
    def restore(cls, saved: Any) -> "State":
        """From plain tuples."""
        probs, bound, loadings, beliefs, log_odds, statistics = saved
        beliefs = [Belief(*belief) for belief in beliefs]
        return cls(probs, bound, Loadings(*loadings), beliefs, log_odds, Statistics(*statistics))


def _by_feature(intercept: np.ndarray, loadings: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(shape)
    array[:, 0], array[:, 1:] = intercept, loadings[:, None]
    return array


class LinearFeatures:
    """
    The steps of a fit to one table.

    :param past: the statistics of other rows, which hold the first features in place.
    """

    is_discrete = False

    def __init__(self, table: Table, priors: Priors, past: Statistics | None = None) -> None:
        self.table, self.priors, self.past = table, priors, past
        self.fixed = 0 if past is None else len(past.counts) - 1
        self.num_rows, self.num_columns = table.values.shape
        self.is_complete = table.observed is None

    def take(self, rows: np.ndarray) -> "LinearFeatures":
        return LinearFeatures(self.table.take(rows), self.priors, self.past)

    def cost(self, size: int) -> float:
        """Roughly the multiplications in one step."""
        rows, columns = self.table.values.shape
        gram = size * (1 if self.is_complete else columns / 8)
        return size * (rows * (columns + gram + 100) + columns * size**2)

    def start(self, probs: np.ndarray) -> State:
        """The best parameters for these chances, starting from the data's own scale."""
        return self.maximize(probs, self._first_beliefs(self.statistics(probs)), rounds=3)

    def carry_on(self) -> State:
        """The features of the earlier rows, with their best chances in these."""
        assert self.past is not None
        return self.extend(self.update(self.past, self._first_beliefs(self.past), rounds=6))

    def _first_beliefs(self, statistics: Statistics) -> list[Belief]:
        rows, size = statistics.counts[0], len(statistics.counts) - 1
        squares = statistics.squares / rows + 1e-300
        spread = squares + self.priors.means**2
        half = np.full(self.num_columns, 0.5)
        return [
            self.priors.noise.update(half * rows, half * rows * squares, None),
            self.priors.intercept.update(half, half * spread[0], None),
            self.priors.loadings.update(half, half * spread[1], None),
            self.priors.concentration.update(size, harmonic(rows), None),
        ]

    def refit(self, state: State, probs: np.ndarray, sources: np.ndarray) -> State:
        return self.maximize(probs, state.beliefs, rounds=2)

    def step(self, state: State, thorough: bool) -> State:
        """Update the rows, then the parameters. A thorough step also looks for other modes."""
        probs = np.empty_like(state.probs)
        for chunk, energy in self._energies(state):
            probs[:, chunk] = (energy.search if thorough else energy.sweep)(state.probs[:, chunk])
        return self.maximize(probs, state.beliefs)

    def extend(self, state: State) -> State:
        """Carry over a fit to the first rows."""
        probs = np.concatenate([energy.search() for _, energy in self._energies(state)], axis=1)
        probs[:, : state.probs.shape[1]] = state.probs
        return self.maximize(probs, state.beliefs, rounds=2)

    def _energies(self, state: State) -> Iterator[tuple[slice, Energy]]:
        return energies(self.table, state.loadings, state.beliefs[0].mean, state.log_odds)

    def statistics(self, probs: np.ndarray) -> Statistics:
        own = Statistics.of(self.table, probs)
        return own if self.past is None else own.plus(self.past)

    def in_use(self, counts: np.ndarray) -> np.ndarray:
        """New features with under half a row are dropped."""
        return (counts >= 0.5) | (np.arange(len(counts)) < self.fixed)

    def maximize(self, probs: np.ndarray, beliefs: list[Belief], rounds: int = 1) -> State:
        probs = probs[self.in_use(probs.sum(axis=1))]
        return self.update(self.statistics(probs), beliefs, rounds)._replace(probs=probs)

    def update(self, statistics: Statistics, beliefs: list[Belief], rounds: int) -> State:
        """Update the loadings and then the scales. The state's ``probs`` has no rows."""
        for _ in range(rounds):
            precision, shift = self._natural(statistics, beliefs)
            covariance = np.linalg.inv(precision)
            loadings = Loadings((covariance @ shift[..., None])[..., 0], covariance)
            sums = self._sums(statistics, loadings)
            beliefs = [
                prior.update(a, b, last)
                for prior, (a, b), last in zip(self.priors[:4], sums, beliefs, strict=True)
            ]
        rows, counts = statistics.counts[0], statistics.counts[1:]
        bound = self._data_terms(statistics, sums, beliefs, -np.linalg.slogdet(precision)[1].sum())
        bound += beliefs[3].terms(*sums[3]) + log_pattern_prior(counts, rows)
        log_odds = expected_log_odds(counts, rows)
        return State(np.zeros((len(counts), 0)), bound, loadings, beliefs, log_odds, statistics)

    def factorized(self, state: State) -> tuple[Loadings, float]:
        """The best independent loadings, and their bound without the features' prior."""
        statistics = state.statistics
        variance = 1 / self._natural(statistics, state.beliefs)[0].diagonal(axis1=1, axis2=2)
        loadings = Loadings.independent(state.loadings.mean, variance)
        sums = self._sums(statistics, loadings)
        return loadings, self._data_terms(statistics, sums, state.beliefs, np.log(variance).sum())

    def _natural(
        self, statistics: Statistics, beliefs: list[Belief]
    ) -> tuple[np.ndarray, np.ndarray]:
        shape, noise = statistics.cross.shape, beliefs[0].mean[:, None]
        prior = _by_feature(beliefs[1].mean, beliefs[2].mean, shape)
        precision = noise[..., None] * statistics.gram + prior[..., None] * np.eye(shape[1])
        means = _by_feature(self.priors.means[0], self.priors.means[1], shape)
        return precision, noise * statistics.cross + prior * means

    def _sums(self, statistics: Statistics, loadings: Loadings) -> list[tuple[np.ndarray, ...]]:
        r"""For each positive unknown, the :math:`a` and :math:`b` of :math:`a \log x - b x`."""
        gram, cross, squares, *_ = statistics
        errors = squares - 2 * (loadings.mean * cross).sum(1) + (loadings.second * gram).sum((1, 2))
        errors = np.maximum(errors, 1e-12 * squares)  # anything less is rounding
        means = _by_feature(self.priors.means[0], self.priors.means[1], cross.shape)
        spread = (loadings.mean - means) ** 2 + loadings.variance
        half, size = np.full(self.num_columns, 0.5), cross.shape[1] - 1
        return [
            (half * gram[:, 0, 0], errors / 2),
            (half, spread[:, 0] / 2),
            (half * size, spread[:, 1:].sum(axis=1) / 2),
            (np.array(size), np.array(harmonic(statistics.counts[0]))),
        ]

    def _data_terms(
        self, statistics: Statistics, sums: list, beliefs: list[Belief], log_volume: float
    ) -> float:
        constants = statistics.cross.size / 2 - sums[0][0].sum() * np.log(2 * np.pi)
        normals = sum(beliefs[i].terms(*sums[i]) for i in range(3))
        return float(normals + log_volume / 2 + constants + statistics.entropy)

    def residuals(self, state: State) -> np.ndarray:
        """What the features leave unexplained, in units of the noise."""
        mean = state.loadings.mean
        residuals = self.table.values - mean[:, 0] - state.probs.T @ mean[:, 1:].T
        residuals *= np.sqrt(state.beliefs[0].mean)
        return residuals if self.is_complete else residuals * self.table.observed

    def effects(self, state: State) -> np.ndarray:
        """The intercept and each feature's loadings in units of the noise, ``(1 + K, columns)``."""
        effects = state.loadings.mean.T.copy()
        effects[0] -= self.priors.means[0]
        return effects * np.sqrt(state.beliefs[0].mean)

    def strengths(self, state: State) -> np.ndarray:
        """What the fit would lose with each feature, if the others' loadings made up for it."""
        return (state.loadings.mean**2 / state.loadings.variance).sum(axis=0)[1:] / 2
