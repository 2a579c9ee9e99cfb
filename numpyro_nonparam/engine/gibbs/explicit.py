# SPDX-License-Identifier: Apache-2.0
"""The moves of a mixture whose atoms cannot be integrated out. Atoms are unconstrained vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtri

from numpyro_nonparam.engine.gibbs.pairs import Pairs, log_shuffle
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count, uniforms
from numpyro_nonparam.engine.gibbs.slices import slice_step
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws

# A split's two atoms differ by a normal vector with one of these scales, in units of the base
# measure's spread. Nothing says how narrow the clusters are, so the scales span a wide range.
_SCALES = np.geomspace(0.01, 1.0, 5)
_SLICE_WIDTH = 3.0


class Explicit(NamedTuple):
    """
    :param log_prior: the base measure's log density at atoms ``(K, P)``.
    :param own: given atoms and labels, each row's log-likelihood under its own atom.
    :param spread: the base measure's scale in each coordinate, found without looking at the atoms.
    """

    log_prior: Callable[[Array], Array]
    own: Callable[[Array, Array], Array]
    spread: Array

    def log_densities(self, atoms: Array, labels: Array) -> Array:
        """Of each slot's atom and rows."""
        rows = jax.ops.segment_sum(self.own(atoms, labels), labels, len(atoms))
        return self.log_prior(atoms) + rows

    def update_atoms(self, key: Array, atoms: Array, labels: Array) -> Array:
        """Slice sampling of every cluster's atom at once."""
        is_used, widths = count(labels, len(atoms)) > 0, _SLICE_WIDTH * self.spread
        return slice_step(key, lambda a: self.log_densities(a, labels), atoms, widths, is_used)

    def split_merge(
        self, key: Array, restaurant: Restaurant, atoms: Array, labels: Array
    ) -> tuple[Array, Array]:
        r"""
        The moves of :mod:`.pairs`, by reversible jumps. Returns the atoms and the labels.

        A split draws a uniform share :math:`w` and a difference :math:`\epsilon`, and replaces
        :math:`\theta` by :math:`\theta - w \epsilon` and :math:`\theta + (1 - w) \epsilon`, a map
        whose Jacobian is 1. Rows go to the two by their responsibilities. A merge draws
        :math:`w \sim \mathrm{Beta}(n_2 + 1, n_1 + 1)` and inverts the map.
        """
        (capacity, size), (uniform_key, gamma_key) = atoms.shape, jax.random.split(key)
        half = capacity // 2
        sizes = [capacity, half, half, half * size, len(labels)]
        order, threshold, which, normal, per_row = jnp.split(
            uniforms(uniform_key, sum(sizes)), np.cumsum(sizes[:-1])
        )
        pairs = Pairs.draw(order, labels)
        merging, atoms = pairs.merging[:, None], atoms[pairs.sources].reshape(half, 2, size)
        log_shares = jax.nn.log_softmax(log_gamma_draws(gamma_key, 1.0 + merging * pairs.counts))
        shares = jnp.exp(log_shares)

        scales = jnp.asarray(_SCALES)[(which * len(_SCALES)).astype(np.int32), None] * self.spread
        drawn = scales * ndtri(normal).reshape(half, size)
        difference = jnp.where(merging, atoms[:, 1] - atoms[:, 0], drawn)
        only = jnp.where(pairs.counts[:, :1] > 0, atoms[:, 0], atoms[:, 1])
        whole = jnp.where(merging, atoms[:, 0] + shares[:, 1:] * difference, only)
        first = jnp.where(merging, atoms[:, 0], whole - shares[:, 1:] * difference)
        candidates = jnp.stack([first, first + difference, whole])

        pair = pairs.labels // 2
        fits = jax.vmap(self.own, (0, None))(candidates, pair)
        weighted = fits[:2] + log_shares[pair].T
        mixed = jnp.logaddexp(*weighted)
        drawn_sides = jnp.log(per_row) < weighted[1] - mixed
        sides = jnp.where(pairs.merging[pair], pairs.labels % 2 == 1, drawn_sides)
        parts = count(2 * pair + sides, capacity).reshape(half, 2)

        densities = jax.scipy.stats.norm.logpdf(
            difference[:, None], 0, _SCALES[:, None] * self.spread
        )
        proposal = logsumexp(densities.sum(axis=-1), axis=1) + np.log(2 / len(_SCALES))
        priors = jax.vmap(self.log_prior)(candidates)
        gain = jax.ops.segment_sum(mixed - fits[2], pair, half) + priors[0] + priors[1] - priors[2]
        apart = pairs.decide(threshold, restaurant, parts, gain - proposal - log_shuffle(parts))
        atoms = jnp.stack([jnp.where(apart[:, None], first, whole), candidates[1]], axis=1)
        return atoms.reshape(capacity, size), pairs.relabel(apart, sides)
