# SPDX-License-Identifier: Apache-2.0
"""
Special functions with their large leading terms taken out.

A difference of ``gammaln`` values at a million loses every digit in float32. Callers cancel the
leading terms on paper and add these small remainders.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln
from jax.typing import ArrayLike

# From here on, five terms of Stirling's series are good to 2e-14.
_ASYMPTOTIC = 10.0
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)


def safe_log(x: ArrayLike) -> Array:
    """The logarithm, with a gradient of 0 where it is ``-inf``."""
    is_zero = jnp.equal(x, 0)
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, x)))


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    total = jnp.zeros_like(x)
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _small_and_large(x: ArrayLike) -> tuple[Array, Array, Array]:
    is_small = jnp.less(x, _ASYMPTOTIC)
    return is_small, jnp.where(is_small, x, _ASYMPTOTIC), jnp.where(is_small, _ASYMPTOTIC, x)


@jax.custom_jvp
def gammaln_remainder(x: ArrayLike) -> Array:
    r""":math:`\log \Gamma(x) - (x \log x - x)`, for :math:`x > 0`."""
    is_small, small, large = _small_and_large(x)
    terms = [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)]
    series = _polynomial(1 / large**2, terms) / large + (math.log(2 * math.pi) - jnp.log(large)) / 2
    return jnp.where(is_small, gammaln(small) - small * (jnp.log(small) - 1), series)


def digamma_remainder(x: ArrayLike) -> Array:
    r""":math:`\psi(x) - \log x`, for :math:`x > 0`."""
    is_small, small, large = _small_and_large(x)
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


@jax.jit
def log_rising_factorial(x: ArrayLike, count: ArrayLike) -> Array:
    r""":math:`\log \Gamma(x + n) - \log \Gamma(x)`, accurate when :math:`x` dwarfs :math:`n`."""
    total = jnp.add(x, count)
    leading = x * jnp.log1p(jnp.divide(count, x)) + count * (jnp.log(total) - 1)
    return leading + gammaln_remainder(total) - gammaln_remainder(x)


@jax.jit
def logsumexp(terms: ArrayLike) -> Array:
    """Log-sum-exp over the last axis. Its gradient is 0, not NaN, if all terms are ``-inf``."""
    peak = jax.lax.stop_gradient(jnp.max(terms, axis=-1))
    empty = jnp.isneginf(peak)
    shift = jnp.where(jnp.isfinite(peak), peak, 0.0)
    total = jnp.sum(jnp.exp(terms - shift[..., None]), axis=-1)
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1.0, total)) + shift)
