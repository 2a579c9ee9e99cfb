# SPDX-License-Identifier: Apache-2.0
"""Reading a change-point process out of a model, at any values of the other latent sites."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.ops.provenance import eval_provenance

from numpyro_nonparam.engine.segments.search import Solution, solve
from numpyro_nonparam.engine.segments.steps import Steps, Track
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.infer.gibbs.model import Shared, evaluate
from numpyro_nonparam.infer.mixtures.block import is_plain
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, peel, rows_of, unwrap
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.series import Series, name_among, split_times
from numpyro_nonparam.posterior.segments import SegmentSummary


class Inputs(NamedTuple):
    """All that the posterior over a process's changes and atoms depends on."""

    family: Family
    hyper: Hyper
    hazard: Array
    tracks: list[Track]


def split(tree: Any) -> tuple[list[Array], Callable[[Any], Any]]:
    """
    A tree's traced leaves, and a function that rebuilds it in NumPy from their values. Data that
    are constant thus keep their float64.
    """
    leaves, layout = jax.tree.flatten(tree)
    traced = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    constants = [None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]

    def rebuild(values: Any) -> Any:
        rest = iter(values)
        arrays = [np.asarray(next(rest) if leaf is None else leaf) for leaf in constants]
        return jax.tree.unflatten(
            layout, [a if a.dtype == bool else a.astype(float, copy=False) for a in arrays]
        )

    return traced, rebuild


def on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, compiled, with its results in NumPy."""
    rebuilds = []

    @programs.jit
    def traced(*args: Any) -> list[Array]:
        leaves, rebuild = split(function(*args))
        rebuilds.append(rebuild)
        return leaves

    def call(*args: Any) -> Any:
        values = traced(*args)
        return rebuilds[-1](values)

    return call


class Reading:
    """
    :ivar own: the process's changes and atoms.
    :ivar uses: the sites that have it as their distribution.
    :ivar hyper: the site of each of the family's learned hyperparameters.
    :ivar parents: the other latent and ``param`` sites that all those depend on.
    """

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name, self.process = structure, name, structure.run.processes[name]
        self.own = self.changes, self.atoms = f"{name}/changes", f"{name}/atoms"
        self.uses = structure.uses[name]
        self.hyper = {key: f"{name}/{key}" for key in self.process.hyper}
        self.sites = {*self.own, *self.uses}
        self._refuse_bent()
        self.parents = set().union(*(structure.parents[site] for site in self.sites)) - {*self.own}

    def _refuse_bent(self) -> None:
        structure, faults = self.structure, []
        if not self.uses:
            faults.append("no site has it as its distribution")
        for site in self.own:
            if not is_plain(structure, site):
                faults.append(f"{site!r} is conditioned, masked or scaled")
            elif others := structure.readers(site) - self.sites:
                faults.append(f"{min(others)!r} depends on {site!r}")
        for site in self.uses:
            message = structure.samples[site]
            if peel(message["fn"])[0]:
                faults.append(f"{site!r} is censored or transformed; transform the data instead")
            elif np.shape(message["value"]) != self.process.shape() or (
                message["fn"].shape() != self.process.shape()
            ):
                faults.append(f"{site!r} is not one series of shape {self.process.shape()}")
            elif {frame.name for frame in message["cond_indep_stack"]} & structure.run.subsampled:
                faults.append(f"{site!r} is subsampled, which would cut its segments apart")
        if not faults and (own := self._own_reader()):
            faults.append(f"the values, covariates or weights of a series depend on {own!r}")
        if faults:
            raise ValueError(f"The changes of {self.name!r} cannot be summed out: {faults[0]}.")

    def _own_reader(self) -> str | None:
        """The process's own site, if any, that its inputs depend on."""

        def traced(**values: Any) -> Any:
            run = evaluate(self.structure.call, Shared({}, values)).run
            return split(self.inputs(run).tracks)[0]

        if not split(self.inputs(self.structure.run).tracks)[0]:
            return None
        found = set().union(*eval_provenance(traced, **self.structure.shapes))
        return min(found.intersection(self.own), default=None)

    def inputs(self, run: Run) -> Inputs:
        process, tracks = run.processes[self.name], []
        for site in self.uses:
            series, (values, weights) = unwrap(run.sites[site]["fn"]), rows_of(run.sites[site])
            tracks.append(Track(values, series.covariates, series.kept, weights, series.season))
        return Inputs(process.family, process.hyper, process.hazard, tracks)

    @cached_property
    def is_constant(self) -> bool:
        """Whether the inputs depend on no latent site but the family's hyperparameters."""
        return self.parents <= {*self.hyper.values()} and all(
            is_plain(self.structure, site) for site in self.hyper.values()
        )

    def constant(self, hyper: Hyper) -> Inputs:
        inputs = self.structure.constant(lambda run: self.inputs(run)._replace(hyper={}))
        return split(inputs._replace(hyper=hyper))[1]([])

    @cached_property
    def at(self) -> Callable[[Shared], Inputs]:
        """The inputs at some values of the other sites."""
        return on_host(lambda shared: self.inputs(evaluate(self.structure.call, shared).run))

    def steps(self, inputs: Inputs) -> Steps:
        return Steps.of(inputs.family, inputs.hyper, self.process.design, inputs.tracks)

    def solve(self, inputs: Inputs, is_rough: bool = False) -> Solution:
        return solve(self.steps(inputs), inputs.hazard, self.process.tolerance, is_rough)

    def summary(
        self, inputs: Inputs, draws: list[Shared], known: Solution | None = None
    ) -> SegmentSummary:
        """
        :param inputs: at the centre of the other sites' posterior, and ``draws`` some of those.
        :param known: the solution for ``inputs``, if there is one already.
        """
        track, call = inputs.tracks[0], self.structure.call
        length, arguments = len(track.values), [*call.args, *call.kwargs.values()]
        dated = (
            split_times(argument)[1]
            for argument in arguments
            if hasattr(argument, "iloc") and len(argument) == length
        )
        times = next((own for own in dated if own is not None), None)
        columns, flat = inputs.family.columns, track.values.ndim == 1
        name = name_among(arguments, track.values) if flat else None
        return SegmentSummary(
            Series(track.values.reshape(length, -1), columns, times, flat, name),
            self.process.design,
            track,
            lambda: known or self.solve(inputs),
            lambda: [self.steps(self.at(shared)) for shared in draws],
        )
