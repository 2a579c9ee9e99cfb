# SPDX-License-Identifier: Apache-2.0
"""A chain's sites in a model, and its steps."""

from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.engine.regimes.ascent import Steps
from numpyro_nonparam.infer.mixtures.block import is_plain
from numpyro_nonparam.infer.mixtures.observed import uses_with_data
from numpyro_nonparam.infer.mixtures.uses import Use
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.batches import stacked
from numpyro_nonparam.ops.series import Series, name_among, split_times
from numpyro_nonparam.processes.chain import Reading


class ChainSites:
    """
    Reading them refuses every model in which the labels are not just this chain's.

    :ivar hyper: the sites of the family's learned hyperparameters, by key.
    """

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name, self.uses = structure, name, structure.uses[name]
        self.process = structure.run.processes[name]
        self.sticks, self.rows, self.atoms = (
            f"{name}/{key}" for key in ("sticks", "rows", "atoms")
        )
        keys = {} if self.process.family is None else self.process.family.initial_hyper()
        self.hyper = {key: f"{name}/{key}" for key in keys}
        self._refuse_other_models()

    def refuse(self, reason: str) -> None:
        raise ValueError(f"{reason}, so the chain {self.name!r} cannot be fitted this way.")

    def _refuse_other_models(self) -> None:
        structure = self.structure
        if not self.uses:
            self.refuse("No site has the process as its distribution")
        for name in self.uses:
            site = structure.samples[name]
            if name in structure.streamed:
                self.refuse(f"{name!r} is read in batches, and steps are needed all at once")
            if {frame.name for frame in site["cond_indep_stack"]} & structure.run.subsampled:
                self.refuse(f"{name!r} is subsampled, which would put distant steps side by side")
            if site["scale"] is not None or Use(site).wrappers:
                self.refuse(f"{name!r} is scaled, censored or transformed (NUTS allows for that)")
        for name in self.sticks, self.rows:
            if not is_plain(structure, name):
                self.refuse(f"{name!r} is conditioned, masked or scaled (NUTS allows for that)")
            if others := structure.readers(name) - {self.rows}:
                self.refuse(f"{min(others)!r} depends on {name!r} (NUTS allows for that)")

    def obstacle(self) -> str | None:
        """Why the components have no closed form, if they have none."""
        structure = self.structure
        if self.process.family is None:
            return "its component is not a conjugate family"
        latents = {self.atoms, *self.hyper.values()}
        for site in sorted(latents):
            if not is_plain(structure, site):
                return f"{site!r} is conditioned, masked, scaled or reparameterised"
            if others := structure.readers(site) - latents - set(self.uses):
                return f"{min(others)!r} depends on {site!r}"
        for site in [*sorted(latents), *self.uses]:
            if foreign := structure.parents[site] - latents:
                return f"{site!r} depends on the latent {min(foreign)!r}"
        return None

    @cached_property
    def chains(self) -> list[Use]:
        """The sites that observe the chain, with concrete data."""
        return uses_with_data(self.structure, self.name)

    def read(self, uses: list[Use]) -> Reading:
        """The steps of all the sites, end to end, in NumPy."""
        readings = [use.mixture.read(use.site["value"], _concrete) for use in uses]
        if len({reading.covariates is None for reading in readings}) > 1:
            self.refuse("Some sites have covariates and others have none")
        fields = zip(*readings, strict=True)
        return Reading(*(None if parts[0] is None else stacked(list(parts)) for parts in fields))

    @cached_property
    def reading(self) -> Reading:
        return self.read(self.chains)

    @property
    def starts(self) -> np.ndarray:
        return self.reading.positions == 0

    def sketch(self) -> tuple[np.ndarray, Any, np.ndarray, np.ndarray]:
        """The steps and any covariates as tables, the steps that are scored, and the starts."""
        _, values, covariates, scored, _ = self.reading
        has_any = covariates is not None and covariates.size
        covariates = 1.0 * covariates.reshape(len(values), -1) if has_any else None
        return 1.0 * values.reshape(len(values), -1), covariates, scored, self.starts

    def refuse_empty(self) -> None:
        if not self.reading.scored.any():
            raise ValueError(f"Every step of {self.name!r} is a gap, so there is nothing to fit.")

    @cached_property
    def family(self) -> Any:
        """In NumPy. It is the model's own only if there is no :meth:`obstacle`."""
        family = self.structure.constant(lambda run: run.processes[self.name].family)
        return jax.tree.map(lambda array: np.asarray(array, float), family)

    @cached_property
    def steps(self) -> Steps:
        _, values, covariates, scored, _ = self.reading
        covariates = None if covariates is None else np.asarray(covariates, float)
        x = self.family.encode(np.asarray(values, float), covariates)
        return Steps(self.family, x, scored, self.starts)

    @property
    def is_several(self) -> bool:
        """Whether the model is written for several sequences, even if it has one just now."""
        chain = Use(self.structure.samples[self.uses[0]]).mixture
        return len(self.uses) > 1 or chain.lengths is not None or len(chain.batch_shape) > 1

    @cached_property
    def sequences(self) -> list[Series]:
        """Each has the index of the pandas object, among the model's arguments, that it matches."""
        table, values, *_ = self.reading
        tables, call = np.split(1.0 * table, np.flatnonzero(self.starts)[1:]), self.structure.call
        given = [*call.args, *call.kwargs.values()]
        groups = [own if isinstance(own, list | tuple) else [own] for own in given] + [given]
        lengths, times = list(map(len, tables)), [None] * len(tables)
        for group in groups:
            dated = [own for own in group[: 2 * len(tables) + 8] if hasattr(own, "iloc")]
            if list(map(len, dated)) == lengths:
                times = [split_times(own)[1] for own in dated]
                break
        columns, flat = getattr(self.process.family, "columns", None), values.ndim == 1
        name = name_among(given, np.asarray(values, float)) if flat else None
        return [Series(own, columns, at, flat, name) for own, at in zip(tables, times, strict=True)]


def _concrete(array: Any) -> np.ndarray:
    array = np.asarray(array)
    return array.astype(float) if array.dtype.kind == "f" and array.dtype != float else array
