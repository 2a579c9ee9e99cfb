# SPDX-License-Identifier: Apache-2.0
"""What the summaries of all processes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

INTERVAL = 0.9
"""The posterior probability of the central intervals in a summary's table."""


class Estimate(NamedTuple):
    """A value for each component, and the ends of its interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_draws(cls, draws: np.ndarray) -> "Estimate":
        low, high = np.quantile(draws, [(1 - INTERVAL) / 2, (1 + INTERVAL) / 2], axis=0)
        return cls(np.mean(draws, axis=0), low, high)


Table = dict[str, Estimate | Sequence[Any] | np.ndarray]


class Summary(ABC):
    """The components of one process that are in use, and what they say about some rows."""

    noun: str
    """What one component is called, such as ``"cluster"``."""
    stored: tuple[str, ...]
    """
    The attributes that need no rows, which a saved posterior keeps. Each is a number, an array, or
    a dict of arrays.
    """

    @abstractmethod
    def table(self) -> Table:
        """The columns of a short table with a row for each component, in the user's units."""
