# SPDX-License-Identifier: Apache-2.0
"""Canonical forms of partitions and feature matrices, and the prior on the number of clusters."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from numpyro_nonparam.ops.arrays import namespace


@jax.jit
def canonical_labels(labels: ArrayLike) -> Array:
    """
    Number the clusters 0, 1, 2, ... in order of first appearance along the last axis.

    >>> canonical_labels(jnp.array([7, 2, 7, 5])).tolist()
    [0, 1, 0, 2]
    """

    def relabel(labels: Array) -> Array:
        order = jnp.argsort(labels, stable=True)
        first = order[jnp.searchsorted(labels[order], labels)]
        return (jnp.cumsum(first == jnp.arange(labels.size)) - 1)[first]

    return jnp.vectorize(relabel, signature="(n)->(n)")(labels)


@jax.jit
def left_order(matrix: ArrayLike) -> Array:
    """
    Sort the columns of binary matrices, read downwards as binary numbers, largest first.

    >>> left_order(jnp.array([[0, 0, 1], [0, 1, 0]])).tolist()
    [[1, 0, 0], [0, 1, 0]]
    """

    def by_row(order: Array, row: Array) -> tuple[Array, None]:
        return order[jnp.argsort(row[order] == 0, stable=True)], None

    def radix_sort(matrix: Array) -> Array:
        order, _ = lax.scan(by_row, jnp.arange(matrix.shape[1]), matrix, reverse=True)
        return matrix[:, order]

    return jnp.vectorize(radix_sort, signature="(n,k)->(n,k)")(matrix)


def compare_neighbours(matrix: Any) -> Any:
    """For each column but the last: 1, 0 or -1 as it sorts before, with or after the next one."""
    xp = namespace(matrix)
    differences = matrix[..., :-1].astype(int) - matrix[..., 1:].astype(int)
    first = xp.argmax(differences != 0, axis=-2, keepdims=True)
    return xp.take_along_axis(differences, first, axis=-2)[..., 0, :]


def mean_num_clusters(num_rows: int, concentration: Any, discount: Any) -> Any:
    r"""
    The prior mean number of clusters among :math:`n` rows.

    After :math:`i` rows, the next opens a cluster with chance
    :math:`\prod_{j < i} (\alpha + d + j) / (\alpha + 1 + j)`. Summing these avoids the division by
    :math:`d` in the closed form.
    """
    xp = namespace(concentration, discount)
    concentration, discount = xp.expand_dims(concentration, -1), xp.expand_dims(discount, -1)
    log_factors = -xp.log1p((1 - discount) / (concentration + discount + xp.arange(num_rows - 1)))
    return 1 + xp.sum(xp.exp(xp.cumsum(log_factors, axis=-1)), axis=-1)


def seat_one_more(probs: Any, num_rows: Any, concentration: Any, discount: Any) -> Any:
    """
    The chances of 0, 1, 2, ... clusters after one more row.

    :param probs: those chances after ``num_rows`` rows, with room at the end for one more cluster.
    """
    xp = namespace(probs, num_rows, concentration, discount)
    shift = discount * xp.arange(probs.shape[-1])
    opens, joins = probs * (concentration + shift), probs * (num_rows - shift)
    return (joins + xp.roll(opens, 1, axis=-1)) / (concentration + num_rows)
