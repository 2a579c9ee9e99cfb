# SPDX-License-Identifier: Apache-2.0
"""The moves of a mixture of a conjugate family. They should run in float64."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from numpyro_nonparam.engine.gibbs.pairs import Pairs, log_shuffle
from numpyro_nonparam.engine.gibbs.restaurant import (
    Leading,
    Restaurant,
    count,
    pick,
    uniforms,
)
from numpyro_nonparam.engine.gibbs.slices import slice_step
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.arrays import Array

_CHUNK = 1024
# A split is planned on this many rows, in this many rounds of coordinate ascent.
_PLANNING_ROWS, _PLANNING_ROUNDS = 4096, 5
# The share of splits that are planned. The others divide rows at random, which is what lets two
# clusters that lie on top of each other merge.
_PLANNED = 0.8
_HYPER_WIDTH = 3.0


class Collapsed:
    """
    :param x: encoded rows, of shape ``(C, n)``, with no missing real cells.
    :param features: from some columns of ``x`` to their statistics ``(F, n)``.
    """

    def __init__(
        self, family: Family, x: Array, features: Callable[[Array], Array], capacity: int
    ) -> None:
        self.family, self.x, self.features, self.capacity = family, x, features, capacity
        self.rows = x.shape[1]

    def _by_chunk(self, function: Callable[..., Any], *per_row: Array) -> tuple[Any, Any]:
        """
        Apply ``function(features, is_real, *per_row)``, which returns totals and values for each
        row. The last chunk overlaps the one before, and ``is_real`` is false for the rows that
        repeat.
        """
        size = min(self.rows, _CHUNK)

        def apply(chunk: Array) -> Any:
            start = jnp.minimum(chunk * size, self.rows - size)
            x, *own = (lax.dynamic_slice_in_dim(a, start, size, -1) for a in (self.x, *per_row))
            return function(self.features(x), start + np.arange(size) >= chunk * size, *own)

        chunks = -(-self.rows // size)
        if chunks == 1:
            return function(self.features(self.x), True, *per_row)

        def add(totals: Any, chunk: Array) -> Any:
            own, values = apply(chunk)
            return totals + own, values

        zeros = jax.eval_shape(apply, 0)[0]
        totals, values = lax.scan(add, jnp.zeros(zeros.shape, zeros.dtype), np.arange(chunks))
        last = self.rows - (chunks - 1) * size
        return totals, jnp.append(values[:-1], values[-1, -last:])

    def _sum(self, columns: Array, labels: Array, is_real: Array = True) -> Array:
        labels = jnp.where(is_real, labels, self.capacity)
        return jax.ops.segment_sum(columns.T, labels, self.capacity)

    def statistics(self, labels: Array) -> Array:
        """Of each slot: ``(capacity, F)``."""
        return self._by_chunk(lambda t, real, own: (self._sum(t, own, real), own), labels)[0]

    def seat(
        self, key: Array, restaurant: Restaurant, hyper: Hyper, labels: Array, statistics: Array
    ) -> tuple[Array, Array]:
        """
        Collapsed Gibbs: each row in turn, given all the others. Returns labels and statistics.
        """
        family, slots = self.family, np.arange(self.capacity, dtype=np.int32)
        prior = family.prior(hyper)

        def log_normalizers(statistics: Array) -> Array:
            return family.log_normalizer(family.update(prior, statistics))

        def move(state: Any, row: Any) -> Any:
            (counts, statistics, heights), (features, label, noise) = state, row
            # The row leaves its own cluster and joins every other, in one batch.
            is_own = slots == label
            signs = jnp.where(is_own, -1.0, 1.0)
            changed = statistics + signs[:, None] * features
            new_heights, counts = log_normalizers(changed), counts - is_own
            scores = jnp.log(restaurant.pulls(counts)) + signs * (new_heights - heights) + noise
            label = lax.argmax(jnp.where(jnp.isnan(scores), -jnp.inf, scores), 0, np.int32)
            moves = is_own != (slots == label)
            statistics = jnp.where(moves[:, None], changed, statistics)
            heights = jnp.where(moves, new_heights, heights)
            return (counts + (slots == label), statistics, heights), label

        noise = -jnp.log(-jnp.log(uniforms(key, self.rows, self.capacity)))
        state = count(labels, self.capacity), statistics, log_normalizers(statistics)
        state, labels = lax.scan(move, state, (self.features(self.x).T, labels, noise))
        # Subtraction leaves rounding behind in a slot that has emptied.
        return labels, jnp.where(state[0][:, None] > 0, state[1], 0)

    def _plan(self, uniform: Array, prior: Any, pair: Array) -> tuple[Array, Array]:
        """
        For each pair, a rule that divides its rows: the log odds of the second part are linear in a
        row's statistics. It starts from two random rows, and never sees how they are divided now.
        """
        family, x, (chosen, *ranks) = self.family, self.x, uniform
        if self.rows > _PLANNING_ROWS:
            index = (chosen * self.rows).astype(np.int32)
            x, pair = x[:, index], pair[index]
        features, pairs = self.features(x), self.capacity // 2
        columns = jnp.vstack([jnp.ones(len(pair)), features]).T
        ranks = jnp.stack(ranks, axis=1)
        anchors = 1.0 * (ranks == jax.ops.segment_max(ranks, pair, pairs)[pair])

        def refit(_: Array, state: Any) -> Any:
            sums = jax.ops.segment_sum(state[0][..., None] * columns[:, None], pair, pairs)
            natural = family.natural(family.update(prior, sums[..., 1:]))
            terms = jnp.concatenate([jnp.log(sums[..., :1] + 0.5), natural], axis=-1)
            rule = terms[:, 1] - terms[:, 0]
            shares = jax.nn.sigmoid((rule[pair] * columns).sum(axis=1))
            return jnp.stack([1 - shares, shares], axis=1), rule

        start = anchors.astype(float), jnp.zeros((pairs, columns.shape[1]))
        rule = lax.fori_loop(0, _PLANNING_ROUNDS, refit, start)[1]
        return rule[:, 0], rule[:, 1:]

    def split_merge(
        self, key: Array, restaurant: Restaurant, hyper: Hyper, labels: Array
    ) -> tuple[Array, Array]:
        """
        The moves of :mod:`.pairs`, judged by marginal likelihood. Returns labels and statistics.
        """
        half, planning = self.capacity // 2, min(self.rows, _PLANNING_ROWS)
        sizes = [self.capacity, 3 * half, 3 * planning, self.rows]
        order, per_pair, for_plan, per_row = jnp.split(
            uniforms(key, sum(sizes)), np.cumsum(sizes[:-1])
        )
        pairs, (kind, bias, threshold) = Pairs.draw(order, labels), per_pair.reshape(3, half)
        prior = self.family.prior(hyper)
        offsets, slopes = self._plan(for_plan.reshape(3, planning), prior, pairs.labels // 2)

        def divide(features: Array, is_real: Array, labels: Array, uniform: Array) -> Any:
            pair = labels // 2
            odds = offsets[pair] + (slopes[pair] * features.T).sum(axis=1)
            chances = jnp.where(kind[pair] < _PLANNED, jax.nn.sigmoid(odds), bias[pair])
            sides = jnp.where(pairs.merging[pair], labels % 2 == 1, uniform < chances)
            odds = jnp.where(sides, odds, -odds)
            extras = jnp.stack([jnp.ones_like(odds), odds, jax.nn.log_sigmoid(odds)])
            return self._sum(jnp.vstack([extras, features]), 2 * pair + sides, is_real), sides

        sums, sides = self._by_chunk(divide, pairs.labels, per_row)
        sums = sums.reshape(half, 2, -1)
        sizes, parts = sums[..., 0], sums[..., 3:]
        odds, planned = sums[..., 1:3].sum(axis=1).T
        proposal = jnp.logaddexp(
            np.log(_PLANNED) + jnp.logaddexp(planned, planned - odds),
            np.log(2 * (1 - _PLANNED)) + log_shuffle(sizes),
        )
        whole = parts.sum(axis=1, keepdims=True)
        evidence = self.family.log_evidence(hyper, jnp.concatenate([parts, whole], axis=1))
        gain = evidence[:, 0] + evidence[:, 1] - evidence[:, 2] - proposal
        apart = pairs.decide(threshold, restaurant, sizes, gain)
        statistics = jnp.where(apart[:, None, None], parts, whole * np.array([[1.0], [0.0]]))
        return pairs.relabel(apart, sides), statistics.reshape(self.capacity, -1)

    def log_evidence(self, hyper: Hyper, statistics: Array) -> Array:
        """The log density of the hyperparameters and the rows, less the family's ``log_base``."""
        return self.family.log_evidence(hyper, statistics).sum() + self.family.log_hyperprior(hyper)

    def update_hyper(self, key: Array, hyper: Hyper, statistics: Array) -> Hyper:
        if not hyper:
            return hyper
        vector, unravel = ravel_pytree(hyper)

        def log_density(points: Array) -> Array:
            return self.log_evidence(unravel(points[0]), statistics)[None]

        widths = np.full(len(vector), _HYPER_WIDTH)
        return unravel(slice_step(key, log_density, vector[None], widths)[0])

    def draw_atoms(self, key: Array, hyper: Hyper, statistics: Array) -> Array:
        return self.family.atoms(self.family.update(self.family.prior(hyper), statistics)).sample(
            key
        )

    def choose(self, key: Array, leading: Leading, natural: Array) -> Array:
        """Draw every row's place among the leading components."""

        def choose(features: Array, _: Array, uniform: Array) -> Any:
            logits = natural @ features + leading.log_weights[:, None]
            logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
            return jnp.zeros(()), pick((logits - logits.max(axis=0)).astype(np.float32), uniform)

        return self._by_chunk(choose, uniforms(key, self.rows))[1]


def natural_at(family: Family, hyper: Hyper, statistics: Array, atoms: Array) -> Array:
    r"""
    The natural parameters :math:`\eta(\theta)` of some atoms. By Bayes' rule
    :math:`\log p(\theta \mid s) + \log Z(s) = \log p(\theta) + \eta(\theta) \cdot s`, so they
    are the gradient of the left side, at any statistics :math:`s`.
    """
    prior = family.prior(hyper)

    def log_joint(statistics: Array) -> Array:
        posterior = family.update(prior, statistics)
        return (family.atoms(posterior).log_prob(atoms) + family.log_normalizer(posterior)).sum()

    return jax.grad(log_joint)(statistics)


def of_leading(statistics: Array, leading: Leading) -> Array:
    """The statistics of the leading components, which are zero for those without rows."""
    return statistics.at[leading.sources].get(mode="fill", fill_value=0)
