# SPDX-License-Identifier: Apache-2.0
"""Stick breaking in log space, where neither a short stick nor a long product underflows."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from numpyro_nonparam.ops.arrays import Array, namespace


def break_sticks(log_taken: Array, log_left: Array) -> Array:
    r"""
    Log weights :math:`\log w_k = \log v_k + \sum_{j<k} \log(1 - v_j)`, with :math:`v_K = 1`.

    The map is linear, so expected logs of the fractions give expected log weights.

    :param log_taken: :math:`\log v`, of shape ``(..., K - 1)``.
    :param log_left: :math:`\log(1 - v)`, of the same shape.
    :return: log weights of shape ``(..., K)``.
    """
    xp = namespace(log_taken, log_left)
    zero = xp.zeros((*log_taken.shape[:-1], 1), log_taken.dtype)
    log_remaining = xp.concatenate([zero, log_left], axis=-1).cumsum(axis=-1)
    return xp.concatenate([log_taken, zero], axis=-1) + log_remaining


@jax.jit
def log_stick_weights(logits: ArrayLike) -> Array:
    """
    Log weights from the logits of the stick fractions.

    :param logits: an array of shape ``(..., K - 1)``; the last axis may be empty.
    :return: log weights of shape ``(..., K)``.

    >>> jnp.exp(log_stick_weights(jnp.zeros(2))).round(3).tolist()
    [0.5, 0.25, 0.25]
    """
    logits = jnp.asarray(logits)
    return break_sticks(jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits))


@jax.jit
def log_remaining_mass(log_weights: ArrayLike) -> Array:
    r"""
    The log length :math:`\log \sum_{j \ge k} w_j` of the stick before each break.

    Summing from the far end keeps the digits that ``1 - cumsum(weights)`` loses.

    :param log_weights: an array of shape ``(..., K)``.
    :return: an array of the same shape.
    """
    log_weights = jnp.asarray(log_weights)
    return lax.cumlogsumexp(log_weights, axis=log_weights.ndim - 1, reverse=True)


@jax.jit
def stick_logits(log_weights: ArrayLike) -> Array:
    """
    The inverse of :func:`log_stick_weights`.

    :param log_weights: finite log weights of shape ``(..., K)``, which need not be normalised.
    :return: logits of shape ``(..., K - 1)``.
    """
    log_weights = jnp.asarray(log_weights)
    return log_weights[..., :-1] - log_remaining_mass(log_weights)[..., 1:]


@jax.jit
def log_running_product(logits: ArrayLike) -> Array:
    r"""
    The Indian buffet's log feature chances, :math:`\log \pi_k = \sum_{j \le k} \log v_j`.

    :param logits: the logits of the fractions :math:`v`, of shape ``(..., K)``.
    :return: an array of the same shape.
    """
    return jnp.cumsum(jax.nn.log_sigmoid(logits), axis=-1)
