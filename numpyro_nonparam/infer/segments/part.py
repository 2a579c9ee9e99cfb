# SPDX-License-Identifier: Apache-2.0
"""The sampler of a change-point process: its changes with the atoms summed out, then the atoms."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.engine.progress import Progress, Stopping
from numpyro_nonparam.engine.segments.search import resample
from numpyro_nonparam.infer.gibbs.model import Evaluation, Shared, Values
from numpyro_nonparam.infer.gibbs.part import Draw, Options, Part, PartState, Phase, Summarized
from numpyro_nonparam.infer.segments.coupled import Coupled
from numpyro_nonparam.infer.segments.reading import Reading, split
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array, take
from numpyro_nonparam.posterior.segments import SegmentSummary
from numpyro_nonparam.processes.segment_sites import Held

# A step is offered this many times as often as a first fit has a change there, and so are this
# many others in each sweep.
_EAGERNESS, _STRAYS = 30, 24
_VARIANTS = 32


class SegmentPart(Part):
    """
    The programme runs on the host, in float64. If the series depends on no other latent site and
    is short, it runs once, and the draws are independent.
    """

    counted = "num_segments"

    def __init__(self, structure: Structure, name: str, options: Options) -> None:
        super().__init__(structure, name, options)
        self.reading = reading = Reading(structure, name)
        self.sites, self.latents = reading.sites, list(reading.own)
        self.model_size = self.size = self.capacity = self.process.batch_shape[0]

    def prior_parameters(self, evaluation: Evaluation) -> tuple[Array, Array]:
        return 1.0, 0.0

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        reading, coupled = self.reading, Coupled(self.reading)
        if not reading.parents:
            self.solution = reading.solve(reading.constant({}))
        elif coupled.obstacle():
            self.solution = reading.solve(reading.at(shared), is_rough=True)
        else:
            moments, _, solutions = coupled.fit(np.random.default_rng(0), Progress(Stopping()))
            self.suggested = {site: loc for site, (loc, _) in moments.items()}
            self.solution = solutions[0]
        self.offers = np.minimum(_EAGERNESS * self.solution.change_probs + _STRAYS / self.size, 1)

    def start(self) -> PartState:
        counts = np.zeros(self.size, np.int32)
        counts[np.r_[0, self.solution.segmentations.best]] = 1
        atoms = np.zeros(self.structure.shapes[self.reading.atoms].shape)
        return PartState(counts.cumsum(dtype=np.int32) - 1, counts, atoms)

    def _sites(self, state: PartState) -> Values:
        changes = jnp.asarray(state.counts, float).at[0].set(0)
        return dict(zip(self.reading.own, (changes, state.parameters), strict=True))

    def _log_density(self, shared: Shared, state: PartState, sites: Any) -> Array:
        evaluation = self.model.evaluate(shared._replace(given=shared.given | self._sites(state)))
        return evaluation._replace(log_jacobians={}).log_density(sites)

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        return self._log_density(shared, state, self.reading.own)

    def log_likelihood(self, shared: Shared, state: PartState) -> Array:
        return self._log_density(shared, state, self.reading.uses)

    def _draw(self, rebuild: Any, seed: Any, counts: Any, values: Any) -> Any:
        """The flags of the steps that start segments, and the posterior in force at each step."""
        solution, reading, inputs = self.solution, self.reading, rebuild(values)
        rng = np.random.default_rng(np.asarray(seed))
        steps = reading.steps(inputs) if reading.parents else solution.steps
        if solution.is_complete and not reading.parents:
            changes = np.sort(solution.segmentations.draw(rng, 1)[1])[1:]
        else:
            changes = resample(rng, steps, inputs.hazard, np.flatnonzero(counts)[1:], self.offers)
        flags = np.bincount(np.r_[0, changes], minlength=self.size).astype(np.int32)
        posteriors = steps.posteriors(steps.statistics(changes))
        return flags, jax.tree.map(lambda leaf: _halves(leaf)[:, flags.cumsum() - 1], posteriors)

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        run = self.model.evaluate(shared).run
        process, (seed_key, atom_key) = run.processes[self.name], jax.random.split(key)
        values, rebuild = split(self.reading.inputs(run))
        shapes = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((2, self.size, *np.shape(leaf)), np.float32),
            process.base_measure,
        )
        counts, halves = jax.pure_callback(
            partial(self._draw, rebuild),
            (jax.ShapeDtypeStruct((self.size,), np.int32), shapes),
            jax.random.bits(seed_key, (4,), np.uint32),
            state.counts,
            values,
            vmap_method="sequential",
        )
        posteriors = jax.tree.map(lambda pair: pair.sum(axis=0, dtype=float), halves)
        atoms = Held(process.family.atoms(posteriors), counts).sample(atom_key)
        state = PartState(counts.cumsum(dtype=np.int32) - 1, counts, atoms)
        log_density = self._log_density(shared, state, sorted(self.sites))
        return Draw(state, self._sites(state), log_density, np.False_)

    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        reading = self.reading
        if not reading.parents:
            return Summarized(reading.summary(reading.constant({}), [], self.solution), dict)
        sampled = sorted(reading.parents & samples.keys())
        flat = {site: np.concatenate(samples[site]) for site in [*sampled, reading.changes]}
        changes = flat.pop(reading.changes)
        chosen = np.linspace(0, len(changes) - 1, _VARIANTS).astype(int)
        arrays = {
            "centre": {site: draws.mean(axis=0) for site, draws in flat.items()},
            "draws": take(flat, chosen),
        }
        summary = _summary(reading, arrays)
        summary.change_probs = changes.mean(axis=0, dtype=float)
        summary.num_segments_probs = np.bincount(1 + (changes > 0).sum(axis=1)) / len(changes)
        return Summarized(summary, lambda: arrays)


def _halves(array: np.ndarray) -> np.ndarray:
    """Two float32 arrays with this sum. A callback's thread cannot see a scoped ``enable_x64``."""
    rounded = array.astype(np.float32)
    return np.stack([rounded, array - rounded], dtype=np.float32, casting="same_kind")


def _summary(reading: Reading, arrays: dict[str, Any]) -> SegmentSummary:
    if not reading.parents:
        return reading.summary(reading.constant({}), [])
    draws = [Shared({}, take(arrays["draws"], i)) for i in range(_VARIANTS)]
    return reading.summary(reading.at(Shared({}, arrays["centre"])), draws)


def segments_from_draws(structure: Structure, name: str, arrays: dict[str, Any]) -> SegmentSummary:
    """Segment any series, with the other latent sites at the mean of their draws."""
    return _summary(Reading(structure, name), arrays)
