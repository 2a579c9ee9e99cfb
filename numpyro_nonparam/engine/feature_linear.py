# SPDX-License-Identifier: Apache-2.0
r"""
Coordinate ascent for the linear-Gaussian feature model,

.. math:: y_{nd} \sim N(b_d + z_n^\top a_d, 1 / \tau_d),

with Bernoulli factors for :math:`z` and one normal for each column's :math:`(b_d, a_d)`. The
intercept is feature 0, which is always on.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.features import (
    Energy,
    entropy,
    expected_log_odds,
    harmonic,
    log_pattern_prior,
)
from numpyro_nonparam.engine.feature_scales import Belief, Known, Positive

NO_INTERCEPT = Known(np.array([1e100]))
"""The precision that pins the intercept to its prior mean."""

# Cells in the largest array that a chunk of rows needs: small enough to stay in cache.
_CHUNK = 2**20


class Table(NamedTuple):
    values: np.ndarray
    """Of shape ``(rows, columns)``, with 0 in missing cells."""
    observed: np.ndarray | None
    """``None`` if no cell is missing."""

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.values[rows], None if self.observed is None else self.observed[rows])


class Priors(NamedTuple):
    """Three precisions and the concentration; the prior means of the intercept and loadings."""

    noise: Positive
    intercept: Positive
    loadings: Positive
    concentration: Positive
    means: np.ndarray


class Statistics(NamedTuple):
    """Sums over rows of the observed cells, with :math:`x = (1, z)`."""

    gram: np.ndarray
    """:math:`E x x^T`, for each column or for all."""
    cross: np.ndarray
    """:math:`y E x`, of shape ``(columns, 1 + K)``."""
    squares: np.ndarray
    counts: np.ndarray
    """:math:`E x`, over all rows."""
    entropy: float

    @classmethod
    def of(cls, table: Table, probs: np.ndarray) -> "Statistics":
        design = np.column_stack([np.ones(probs.shape[1]), probs.T])

        def gram_of(x: np.ndarray) -> np.ndarray:
            gram = x.T @ x
            np.fill_diagonal(gram, gram[0].copy())
            return gram

        total = gram_of(design)
        gram = total[None]
        if table.observed is not None:
            gram = total - np.array([gram_of(design[~seen]) for seen in table.observed.T])
        squares = np.einsum("nd,nd->d", table.values, table.values)
        return cls(gram, table.values.T @ design, squares, total[0], entropy(probs).sum())


class Loadings(NamedTuple):
    """Each column's normal over its intercept and loadings."""

    mean: np.ndarray
    covariance: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.covariance.diagonal(axis1=1, axis2=2)

    @property
    def second(self) -> np.ndarray:
        return self.covariance + self.mean[:, :, None] * self.mean[:, None]

    @classmethod
    def independent(cls, mean: np.ndarray, variance: np.ndarray) -> "Loadings":
        return cls(mean, variance[:, :, None] * np.eye(mean.shape[1]))


class State(NamedTuple):
    probs: np.ndarray
    """Of shape ``(K, rows)``."""
    bound: float
    loadings: Loadings
    beliefs: list[Belief]
    """In the order of :class:`Priors`."""
    log_odds: np.ndarray


def energies(
    table: Table, loadings: Loadings, precision: np.ndarray, log_odds: np.ndarray
) -> Iterator[tuple[slice, Energy]]:
    """The rows' expected log joints, a chunk at a time."""
    (rows, columns), size = table.values.shape, len(log_odds)
    precision = np.broadcast_to(precision, columns)
    second = (loadings.second[:, 1:] * precision[:, None, None]).reshape(columns, -1).T
    weighted, shared = loadings.mean[:, 1:].T * precision, second.sum(axis=1, keepdims=True)
    step = max(_CHUNK // max(256, 0 if table.observed is None else size**2), 64)
    for chunk in (slice(start, start + step) for start in range(0, rows, step)):
        values, observed = table.take(chunk)
        gram = shared if observed is None else second @ observed.T.astype(float)
        gram = gram.reshape(size, size + 1, gram.shape[1])
        yield chunk, Energy(weighted @ values.T - gram[:, 0] + log_odds[:, None], gram[:, 1:])


def _by_feature(intercept: np.ndarray, loadings: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(shape)
    array[:, 0], array[:, 1:] = intercept, loadings[:, None]
    return array


class LinearFeatures:
    """The steps of a fit to one table."""

    is_discrete = False

    def __init__(self, table: Table, priors: Priors) -> None:
        self.table, self.priors = table, priors
        self.num_rows, self.num_columns = table.values.shape
        self.is_complete = table.observed is None

    def take(self, rows: np.ndarray) -> "LinearFeatures":
        return LinearFeatures(self.table.take(rows), self.priors)

    def cost(self, size: int) -> float:
        """Roughly the multiplications in one step."""
        rows, columns = self.table.values.shape
        gram = size * (1 if self.is_complete else columns / 8)
        return size * (rows * (columns + gram + 100) + columns * size**2)

    def start(self, probs: np.ndarray) -> State:
        """The best parameters for these chances, starting from the data's own scale."""
        squares = np.mean(self.table.values**2, axis=0) + 1e-300
        spread = squares + self.priors.means**2
        half = np.full(self.num_columns, 0.5)
        beliefs = [
            self.priors.noise.update(half * self.num_rows, half * self.num_rows * squares, None),
            self.priors.intercept.update(half, half * spread[0], None),
            self.priors.loadings.update(half, half * spread[1], None),
            self.priors.concentration.update(len(probs), harmonic(self.num_rows), None),
        ]
        return self.maximize(probs, beliefs, rounds=3)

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

    def maximize(self, probs: np.ndarray, beliefs: list[Belief], rounds: int = 1) -> State:
        """Update the loadings and then the scales. Features with under half a row are dropped."""
        probs = probs[probs.sum(axis=1) >= 0.5]
        statistics = Statistics.of(self.table, probs)
        for _ in range(rounds):
            precision, shift = self._natural(statistics, beliefs)
            covariance = np.linalg.inv(precision)
            loadings = Loadings((covariance @ shift[..., None])[..., 0], covariance)
            sums = self._sums(statistics, loadings)
            beliefs = [
                prior.update(a, b, last)
                for prior, (a, b), last in zip(self.priors[:4], sums, beliefs, strict=True)
            ]
        counts = statistics.counts[1:]
        bound = self._data_terms(statistics, sums, beliefs, -np.linalg.slogdet(precision)[1].sum())
        bound += beliefs[3].terms(*sums[3]) + log_pattern_prior(counts, self.num_rows)
        return State(probs, bound, loadings, beliefs, expected_log_odds(counts, self.num_rows))

    def factorized(self, state: State) -> tuple[Loadings, float]:
        """The best independent loadings, and their bound without the features' prior."""
        statistics = Statistics.of(self.table, state.probs)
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
            (np.array(size), np.array(harmonic(self.num_rows))),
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
