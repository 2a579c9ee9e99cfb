# SPDX-License-Identifier: Apache-2.0
"""The sweep of a conjugate mixture: which moves it makes, and how often."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, natural_at, of_leading
from numpyro_nonparam.engine.gibbs.missing import MissingCells
from numpyro_nonparam.engine.gibbs.precision import in_float64
from numpyro_nonparam.engine.gibbs.restaurant import (
    Restaurant,
    count,
    reassign,
    renumber,
    uniforms,
)
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.arrays import Array

_ROUNDS, _SPLIT_MERGES = 3, 3
# A collapsed pass evaluates a normaliser for every row and slot, and costs as much as a whole sweep
# of the other moves. It opens clusters where prior draws seldom fit, and past the few slots.
_COLLAPSED_SHARE = 0.25


@jax.tree_util.register_static
@dataclass(frozen=True)
class Schedule:
    capacity: int
    few: int
    """The slots of :func:`sequential_sweep`'s rounds."""
    size: int
    """The number of components to report."""
    is_parallel: bool
    merges_greedily: bool
    is_summed: bool
    """Whether the rows are already statistics, as those of groups are."""


class Encoded(NamedTuple):
    family: Family
    x: Array
    log_base: Array
    missing: MissingCells | None


@in_float64
def sweep(
    key: Array,
    schedule: Schedule,
    rows: Encoded,
    restaurant: Restaurant,
    labels: Array,
    parameters: tuple[Hyper, Array],
    is_early: Array,
) -> Any:
    """
    Move the partition, then the hyperparameters, then draw the leading atoms.

    :param parameters: the hyperparameters, and the values of any missing cells.
    :return: the labels and parameters; the reported sticks and atoms; some counts, and the log
        evidence of their partition; and whether a move lacked slots.
    """
    (family, x, log_base, missing), (hyper, fills) = rows, parameters
    capacity, size, keys = schedule.capacity, schedule.size, jax.random.split(key, 6)
    if missing:
        moves = Collapsed(
            family, missing.fill(x, fills), partial(missing.features, family), capacity
        )
    else:
        moves = Collapsed(
            family, x, jnp.asarray if schedule.is_summed else family.features, capacity
        )
    if not schedule.is_parallel:
        labels = sequential_sweep(keys[0], moves, schedule.few, restaurant, hyper, labels)
        statistics = moves.statistics(labels)
    else:
        labels, statistics = moves.split_merge(keys[0], restaurant, hyper, labels)
        if schedule.merges_greedily:
            merge = partial(merge_greedily, moves, restaurant, hyper)
            labels, statistics = lax.cond(is_early, merge, lambda *same: same, labels, statistics)
    hyper = moves.update_hyper(keys[1], hyper, statistics)
    counts, evidence = count(labels, capacity), moves.log_evidence(hyper, statistics) + log_base
    reassigns, overflows = schedule.is_parallel or missing is not None, jnp.asarray(False)
    leading = restaurant.leading(keys[3], counts, capacity if reassigns else size)
    statistics = of_leading(statistics, leading)
    atoms = moves.draw_atoms(keys[4], hyper, statistics)
    if reassigns:
        natural = natural_at(family, hyper, statistics, atoms)
        places = moves.choose(keys[5], leading, natural)
        if missing:
            own, drawn = missing.draw(keys[2], family, x, natural, leading.log_weights)
            places = places.at[missing.rows].set(own)
            may_move = jnp.isin(labels[missing.rows], leading.sources)
        labels, _, overflows = reassign(labels, leading, capacity, places)
        if missing:
            fills = jnp.where((may_move & ~overflows)[:, None], drawn, fills)
    reported = leading.sticks(size), atoms[:size]
    return labels, (hyper, fills), reported, (counts, evidence), overflows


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
