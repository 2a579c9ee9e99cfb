# SPDX-License-Identifier: Apache-2.0
"""The logit of a beta variable: the form in which sample sites hold sticks."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc, digamma, polygamma
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, kl_divergence
from numpyro.distributions.util import promote_shapes, validate_sample

from numpyro_nonparam.distributions.util import register_vmap_over
from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.special import digamma_remainder, exp_remainder, gammaln_remainder


@register_vmap_over
class LogitBeta(Distribution):
    r"""
    The distribution of :math:`x = \log v - \log(1 - v)` for :math:`v \sim \mathrm{Beta}(a, b)`:

    .. math:: p(x) = \frac{\sigma(x)^a \, \sigma(-x)^b}{B(a, b)}.

    Most draws of ``Beta(1, 0.01)`` round to 1 in any float type, and their logits do not. The
    density and the KL divergence stay accurate in float32 for concentrations from 0.01 to a
    million.

    :param concentration1: :math:`a > 0`.
    :param concentration0: :math:`b > 0`.

    >>> round(float(LogitBeta(1.0, 0.01).mean), 2)
    99.98
    """

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    reparametrized_params = ["concentration1", "concentration0"]
    support = constraints.real

    def __init__(
        self,
        concentration1: ArrayLike,
        concentration0: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0 = promote_shapes(concentration1, concentration0)
        batch_shape = lax.broadcast_shapes(jnp.shape(concentration1), jnp.shape(concentration0))
        super().__init__(batch_shape, validate_args=validate_args)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return _sample(key, self.concentration1, self.concentration0, self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return _log_prob(self.concentration1, self.concentration0, value)

    def cdf(self, value: ArrayLike) -> Array:
        a, b, value = _as_floats(self.concentration1, self.concentration0, value)
        # Work from the nearer end, where the fraction does not round to 1. Once the fraction
        # underflows, the tail is the density over its rate of decay.
        lower = value < 0
        near, far = jnp.where(lower, a, b), jnp.where(lower, b, a)
        fraction = jax.nn.sigmoid(jnp.where(lower, value, -value))
        underflows = fraction < jnp.finfo(value.dtype).tiny
        tail = jnp.where(
            underflows,
            jnp.exp(_log_prob(a, b, value)) / near,
            betainc(near, far, jnp.where(underflows, 0.5, fraction)),
        )
        tail = jnp.where(jnp.isinf(value), 0.0, tail)
        return jnp.where(lower, tail, 1 - tail)

    @property
    def mean(self) -> Array:
        a, b = _as_floats(self.concentration1, self.concentration0)
        return digamma(a) - digamma(b)

    @property
    def variance(self) -> Array:
        a, b = _as_floats(self.concentration1, self.concentration0)
        return polygamma(1, a) + polygamma(1, b)

    @property
    def mode(self) -> Array:
        return jnp.log(jnp.divide(self.concentration1, self.concentration0))

    def entropy(self) -> Array:
        return _cross_entropy(*(self.concentration1, self.concentration0) * 2)


def _as_floats(*arrays: ArrayLike) -> list[Array]:
    dtype = jnp.result_type(*arrays, float)
    return jnp.broadcast_arrays(*(jnp.asarray(array, dtype) for array in arrays))


@jax.jit(static_argnames="shape")
def _sample(key: Array, a: ArrayLike, b: ArrayLike, shape: tuple[int, ...]) -> Array:
    pair = jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)])
    draws = log_gamma_draws(key, pair)
    return draws[0] - draws[1]


def _log_shares(a: Array, b: Array) -> tuple[Array, Array]:
    """The logs of the mean fraction and of its complement."""
    return -jnp.log1p(b / a), -jnp.log1p(a / b)


def _negative_log_prob(a: Array, b: Array, log_taken: Array, log_left: Array) -> Array:
    # With p = a / (a + b), log B(a, b) is a log p + b log(1 - p) plus small remainders. What is
    # left, a log(v / p) + b log((1 - v) / (1 - p)), has first-order terms that cancel exactly.
    log_share1, log_share0 = _log_shares(a, b)
    deviance = a * exp_remainder(log_taken - log_share1) + b * exp_remainder(log_left - log_share0)
    remainders = gammaln_remainder(jnp.stack([a, b, a + b]))
    return deviance + remainders[0] + remainders[1] - remainders[2]


@jax.jit
def _log_prob(a: ArrayLike, b: ArrayLike, value: ArrayLike) -> Array:
    a, b = _as_floats(a, b)
    (value,) = _as_floats(value)
    return -_negative_log_prob(a, b, jax.nn.log_sigmoid(value), jax.nn.log_sigmoid(-value))


@jax.jit
def _cross_entropy(a: ArrayLike, b: ArrayLike, c: ArrayLike, d: ArrayLike) -> Array:
    """The mean of ``-LogitBeta(c, d).log_prob`` under ``LogitBeta(a, b)``."""
    (a, b), (c, d) = _as_floats(a, b), _as_floats(c, d)
    # The log density is linear in log v and log(1 - v): evaluate it at the mean fraction, then
    # add the gaps between E log v and log E v.
    remainders = digamma_remainder(jnp.stack([a, b, a + b]))
    gaps = c * (remainders[0] - remainders[2]) + d * (remainders[1] - remainders[2])
    return _negative_log_prob(c, d, *_log_shares(a, b)) - gaps


@kl_divergence.register(LogitBeta, LogitBeta)
@jax.jit
def _kl_logit_beta(p: LogitBeta, q: LogitBeta) -> Array:
    cross_entropy = _cross_entropy(
        p.concentration1, p.concentration0, q.concentration1, q.concentration0
    )
    return cross_entropy - p.entropy()
