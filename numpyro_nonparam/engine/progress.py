# SPDX-License-Identifier: Apache-2.0
"""What every search shares: its stopping rule, its record, and how it batches moves."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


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
