# SPDX-License-Identifier: Apache-2.0
"""What a posterior needs from the inference that made it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Draws(NamedTuple):
    """Arrays by group and site, with the names and labels of their axes after chain and draw."""

    groups: dict[str, dict[str, np.ndarray]]
    dims: dict[str, list[str]]
    coords: dict[str, Any]


class Source(ABC):
    """A fit, apart from any rows."""

    methods: ClassVar[dict[str, type["Source"]]] = {}
    method: ClassVar[str]
    """Its name in a file."""
    title: ClassVar[str]
    model: Callable[..., Any]
    guide: Any = None
    params: dict[str, Any] | None = None

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            Source.methods[cls.method] = cls

    @abstractmethod
    def summaries(self, arguments: Arguments) -> dict[str, Any]:
        """The summary of each process on these rows."""

    @abstractmethod
    def draws(
        self, arguments: Arguments, summaries: dict[str, Any], rng_key: Any, num_samples: int
    ) -> Draws:
        """Draws of the sites, and the log-likelihood of each of these rows under each."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """A plain tree that holds the fit and none of its rows."""

    @classmethod
    @abstractmethod
    def restore(cls, state: dict[str, Any], model: Callable[..., Any]) -> Self:
        """The inverse of :meth:`state`."""
