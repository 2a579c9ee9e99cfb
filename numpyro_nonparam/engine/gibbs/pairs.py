# SPDX-License-Identifier: Apache-2.0
r"""
The frame of the split-merge moves.

The slots are paired at random. A cluster paired with an empty slot proposes to split, and two
clusters propose to merge. The pairs share no rows, so one pass over the data serves them all. With
:math:`C` slots, :math:`K` clusters before a split, and a density :math:`q` for proposing its two
unordered parts, the split's acceptance ratio is

.. math:: \frac{\alpha + K d}{C - K} \,
    \frac{(1 - d)_{n_1 - 1} (1 - d)_{n_2 - 1}}{(1 - d)_{n_1 + n_2 - 1}} \,
    \frac{p(\text{parts})}{p(\text{whole}) \, q},

and a merge's is the inverse of that of the split that undoes it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count, renumber
from numpyro_nonparam.ops.arrays import Array


class Pairs(NamedTuple):
    """After :meth:`draw`, slots ``2 j`` and ``2 j + 1`` are pair ``j``."""

    sources: Array
    """The slot that each one was before."""
    labels: Array
    counts: Array
    """Of shape ``(pairs, 2)``."""

    @classmethod
    def draw(cls, uniform: Array, labels: Array) -> "Pairs":
        """:param uniform: one draw for each slot."""
        sources = jnp.argsort(uniform).astype(np.int32)
        labels = renumber(labels, sources)
        return cls(sources, labels, count(labels, len(uniform)).reshape(-1, 2))

    @property
    def merging(self) -> Array:
        return (self.counts > 0).all(axis=1)

    def decide(self, uniform: Array, restaurant: Restaurant, sizes: Array, gain: Array) -> Array:
        """
        Accept or reject each pair's move in turn. Returns which pairs end up as two clusters.

        :param sizes: the numbers of rows in the two parts, present or proposed: ``(pairs, 2)``.
        :param gain: the log of the last factor in the ratio.
        """
        cohesion = restaurant.log_cohesion(jnp.column_stack([sizes, sizes.sum(axis=1)]))
        gain += cohesion[:, 0] + cohesion[:, 1] - cohesion[:, 2]
        gain = jnp.where((sizes > 0).all(axis=1), gain, -jnp.inf)

        def judge(clusters: Array, pair: Any) -> tuple[Array, Array]:
            merging, gain, threshold = pair
            clusters -= merging
            ratio = gain + jnp.log(restaurant.opening(clusters) / (self.counts.size - clusters))
            apart = jnp.where(merging, ~(threshold < -ratio), threshold < ratio)
            return clusters + apart, apart

        clusters = (self.counts > 0).sum(dtype=np.int32)
        return lax.scan(judge, clusters, (self.merging, gain, jnp.log(uniform)))[1]

    def relabel(self, apart: Array, sides: Array) -> Array:
        """The labels, with each pair that is not apart in its first slot."""
        pair = self.labels // 2
        return 2 * pair + (apart[pair] & sides)


def log_shuffle(sizes: Array) -> Array:
    """The log chance of one division into these sizes, by a coin whose bias is uniform."""
    return gammaln(sizes + 1.0).sum(axis=1) - gammaln(sizes.sum(axis=1) + 2.0)
