# SPDX-License-Identifier: Apache-2.0
r"""
The sampler's steps on a chain's labels, in the Chinese restaurant franchise.

Between sweeps the weights and the rows are integrated out, given the labels and the numbers of
tables. A sweep draws the first components of the untruncated weights, in size-biased order, and the
rows among them. If every label lies among those components, the whole path is redrawn from its
posterior within them; and otherwise it stays. That is an exact Gibbs step, which truncates nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from numpyro_nonparam.allocations.chain import Concentrations
from numpyro_nonparam.distributions.transition_rows import pack_rows
from numpyro_nonparam.engine.gibbs.restaurant import Leading, Restaurant, count, uniforms
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.markov import forward, sample_backward
from numpyro_nonparam.ops.special import log_rising_factorial


class Tables(NamedTuple):
    draws: Array
    """How often each slot was drawn from the shared weights, by a table or to start a sequence."""
    shared: Array
    """How many tables drew from the shared weights; and ``sticky``, how many stayed instead."""
    sticky: Array


class Franchise(NamedTuple):
    """:param starts: flags the first step of each sequence."""

    concentrations: Concentrations
    starts: np.ndarray
    capacity: int

    @property
    def restaurant(self) -> Restaurant:
        return Restaurant(jnp.asarray(self.concentrations.concentration, float), jnp.zeros(()))

    def moves(self, labels: Array) -> Array:
        later = np.flatnonzero(~self.starts)
        pairs = labels[later - 1] * self.capacity + labels[later]
        return count(pairs, self.capacity**2).reshape(self.capacity, -1)

    def log_prob(self, labels: Array, tables: Tables) -> Array:
        """The terms of the log probability of labels and tables that hold the concentrations."""
        own, leaving = self.concentrations, count(labels[:-1][~self.starts[1:]], self.capacity)
        stickiness = jnp.where(tables.sticky > 0, own.stickiness, 1.0)
        seats = tables.shared * jnp.log(own.row_concentration) + tables.sticky * jnp.log(stickiness)
        totals = log_rising_factorial(1.0 * own.total, 1.0 * leaving).sum()
        return self.restaurant.log_prob(tables.draws) + seats - totals

    def draw_rows(self, key: Array, labels: Array, leading: Leading) -> Array:
        """The log rows of the leading components, with a last column for all the others."""
        moves, own = self.moves(labels), self.concentrations
        moves = moves.at[leading.sources].get(mode="fill", fill_value=0)
        among = moves.at[:, leading.sources].get(mode="fill", fill_value=0)
        moves = jnp.column_stack([among, moves.sum(axis=1) - among.sum(axis=1)])
        weights = jnp.exp(jnp.append(leading.log_weights, leading.log_rest))
        return jax.nn.log_softmax(log_gamma_draws(key, own.rows(weights)[:-1] + moves))

    def draw_path(
        self, key: Array, leading: Leading, log_rows: Array, log_likelihoods: Array
    ) -> tuple[Array, Tables, Array]:
        """
        Labels among the leading components, their tables, and the log evidence of the steps.

        :param log_likelihoods: ``(capacity, steps)``.
        """
        keys, weights = jax.random.split(key), jnp.exp(leading.log_weights)
        transitions = jnp.exp(log_rows[:, :-1])
        filtered, evidence = forward(log_likelihoods.T, weights, transitions, self.starts)
        labels = sample_backward(keys[0], filtered, transitions, self.starts)
        return labels, self._draw_tables(keys[1], labels, weights), evidence.sum()

    def relabel(
        self, key: Array, leading: Leading, log_likelihoods: Array, old: Any, size: int
    ) -> tuple[Any, tuple[Array, Array], Array]:
        """
        :param old: the labels and tables, which are returned anew if the path could be drawn.
        :return: also the sticks and the rows of a model with ``size`` states, and the steps' log
            evidence given the parameters.
        """
        keys = jax.random.split(key)
        log_rows = self.draw_rows(keys[0], old[0], leading)
        *new, evidence = self.draw_path(keys[1], leading, log_rows, log_likelihoods)
        sites = leading.sticks(size).astype(float), _reported_rows(log_rows, size)
        return if_held(leading, old[1], tuple(new), old), sites, evidence

    def _draw_tables(self, key: Array, labels: Array, weights: Array) -> Tables:
        """The i-th move of a kind opens a table with chance a / (a + i), as in any restaurant."""
        size, own, total = self.capacity, self.concentrations, int(np.sum(~self.starts))
        moves = self.moves(labels).ravel()
        ends = jnp.cumsum(moves)
        kinds = jnp.searchsorted(ends, np.arange(total), "right")
        earlier, (source, target) = np.arange(total) - (ends - moves)[kinds], divmod(kinds, size)
        shared = own.row_concentration * weights[target] + 1e-30
        pull = shared + own.stickiness * (source == target)
        seat = uniforms(key, total) * (pull + earlier)
        is_shared = seat <= shared
        draws = count(labels[self.starts], size).at[target].add(1 * is_shared)
        totals = (flags.sum(dtype=np.int32) for flags in (is_shared, ~is_shared & (seat <= pull)))
        return Tables(draws, *totals)


def if_held(leading: Leading, tables: Tables, new: Any, old: Any) -> Any:
    """``new`` if every state in use is among the leading components, and otherwise ``old``."""
    held = tables.draws.at[leading.sources].get(mode="fill", fill_value=0).sum()
    return jax.tree.map(
        lambda a, b: jnp.where(held == tables.draws.sum(), a, b).astype(b.dtype), new, old
    )


def _reported_rows(log_rows: Array, size: int) -> Array:
    """The site of a model with ``size`` states, of which the last takes all that is left."""
    rest = logsumexp(log_rows[:size, size - 1 :], axis=1)
    return pack_rows(jnp.column_stack([log_rows[:size, : size - 1], rest]))
