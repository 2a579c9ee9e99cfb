# SPDX-License-Identifier: Apache-2.0
"""The binary Concrete distribution, on the unit interval, on logits and rounded."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_sigmoid, sigmoid, softplus
from jax.scipy.special import logit
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints, kl_divergence
from numpyro.distributions.util import clamp_probs, lazy_property, promote_shapes, validate_sample
from numpyro.util import not_jax_tracer

from numpyro_nonparam.distributions.constraints import zero_or_one
from numpyro_nonparam.distributions.util import register_vmap_over


class _Relaxed(Distribution):
    """The parameters that the three forms share."""

    arg_constraints = {
        "temperature": constraints.positive,
        "probs": constraints.unit_interval,
        "logits": constraints.real,
    }
    reparametrized_params = ["temperature", "probs", "logits"]
    pytree_data_fields = ("temperature", "logits")

    def __init__(
        self,
        temperature: ArrayLike,
        probs: ArrayLike | None = None,
        logits: ArrayLike | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if probs is not None and logits is None:
            self.probs = probs
            with jax.ensure_compile_time_eval():
                logits = logit(clamp_probs(1.0 * probs))
        elif probs is not None or logits is None:
            raise ValueError("Give exactly one of `probs` and `logits`.")
        self.temperature, self.logits = promote_shapes(temperature, logits)
        batch_shape = lax.broadcast_shapes(jnp.shape(temperature), jnp.shape(logits))
        super().__init__(batch_shape, validate_args=validate_args)

    @lazy_property
    def probs(self) -> Array:
        return sigmoid(self.logits)

    def logit_form(self) -> "LogitRelaxedBernoulli":
        """The distribution that :class:`LogitReparam` samples in place of this one."""
        return LogitRelaxedBernoulli(self.temperature, logits=self.logits, validate_args=False)


@register_vmap_over
class LogitRelaxedBernoulli(_Relaxed):
    r"""
    The logit of a :class:`RelaxedBernoulli`: :math:`x = (\ell + L) / T` with :math:`L` standard
    logistic. It loses nothing to rounding at any temperature, so it is the form for latent sites.

    :param temperature: :math:`T > 0`.
    :param probs: the chance that :math:`x > 0`.
    :param logits: :math:`\ell`, the logit of that chance. Give this or ``probs``.

    >>> p, q = LogitRelaxedBernoulli(1e-6, 0.3), LogitRelaxedBernoulli(1e-6, 0.8)
    >>> round(float(kl_divergence(p, q)), 4)
    0.7697
    """

    support = constraints.real

    def _standardize(self, value: ArrayLike) -> Array:
        return jnp.multiply(self.temperature, value) - self.logits

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        return (self.logits + jax.random.logistic(key, self.shape(sample_shape))) / self.temperature

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        noise = self._standardize(value)
        return jnp.log(self.temperature) + log_sigmoid(noise) + log_sigmoid(-noise)

    def cdf(self, value: ArrayLike) -> Array:
        return sigmoid(self._standardize(value))

    def icdf(self, q: ArrayLike) -> Array:
        return (self.logits + logit(q)) / self.temperature

    @property
    def mean(self) -> Array:
        return jnp.divide(self.logits, self.temperature)

    @property
    def variance(self) -> Array:
        return jnp.broadcast_to((np.pi / self.temperature) ** 2 / 3, self.batch_shape)

    def entropy(self) -> Array:
        return jnp.broadcast_to(2 - jnp.log(self.temperature), self.batch_shape)


@register_vmap_over
class RelaxedBernoulli(_Relaxed):
    r"""
    The relaxed Bernoulli, :math:`y = \sigma((\ell + L) / T)` with :math:`L` standard logistic.

    At low temperatures most draws lie closer to 0 or 1 than a float can. They are clipped, and
    :meth:`log_prob` gives the two end values the log of the mass they stand for. An ELBO is then a
    true bound, but its gradient misses the clipped draws: wrap latent sites in
    :class:`LogitReparam`, which is exact at any temperature.

    :param temperature: :math:`T > 0`.
    :param probs: the chance that :math:`y > 1/2`.
    :param logits: :math:`\ell`, the logit of that chance. Give this or ``probs``.

    >>> relaxed = RelaxedBernoulli(1e-6, probs=0.3)
    >>> round(float(jnp.exp(relaxed.log_prob(1.0))), 4)
    0.3
    """

    support = constraints.unit_interval

    def from_logits(self, logits: ArrayLike) -> Array:
        """The value that a draw of :meth:`logit_form` stands for."""
        return clamp_probs(sigmoid(logits))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.from_logits(self.logit_form().sample(key, sample_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        dtype = jnp.result_type(value, float)
        lowest, highest = clamp_probs(jnp.array([0, 1], dtype))
        value = jnp.clip(value, lowest, highest)
        base, point = self.logit_form(), logit(value)
        noise = base._standardize(point)
        density = base.log_prob(point) - jnp.log(value) - jnp.log1p(-value)
        mass = log_sigmoid(jnp.where(value == lowest, noise, -noise))
        return jnp.where((value == lowest) | (value == highest), mass, density)

    def cdf(self, value: ArrayLike) -> Array:
        return self.logit_form().cdf(logit(jnp.clip(value, 0, 1)))

    def icdf(self, q: ArrayLike) -> Array:
        return self.from_logits(self.logit_form().icdf(q))


@register_vmap_over
class RelaxedBernoulliStraightThrough(_Relaxed):
    r"""
    A :class:`RelaxedBernoulli` rounded to 0 or 1 that keeps the gradient of the unrounded draw.
    Its values are exactly Bernoulli, and so are its ``log_prob``, moments and KL divergence.
    Gradients through a draw are biased, as those of any straight-through estimator are.

    :param temperature: :math:`T > 0`, which affects only gradients.
    :param probs: the chance of a 1.
    :param logits: the logit of that chance. Give this or ``probs``.

    >>> float(RelaxedBernoulliStraightThrough(0.5, logits=50.0).sample(jax.random.key(0)))
    1.0
    """

    support = zero_or_one

    def from_logits(self, logits: ArrayLike) -> Array:
        """The value that a draw of :meth:`logit_form` stands for."""
        soft = sigmoid(logits)
        return jnp.greater(logits, 0) + (soft - lax.stop_gradient(soft))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.from_logits(self.logit_form().sample(key, sample_shape))

    def _mean_log_prob(self, chance: ArrayLike) -> Array:
        total = chance * log_sigmoid(self.logits) + (1 - chance) * log_sigmoid(-self.logits)
        return jnp.broadcast_to(total, lax.broadcast_shapes(total.shape, self.batch_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return self._mean_log_prob(value)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.probs, self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.mean * sigmoid(-self.logits)

    def entropy(self) -> Array:
        return -self._mean_log_prob(self.mean)


@kl_divergence.register(RelaxedBernoulliStraightThrough, RelaxedBernoulliStraightThrough)
def _kl_rounded(p: RelaxedBernoulliStraightThrough, q: RelaxedBernoulliStraightThrough) -> Array:
    return -q._mean_log_prob(p.mean) - p.entropy()


@kl_divergence.register(RelaxedBernoulli, RelaxedBernoulli)
@kl_divergence.register(LogitRelaxedBernoulli, LogitRelaxedBernoulli)
def _kl_relaxed(p: _Relaxed, q: _Relaxed) -> Array:
    # Traced temperatures take the general route even if equal, since their gradients need it.
    known = not_jax_tracer(p.temperature) and not_jax_tracer(q.temperature)
    if known and np.all(np.equal(p.temperature, q.temperature)):
        kl = _kl_shifted_logistic(jnp.subtract(p.logits, q.logits))
    else:
        ratio = jnp.divide(q.temperature, p.temperature)
        kl = _kl_logistic(ratio, ratio * p.logits - q.logits)
    return jnp.broadcast_to(kl, lax.broadcast_shapes(p.batch_shape, q.batch_shape))


@jax.jit
def _kl_shifted_logistic(shift: Array) -> Array:
    r""":math:`d \coth(d / 2) - 2`."""
    is_small = jnp.abs(shift) < 0.1
    large, square = jnp.where(is_small, 1.0, shift), jnp.where(is_small, shift, 0.0) ** 2
    series = square * (1 / 6 - square * (1 / 360 - square * (1 / 15120 - square / 604800)))
    return jnp.where(is_small, series, large / jnp.tanh(large / 2) - 2)


@jax.jit
def _kl_logistic(slope: Array, shift: Array) -> Array:
    """The divergence of ``slope * L + shift`` from ``L``, for a standard logistic ``L``."""
    # The cross entropy is E[softplus(u) + softplus(-u)] at u = slope * L + shift. A softplus is
    # itself a mean over a logistic, and swapping the two turns a slope above 1 into its inverse.
    # The integrand then has no pole within pi of the real line, where the trapezoid rule with
    # steps of 1/2 is exact to float64.
    scale = jnp.where(slope > 1, slope, 1.0)
    nodes = np.arange(-40, 40.25, 0.5)
    weights = 0.125 / np.cosh(nodes / 2) ** 2
    u = (slope / scale / scale)[..., None] * nodes + (shift / scale)[..., None]
    return scale * jnp.sum(weights * (softplus(u) + softplus(-u)), axis=-1) - jnp.log(slope) - 2
