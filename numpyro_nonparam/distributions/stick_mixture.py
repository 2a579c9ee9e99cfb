# SPDX-License-Identifier: Apache-2.0
"""A finite mixture given by log weights."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.util import validate_sample

from numpyro_nonparam.distributions.constraints import log_weights as log_weights_constraint
from numpyro_nonparam.distributions.tfp import as_numpyro
from numpyro_nonparam.distributions.util import register_vmap_over
from numpyro_nonparam.ops.arrays import namespace
from numpyro_nonparam.ops.special import logsumexp

_BOUNDED = (
    constraints.greater_than,
    constraints.less_than,
    constraints.interval,
    constraints.integer_greater_than,
    constraints.integer_interval,
)


@register_vmap_over
class StickMixture(Distribution):
    r"""
    A mixture with its labels summed out, :math:`p(x) = \sum_k w_k \, p_k(x)`.

    Unlike :class:`~numpyro.distributions.MixtureSameFamily`, it keeps the weights as logs and
    takes any component: one from TFP, or one whose support depends on its parameters. Gradients
    stay finite where a weight is 0 or a value lies outside some components' support.

    :param log_weights: an array of shape ``(..., K)``, which is normalised on use and may hold
        ``-inf``.
    :param component: a distribution whose last batch dimension, of size ``K``, is the component.

    >>> from numpyro.distributions import Normal
    >>> normals = Normal(jnp.array([-1.0, 0.0, 2.0]), 1.0)
    >>> mixture = StickMixture(jnp.log(jnp.array([0.0, 0.4, 0.6])), normals)
    >>> round(float(mixture.log_prob(0.0)), 4)
    -1.6504
    """

    arg_constraints = {"log_weights": log_weights_constraint}
    pytree_data_fields = ("log_weights", "component")

    def __init__(
        self, log_weights: ArrayLike, component: Any, *, validate_args: bool | None = None
    ) -> None:
        self.log_weights = log_weights
        self.component = as_numpyro(component)
        weights_shape, component_shape = jnp.shape(log_weights), self.component.batch_shape
        if not weights_shape or weights_shape[-1:] != component_shape[-1:]:
            raise ValueError(
                "The last axis of `log_weights` and the last batch dimension of `component` must "
                f"both index the components; got shapes {weights_shape} and {component_shape}. "
                "For vector data, move the columns into the event with `.to_event(1)`."
            )
        batch_shape = lax.broadcast_shapes(weights_shape[:-1], component_shape[:-1])
        super().__init__(batch_shape, self.component.event_shape, validate_args=validate_args)

    @property
    def num_components(self) -> int:
        return jnp.shape(self.log_weights)[-1]

    @property
    def weights(self) -> Array:
        """The normalised weights, of shape ``(..., K)``."""
        return jax.nn.softmax(jnp.asarray(self.log_weights))

    @property
    def _component_axis(self) -> int:
        return -1 - self.event_dim

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        """The components' support; where their bounds differ, the interval that covers all."""
        return self._cover(self.component.support)

    def _cover(self, support: Any) -> constraints.Constraint:
        if support is None:  # as NumPyro's wrapper reports a discrete TFP distribution
            return constraints.dependent(is_discrete=True, event_dim=self.event_dim)
        if not _varies(support):
            return support
        if isinstance(support, constraints.independent):
            base = self._cover(support.base_constraint)
            if constraints.is_dependent(base):
                return base
            return constraints.independent(base, support.reinterpreted_batch_ndims)
        if not isinstance(support, _BOUNDED):
            return constraints.dependent(is_discrete=support.is_discrete, event_dim=self.event_dim)
        cover = copy.copy(support)
        for name in ("lower_bound", "upper_bound"):
            bound: Any = getattr(support, name, 0)
            if jnp.ndim(bound) > self.event_dim:
                xp = namespace(bound)
                widest = xp.min if name == "lower_bound" else xp.max
                setattr(cover, name, widest(bound, axis=self._component_axis))
        return cover

    def _validate_sample(self, value: ArrayLike) -> ArrayLike:
        support = self.support
        if constraints.is_dependent(support) or from_tfp(support):
            return True
        # NumPyro's constraints cannot compare a NumPy value with traced bounds.
        xp = namespace(value, *jax.tree.leaves(support))
        return super()._validate_sample(xp.asarray(value))

    def _against_components(self, value: ArrayLike) -> Array:
        # A NumPy value stays one, so that a component can centre float64 data before it casts.
        return namespace(value).expand_dims(value, self._component_axis)

    def component_log_probs(self, value: ArrayLike) -> Array:
        """Each component's log density without its weight, of shape ``(..., K)``."""
        value = self._against_components(value)
        support = self.component.support
        if support is None or from_tfp(support) or not _varies(support):
            return self.component.log_prob(value)
        # Outside its support a NumPyro density may be finite or NaN, and so may its gradient, so
        # each component is asked only about a point that it covers.
        value = jnp.asarray(value)
        inside = jnp.asarray(support(value))
        shape = lax.broadcast_shapes(value.shape, self.component.shape())
        feasible = support.feasible_like(jnp.broadcast_to(value, shape))
        safe = jnp.where(inside.reshape(inside.shape + (1,) * support.event_dim), value, feasible)
        return jnp.where(inside, self.component.log_prob(safe), -jnp.inf)

    @validate_sample
    def log_prob(self, value: ArrayLike, intermediates: list[Any] | None = None) -> Array:
        return _mix(self.log_weights, self.component_log_probs(value))

    def sample_with_intermediates(
        self, key: Array | None, sample_shape: tuple[int, ...] = ()
    ) -> tuple[Array, list[Array]]:
        """Return the draws, and a list that holds their labels."""
        assert key is not None
        label_key, value_key = jax.random.split(key)
        shape = sample_shape + self.batch_shape
        labels = jax.random.categorical(label_key, self.log_weights, shape=shape)
        values = self.component.expand((*shape, self.num_components)).sample(value_key)
        index = labels.reshape(shape + (1,) * (1 + self.event_dim))
        chosen = jnp.take_along_axis(values, index, axis=self._component_axis)
        return chosen.squeeze(self._component_axis), [labels]

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.sample_with_intermediates(key, sample_shape)[0]

    def _average(self, values: Array) -> Array:
        weights = self.weights.reshape(jnp.shape(self.log_weights) + (1,) * self.event_dim)
        total = jnp.sum(weights * jnp.where(weights > 0, values, 0), axis=self._component_axis)
        return jnp.broadcast_to(total, self.shape())

    @property
    def mean(self) -> Array:
        return self._average(self.component.mean)

    @property
    def variance(self) -> Array:
        offsets = self.component.mean - self._against_components(self.mean)
        return self._average(self.component.variance + offsets**2)

    def cdf(self, value: ArrayLike) -> Array:
        if self.event_shape:
            raise NotImplementedError("The CDF is defined only for scalar components.")
        return jnp.sum(self.weights * self.component.cdf(self._against_components(value)), axis=-1)


@jax.jit
def _mix(log_weights: Array, log_probs: Array) -> Array:
    return logsumexp(log_weights + log_probs) - logsumexp(log_weights)


def from_tfp(support: Any) -> bool:
    """Whether this wraps a TFP bijector. NumPyro only guesses at which values those allow."""
    return hasattr(getattr(support, "base_constraint", support), "bijector")


def _varies(support: Any) -> bool:
    """Whether a support holds arrays, and so may differ between components."""
    if from_tfp(support):
        support = getattr(support, "base_constraint", support).bijector
    return any(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(support))


@promote_batch_shape.register
def _promote_batch_shape(d: StickMixture) -> StickMixture:
    promoted = copy.copy(d)
    promoted.component = promote_batch_shape(d.component)
    promoted._batch_shape = lax.broadcast_shapes(
        jnp.shape(d.log_weights)[:-1], promoted.component.batch_shape[:-1]
    )
    return promoted
