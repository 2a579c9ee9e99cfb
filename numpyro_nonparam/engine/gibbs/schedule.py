# SPDX-License-Identifier: Apache-2.0
"""Which moves a sweep of a conjugate mixture makes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, natural_at
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count, renumber, uniforms
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.ops.arrays import Array

_ROUNDS, _SPLIT_MERGES = 3, 3
# A collapsed pass evaluates a normaliser for every row and slot, and costs as much as a whole sweep
# of the other moves. It opens clusters where prior draws seldom fit, and past the few slots.
_COLLAPSED_SHARE = 0.25


def sequential_sweep(
    key: Array, moves: Collapsed, few: int, restaurant: Restaurant, hyper: Hyper, labels: Array
) -> Array:
    """
    Rounds of algorithm 8 and of split-merge moves, and now and then a pass of collapsed Gibbs.

    :param few: the rounds use only this many slots, which makes them cheaper and pairs clusters
        more often. They never leave the partitions that fit, so to skip them on others is exact.
    """
    keys, small = (
        jax.random.split(key, 2 + _ROUNDS),
        Collapsed(moves.family, moves.x, moves.features, few),
    )

    def one_round(state: Any, key: Array) -> Any:
        (labels, statistics), keys = state, jax.random.split(key, 2 + _SPLIT_MERGES)
        atoms = small.draw_atoms(keys[0], hyper, statistics)
        fits = natural_at(small.family, hyper, statistics, atoms) @ small.features(small.x)
        labels = restaurant.seat(keys[1], labels, jnp.where(jnp.isnan(fits), -jnp.inf, fits))

        def split_merge(state: Any, key: Array) -> Any:
            return small.split_merge(key, restaurant, hyper, state[0]), None

        return lax.scan(split_merge, (labels, statistics), keys[2:])[0], None

    def rounds(labels: Array) -> Array:
        return lax.scan(one_round, (labels, small.statistics(labels)), keys[2:])[0][0]

    def collapsed(labels: Array) -> Array:
        return moves.seat(keys[0], restaurant, hyper, labels, moves.statistics(labels))[0]

    labels = lax.cond(uniforms(keys[1]) < _COLLAPSED_SHARE, collapsed, lambda same: same, labels)
    is_empty = count(labels, moves.capacity) == 0
    labels = renumber(labels, jnp.argsort(is_empty))
    return lax.cond((~is_empty).sum() <= few, rounds, lambda same: same, labels)


def merge_greedily(
    moves: Collapsed, restaurant: Restaurant, hyper: Hyper, labels: Array, statistics: Array
) -> tuple[Array, Array]:
    """
    Merge each two clusters that are each other's best match, if the partition gets more probable.

    This is for the warm-up only, as it does not leave the posterior invariant. An early split of
    large data often cuts through a true cluster. The exact merge of the pieces must then pay for
    the chance of cutting in just that place, and waits a long time.
    """
    counts, slots = count(labels, moves.capacity), np.arange(moves.capacity)

    def scores(sizes: Array, statistics: Array) -> Array:
        return restaurant.log_cohesion(sizes) + moves.family.log_evidence(hyper, statistics)

    # The last column is each cluster alone.
    others = jnp.append(counts, 0), jnp.pad(statistics, ((0, 1), (0, 0)))
    joined = lax.map(lambda own: scores(*map(jnp.add, own, others)), (counts, statistics))
    gains = joined[:, :-1] - joined[:, -1:] - joined[:, -1]
    is_pair = (counts > 0) & (counts[:, None] > 0) & (slots != slots[:, None])
    gains = jnp.where(
        is_pair, gains - jnp.log(restaurant.opening((counts > 0).sum() - 1)), -jnp.inf
    )
    best = gains.argmax(axis=1)
    merges = (gains.max(axis=1) > 0) & (best[best] == slots)
    targets = jnp.where(merges, jnp.minimum(best, slots), slots).astype(np.int32)
    return targets[labels], jax.ops.segment_sum(statistics, targets, moves.capacity)
