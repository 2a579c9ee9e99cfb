# SPDX-License-Identifier: Apache-2.0
"""What every search shares: its stopping rule, its record, its batches and its verdict."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

LISTING_ODDS = np.log(100)
"""The log odds by which a small component must beat merging, to be reported."""


class Stopping(NamedTuple):
    """
    :param tolerance: the gain in the bound, per row and step, that counts as no gain.
    :param max_steps: the most passes and accepted moves.
    :param report: called with the bound and the number of components after each of those.
    """

    tolerance: float = 1e-6
    max_steps: int = 5000
    report: Callable[[float, int], None] | None = None


class Progress:
    """The bound after each step of a search, and whether the search ended by converging."""

    def __init__(self, stopping: Stopping) -> None:
        self.stopping = stopping
        self.bounds: list[float] = []
        self.converged = False

    def record(self, bound: float, size: int) -> None:
        self.bounds.append(bound)
        if self.stopping.report:
            self.stopping.report(bound, size)

    @property
    def exhausted(self) -> bool:
        return len(self.bounds) >= self.stopping.max_steps


def listed_clusters(
    counts: np.ndarray, merge_gain: Callable[[int, list[int]], float]
) -> np.ndarray:
    """
    Which components to report. A Dirichlet process always expects a few stray rows to be on their
    own, so one of under five rows must beat merging by odds of 100 to 1. Yet it goes unlisted only
    if a listed one would take each of its rows at better odds than those.

    :param merge_gain: the change in the bound from a component's best merge with one of some hosts.
    """
    listed, order = counts >= 5, np.argsort(-counts, kind="stable")
    listed[order[0]] = True
    held = order[counts[order] >= 0.5].tolist()
    for k in [k for k in held if not listed[k]]:
        listed[k] = merge_gain(k, [j for j in held if j != k]) < -LISTING_ODDS
    for k in [k for k in held if not listed[k]]:
        listed[k] = merge_gain(k, np.flatnonzero(listed).tolist()) < -LISTING_ODDS * counts[k]
    return listed


def compatible(moves: Iterable[Any], room: int) -> list[Any]:
    """Greedily, the moves that share none of their ``parents`` and whose ``growth`` fits."""
    taken: set[int] = set()
    chosen = []
    for move in moves:
        if taken.isdisjoint(move.parents) and move.growth <= room:
            taken.update(move.parents)
            room -= max(move.growth, 0)
            chosen.append(move)
    return chosen
