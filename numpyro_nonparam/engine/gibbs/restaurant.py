# SPDX-License-Identifier: Apache-2.0
"""The Pitman-Yor process given a partition: what every mixture's moves need from the prior."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, logsumexp

from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.special import log_rising_factorial


def uniforms(key: Array, *shape: int) -> Array:
    """Draws strictly inside (0, 1). Flat float32 arrays are the quickest to compile and to fill."""
    draws = jax.random.uniform(key, (int(np.prod(shape)),), np.float32) + np.float32(2.0**-24)
    return draws.reshape(shape)


def count(labels: Array, capacity: int) -> Array:
    """The number of rows in each slot."""
    return jnp.zeros(capacity, np.int32).at[labels].add(1)


def renumber(labels: Array, sources: Array) -> Array:
    """The labels once slot ``k`` holds what ``sources[k]`` did."""
    places = np.arange(len(sources), dtype=np.int32)
    return jnp.zeros(len(sources), np.int32).at[sources].set(places)[labels]


def pick(logits: Array, uniform: Array) -> Array:
    """A draw from the softmax of each column, by inverting its distribution function."""
    chances = jnp.exp(jnp.maximum(logits - logits.max(axis=0), -80))
    # On a CPU this product is many times faster than `cumsum`.
    running = jnp.matmul(jnp.tri(len(logits), dtype=chances.dtype), chances, precision="highest")
    return (running[:-1] < uniform * running[-1]).sum(axis=0, dtype=np.int32)


def _running(terms: Array, filler: float) -> Array:
    """Each prefix as a row. Reducing these compiles in a fraction of a cumulative sum's time."""
    return jnp.where(jnp.tri(len(terms), dtype=bool), terms, filler)


def _log_running_sum(terms: Array) -> Array:
    return logsumexp(_running(terms, -np.inf), axis=1)


class Leading(NamedTuple):
    """The first components of a random measure, in the order of its sticks."""

    sources: Array
    """Each one's slot. Components that hold no rows are numbered on from the capacity."""
    log_weights: Array
    log_rest: Array
    """The log weight of all the others."""

    def sticks(self, size: int) -> Array:
        """The logits of the sticks of a model with ``size`` components."""
        later = _log_running_sum(jnp.append(self.log_weights[1:], self.log_rest)[::-1])[::-1]
        return (self.log_weights - later)[: size - 1]


class Restaurant(NamedTuple):
    r"""The prior on partitions with concentration :math:`\alpha` and discount :math:`d`."""

    concentration: Array
    discount: Array

    def opening(self, clusters: Array) -> Array:
        """The pull of a new cluster."""
        return jnp.where(clusters > 0, self.concentration + clusters * self.discount, 1)

    def log_cohesion(self, sizes: Array) -> Array:
        r"""Each cluster's factor in the probability, :math:`\log (1 - d)_{n - 1}`."""
        return gammaln(jnp.maximum(sizes, 1) - self.discount) - gammaln(1.0 - self.discount)

    def log_prob(self, counts: Array) -> Array:
        r"""
        The log probability of a partition, plus :math:`\log (n - 1)! - \sum_k \log (n_k - 1)!`.
        Those terms do not depend on the parameters, and would drown the rest in float32.
        """
        ranks, sizes = np.arange(len(counts)), jnp.maximum(counts, 1) * 1.0
        opened = jnp.where(ranks < (counts > 0).sum(), jnp.log(self.opening(ranks)), 0)
        grown = log_rising_factorial(sizes, -self.discount) - gammaln(1.0 - self.discount)
        total = log_rising_factorial(1.0 * counts.sum(), self.concentration)
        return (opened + (counts > 0) * grown).sum() + gammaln(self.concentration + 1.0) - total

    def pulls(self, counts: Array) -> Array:
        """Each slot's pull on one more row. The empty slots share that of a new cluster."""
        clusters = (counts > 0).sum()
        spare = self.opening(clusters) / jnp.maximum(len(counts) - clusters, 1)
        return jnp.where(counts > 0, counts - self.discount, spare)

    def seat(self, key: Array, labels: Array, log_likelihoods: Array) -> Array:
        """
        Neal's algorithm 8, with the empty slots as the auxiliary components.

        :param log_likelihoods: ``(capacity, rows)``. Empty slots hold draws from the base measure.
        """
        capacity, rows = log_likelihoods.shape
        # Dividing by exponentials makes the largest product a draw in proportion to the chances.
        races = jnp.exp((log_likelihoods - log_likelihoods.max(axis=0)).T.astype(np.float32))
        races /= -jnp.log(uniforms(key, rows, capacity))
        slots = np.arange(capacity, dtype=np.int32)

        def move(counts: Array, row: Any) -> tuple[Array, Array]:
            race, label = row
            counts -= slots == label
            label = lax.argmax(self.pulls(counts) * race, 0, np.int32)
            return counts + (slots == label), label

        return lax.scan(move, count(labels, capacity), (races, labels))[1]

    def leading(self, key: Array, counts: Array, size: int) -> Leading:
        r"""
        Draw the first ``size`` components of the random measure, given the partition.

        The clusters and the remainder have weights
        :math:`\mathrm{Dirichlet}(n_1 - d, \ldots, n_K - d, \alpha + K d)`, and the remainder breaks
        as a Pitman-Yor process of concentration :math:`\alpha + K d`. Sticks are in size-biased
        order: that in which components finish a race, each at a rate equal to its weight.
        """
        capacity, is_used, (gamma_key, race_key) = len(counts), counts > 0, jax.random.split(key)
        shapes = [
            jnp.where(is_used, counts - self.discount, 1),
            jnp.full(size, 1 - self.discount),
            self.opening(is_used.sum() + np.arange(size + 1)),
        ]
        gammas = log_gamma_draws(gamma_key, jnp.concatenate(shapes, dtype=np.float32))
        used, taken, spare, left = jnp.split(gammas, np.cumsum([capacity, size, 1]))
        used = jnp.where(is_used, used, -jnp.inf)
        remaining = _running(jnp.append(spare, jax.nn.log_sigmoid(left - taken)), 0).sum(axis=1)
        fresh = remaining[:-1] + jax.nn.log_sigmoid(taken - left)

        waits = jnp.log(-jnp.log(uniforms(race_key, capacity + size)))
        times = [waits[:capacity] - used, _log_running_sum(waits[capacity:] - remaining[:-1])]
        order = jnp.argsort(jnp.concatenate(times)).astype(np.int32)
        log_weights = jnp.append(jnp.append(used, fresh)[order], remaining[-1])
        log_weights -= logsumexp(log_weights)
        return Leading(order[:size], log_weights[:size], logsumexp(log_weights[size:]))


def reassign(
    labels: Array, leading: Leading, capacity: int, places: Array
) -> tuple[Array, Array, Array]:
    """
    Move all rows at once among the leading components. Rows of later components stay, which makes
    this an exact Gibbs step, where a blocked sampler would truncate the measure.

    :param places: each row's draw among the leading components.
    :return: the labels, the source of each slot, and whether the clusters did not fit in the slots,
        in which case no row has moved.
    """
    pool = capacity + len(leading.sources)
    is_leading = jnp.zeros(pool, bool).at[leading.sources].set(True)
    moved = jnp.where(is_leading[labels], leading.sources[places], labels)
    is_empty = count(moved, pool) == 0
    overflows = pool - is_empty.sum() > capacity
    sources = jnp.where(overflows, np.arange(pool), jnp.argsort(is_empty)).astype(np.int32)
    return renumber(jnp.where(overflows, labels, moved), sources), sources[:capacity], overflows
