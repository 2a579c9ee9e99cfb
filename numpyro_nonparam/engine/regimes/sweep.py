# SPDX-License-Identifier: Apache-2.0
"""One sweep of the sampler over a chain of a conjugate family."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.allocations.chain import Concentrations
from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, natural_at, of_leading
from numpyro_nonparam.engine.gibbs.precision import in_float64
from numpyro_nonparam.engine.regimes.franchise import Franchise, Tables, if_held
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.gamma import log_gamma_draws


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    capacity: int
    size: int
    """How many states are reported."""
    firsts: tuple[int, ...]
    """The first step of each sequence."""


@in_float64
def sweep(
    key: Array,
    layout: Layout,
    steps: tuple[Any, Array, Array, Array],
    concentrations: Concentrations,
    path: tuple[Array, Tables],
    parameters: tuple[Hyper, Array],
) -> Any:
    """
    :param steps: the family, the encoded steps, which are not gaps, and their summed log base.
    :param path: the labels and their tables.
    :param parameters: the hyperparameters, and each step's precision under Student-t noise.
    :return: those two anew; the reported sticks, rows and atoms; and the steps' log evidence.
    """
    (family, x, kept, log_base), (labels, tables), (hyper, precisions) = steps, path, parameters
    capacity, keys = layout.capacity, jax.random.split(key, 5)
    franchise = Franchise(concentrations, np.isin(np.arange(len(kept)), layout.firsts), capacity)
    features = weighted = family.features(x)
    if precisions is not None:
        weighted = jnp.vstack([features[:1], features[1:] * precisions])
    statistics = jax.ops.segment_sum((weighted * kept).T, labels, capacity)

    moves = Collapsed(family, x, family.features, capacity)
    hyper = moves.update_hyper(keys[0], hyper, statistics)
    leading = franchise.restaurant.leading(keys[1], tables.draws, capacity)

    def draw(own: tuple[Array, Array]) -> tuple[Array, Array]:
        atom = moves.draw_atoms(own[0], hyper, own[1][None])
        return atom[0], natural_at(family, hyper, own[1][None], atom)[0]

    # One at a time: large batches of factorisations, run side by side, stall XLA on few cores.
    each = jax.random.split(keys[2], capacity), of_leading(statistics, leading)
    atoms, natural = lax.map(draw, each)
    terms = family.scorer(x)(natural)[0]
    terms = jnp.where(kept, jnp.where(jnp.isnan(terms), -jnp.inf, terms), 0)
    path, sites, evidence = franchise.relabel(keys[3], leading, terms, path, layout.size)
    if precisions is not None:
        distances = jnp.maximum(-2 * (natural[path[0], 1:] * features[1:].T).sum(axis=1), 0)
        shapes = np.full(len(kept), (family.tails + family.size) / 2, np.float32)
        drawn = 2 * jnp.exp(log_gamma_draws(keys[4], shapes)) / (family.tails + distances)
        precisions = if_held(leading, tables, drawn, precisions)
    return path, (hyper, precisions), (*sites, atoms[: layout.size]), evidence + log_base
