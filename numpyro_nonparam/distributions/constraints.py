# SPDX-License-Identifier: Apache-2.0
"""Supports and parameter domains that NumPyro lacks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from numpyro_nonparam.ops.arrays import namespace
from numpyro_nonparam.ops.partitions import compare_neighbours


class _LogWeights(constraints._SingletonConstraint):
    """Vectors of logs of non-negative weights that are not all 0."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        return xp.isfinite(xp.max(x, axis=-1))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


class _Discount(constraints._Interval, constraints._SingletonConstraint):
    """The interval [0, 1)."""

    def __init__(self) -> None:
        super().__init__(0.0, 1.0)

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        return xp.greater_equal(x, 0) & xp.less(x, 1)

    def tree_flatten(self) -> Any:
        return (), ((), {})


class _ZeroOrOne(constraints._SingletonConstraint):
    """The floats 0 and 1. They carry gradients, so inference must not take them for discrete."""

    def __call__(self, x: Any) -> Array:
        return (x == 0) | (x == 1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


class _StickSimplex(constraints._Simplex):
    """The simplex, for sites whose unconstrained form is to be the logits of their sticks."""

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        # NumPyro's fixed 1e-6 is less than the rounding of a long float32 sum.
        tolerance = 1e-6 + x.shape[-1] ** 0.5 * jnp.finfo(jnp.result_type(x, float)).eps
        return xp.all(x >= 0, axis=-1) & (xp.abs(xp.sum(x, axis=-1) - 1) < tolerance)


class _LogSimplex(constraints._SingletonConstraint):
    """Vectors whose exponentials sum to 1."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        return stick_simplex(namespace(x).exp(x))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.log(stick_simplex.feasible_like(prototype))


class _DecreasingUnitVector(constraints._SingletonConstraint):
    """Vectors in [0, 1] that never increase."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        # A parallel running product multiplies in a different order for each element.
        slack = 1 + 16 * jnp.finfo(jnp.result_type(x, float)).eps
        in_order = xp.all(x[..., 1:] <= x[..., :-1] * slack, axis=-1)
        return in_order & xp.all((x >= 0) & (x <= 1), axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        size = jnp.shape(prototype)[-1]
        return jnp.broadcast_to(jnp.arange(size, 0, -1) / (size + 1), jnp.shape(prototype))


class _DecreasingLogVector(constraints._SingletonConstraint):
    """The logs of vectors in [0, 1] that never increase."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        slack = 1 - 16 * jnp.finfo(jnp.result_type(x, float)).eps
        return xp.all(x[..., 1:] <= x[..., :-1] * slack, axis=-1) & xp.all(x <= 0, axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.log(decreasing_unit_vector.feasible_like(prototype))


class _Partition(constraints._SingletonConstraint):
    """Label vectors that number their clusters 0, 1, 2, ... in order of first appearance."""

    event_dim = 1
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        highest = jax.lax.cummax(x, x.ndim - 1) if xp is jnp else xp.maximum.accumulate(x, -1)
        steps = xp.diff(highest, axis=-1, prepend=-1)
        return xp.all((x >= 0) & (x % 1 == 0) & (steps <= 1), axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


class _LeftOrdered(constraints._SingletonConstraint):
    """Binary matrices whose columns, read downwards as binary numbers, never increase."""

    event_dim = 2
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        xp = namespace(x)
        in_order = xp.all(compare_neighbours(x) >= 0, axis=-1)
        return in_order & xp.all((x == 0) | (x == 1), axis=(-2, -1))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


decreasing_log_vector = _DecreasingLogVector()
decreasing_unit_vector = _DecreasingUnitVector()
discount = _Discount()
left_ordered = _LeftOrdered()
log_simplex = _LogSimplex()
log_weights = _LogWeights()
partition = _Partition()
stick_simplex = _StickSimplex()
zero_or_one = _ZeroOrOne()
