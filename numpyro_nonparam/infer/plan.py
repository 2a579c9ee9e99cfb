# SPDX-License-Identifier: Apache-2.0
"""Dividing a model into blocks, and fitting and summarising them together."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_nonparam.infer.block import Block, Mode, Settings
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.features.sites import FeatureSites, vector_sites
from numpyro_nonparam.infer.gradient.block import GradientBlock
from numpyro_nonparam.infer.kinds import kind_of
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.batches import is_mapped, lazily, refuse_batches
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.processes import DPMixture
from numpyro_nonparam.processes.ibp import Buffet

_REFUSALS: dict[Mode, str] = {
    "batches": "needs all its rows in memory, so it cannot read `Batches`",
    "processes": (
        "cannot be spread over the processes of `jax.distributed` (to fit this process's rows as "
        "if they were all, use `numpyro_nonparam.alone()`)"
    ),
    "checkpoint": "cannot be resumed, so leave out `checkpoint`",
    "update": "cannot be continued with new rows, so fit all the rows again",
}


class Fit(NamedTuple):
    starts: dict[str, np.ndarray]
    params: dict[str, Any]
    sizes: dict[str, int]
    losses: np.ndarray
    converged: bool
    memory: dict[str, Any] = {}


class Plan:
    """Each process with a valid closed form is a block. All the rest is one block more."""

    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, streams: bool = True
    ) -> None:
        """:param streams: whether to read large arrays in pieces, if the model allows that."""
        given = [*args, *kwargs.values()]
        if not streams:
            refuse_batches(*given)
        lazy = list(map(lazily, given)) if streams else given
        if any(own is not other for own, other in zip(given, lazy, strict=True)):
            named = dict(zip(kwargs, lazy[len(args) :], strict=True))
            try:
                self._divide(Structure(model, tuple(lazy[: len(args)]), named))
                return
            except (AttributeError, TypeError, ValueError) as error:
                # The model computes with its large arrays, or its fit needs them whole.
                for array in filter(is_mapped, given):
                    reason = f"This model cannot read it in pieces: {error}"
                    refuse_large("The mapped array, loaded,", array.shape, 8, reason)
        self._divide(Structure(model, args, kwargs))

    def _divide(self, structure: Structure) -> None:
        self.structure = structure
        _refuse_unfittable(structure)
        self.blocks: list[Block] = []
        processes, obstacles = structure.run.processes, {}
        self.features = feature_sites(structure)
        # Features come first, because their blocks take in the mixtures that are tied to them.
        others = [name for name, process in processes.items() if not isinstance(process, Buffet)]
        for name in [features.name for features in self.features] + others:
            if any({f"{name}/sticks", f"{name}/changes"} & block.sites for block in self.blocks):
                continue
            block = kind_of(structure, name).block(structure, name)
            if obstacle := block.obstacle():
                obstacles[name] = obstacle
            else:
                self.blocks.append(block)
        solved = {site for block in self.blocks for site in block.sites}
        if structure.shapes.keys() - solved:
            self.blocks.append(GradientBlock(structure, solved, obstacles))
        self.factors: dict[str, Factor] = {}
        for block in self.blocks:
            self.factors |= block.factors
        self.require("batches", [b for b in self.blocks if b.sites & structure.streamed])

    def require(self, mode: Mode, blocks: list[Block] | None = None) -> None:
        """Refuse a mode that any of the blocks lacks."""
        for block in self.blocks if blocks is None else blocks:
            if mode not in block.modes:
                site = next(iter(block.factors), min(block.sites))
                raise ValueError(f"The fit of {site!r} ({block.method}) {_REFUSALS[mode]}.")

    def fit(self, settings: Settings) -> Fit:
        if not settings.may_grow:
            distributed.refuse_shares("Stock SVI")
        # The blocks are independent, so their bounds add. A finished block keeps its last value.
        fits = [
            block.fit(settings._replace(checkpoint=settings.checkpoint.within(min(block.sites))))
            for block in self.blocks
        ]
        steps = max(len(fit.progress.bounds) for fit in fits)
        bounds = [
            np.pad(f.progress.bounds, (0, steps - len(f.progress.bounds)), "edge") for f in fits
        ]
        return Fit(
            {site: start for fit in fits for site, start in fit.starts.items()},
            {name: value for fit in fits for name, value in fit.params.items()},
            {name: size for fit in fits for name, size in fit.sizes.items()},
            -np.sum(bounds, axis=0),
            all(fit.progress.converged for fit in fits) and not self.structure.call.is_batch,
            {name: kept for fit in fits for name, kept in fit.memory.items()},
        )

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        fitted = jax.tree.map(lambda array: np.asarray(array, float), fitted)
        return {k: v for block in self.blocks for k, v in block.summaries(fitted, params).items()}


def feature_sites(structure: Structure) -> list[FeatureSites]:
    """The sites of each IBP that has a feature vector for each row."""
    return [
        FeatureSites(structure, name)
        for name, process in structure.run.processes.items()
        if isinstance(process, Buffet) and vector_sites(structure, name)
    ]


def seeded(rng_key: Any) -> np.random.Generator:
    """A NumPy generator that a JAX key determines."""
    if isinstance(rng_key, jax.core.Tracer):
        return np.random.default_rng(0)
    return np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))


def _refuse_unfittable(structure: Structure) -> None:
    if not any(site["is_observed"] for site in structure.samples.values()):
        raise ValueError(
            "The model observes nothing with these arguments, so there is nothing to fit. Pass the "
            "data. To simulate from a fit, use the guide that was fitted."
        )
    if not structure.shapes:
        raise ValueError("The model has no latent sites, so there is nothing to fit.")
    for name, uses in structure.uses.items():
        if not uses and isinstance(structure.run.processes[name], DPMixture):
            raise ValueError(
                f"No site has {name!r} as its distribution, so its rows cannot be found. Use "
                "`numpyro.sample(name, mix, obs=y)`, transforming the data and not the mixture."
            )
