# SPDX-License-Identifier: Apache-2.0
"""The block for all that has no closed form: gradient steps on normal factors, with moves."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.engine.gradient.slot_start import Guess, fit_slots, fit_unsplit
from numpyro_nonparam.engine.mixtures.search import MOST_COMPONENTS
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.gradient import relaxed_sites
from numpyro_nonparam.infer.gradient.bound import Bound
from numpyro_nonparam.infer.gradient.joint import Joint
from numpyro_nonparam.infer.gradient.mixture_terms import ProcessTerms, Terms
from numpyro_nonparam.infer.gradient.sampled_rows import draw_vectors
from numpyro_nonparam.infer.gradient.written_terms import LabelTerms, SummedTerms
from numpyro_nonparam.infer.regimes.terms import ChainTerms
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, masks
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.processes.hmm import HDPHMM
from numpyro_nonparam.processes.messages import Capacities


def _masked_normal(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """Values with no density in the model have none in the guide, whose entropy would diverge."""
    fn = factors.normal(fitted, prior, process)
    for mask, _ in masks(prior):
        fn = fn.mask(mask)
    return fn


class GradientBlock(Block):
    """
    :param solved: the sample sites that closed-form blocks account for.
    :param obstacles: for each other process, why it has no closed form.
    """

    def __init__(self, structure: Structure, solved: set[str], obstacles: dict[str, str]) -> None:
        self.structure, self.solved, self.obstacles = structure, solved, obstacles
        self.sites = structure.samples.keys() - solved
        self.mixtures: list[Terms] = [
            (ChainTerms if isinstance(structure.run.processes[name], HDPHMM) else ProcessTerms)(
                structure, name
            )
            for name in obstacles
        ]
        for name, site in structure.samples.items():
            if name in structure.shapes and getattr(site["fn"].support, "is_discrete", True):
                self.mixtures.append(LabelTerms(structure, name))
            elif SummedTerms.matches(structure, name):
                self.mixtures.append(SummedTerms(structure, name))
        sites = [site for mixture in self.mixtures for site in mixture.sites]
        if shared := {site for site in sites if sites.count(site) > 1}:
            raise ValueError(f"{min(shared)!r} depends on two labels, which is not supported.")
        self.joint = Joint(structure, solved, self.mixtures)
        self.factors = dict.fromkeys(self.joint.latents, Factor(factors.normal, axis=1))
        self.factors |= dict.fromkeys(self.joint.partly_observed, Factor(_masked_normal, axis=1))
        self.factors |= dict.fromkeys(self.joint.relaxed, Factor(relaxed_sites.factor, axis=1))
        for mixture in self.mixtures:
            self.factors |= mixture.factors()
        reasons = [f"{name!r} has no closed form, as {why}" for name, why in obstacles.items()]
        self.method = "gradient steps" + (f" ({'; '.join(reasons)})" if reasons else "")

    def fit(self, settings: Settings) -> BlockFit:
        if self.structure.call.is_batch:
            self._refuse_local_latents()
        if settings.may_grow:
            relaxed_sites.refuse_cold(self.structure, self.joint.relaxed)
        rng, joint = settings.rng, self.joint
        runs = [self.structure.data_run(mixture.sites) for mixture in self.mixtures]
        guesses = [self._guess(rng, *pair) for pair in zip(self.mixtures, runs, strict=True)]
        if not any(self.structure.has_latent_data(mixture.sites) for mixture in self.mixtures):
            return self._fit(settings, guesses, {})
        # Rows that are latent values, or depend on them, are not in place until the rest of the
        # model is roughly fitted. So that comes first, with one broad component for each mixture.
        point = fit_unsplit(
            partial(Bound, joint),
            joint.initial_point(rng),
            guesses,
            [m.size for m in self.mixtures],
        )
        run = joint.run(point[0])[0]
        guesses = [
            self._guess(rng, mixture, run)._replace(is_fixed=False) for mixture in self.mixtures
        ]
        return self._fit(settings, guesses, {}, joint.unpack(point))

    def _fit(
        self, settings: Settings, guesses: list[Guess], sizes: dict[str, int], rough: Any = None
    ) -> BlockFit:
        def crowded(guesses: list[Guess]) -> dict[str, int]:
            # Each size compiles afresh, so there is room for every cluster to split.
            return {
                mixture.name: roomy_size(2 * guess.size)
                for mixture, guess in zip(self.mixtures, guesses, strict=True)
                if settings.may_grow
                and mixture.truncation is None
                and mixture.size <= guess.size < MOST_COMPONENTS
            }

        if grown := crowded(guesses):
            return self._resized(sizes | grown)._fit(settings, guesses, sizes | grown, rough)
        joint, slots = self.joint, [self.joint.slot_coordinates(m) for m in self.mixtures]
        point = joint.initial_point(settings.rng, rough)
        search, state = fit_slots(
            settings.rng, partial(Bound, joint), point, guesses, slots, settings.stopping
        )
        found = [
            guess._replace(labels=labels.shares.argmax(axis=0))
            for guess, labels in zip(guesses, state.evaluation.labels, strict=True)
        ]
        if crowded(found):
            return self._fit(settings, found, sizes, rough)

        starts, params = joint.unpack(state.point)
        for i, (mixture, guess) in enumerate(zip(self.mixtures, guesses, strict=True)):
            listed = search.clusters(state, i)
            starts |= mixture.starts(state.evaluation.labels[i], guess.weights, listed)
            # With no slot left to try a split in, the Gaussian guess is the only second opinion.
            if listed.all() and (mixture.truncation is None or guess.size != mixture.size):
                needed = guess.size if guess.size > mixture.size else None
                report_full(mixture.name, mixture.truncation, mixture.size, needed)
        return BlockFit(starts, search.progress, sizes, params)

    def _guess(self, rng: np.random.Generator, mixture: Terms, run: Run) -> Guess:
        table, weights = (np.asarray(array, float) for array in mixture.rows(run))
        shape, advice = (mixture.size, len(table)), "Use a family, or fewer rows."
        refuse_large(f"The responsibilities of {mixture.name!r}", shape, 8, advice)
        guess = mixture.guess(rng, table, weights)
        largest = table[guess.labels == np.bincount(guess.labels).argmax()]
        dtype = jnp.result_type(float)
        spread, reach = largest.std(axis=0), np.abs(largest).max(axis=0)
        too_narrow = (spread > 1e-12 * reach) & (spread < 30 * np.spacing(reach.astype(dtype)))
        if too_narrow.any() and mixture.family is None:
            raise ValueError(
                f"The clusters of {mixture.name!r} are too narrow, for how far they lie from zero, "
                f"to compute with in {dtype}. Centre the data, or call `numpyro.enable_x64()`."
            )
        return guess

    def _resized(self, sizes: dict[str, int]) -> "GradientBlock":
        model, args, kwargs, _ = self.structure.call
        structure = Structure(Capacities(model, sizes), args, kwargs)
        return GradientBlock(structure, self.solved, self.obstacles)

    def _refuse_local_latents(self) -> None:
        sites = self.structure.run.sites
        for name in self.joint.latents:
            for frame in sites[name]["cond_indep_stack"]:
                if sites[frame.name]["args"][0] != frame.size:
                    raise ValueError(
                        f"{name!r} has a value for each row, so the guide needs all the rows. Pass "
                        "them, and select the minibatch in the model with `numpyro.subsample`."
                    )

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        joint = self.joint
        return {
            own.name: own.summary(joint, fitted, draw_vectors(joint, own, fitted, params))
            for own in self.mixtures
        }
