# SPDX-License-Identifier: Apache-2.0
"""A block: a part of a model that can be fitted without regard to the rest."""

import warnings
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpyro.util import find_stack_level

from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.progress import Progress, Stopping
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.truncation import TruncationWarning

Mode = Literal["batches", "processes", "checkpoint", "update"]


class Settings(NamedTuple):
    """
    :param may_grow: whether uncapped processes may take more components than the model gives them.
    :param devices: the local devices to share passes among. ``None`` is all of them.
    :param checkpoint: where the block saves its steps, and finds those of an interrupted fit.
    :param earlier: the starts of a fit to earlier rows, by site, if this fit continues it.
    :param memory: that fit's :attr:`BlockFit.memory`, unless it was saved and loaded.
    """

    rng: np.random.Generator
    stopping: Stopping
    may_grow: bool
    devices: Devices | None = None
    checkpoint: Checkpoint = Checkpoint()
    earlier: dict[str, np.ndarray] | None = None
    memory: dict[str, Any] = {}


class BlockFit(NamedTuple):
    starts: dict[str, np.ndarray]
    """The start of each factor, by site."""
    progress: Progress
    sizes: dict[str, int]
    """The number of components of each process that grew."""
    params: dict[str, Any] = {}
    """Values for the model's own ``param`` sites."""
    memory: dict[str, Any] = {}
    """What helps an update but is never saved, by process."""


class Block(ABC):
    sites: set[str]
    """The sample sites, latent or observed, whose densities this block accounts for."""
    factors: dict[str, Factor]
    """The guide's factor at each of its latent sites."""
    method: str
    """How the block is fitted, and why, for :meth:`AutoStickGuide.explain`."""
    modes: frozenset[Mode] = frozenset()
    """
    What it can do beyond one fit to rows in memory: read :class:`Batches`, add up the rows of
    several processes, use ``Settings.checkpoint``, and continue ``Settings.earlier``. The rest is
    refused before the fit begins.
    """

    def obstacle(self) -> str | None:
        """Why this block would fit some other model than the user's, if it would."""
        return None

    @abstractmethod
    def fit(self, settings: Settings) -> BlockFit:
        """Fit the block from scratch."""

    @abstractmethod
    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        """The summary of each of its processes on the data that the block was read with."""


def roomy_size(needed: int) -> int:
    """A number of components that leaves some spare."""
    return 10 * (needed * 5 // 4 // 10 + 1)


def report_full(name: str, truncation: int | None, size: int, needed: int | None) -> None:
    """
    Say that a process wants more than its ``size`` components: a warning if the user set that cap,
    and otherwise an error.

    :param needed: how many it wants, if known.
    """
    if truncation is None:
        raise ValueError(
            f"The data need more components than the {size} that {name!r} has by default, and SVI "
            f"cannot change shapes. Pass truncation={roomy_size(needed or 2 * size)}, or use "
            "StickVI, which finds the size itself."
        )
    warnings.warn(
        f"The cap of {size} components on {name!r} binds: the data have more than that, "
        "so some are fused. Raise `truncation`, or leave it out.",
        TruncationWarning,
        stacklevel=find_stack_level(),
    )
