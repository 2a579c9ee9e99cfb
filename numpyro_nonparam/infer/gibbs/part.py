# SPDX-License-Identifier: Apache-2.0
"""A part: the sampler of one process, given the sites that belong to none."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.infer.block import roomy_size
from numpyro_nonparam.infer.gibbs.model import Evaluation, OneComponent, Shared, Values
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array


class Options(NamedTuple):
    """The arguments of :class:`CRPGibbs`, and what a run has taught it."""

    parallel: bool | None
    start: Any
    capacity: int | None
    sizes: dict[str, int]
    """The least number of components to report for each uncapped process."""
    may_grow: bool = True


class PartState(NamedTuple):
    labels: Array
    counts: Array
    """The number of rows in each slot."""
    parameters: Any


class Phase(NamedTuple):
    is_first: Array
    is_early: Array
    """Whether this sweep is in the first three quarters of the warm-up."""


class Draw(NamedTuple):
    state: PartState
    sites: Values
    """The process's latent sites, at the reported size."""
    log_density: Array
    is_full: Array
    """Whether the slots ran out."""


class Summarized(NamedTuple):
    training: Any
    """The summary of the rows that were sampled."""
    condense: Callable[[], dict[str, Any]]
    """Gives nested dicts of arrays that can summarise any rows, and hold no training rows."""


class Part(ABC):
    """
    :ivar sites: the sample sites whose densities the part accounts for.
    :ivar latents: those of them that it samples.
    :ivar unreported: those of these that the draws leave out, because they grow with the rows.
    :ivar suggested: unconstrained starting values for shared sites, from a quick fit.
    :ivar model_size: how many components the model has.
    :ivar size: how many its draws report.
    :ivar capacity: how many it has room for.
    :ivar usual: how many most draws should fit in.
    """

    counted = "num_clusters"
    sites: set[str]
    latents: list[str]
    unreported: tuple[str, ...] = ()
    suggested: Values = {}
    model_size: int
    size: int
    capacity: int

    def __init__(self, structure: Structure, name: str, options: Options) -> None:
        self.structure, self.name, self.options = structure, name, options
        self.process, self.sticks = structure.run.processes[name], f"{name}/sticks"
        self.model = OneComponent(structure)

    def refuse(self, reason: str) -> None:
        raise ValueError(f"CRPGibbs cannot sample {self.name!r}: {reason}.")

    def _set_sizes(self, found: int, expected: float, spread: float, least: int) -> None:
        """
        :param found: the number of components that a quick fit found.
        :param expected: the prior's mean number, and ``spread`` its standard deviation.
        :param least: the number that the chain starts with.
        """
        options, size, needed = self.options, self.model_size, max(found, math.ceil(expected))
        if self.process.truncation is None and options.may_grow:
            size = size if needed < size else roomy_size(needed + 2 * math.isqrt(needed))
            size = max(size, options.sizes.get(self.name, 0))
        spread = max(spread, math.sqrt(needed))
        room = options.capacity or 1.25 * needed + 5 * spread + 4
        self.size, self.capacity = size, 4 * math.ceil(max(room, size, least + 1) / 4)
        self.usual = min(2 * math.ceil(needed / 2 + spread + 1), self.capacity)

    @abstractmethod
    def prior_parameters(self, evaluation: Evaluation) -> tuple[Array, Array]:
        """The concentration and the discount."""

    @abstractmethod
    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        """Choose the sizes and the start, and refuse what is invalid, given starting values."""

    @abstractmethod
    def start(self) -> PartState:
        """The first state, in NumPy."""

    def own_start(self, rng: np.random.Generator) -> PartState:
        """A first state for one chain, with the shapes of :meth:`start`."""
        return self.start()

    @abstractmethod
    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        """The terms of the state's log prior that depend on the shared sites."""

    def log_likelihood(self, shared: Shared, state: PartState) -> Array:
        """The terms of the rows' log-likelihood that depend on the shared sites."""
        return 0.0

    @abstractmethod
    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        """One sweep."""

    def extras(self) -> dict[str, Any]:
        """The shapes of what its draws hold besides the model's sites."""
        return {}

    @abstractmethod
    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        """
        :param reported: the training data's structure, at the reported size.
        :param samples: the draws, by chain, as are the ``labels`` if they were kept.
        """


def fills_slots(counts: Array, rows: int) -> Array:
    """Whether every slot is in use, though the rows could make more clusters."""
    return (counts > 0).all() & np.bool_(len(counts) < rows)
