# SPDX-License-Identifier: Apache-2.0
r"""
Weights too small for their float type, stored so that their logs can be recovered.

At concentration 0.1 the tenth weight of a Dirichlet process is below the smallest float32 in half
of all draws. Rounding it to 0, or clipping it, changes the prior that a sampler sees. So a weight
:math:`w` under a threshold :math:`t` (8e-25 in float32, 2e-294 in float64) is stored as

.. math:: y = \frac{t}{1 + \log t - \log w}.

The map is smooth and increasing, and moves no weight by more than :math:`t`.
"""

import math

import jax.numpy as jnp
from jax import Array

from numpyro_nonparam.ops.special import safe_log


def threshold(array: Array) -> float:
    """The size under which weights of this array's type are stored in compressed form."""
    # The gradient of `unpack` grows as log(w)^2 / t. This margin keeps it finite to log w = -1e6.
    return float(jnp.finfo(array.dtype).tiny) * 2.0**46


def pack(log_weights: Array) -> Array:
    """The stored form of the weights with these logs."""
    limit = threshold(log_weights)
    depth = math.log(limit) - log_weights
    is_tiny = depth > 0
    return jnp.where(is_tiny, limit / (1 + jnp.where(is_tiny, depth, 0)), jnp.exp(log_weights))


def unpack(weights: Array) -> Array:
    """The log weights that :func:`pack` was given."""
    limit = threshold(weights)
    is_tiny = (weights < limit) & (weights > 0)
    scaled = jnp.where(is_tiny, weights, limit) * (1 / limit)
    plain = safe_log(jnp.where(is_tiny, 1, weights))
    return jnp.where(is_tiny, math.log(limit) + 1 - 1 / scaled, plain)


def log_pack_slope(weights: Array) -> Array:
    """The log of the derivative of :func:`pack`, from its result."""
    log_stored = safe_log(weights)
    return log_stored + jnp.minimum(log_stored - math.log(threshold(weights)), 0)
