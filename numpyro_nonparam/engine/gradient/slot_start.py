# SPDX-License-Identifier: Apache-2.0
"""Starting a search with no closed form, and carrying it from a sample to all the rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.gradient.slots import (
    FLOOR,
    Labels,
    Mixture,
    Objective,
    SlotSearch,
    State,
    arrange,
)
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.mixtures.search import fit_mixture
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.families import Gaussian

# Moves are sought on about this many rows of a mixture; the fit then converges on all of them.
_SEARCH_ROWS = 3000

MakeObjective = Callable[[list[np.ndarray | None], list[np.ndarray]], Objective]
"""The objective on each mixture's chosen rows (``None`` for all), given their weights."""


class Guess(NamedTuple):
    """A mixture's rows in standard units, ``(C, rows)``, with their weights and first labels."""

    points: np.ndarray
    weights: np.ndarray
    labels: np.ndarray
    by_position: bool = False
    """Whether the slots must be in order of the first coordinate, as a gate needs."""
    is_fixed: bool = True
    """Whether the rows are data. Latent rows cannot be left out of a search."""

    def take(self, index: np.ndarray) -> "Guess":
        return self._replace(
            points=self.points[:, index], weights=self.weights[index], labels=self.labels[index]
        )

    @property
    def size(self) -> int:
        return len(np.unique(self.labels))


def gaussian_guess(rng: np.random.Generator, table: np.ndarray, weights: np.ndarray) -> Guess:
    """Label rows by a Gaussian mixture, which is quick and is seldom many moves from right."""
    table = np.where(np.isnan(table).all(axis=0), 0, table)
    family = Gaussian.from_data(table, covariance="full" if table.shape[1] <= 20 else "diagonal")
    rows = Rows(family, family.encode(table), weights)
    counted = rows.take(np.flatnonzero(weights))
    state = fit_mixture(rng, counted, Sticks.fixed(1.0), Stopping(1e-3)).state
    return Guess(family.coordinates(rows.x), weights, rows.labels(state.natural, state.log_weights))


def fit_slots(
    rng: np.random.Generator,
    make_objective: MakeObjective,
    point: np.ndarray,
    guesses: list[Guess],
    slots: list[np.ndarray],
    stopping: Stopping,
) -> tuple[SlotSearch, State]:
    """
    Fit any number of mixtures, and whatever else the objective holds.

    :param slots: for each mixture, the coordinates that seem to belong to each of its slots.
    """
    indices = [_search_rows(rng, guess.labels) if guess.is_fixed else None for guess in guesses]
    samples = [
        guess if index is None else guess.take(index)
        for guess, index in zip(guesses, indices, strict=True)
    ]
    objective = make_objective(indices, [sample.weights for sample in samples])
    labels = [_spread_evenly(len(s), len(g.labels)) for s, g in zip(slots, samples, strict=True)]
    for own in slots:
        point[:, own] = point[:, own[:1]]
    swappable = [
        s if _are_interchangeable(rng, objective, point, labels, s) else None for s in slots
    ]

    def mixtures(guesses: list[Guess]) -> list[Mixture]:
        return [
            Mixture(g.points, g.weights, s, g.by_position or s is None)
            for g, s in zip(guesses, swappable, strict=True)
        ]

    sampled = any(index is not None for index in indices)
    search = SlotSearch(objective, mixtures(samples), Stopping(1e-4) if sampled else stopping)
    for i, (mixture, sample) in enumerate(zip(search.mixtures, samples, strict=True)):
        point, labels[i] = arrange(mixture, point, labels[i], _columns(sample, len(slots[i])))
    state = search.refit(point, labels)
    if state.bound < FLOOR / 1e6:
        raise ValueError(
            "The model's log density or its gradient is not finite. Check that the data lie in "
            "the support of the likelihood, and that every scale is positive."
        )
    state = search.run(state)
    if not sampled:
        return search, state

    objective = make_objective([None] * len(guesses), [guess.weights for guess in guesses])
    labels = [
        old._replace(shares=np.outer(old.shares.mean(axis=1), np.ones(len(guess.labels))))
        for old, guess in zip(state.evaluation.labels, guesses, strict=True)
    ]
    search = SlotSearch(objective, mixtures(guesses), stopping)
    labels = objective(state.point, labels, False).labels
    return search, search.run(search.settle(state.point, labels, False), births_only=True)


def fit_unsplit(
    make_objective: MakeObjective, point: np.ndarray, guesses: list[Guess], sizes: list[int]
) -> np.ndarray:
    """The point that is best when each mixture has all its rows in its first slot."""
    objective = make_objective([None] * len(guesses), [guess.weights for guess in guesses])
    labels = [
        Labels(
            np.outer(np.arange(size) == 0, np.ones_like(guess.weights)),
            np.arange(size) == 0,
            0 * guess.weights,
        )
        for guess, size in zip(guesses, sizes, strict=True)
    ]
    return SlotSearch(objective, [], Stopping()).settle(point, labels, True).point


def _search_rows(rng: np.random.Generator, labels: np.ndarray) -> np.ndarray | None:
    """A sample of the rows that keeps some of even the smallest clusters; ``None`` for all."""
    if len(labels) <= 2 * _SEARCH_ROWS:
        return None
    chances = np.maximum(_SEARCH_ROWS / len(labels), 30 / np.bincount(labels)[labels])
    return np.flatnonzero(rng.random(len(labels)) < chances)


def _spread_evenly(slots: int, rows: int) -> Labels:
    return Labels(np.full((slots, rows), 1 / slots), np.ones(slots, bool), np.zeros(rows))


def _columns(guess: Guess, slots: int) -> list[tuple[int, np.ndarray]]:
    """Hard responsibilities for at most ``slots`` clusters; the smallest join their nearest."""
    clusters = [guess.labels == label for label in np.unique(guess.labels)]
    while len(clusters) > slots:
        clusters.sort(key=np.sum, reverse=True)
        centres = np.array([guess.points[:, rows].mean(axis=1) for rows in clusters])
        clusters[((centres[:-1] - centres[-1]) ** 2).sum(axis=1).argmin()] |= clusters[-1]
        clusters.pop()
    return [(0, rows.astype(float)) for rows in clusters]


def _are_interchangeable(
    rng: np.random.Generator,
    objective: Objective,
    point: np.ndarray,
    even: list[Labels],
    slots: np.ndarray,
) -> bool:
    """Whether, with the rows spread evenly, rotating the slots just rotates their gradients."""
    point, rotated = point.copy(), np.roll(slots, 1, axis=0)
    point[0, slots] += 0.3 * rng.normal(size=slots.shape)
    before = objective(point, even, True).gradient[:, rotated]
    point[:, slots] = point[:, rotated]
    after = objective(point, even, True).gradient[:, slots]
    return slots.size > 0 and np.allclose(after, before, 1e-3, 1e-5 * np.abs(before).max())
