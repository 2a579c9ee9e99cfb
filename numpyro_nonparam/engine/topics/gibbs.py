# SPDX-License-Identifier: Apache-2.0
"""
The Chinese restaurant franchise, sampled by direct assignment. It should run in float64.

An *item* is what carries a label: a token or a row. Components lie in a fixed number of slots.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from numpyro_nonparam.allocations.topics import group_sticks
from numpyro_nonparam.engine.gibbs.restaurant import Leading, count, uniforms
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws


class TokenItems:
    """:param values: each token's word."""

    def __init__(self, family: Any, hyper: Hyper, values: Array) -> None:
        self.values, self.size, self.smoothing = values, family.size, family.smoothing(hyper)

    def sums(self, labels: Array, capacity: int) -> Array:
        return jnp.zeros((self.size, capacity)).at[self.values, labels].add(1)

    def add(self, sums: Array, value: Array, change: Array) -> Array:
        return lax.dynamic_update_index_in_dim(sums, sums[value] + change, value, 0)

    def chances(self, sums: Array, value: Array, own: Array, sizes: Array) -> Array:
        """Under each slot, without the item itself, which ``sums`` includes and ``sizes`` not."""
        return (sums[value] - own + self.smoothing) / (sizes + self.size * self.smoothing)

    def statistics(self, labels: Array, capacity: int) -> Array:
        return jnp.vstack([count(labels, capacity), self.sums(labels, capacity)]).T


class RowItems:
    """:param values: each row's statistics, of shape ``(rows, F)``."""

    def __init__(self, family: Family, hyper: Hyper, values: Array) -> None:
        self.values, self.family, self.prior = values, family, family.prior(hyper)

    def sums(self, labels: Array, capacity: int) -> Array:
        return jax.ops.segment_sum(self.values, labels, capacity)

    statistics = sums

    def add(self, sums: Array, value: Array, change: Array) -> Array:
        return sums + change[:, None] * value

    def chances(self, sums: Array, value: Array, own: Array, sizes: Array) -> Array:
        # Subtraction leaves rounding behind in a slot that has emptied.
        others = jnp.where(sizes[:, None] > 0, self.add(sums, value, -own), 0)
        both = self.family.update(self.prior, jnp.stack([others, others + value]))
        before, after = self.family.log_normalizer(both)
        ratios = jnp.nan_to_num(after - before, nan=-jnp.inf)
        return jnp.exp(ratios - ratios.max())


class Seating(NamedTuple):
    r"""The prior on labels, with concentrations :math:`\gamma` and :math:`\alpha`."""

    concentration: Array
    group_concentration: Array
    groups: Array
    """Each item's group."""
    num_groups: int

    def counts(self, labels: Array, capacity: int) -> Array:
        return jnp.zeros((self.num_groups, capacity)).at[self.groups, labels].add(1)

    def weights(self, key: Array, tables: Array) -> Array:
        r"""The slots' weights and last the rest: :math:`\mathrm{Dirichlet}(m, \gamma)`."""
        shapes = jnp.append(1.0 * tables, self.concentration)
        logs = log_gamma_draws(key, jnp.where(shapes > 0, shapes, 1))
        return jax.nn.softmax(jnp.where(shapes > 0, logs, -jnp.inf))

    def assign(self, key: Array, items: Any, labels: Array, weights: Array) -> tuple[Array, Array]:
        r"""
        Each item in turn joins slot :math:`k` in proportion to :math:`(n_{gk} + \alpha \pi_k)`
        times its predictive chance there. A new component breaks its weight off the rest. Returns
        the labels and the weights.
        """
        capacity = len(weights) - 1
        slots, (choices, breaks) = np.arange(capacity), uniforms(key, 2, len(labels))

        def move(state: Any, item: Any) -> Any:
            (counts, sums, sizes, weights, rest), (value, group, label, choice, left) = state, item
            own = 1.0 * (slots == label)
            sizes -= own
            is_used = sizes > 0
            rest += jnp.where(is_used, 0, weights).sum()
            spare = rest / jnp.maximum((~is_used).sum(), 1)
            pulls = self.group_concentration * jnp.where(is_used, weights, spare)
            chances = (counts[group] - own + pulls) * items.chances(sums, value, own, sizes)
            running = jnp.cumsum(chances)
            label = (running[:-1] < choice * running[-1]).sum(dtype=np.int32)
            new, left = 1.0 * (slots == label), jnp.where(is_used[label], 1, left)
            weights = jnp.where(is_used, weights, new * rest * (1 - left))
            counts = lax.dynamic_update_index_in_dim(counts, counts[group] + new - own, group, 0)
            sums = items.add(sums, value, new - own)
            return (counts, sums, sizes + new, weights, rest * left), label

        counts = self.counts(labels, capacity)
        lefts = breaks.astype(float) ** (1 / self.concentration)
        state = counts, items.sums(labels, capacity), counts.sum(axis=0), weights[:-1], weights[-1]
        state, labels = lax.scan(move, state, (items.values, self.groups, labels, choices, lefts))
        return labels, state[3]

    def tables(self, key: Array, labels: Array, weights: Array) -> Array:
        r"""
        Each slot's number of tables. After :math:`j` others of its group and slot, an item opens
        one with chance :math:`\alpha \pi_k / (\alpha \pi_k + j)`.
        """
        cells = jnp.sort(self.groups.astype(int) * len(weights) + labels)
        places, slots = np.arange(len(cells)), cells % len(weights)
        ranks = places - lax.cummax(jnp.where(jnp.diff(cells, prepend=-1) > 0, places, 0))
        pulls = self.group_concentration * weights[slots]
        opens = uniforms(key, len(cells)) * (pulls + ranks) <= pulls
        return jax.ops.segment_sum(opens.astype(np.int32), slots, len(weights))

    def log_prob(self, counts: Array, weights: Array) -> Array:
        """Of the labels, given the weights."""
        total = self.group_concentration
        pulls = jnp.where(weights > 0, total * weights, 1)
        cells = (gammaln(pulls + counts) - gammaln(pulls)).sum()
        return cells - (gammaln(total + counts.sum(axis=1)) - gammaln(total)).sum()

    def group_sticks(self, key: Array, leading: Leading, counts: Array) -> Array:
        """
        Draw the logits of the groups' sticks. The last leading component stands for all the rest.

        :param counts: of each group in each slot.
        """
        weights = jnp.exp(leading.log_weights).at[-1].add(jnp.exp(leading.log_rest))
        prior = group_sticks(self.group_concentration * weights)
        taken = counts.at[:, leading.sources[:-1]].get(mode="fill", fill_value=0)
        left = counts.sum(axis=1, keepdims=True) - jnp.cumsum(taken, axis=1)
        shapes = jnp.stack([prior.concentration1 + taken, prior.concentration0 + left])
        return jnp.subtract(*log_gamma_draws(key, shapes))
