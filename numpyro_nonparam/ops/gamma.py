# SPDX-License-Identifier: Apache-2.0
"""Differentiable logs of gamma draws that are cheap to compile."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_BOOST = 8
# A proposal at a shape of 8 or more fails with chance under 0.004, so all four fail in under
# one draw in a billion.
_PROPOSALS = 4


@jax.jit
def log_gamma_draws(key: Array, concentration: ArrayLike) -> Array:
    r"""
    Draw :math:`\log G` with :math:`G \sim \mathrm{Gamma}(a, 1)`, differentiably in :math:`a`.

    The shape is first raised by :math:`B = 8`, using the identity in distribution

    .. math:: \log G(a) = \log G(a + B) + \sum_{i < B} \frac{\log U_i}{a + i},

    and :math:`G(a + B) = d\,(1 + z / \sqrt{9d})^3`, with :math:`d = a + B - 1/3`, comes from
    Marsaglia and Tsang's rejection sampler with a fixed number of proposals, so that there is no
    loop to compile. The gradient holds the accepted :math:`z` fixed. It ignores how acceptance
    depends on :math:`a`, which biases the gradient of :math:`E \log G` by a relative error of
    under :math:`2 \cdot 10^{-4}` at every :math:`a` (most near :math:`a = 5`).

    :param key: a PRNG key.
    :param concentration: the shape parameters :math:`a > 0`.
    :return: one independent draw for each element of ``concentration``.

    >>> draws = log_gamma_draws(jax.random.key(0), jnp.full(1000, 1e-3))
    >>> bool(jnp.isfinite(draws).all())
    True
    """
    concentration = jnp.asarray(concentration, jnp.result_type(concentration, float))
    # Flat random arrays compile several times faster than shaped ones.
    shape, dtype, concentration = concentration.shape, concentration.dtype, concentration.ravel()
    layers = _BOOST + 2 * _PROPOSALS
    uniform = jax.random.uniform(key, (layers * concentration.size,), dtype)
    uniform += jnp.finfo(dtype).eps / 2  # the middle of each cell of the grid: never 0 or 1
    uniform = uniform.reshape(layers, concentration.size)
    for_boost, for_normal, for_test = jnp.split(uniform, [_BOOST, _BOOST + _PROPOSALS])

    d = concentration + (_BOOST - 1 / 3)
    normals = math.sqrt(2) * lax.erf_inv(2 * for_normal - 1)
    accepted = jnp.log(for_test) < _log_acceptance(normals, lax.stop_gradient(d))
    normal = jnp.zeros_like(d)
    for proposal in range(_PROPOSALS):
        normal = jnp.where(accepted[proposal], normals[proposal], normal)

    steps = np.arange(_BOOST, dtype=dtype)[:, None]
    boost = jnp.sum(jnp.log(for_boost) / (concentration + steps), axis=0)
    return (jnp.log(d) + 3 * jnp.log1p(normal * lax.rsqrt(9 * d)) + boost).reshape(shape)


def _log_acceptance(normal: Array, d: Array) -> Array:
    # The usual z^2 / 2 + d (1 - v + log v) is 3d times what log(1 + t) leaves after three terms of
    # its series. For large d that difference cancels to nothing, so the next terms stand in.
    t = normal * lax.rsqrt(9 * d)
    direct = jnp.log1p(jnp.maximum(t, -1)) - t * (1 - t * (1 / 2 - t / 3))
    series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t / 7)))
    return 3 * d * jnp.where(jnp.abs(t) < 0.02, series, direct)
