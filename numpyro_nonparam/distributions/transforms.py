# SPDX-License-Identifier: Apache-2.0
"""Stick breaking, and the Indian buffet's running product, as NumPyro transforms."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import biject_to, transforms
from numpyro.distributions.constraints import Constraint, independent, real_vector, unit_interval

from numpyro_nonparam.distributions import constraints
from numpyro_nonparam.ops import sticks, tiny
from numpyro_nonparam.ops.special import safe_log


def _as_float(x: Any) -> Array:
    return jnp.asarray(x, jnp.result_type(x, float))


class _SticksToWeights(transforms.ParameterFreeTransform):
    """A map from ``K - 1`` sticks to ``K`` weights."""

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            raise ValueError("Sticks need at least one dimension.")
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if not shape:
            raise ValueError("Weights need at least one dimension.")
        return (*shape[:-1], shape[-1] - 1)


class StickBreaking(_SticksToWeights):
    r"""
    Map :math:`K - 1` stick fractions to :math:`K` weights that sum to 1:

    .. math:: w_k = v_k \prod_{j < k} (1 - v_j), \qquad v_K = 1.

    NumPyro's :class:`~numpyro.distributions.transforms.StickBreakingTransform` is another map,
    from shifted logits. Weights under 8e-25 (2e-294 in float64) are stored as
    :mod:`numpyro_nonparam.ops.tiny` describes, so that long vectors stay invertible.

    >>> StickBreaking()(jnp.array([0.5, 0.5, 0.5])).tolist()
    [0.5, 0.25, 0.125, 0.125]
    """

    domain = independent(unit_interval, 1)
    codomain = constraints.stick_simplex

    def __call__(self, x: Any) -> Array:
        x = _as_float(x)
        one = jnp.ones((*x.shape[:-1], 1), x.dtype)
        remaining = jnp.cumprod(jnp.concatenate([one, 1 - x], axis=-1), axis=-1)
        weights = jnp.concatenate([x, one], axis=-1) * remaining
        log_weights = self.log_weights(x)
        is_tiny = (weights < tiny.threshold(x)) & jnp.isfinite(log_weights)
        return jnp.where(is_tiny, tiny.pack(log_weights), weights)

    def log_weights(self, x: Any) -> Array:
        """The logs of the weights, which do not underflow however many sticks there are."""
        x = _as_float(x)
        log_left = jnp.where(x == 1, -jnp.inf, jnp.log1p(-jnp.where(x == 1, 0, x)))
        return sticks.break_sticks(safe_log(x), log_left)

    def _inverse(self, y: Any) -> Array:
        y = _as_float(y)
        # A finite stand-in for log 0 avoids 0 / 0 once the stick is used up.
        log_weights = jnp.maximum(tiny.unpack(y), jnp.finfo(y.dtype).min / 2)
        return jax.nn.sigmoid(sticks.stick_logits(log_weights))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        x = _as_float(x)
        to_logits = -jnp.sum(jnp.log(x) + jnp.log1p(-x), axis=-1)
        # Where a fraction is 0 or 1 the route through logits is inf - inf, so go directly.
        on_edge = jnp.any((x == 0) | (x == 1), axis=-1)
        times_counted = jnp.arange(x.shape[-1])[::-1]
        direct = jnp.sum(jax.scipy.special.xlog1py(times_counted, -x), axis=-1)
        return jnp.where(on_edge, direct, _log_det_from_logits(y) + to_logits)


class LogitStickBreaking(_SticksToWeights):
    """
    :class:`StickBreaking` from the logits of the fractions, which can come closer to 1 than the
    fractions can. It is what ``biject_to`` gives for the support of :class:`GEM`.

    >>> LogitStickBreaking()(jnp.zeros(2)).tolist()
    [0.5, 0.25, 0.25]
    """

    domain = real_vector
    codomain = constraints.stick_simplex

    def __call__(self, x: Any) -> Array:
        return _weights_from_logits(x)

    def _inverse(self, y: Any) -> Array:
        return _logits_from_weights(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return _log_det_from_logits(y)


@jax.jit
def _weights_from_logits(logits: Array) -> Array:
    return tiny.pack(sticks.log_stick_weights(logits))


@jax.jit
def _logits_from_weights(weights: Array) -> Array:
    return sticks.stick_logits(tiny.unpack(_as_float(weights)))


@jax.jit
def _log_det_from_logits(weights: Array) -> Array:
    # The Jacobian is triangular. Its diagonal, w_k (1 - v_k), multiplies to the product of all w.
    return jnp.sum(tiny.log_pack_slope(_as_float(weights)), axis=-1)


class LogStickBreaking(_SticksToWeights):
    """
    :class:`StickBreaking` in log space: from the logits of the fractions to log weights.
    The Jacobian is that of the first ``K - 1`` log weights.

    >>> LogStickBreaking()(jnp.array([1e4, 1e4])).tolist()
    [0.0, -10000.0, -20000.0]
    """

    domain = real_vector
    codomain = constraints.log_simplex

    def __call__(self, x: Any) -> Array:
        return sticks.log_stick_weights(x)

    def _inverse(self, y: Any) -> Array:
        return sticks.stick_logits(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.asarray(y)[..., -1]


class RunningProduct(transforms.ParameterFreeTransform):
    r"""
    Map :math:`K` stick fractions to :math:`K` feature chances, :math:`\pi_k = \prod_{j \le k} v_j`.
    With :math:`v_j \sim \mathrm{Beta}(\alpha, 1)` these are the Indian buffet process's.

    >>> RunningProduct()(jnp.array([0.5, 0.5, 0.5])).tolist()
    [0.5, 0.25, 0.125]
    """

    domain = independent(unit_interval, 1)
    codomain = constraints.decreasing_unit_vector

    def __call__(self, x: Any) -> Array:
        return jnp.cumprod(_as_float(x), axis=-1)

    def _inverse(self, y: Any) -> Array:
        y = _as_float(y)
        before = jnp.concatenate([jnp.ones_like(y[..., :1]), y[..., :-1]], axis=-1)
        return jnp.minimum(y / jnp.where(before > 0, before, 1), 1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.sum(jnp.cumsum(jnp.log(x[..., :-1]), axis=-1), axis=-1)


class LogRunningProduct(transforms.ParameterFreeTransform):
    """
    :class:`RunningProduct` in log space: from the logits of the fractions to log chances.

    >>> LogRunningProduct()(jnp.array([-1e4, -1e4])).tolist()
    [-10000.0, -20000.0]
    """

    domain = real_vector
    codomain = constraints.decreasing_log_vector

    def __call__(self, x: Any) -> Array:
        return sticks.log_running_product(x)

    def _inverse(self, y: Any) -> Array:
        log_fractions = jnp.minimum(jnp.diff(_as_float(y), axis=-1, prepend=0), 0)
        return log_fractions - jnp.log(-jnp.expm1(log_fractions))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        return jnp.sum(jax.nn.log_sigmoid(-x), axis=-1)


@biject_to.register(constraints.stick_simplex)
def _to_stick_simplex(constraint: Constraint) -> transforms.Transform:
    return LogitStickBreaking()


@biject_to.register(constraints.log_simplex)
def _to_log_simplex(constraint: Constraint) -> transforms.Transform:
    return LogStickBreaking()


@biject_to.register(constraints.log_weights)
def _to_log_weights(constraint: Constraint) -> transforms.Transform:
    return biject_to(real_vector)


@biject_to.register(constraints.discount)
def _to_discount(constraint: Constraint) -> transforms.Transform:
    return transforms.SigmoidTransform()


@biject_to.register(constraints.decreasing_unit_vector)
def _to_decreasing_unit_vector(constraint: Constraint) -> transforms.Transform:
    return transforms.ComposeTransform([transforms.SigmoidTransform(), RunningProduct()])


@biject_to.register(constraints.decreasing_log_vector)
def _to_decreasing_log_vector(constraint: Constraint) -> transforms.Transform:
    return LogRunningProduct()


@biject_to.register(constraints.zero_or_one)
def _to_zero_or_one(constraint: Constraint) -> transforms.Transform:
    raise ValueError(
        "A straight-through site is 0 or 1, so it has no unconstrained form. Wrap the model in "
        "`handlers.reparam(model, config=LogitReparam.config)` to infer its logits."
    )
