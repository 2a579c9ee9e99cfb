# SPDX-License-Identifier: Apache-2.0
"""Distributions over weights that come from independent beta sticks."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, kl_divergence
from numpyro.distributions.constraints import independent, positive
from numpyro.distributions.util import promote_shapes, validate_sample

from numpyro_nonparam.distributions import constraints
from numpyro_nonparam.distributions.logit_beta import LogitBeta
from numpyro_nonparam.distributions.transforms import LogitStickBreaking
from numpyro_nonparam.distributions.util import check_same_event, check_size, register_vmap_over
from numpyro_nonparam.ops.arrays import namespace
from numpyro_nonparam.ops.sticks import break_sticks


class StickWeights(Distribution):
    r"""
    The base of distributions over :math:`K` weights whose :math:`K - 1` stick fractions are
    independent beta variables. A subclass supplies :attr:`sticks`.

    Inference works on the logits of the sticks. Weights under 8e-25 (2e-294 in float64) are stored
    as :mod:`numpyro_nonparam.ops.tiny` describes, and :meth:`log_prob` is the density of what is
    stored, so NUTS and SVI see the right prior where plain weights would underflow. For the log of
    such a weight use ``LogStickBreaking()(LogitStickBreaking().inv(weights))``, not ``jnp.log``.
    """

    support = constraints.stick_simplex

    @property
    def sticks(self) -> LogitBeta:
        """The logits of the fractions, with batch shape ``batch_shape + (K - 1,)``."""
        raise NotImplementedError

    @property
    def truncation(self) -> int:
        """The number of weights, :math:`K`."""
        return self.event_shape[0]

    def logit_form(self) -> Distribution:
        """The distribution that :class:`LogitReparam` samples in place of this one."""
        return self.sticks.to_event(1)

    def from_logits(self, logits: ArrayLike) -> Array:
        """The value that a draw of :meth:`logit_form` stands for."""
        return LogitStickBreaking()(logits)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.from_logits(self.sticks.sample(key, sample_shape))

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return _log_prob(self.sticks, value)

    def _concentrations(self) -> list[Array]:
        sticks = self.sticks
        return jnp.broadcast_arrays(1.0 * sticks.concentration1, 1.0 * sticks.concentration0)

    @property
    def mean(self) -> Array:
        a, b = self._concentrations()
        return jnp.exp(break_sticks(-jnp.log1p(b / a), -jnp.log1p(a / b)))

    @property
    def variance(self) -> Array:
        a, b = self._concentrations()
        # log(E w^2 / (E w)^2) is a sum over sticks as log w is, and has no cancellation.
        log_ratio = break_sticks(jnp.log1p(b / a / (a + b + 1)), jnp.log1p(a / b / (a + b + 1)))
        return jnp.exp(2 * jnp.log(self.mean) + log_ratio) * -jnp.expm1(-log_ratio)

    @property
    def mean_log_weights(self) -> Array:
        r""":math:`E \log w_k`."""
        a, b = self._concentrations()
        return break_sticks(digamma(a) - digamma(a + b), digamma(b) - digamma(a + b))

    def entropy(self) -> Array:
        """The entropy of the weights themselves, whatever form the tiny ones are stored in."""
        return self.sticks.entropy().sum(-1) + self.mean_log_weights.sum(-1)


@jax.jit
def _log_prob(sticks: LogitBeta, weights: Array) -> Array:
    inside = jnp.all(weights > 0, axis=-1)
    weights = jnp.where(inside[..., None], weights, 1.0)
    transform = LogitStickBreaking()
    logits = transform._inverse(weights)
    log_prob = sticks.log_prob(logits).sum(-1) - transform.log_abs_det_jacobian(logits, weights)
    return jnp.where(inside, log_prob, -jnp.inf)


@register_vmap_over
class GEM(StickWeights):
    r"""
    The first :math:`K` weights of a Dirichlet process, or of a Pitman-Yor process if there is a
    discount. The last weight takes all that the others leave.

    .. math:: w_k = v_k \prod_{j < k} (1 - v_j), \qquad
        v_k \sim \mathrm{Beta}(1 - d, \alpha + k d), \qquad v_K = 1.

    :param concentration: :math:`\alpha > 0`.
    :param truncation: :math:`K`, a Python integer; see :mod:`numpyro_nonparam.truncation`.
    :param discount: :math:`0 \le d < 1`.

    >>> [round(weight, 3) for weight in GEM(1.0, 4).mean.tolist()]
    [0.5, 0.25, 0.125, 0.125]
    """

    arg_constraints = {"concentration": positive, "discount": constraints.discount}
    reparametrized_params = ["concentration", "discount"]

    def __init__(
        self,
        concentration: ArrayLike,
        truncation: int,
        discount: ArrayLike = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.discount = promote_shapes(concentration, discount)
        batch_shape = lax.broadcast_shapes(jnp.shape(concentration), jnp.shape(discount))
        event_shape = (check_size("truncation", truncation),)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def sticks(self) -> LogitBeta:
        xp = namespace(self.concentration, self.discount)
        discount = xp.expand_dims(self.discount, -1)
        left = xp.expand_dims(self.concentration, -1) + discount * xp.arange(1, self.truncation)
        return LogitBeta(1 - discount, left, validate_args=False)


@register_vmap_over
class SymmetricDirichlet(StickWeights):
    r"""
    :math:`\mathrm{Dirichlet}(\alpha / K, \ldots, \alpha / K)`, whose partitions approach those of
    a Dirichlet process as :math:`K` grows. Its sticks are
    :math:`v_k \sim \mathrm{Beta}(\alpha / K, \alpha (K - k) / K)`.

    :param concentration: :math:`\alpha > 0`, the sum over all components.
    :param truncation: :math:`K`, a Python integer.

    >>> [round(weight, 3) for weight in SymmetricDirichlet(2.0, 4).mean.tolist()]
    [0.25, 0.25, 0.25, 0.25]
    """

    arg_constraints = {"concentration": positive}
    reparametrized_params = ["concentration"]

    def __init__(
        self, concentration: ArrayLike, truncation: int, *, validate_args: bool | None = None
    ) -> None:
        self.concentration = concentration
        event_shape = (check_size("truncation", truncation),)
        super().__init__(jnp.shape(concentration), event_shape, validate_args=validate_args)

    @property
    def sticks(self) -> LogitBeta:
        xp = namespace(self.concentration)
        each = xp.expand_dims(self.concentration, -1) / self.truncation
        return LogitBeta(each, each * xp.arange(self.truncation - 1, 0, -1), validate_args=False)


@register_vmap_over
class GeneralizedDirichlet(StickWeights):
    r"""
    Weights from sticks :math:`v_k \sim \mathrm{Beta}(a_k, b_k)`. This is the posterior of
    :class:`GEM` or :class:`SymmetricDirichlet` given counts, and so the natural guide for them.

    :param concentration1: :math:`a`, of shape ``(..., K - 1)``.
    :param concentration0: :math:`b`, of shape ``(..., K - 1)``.

    >>> GeneralizedDirichlet(jnp.array([5.0, 3.0]), jnp.array([4.0, 1.0])).event_shape
    (3,)
    """

    arg_constraints = {
        "concentration1": independent(positive, 1),
        "concentration0": independent(positive, 1),
    }
    reparametrized_params = ["concentration1", "concentration0"]

    def __init__(
        self,
        concentration1: ArrayLike,
        concentration0: ArrayLike,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0 = promote_shapes(concentration1, concentration0)
        shape = lax.broadcast_shapes(jnp.shape(concentration1), jnp.shape(concentration0))
        shape = LogitStickBreaking().forward_shape(shape)
        super().__init__(shape[:-1], shape[-1:], validate_args=validate_args)

    @property
    def sticks(self) -> LogitBeta:
        return LogitBeta(self.concentration1, self.concentration0, validate_args=False)


@kl_divergence.register(StickWeights, StickWeights)
def _kl_stick_weights(p: StickWeights, q: StickWeights) -> Array:
    check_same_event(p, q)
    return kl_divergence(p.sticks, q.sticks).sum(-1)
