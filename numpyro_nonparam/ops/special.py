# SPDX-License-Identifier: Apache-2.0
"""
Special functions with their large leading terms taken out.

A difference of ``gammaln`` values at a million loses every digit in float32. Callers cancel the
leading terms on paper and add these small remainders.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numpyro_nonparam.ops.arrays import Array, digamma, gammaln, namespace

# From here on, five terms of Stirling's series are good to 2e-14.
_ASYMPTOTIC = 10.0
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


def safe_log(x: ArrayLike) -> Array:
    """The logarithm, with a gradient of 0 where it is ``-inf``."""
    is_zero = jnp.equal(x, 0)
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, x)))


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total = namespace(x).zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _small_and_large(x: Array) -> tuple[Array, Array, Array]:
    xp, is_small = namespace(x), x < _ASYMPTOTIC
    return is_small, xp.where(is_small, x, _ASYMPTOTIC), xp.where(is_small, _ASYMPTOTIC, x)


def _stirling_remainder(x: Array) -> Array:
    xp, (is_small, small, large) = namespace(x), _small_and_large(x)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    series = _polynomial(large**-2, terms) / large + (math.log(2 * math.pi) - xp.log(large)) / 2
    return xp.where(is_small, gammaln(small) - small * (xp.log(small) - 1), series)


@jax.custom_jvp
def gammaln_remainder(x: ArrayLike) -> Array:
    r""":math:`\log \Gamma(x) - (x \log x - x)`, for :math:`x > 0`."""
    return _stirling_remainder(jnp.asarray(x))


def digamma_remainder(x: ArrayLike) -> Array:
    r""":math:`\psi(x) - \log x`, for :math:`x > 0`."""
    is_small, small, large = _small_and_large(jnp.asarray(x))
    terms = [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)]
    series = -(0.5 + _polynomial(1 / large**2, terms) / large) / large
    return jnp.where(is_small, digamma(small) - jnp.log(small), series)


@jax.custom_jvp
def exp_remainder(x: ArrayLike) -> Array:
    r""":math:`e^x - 1 - x`, with full relative precision near 0."""
    is_small = jnp.abs(x) < 0.1
    small = jnp.where(is_small, x, 0.0)
    series = small**2 * _polynomial(small, [1 / math.factorial(n) for n in range(2, 10)])
    return jnp.where(is_small, series, jnp.expm1(x) - x)


# Differentiating the series and their branches would treble what there is to compile.
gammaln_remainder.defjvps(lambda tangent, _, x: tangent * digamma_remainder(x))
exp_remainder.defjvps(lambda tangent, _, x: tangent * jnp.expm1(x))


def log_rising(x: Array, count: Array) -> Array:
    r""":math:`\log \Gamma(x + n) - \log \Gamma(x)`, accurate when :math:`x` dwarfs :math:`n`."""
    xp, total = namespace(x, count), x + count
    remainder = _stirling_remainder if xp is np else gammaln_remainder
    leading = x * xp.log1p(count / x) + count * (xp.log(total) - 1)
    return leading + remainder(total) - remainder(x)


log_rising_factorial = jax.jit(log_rising)
"""The same in JAX, whatever the arguments."""


@jax.jit
def logsumexp(terms: ArrayLike) -> Array:
    """Log-sum-exp over the last axis. Its gradient is 0, not NaN, if all terms are ``-inf``."""
    peak = jax.lax.stop_gradient(jnp.max(terms, axis=-1))
    empty = jnp.isneginf(peak)
    shift = jnp.where(jnp.isfinite(peak), peak, 0.0)
    total = jnp.sum(jnp.exp(terms - shift[..., None]), axis=-1)
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1.0, total)) + shift)
