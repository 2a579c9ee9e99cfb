# SPDX-License-Identifier: Apache-2.0
"""The sampler of a conjugate mixture whose atoms are integrated out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, natural_at, of_leading
from numpyro_nonparam.engine.gibbs.missing import MissingCells
from numpyro_nonparam.engine.gibbs.precision import in_float64
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count, reassign
from numpyro_nonparam.engine.gibbs.schedule import merge_greedily, sequential_sweep
from numpyro_nonparam.families.base import Family
from numpyro_nonparam.families.grouped import GroupSums
from numpyro_nonparam.infer.gibbs.mixture import ClosedForm, MixturePart
from numpyro_nonparam.infer.gibbs.model import Shared
from numpyro_nonparam.infer.gibbs.part import Draw, Options, PartState, Phase, fills_slots
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large


class CollapsedPart(MixturePart):
    """A sweep moves the partition, then the hyperparameters, then draws the leading atoms."""

    closed: ClosedForm

    def __init__(
        self, structure: Structure, name: str, options: Options, closed: ClosedForm | None
    ) -> None:
        super().__init__(structure, name, options, closed)
        self.latents += self.closed.hyper.values()
        self.sites |= set(self.latents)

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        super().prepare(shared, concentration, discount)
        refuse_large(f"The rows of {self.name!r}", self.closed.rows.x.shape, 8, "Use StickVI.")
        rows = self.closed.rows
        self.missing = None if rows.is_linear else MissingCells(rows.family, rows.x)
        self._sweep = in_float64(self.sweep)

    def start(self) -> PartState:
        return self._start((self.hyper, self.missing and self.missing.start(self.labels)))

    def data(self) -> tuple[Family, Array, Callable[[Array], Array]]:
        """
        The family and the rows as JAX arrays, in the float type in force, and their statistics.
        """
        rows = self.closed.rows
        x = scipy.sparse.csr_array(rows.x).toarray() if scipy.sparse.issparse(rows.x) else rows.x
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        family = jax.tree.map(lambda leaf: jnp.asarray(np.array(leaf)), self.closed.family)
        features = family.features
        if isinstance(rows.family, GroupSums):
            x, features = x[rows.family.positions + 1 :], jnp.asarray
        elif self.missing:
            x, features = self.missing.extended, partial(self.missing.features, family)
        # The barrier stops the compiler from computing with the data as constants.
        return family, lax.optimization_barrier(jnp.asarray(np.array(x))), features

    def sweep(
        self, key: Array, restaurant: Restaurant, labels: Array, parameters: Any, is_early: Array
    ) -> Any:
        (hyper, fills), (family, x, features), missing = parameters, self.data(), self.missing
        moves = Collapsed(family, missing.fill(x, fills) if missing else x, features, self.capacity)
        keys, reassigns = jax.random.split(key, 6), self.parallel or missing is not None
        if not self.parallel:
            labels = sequential_sweep(keys[0], moves, self.usual, restaurant, hyper, labels)
            statistics = moves.statistics(labels)
        else:
            labels, statistics = moves.split_merge(keys[0], restaurant, hyper, labels)
            if self.options.start is not None:
                merge = partial(merge_greedily, moves, restaurant, hyper)
                labels, statistics = lax.cond(
                    is_early, merge, lambda *same: same, labels, statistics
                )
        hyper = moves.update_hyper(keys[1], hyper, statistics)
        counts = count(labels, self.capacity)
        evidence = moves.log_evidence(hyper, statistics) + self.closed.rows.log_base
        leading = restaurant.leading(keys[3], counts, self.capacity if reassigns else self.size)
        statistics, is_full = of_leading(statistics, leading), fills_slots(counts, self.rows)
        atoms = moves.draw_atoms(keys[4], hyper, statistics)
        if reassigns:
            natural = natural_at(family, hyper, statistics, atoms)
            places = moves.choose(keys[5], leading, natural)
            if missing:
                own, drawn = missing.draw(keys[2], family, x, natural, leading.log_weights)
                places = places.at[missing.rows].set(own)
                may_move = jnp.isin(labels[missing.rows], leading.sources)
            labels, _, overflows = reassign(labels, leading, self.capacity, places)
            is_full |= overflows
            if missing:
                fills = jnp.where((may_move & ~overflows)[:, None], drawn, fills)
        reported = leading.sticks(self.size), atoms[: self.size]
        return labels, (hyper, fills), reported, (counts, evidence), is_full

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        evaluation = self.model.evaluate(shared)
        labels, parameters, reported, (counts, evidence), is_full = self._sweep(
            key, evaluation.restaurant(self.name), state.labels, state.parameters, phase.is_early
        )
        sites = {site: parameters[0][key] for key, site in self.closed.hyper.items()}
        sites[self.sticks], sites[self.closed.atoms] = reported
        state = PartState(labels, count(labels, self.capacity), parameters)
        return Draw(state, sites, evidence + self._log_partition(evaluation, counts), is_full)
