# SPDX-License-Identifier: Apache-2.0
"""The sampler of any other mixture. It keeps the atoms, and asks the model for every density."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.gibbs.explicit import Explicit
from numpyro_nonparam.engine.gibbs.restaurant import count, pick, reassign, uniforms
from numpyro_nonparam.infer.gibbs.mixture import MixturePart
from numpyro_nonparam.infer.gibbs.model import Evaluation, Layout, Shared, Values, evaluate
from numpyro_nonparam.infer.gibbs.part import Draw, PartState, Phase, fills_slots
from numpyro_nonparam.infer.mixtures.uses import Use
from numpyro_nonparam.infer.tracing import Run, rows_of
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.sticks import log_stick_weights

# The atoms start at zero, and take this many steps towards their rows before any row may move.
_FIRST_STEPS = 20
_SPLIT_MERGE_ROUNDS = 4
# Stands for the log of zero, so that a row that no component covers can still be seated.
_IMPOSSIBLE = -1e20


class Atoms(NamedTuple):
    slots: Array
    reported: Array
    """The last draw's atoms, and below their log weights. Other kernels condition on these."""
    log_weights: Array


class ExplicitPart(MixturePart):
    """A sweep is the atoms, split-merge moves, then the rows, in turn or all at once."""

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        super().prepare(shared, concentration, discount)
        key = jax.random.key(0)
        try:
            shapes = jax.eval_shape(lambda: self.model.draw(key, shared, self.own))
        except (ValueError, TypeError, IndexError) as error:
            self.refuse(f"its `component` fails when there is one component ({error})")
        self.layout = Layout({name: shapes[name].shape for name in self.own})
        self.width = sum(map(math.prod, self.layout.shapes.values()))
        if self.process.family is None and not self._are_alike(shared):
            self.refuse(
                "its components depend on each other or on their order, so they are not "
                "independent draws from one base measure"
            )

    def _are_alike(self, shared: Shared) -> bool:
        """Whether the model gives its components the densities that they have one at a time."""

        def both_ways(atoms: Array, shared: Shared) -> Any:
            stacked = self._stacked(jax.vmap(self.layout.unpack)(atoms))
            together = evaluate(self.structure.call, shared._replace(free=shared.free | stacked))
            return [
                (together.log_density(self.own), self._log_priors(shared, atoms).sum()),
                (self._log_likelihoods(together.run), self._matrix(shared, atoms)),
            ]

        atoms = np.random.default_rng(0).uniform(0.5, 1.5, (self.model_size, self.width))
        pairs = jax.device_get(programs.jit(both_ways, calls=1)(atoms, shared))
        return all(np.allclose(whole, each, 1e-3, 1e-3, True) for whole, each in pairs)

    def start(self) -> PartState:
        slots, reported = (np.zeros((size, self.width)) for size in (self.capacity, self.size))
        return self._start(Atoms(slots, reported, np.zeros(self.size)))

    def _at(self, shared: Shared, atom: Array) -> Evaluation:
        return self.model.evaluate(shared, self.layout.unpack(atom))

    def _stacked(self, values: Values) -> Values:
        """From one component's sites along a leading axis, to the sites of a model that size."""
        return {
            name: jnp.moveaxis(values[name].squeeze(1 + axis), 0, axis)
            for name, axis in self.axes.items()
        }

    def _log_priors(self, shared: Shared, atoms: Array) -> Array:
        return jax.vmap(lambda atom: self._at(shared, atom).log_density(self.own))(atoms)

    def _log_likelihoods(self, run: Run) -> Array:
        terms = jnp.hstack([Use(run.sites[site]).log_likelihoods() for site in self.uses])
        return _possible(terms if self.rows == self.units else terms[:, self.kept])

    def _matrix(self, shared: Shared, atoms: Array) -> Array:
        """Each row's log-likelihood under each atom: ``(K, rows)``."""
        return jax.vmap(lambda atom: self._log_likelihoods(self._at(shared, atom).run)[0])(atoms)

    def _own(self, shared: Shared, atoms: Array, labels: Array) -> Array:
        """Each row's log-likelihood under its own atom."""
        uses = [Use(self.structure.samples[site]) for site in self.uses]
        is_plain = all(u.mixture is self.process and not (u.wrappers or u.grouped) for u in uses)
        if not is_plain or self.process.batch_shape or self.process.family is not None:
            return jnp.take_along_axis(self._matrix(shared, atoms), labels[None], axis=0)[0]

        # Rows that share one distribution can each be scored alone, at a fraction of the work.
        def score(atom: Array, value: Array) -> Array:
            return self._at(shared, atom).run.processes[self.name].component_log_probs(value)[0]

        sites = self.model.evaluate(shared).run.sites
        values = jnp.concatenate([rows_of(sites[site])[0] for site in self.uses])
        values = values if self.rows == self.units else values[self.kept]
        return _possible(jax.vmap(score)(atoms[labels], values))

    def log_prior(self, shared: Shared, evaluation: Evaluation, state: PartState) -> Array:
        atoms = self._log_priors(shared, self._used(state)) * (state.counts > 0)
        return super().log_prior(shared, evaluation, state) + atoms.sum()

    def log_likelihood(self, shared: Shared, state: PartState) -> Array:
        return self._own(shared, self._used(state), state.labels).sum()

    def _used(self, state: PartState) -> Array:
        """
        The atoms, with a cluster's in each empty slot, where a wild one could spoil a gradient.
        """
        slots = state.parameters.slots
        return jnp.where(state.counts[:, None] > 0, slots, slots[state.labels[0]])

    def fresh(self, key: Array, shared: Shared, size: int) -> Array:
        """Draws from the base measure."""

        def draw(key: Array) -> Array:
            return self.layout.pack(self.model.draw(key, shared, self.own))

        return jax.vmap(draw)(jax.random.split(key, size))

    def moves(self, shared: Shared, fresh: Array) -> Explicit:
        # The mean of the logs is not swayed by heavy tails. For a normal this is the sd.
        gaps = jnp.abs(fresh[1:] - fresh[:-1]) + jnp.finfo(fresh.dtype).tiny
        return Explicit(
            lambda atoms: self._log_priors(shared, atoms),
            lambda atoms, labels: self._own(shared, atoms, labels),
            4 / 3 * jnp.exp(jnp.log(gaps).mean(axis=0)),
        )

    def _follow(self, key: Array, shared: Shared, last: Atoms) -> tuple[Array, Array]:
        """Another kernel has moved with the labels summed out, so they must be drawn afresh."""
        logits = self._matrix(shared, last.reported) + last.log_weights[:, None]
        return last.slots.at[: self.size].set(last.reported), pick(logits, uniforms(key, self.rows))

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        keys, capacity = jax.random.split(key, 5 + _SPLIT_MERGE_ROUNDS), self.capacity
        evaluation = self.model.evaluate(shared)
        restaurant, start = evaluation.restaurant(self.name), (state.parameters.slots, state.labels)
        if any(self.structure.parents[site] & shared.given.keys() for site in self.uses):
            followed = self._follow(keys[0], shared, state.parameters)
            start = jax.tree.map(lambda *pair: jnp.where(phase.is_first, *pair), start, followed)
        atoms, labels = start
        size = capacity if self.parallel else self.size
        fresh = self.fresh(keys[1], shared, capacity + size)
        moves = self.moves(shared, fresh)

        def update(index: Array, atoms: Array) -> Array:
            return moves.update_atoms(jax.random.fold_in(keys[2], index), atoms, labels)

        def split_merge(pair: Any, key: Array) -> Any:
            return moves.split_merge(key, restaurant, *pair), None

        atoms = lax.fori_loop(0, jnp.where(phase.is_first, _FIRST_STEPS, 1), update, atoms)
        atoms, labels = lax.scan(split_merge, (atoms, labels), keys[5:])[0]
        if not self.parallel:
            atoms = jnp.where(count(labels, capacity)[:, None] > 0, atoms, fresh[:capacity])
            labels = restaurant.seat(keys[3], labels, self._matrix(shared, atoms))
        counts = count(labels, capacity)
        leading, pool = (
            restaurant.leading(keys[4], counts, size),
            jnp.vstack([atoms, fresh[capacity:]]),
        )
        reported, is_full = pool[leading.sources], fills_slots(counts, self.rows)
        if self.parallel:
            logits = self._matrix(shared, reported) + leading.log_weights[:, None]
            places = pick(logits, uniforms(keys[3], self.rows))
            labels, sources, overflows = reassign(labels, leading, capacity, places)
            atoms, counts, is_full = pool[sources], count(labels, capacity), is_full | overflows

        reported, sticks = reported[: self.size], leading.sticks(self.size).astype(float)
        sites = self._stacked(jax.vmap(lambda atom: self._constrain(shared, atom))(reported))
        density = jnp.where(counts > 0, moves.log_densities(atoms, labels), 0).sum()
        return Draw(
            PartState(labels, counts, Atoms(atoms, reported, log_stick_weights(sticks))),
            sites | {self.sticks: sticks},
            density + self._log_partition(evaluation, counts),
            is_full,
        )

    def _constrain(self, shared: Shared, atom: Array) -> Values:
        sites = self._at(shared, atom).run.sites
        return {name: sites[name]["value"] for name in self.own}


def _possible(log_likelihoods: Array) -> Array:
    return jnp.where(log_likelihoods > _IMPOSSIBLE, log_likelihoods, _IMPOSSIBLE)
