# SPDX-License-Identifier: Apache-2.0
"""What the summaries of all processes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

INTERVAL = 0.9
"""The posterior probability of the central intervals in a summary's table."""
ENDS = (1 - INTERVAL) / 2, (1 + INTERVAL) / 2


class Estimate(NamedTuple):
    """A value for each component, and the ends of its interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_draws(cls, draws: np.ndarray) -> "Estimate":
        return cls(np.mean(draws, axis=0), *central(draws))


def central(draws: np.ndarray, prob: float = INTERVAL) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the interval that holds the middle ``prob`` of the draws."""
    if not 0 < prob < 1:
        raise ValueError(f"`prob` must lie strictly between 0 and 1; got {prob}.")
    low, high = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    return low, high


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

    @classmethod
    def restored(cls, attributes: dict[str, Any], table: Table) -> Self:
        """A summary of no rows, from its :attr:`stored` attributes."""
        summary = cls.__new__(cls)
        vars(summary).update(
            attributes, table=lambda: table, stored=tuple(attributes), _is_restored=True
        )
        return summary

    def __getattr__(self, name: str) -> Any:
        if "_is_restored" in vars(self) and not name.startswith(("__", "_repr_", "_ipython_")):
            raise AttributeError(
                f"A loaded posterior holds no rows, so its summary has only {list(self.stored)}. "
                "For the rest, give it some: `post.on(y)`."
            )
        return object.__getattribute__(self, name)
