# SPDX-License-Identifier: Apache-2.0
"""The block for a change-point process, and for the latent sites that are tied to it."""

from functools import partial
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.engine.progress import Progress
from numpyro_nonparam.engine.segments.design import parts_of
from numpyro_nonparam.engine.segments.search import Solution, solve, tuned
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.gibbs.model import Shared
from numpyro_nonparam.infer.segments.coupled import Coupled
from numpyro_nonparam.infer.segments.factors import atoms_factor, changes_factor, tables
from numpyro_nonparam.infer.segments.reading import Reading, split
from numpyro_nonparam.infer.structure import Structure

_VARIANTS = 16


class SegmentBlock(Block):
    """A model that it cannot fit is refused, because gradients cannot move a change."""

    def __init__(self, structure: Structure, name: str) -> None:
        self.reading = reading = Reading(structure, name)
        self.coupled = coupled = Coupled(reading)
        if obstacle := coupled.obstacle():
            raise ValueError(f"{name!r} has no variational fit, as {obstacle}. Use CRPGibbs.")
        self.sites, self.factors = coupled.sites, {}
        self.is_alone = reading.is_constant and coupled.rest == {*reading.hyper.values()}
        self.method = "dynamic programme"
        for own in coupled.readings:
            self.factors[own.changes] = Factor(partial(changes_factor, *own.process.batch_shape))
            self.factors[own.atoms] = Factor(partial(atoms_factor, _units_move(own)), own.name)
        self.latents = [site for site in coupled.free if site in structure.samples]
        if self.is_alone:
            self.factors |= dict.fromkeys(self.latents, Factor(factors.point))
        else:
            self.factors |= dict.fromkeys(self.latents, Factor(_fixed_width, axis=1))
            self.method += ", in turn with quasi-Newton steps on the sites that are tied to it"
        self._solved: Solution | None = None

    def fit(self, settings: Settings) -> BlockFit:
        reading, progress = self.reading, Progress(settings.stopping)
        params: dict[str, Any] = {}
        if self.is_alone:
            inputs = reading.constant(reading.process.family.initial_hyper())
            steps = tuned(reading.steps(inputs), inputs.hazard)
            self._solved = solved = solve(steps, inputs.hazard, reading.process.tolerance)
            bound = solved.log_evidence + float(steps.family.log_hyperprior(steps.hyper))
            progress.record(bound, len(solved.segmentations.best) + 1)
            starts = {site: steps.hyper[key] for key, site in reading.hyper.items()}
            solutions = [solved]
        else:
            starts, params, solutions = self.coupled.fit(settings.rng, progress)
        for own, solution in zip(self.coupled.readings, solutions, strict=True):
            starts |= zip(own.own, tables(settings.rng, solution, _units_move(own)), strict=True)
        progress.converged = True
        return BlockFit(starts, progress, {}, params)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        reading, solved = self.reading, self._solved
        if self.is_alone:
            hyper = {key: fitted[site].start for key, site in reading.hyper.items()}
            if solved and not all(np.array_equal(hyper[k], solved.steps.hyper[k]) for k in hyper):
                solved = None
            return {reading.name: reading.summary(reading.constant(hyper), [], solved)}
        moments = {site: factors.normal_parameters(fitted[site]) for site in self.latents}
        given = {site: params[site] for site in self.coupled.free if site not in moments}
        rng, centre = np.random.default_rng(0), {site: loc for site, (loc, _) in moments.items()}
        noise = {site: _even_noise(rng, np.shape(loc)) for site, loc in centre.items()}
        draws = [
            Shared({s: loc + scale * noise[s][i] for s, (loc, scale) in moments.items()}, given)
            for i in range(_VARIANTS)
        ]
        return {
            own.name: own.summary(own.at(Shared(centre, given)), draws)
            for own in self.coupled.readings
        }


def _fixed_width(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """
    A normal that SVI may move but not narrow. Its width allows for the segments' parameters, which
    SVI would treat as known.
    """
    step = fitted.step * np.array([1, 0]).reshape(2, *(1,) * (fitted.step.ndim - 1))
    return factors.normal(Fitted(fitted.start, step), prior, process)


def _units_move(reading: Reading) -> bool:
    units = [part.units for part, _ in parts_of(reading.process.family) if part.is_real]
    return bool(split(units)[0])


def _even_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """A few normal draws, with exactly the right mean and variance."""
    noise = rng.normal(size=(_VARIANTS, *shape))
    return (noise - noise.mean(axis=0)) / noise.std(axis=0)
