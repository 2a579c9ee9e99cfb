# SPDX-License-Identifier: Apache-2.0
"""The samplers of a chain."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.allocations.chain import Chain, Concentrations
from numpyro_nonparam.engine.gibbs.precision import exactly
from numpyro_nonparam.engine.gibbs.restaurant import count
from numpyro_nonparam.engine.regimes.franchise import Franchise, Tables, if_held
from numpyro_nonparam.engine.regimes.search import QUICK, fit_chain
from numpyro_nonparam.engine.regimes.sweep import Layout, sweep
from numpyro_nonparam.engine.regimes.trials import guess_labels
from numpyro_nonparam.families.student_t import HeavyTails
from numpyro_nonparam.infer.gibbs.explicit import ExplicitPart
from numpyro_nonparam.infer.gibbs.mixture import MixturePart
from numpyro_nonparam.infer.gibbs.model import Evaluation, Shared, Values
from numpyro_nonparam.infer.gibbs.part import Draw, Options, Part, PartState, Phase, Summarized
from numpyro_nonparam.infer.regimes.sampled import condense, regimes_from_draws
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large

# Free atoms start at zero, and take this many steps towards their steps before any label may move.
_FIRST_STEPS = 20


def chain_part(structure: Structure, name: str, options: Options) -> Part:
    """Conjugate draws where the statistics are fixed, but for a Student-t's precisions."""
    sites = ChainSites(structure, name)
    sites.refuse_empty()
    if sites.obstacle() is None:
        family, x = sites.family, sites.steps.x
        if family.is_linear(x) or (isinstance(family, HeavyTails) and family.compiles(x)):
            return ConjugatePart(sites, options)
    return FreePart(sites, options)


class ChainPart(MixturePart):
    """A sweep draws the leading weights, their rows and their atoms, and then the whole path."""

    counted = "num_regimes"

    def __init__(self, chain: ChainSites, options: Options) -> None:
        self.chain = chain
        super().__init__(chain.structure, chain.name, options, None)
        self.latents.append(chain.rows)
        self.sites.add(chain.rows)
        # A gap has a label too, since the chain passes through it.
        self.rows, self.kept = self.units, np.arange(self.units)

    def _refuse_other_models(self) -> None:
        # The rows read the weights, and ChainSites has seen that nothing else does.
        self.latents.remove(self.sticks)
        super()._refuse_other_models()
        self.latents.insert(0, self.sticks)

    def _concentrations(self, shared: Shared) -> Concentrations:
        own = self.model.evaluate(shared).run.processes[self.name].concentrations
        return Concentrations(*(jnp.asarray(value, float) for value in own))

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        typical = programs.jit(self._concentrations, calls=1)(shared)
        self.typical = Concentrations(*map(float, typical))
        super().prepare(shared, concentration, discount)

    def _start(self, parameters: Any) -> PartState:
        state = super()._start(parameters)
        draws = np.minimum(state.counts, 1)
        return state._replace(
            parameters=(Tables(draws, draws.sum(dtype=np.int32), np.int32(0)), parameters)
        )

    def _franchise(self, concentrations: Concentrations) -> Franchise:
        return Franchise(concentrations, self.chain.starts, self.capacity)

    def _log_chain(self, evaluation: Evaluation, state: PartState) -> Array:
        franchise = self._franchise(evaluation.run.processes[self.name].concentrations)
        return franchise.log_prob(state.labels, state.parameters[0])

    @abstractmethod
    def _sweep(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Any:
        """The labels and tables, the other parameters, the sites, and the log density."""

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        parents = frozenset().union(*(self.structure.parents[site] for site in self.sites))
        if others := parents & shared.given.keys():
            self.refuse(f"it depends on {min(others)!r}, which another kernel samples")
        (labels, tables), parameters, sites, density = self._sweep(key, shared, state, phase)
        counts = count(labels, self.capacity)
        # With few slots to spare, the states in use would often not all be among the leading ones.
        is_full = ((counts == 0).sum() < 3) & np.bool_(self.capacity < self.rows + 3)
        return Draw(PartState(labels, counts, (tables, parameters)), sites, density, is_full)

    def summarize(self, reported: Structure, samples: Values, labels: Array) -> Summarized:
        arrays = condense(reported, self.name, samples)
        return Summarized(regimes_from_draws(reported, self.name, arrays), lambda: arrays)


class ConjugatePart(ChainPart):
    """Its own state is the hyperparameters, and each step's precision under Student-t noise."""

    def __init__(self, chain: ChainSites, options: Options) -> None:
        super().__init__(chain, options)
        self.latents += chain.hyper.values()
        self.sites |= set(self.latents)

    def _quick_fit(self, concentration: float, discount: float) -> tuple[np.ndarray, int]:
        steps, rng = self.chain.steps, np.random.default_rng(0)
        state = fit_chain(rng, steps, Chain(self.typical), QUICK).state
        shape = state.statistics.shape[1], len(steps)
        refuse_large(f"The statistics of {self.name!r}", shape, 24, "Use StickVI.")
        self.hyper = state.hyper
        return np.unique(state.smoothed.probs.argmax(axis=0), return_inverse=True)[1], state.size

    def start(self) -> PartState:
        is_heavy = isinstance(self.chain.family, HeavyTails)
        return self._start((self.hyper, np.ones(self.rows) if is_heavy else None))

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        return self._log_chain(evaluation, state)

    def _sweep(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Any:
        steps, own = self.chain.steps, self._concentrations(shared)
        layout = Layout(self.capacity, self.size, tuple(np.flatnonzero(steps.starts).tolist()))
        data = exactly((steps.family, steps.x, steps.kept, steps.log_bases.sum()))
        path, parameters, values, evidence = sweep(
            key, layout, data, own, (state.labels, state.parameters[0]), state.parameters[1]
        )
        sites = dict(zip((self.sticks, self.chain.rows, self.chain.atoms), values, strict=True))
        sites |= {site: parameters[0][key] for key, site in self.chain.hyper.items()}
        return path, parameters, sites, evidence


class FreePart(ChainPart, ExplicitPart):
    """It keeps the atoms, slice samples them, and asks the model for every density."""

    def _quick_fit(self, concentration: float, discount: float) -> tuple[np.ndarray, int]:
        labels = guess_labels(np.random.default_rng(0), *self.chain.sketch(), self.typical)[1]
        found, labels = np.unique(labels, return_inverse=True)
        return labels, len(found)

    def start(self) -> PartState:
        return self._start(np.zeros((self.capacity, self.width)))

    def _used(self, state: PartState) -> Array:
        atoms = state.parameters[1]
        return jnp.where(state.counts[:, None] > 0, atoms, atoms[state.labels[0]])

    def _own(self, shared: Shared, atoms: Array, labels: Array) -> Array:
        return jnp.take_along_axis(self._matrix(shared, atoms), labels[None], axis=0)[0]

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        atoms = self._log_priors(shared, self._used(state)) * (state.counts > 0)
        return self._log_chain(evaluation, state) + atoms.sum()

    def _sweep(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Any:
        keys, (tables, atoms) = jax.random.split(key, 4), state.parameters
        fresh = self.fresh(keys[0], shared, 2 * self.capacity)
        moves = self.moves(shared, fresh[self.capacity :])
        franchise = self._franchise(self._concentrations(shared))

        def update(index: Array, atoms: Array) -> Array:
            return moves.update_atoms(jax.random.fold_in(keys[1], index), atoms, state.labels)

        atoms = lax.fori_loop(0, jnp.where(phase.is_first, _FIRST_STEPS, 1), update, atoms)
        leading = franchise.restaurant.leading(keys[2], tables.draws, self.capacity)
        drawn = jnp.vstack([atoms, fresh[: self.capacity]])[leading.sources]
        terms, old = self._matrix(shared, drawn), (state.labels, tables)
        path, own, evidence = franchise.relabel(keys[3], leading, terms, old, self.size)
        sites = dict(zip((self.sticks, self.chain.rows), own, strict=True))
        values = jax.vmap(lambda atom: self._constrain(shared, atom))(drawn[: self.size])
        return path, if_held(leading, tables, drawn, atoms), sites | self._stacked(values), evidence
