# SPDX-License-Identifier: Apache-2.0
"""Supports and parameter domains that NumPyro lacks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints


def _namespace(x: Any) -> Any:
    # Checking host values on the host spares constructors a compilation for each operation.
    return jnp if isinstance(x, jax.Array) else np


class _LogWeights(constraints._SingletonConstraint):
    """Vectors of logs of non-negative weights that are not all 0."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        xp = _namespace(x)
        return xp.isfinite(xp.max(x, axis=-1))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


class _Discount(constraints._Interval, constraints._SingletonConstraint):
    """The interval [0, 1)."""

    def __init__(self) -> None:
        super().__init__(0.0, 1.0)

    def __call__(self, x: Any) -> Array:
        xp = _namespace(x)
        return xp.greater_equal(x, 0) & xp.less(x, 1)


class _StickSimplex(constraints._Simplex):
    """The simplex, for sites whose unconstrained form is to be the logits of their sticks."""

    def __call__(self, x: Any) -> Array:
        xp = _namespace(x)
        # NumPyro's fixed 1e-6 is less than the rounding of a long float32 sum.
        tolerance = 1e-6 + x.shape[-1] ** 0.5 * jnp.finfo(jnp.result_type(x, float)).eps
        return xp.all(x >= 0, axis=-1) & (xp.abs(xp.sum(x, axis=-1) - 1) < tolerance)


class _DecreasingUnitVector(constraints._SingletonConstraint):
    """Vectors in [0, 1] that never increase."""

    event_dim = 1

    def __call__(self, x: Any) -> Array:
        xp = _namespace(x)
        return xp.all((x >= 0) & (xp.diff(x, axis=-1, prepend=1) <= 0), axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        size = jnp.shape(prototype)[-1]
        return jnp.broadcast_to(jnp.arange(size, 0, -1) / (size + 1), jnp.shape(prototype))


class _Partition(constraints._SingletonConstraint):
    """Label vectors that number their clusters 0, 1, 2, ... in order of first appearance."""

    event_dim = 1
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        x = jnp.asarray(x)
        steps = jnp.diff(jax.lax.cummax(x, axis=x.ndim - 1), axis=-1, prepend=-1)
        return jnp.all((x >= 0) & (x % 1 == 0) & (steps <= 1), axis=-1)

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


class _FeatureMatrix(constraints._SingletonConstraint):
    """Binary matrices whose columns are in order of their first 1, with empty columns last."""

    event_dim = 2
    is_discrete = True

    def __call__(self, x: Any) -> Array:
        xp = _namespace(x)
        rows_before_first = xp.sum(xp.cumsum(x, axis=-2) == 0, axis=-2)
        in_order = xp.all(xp.diff(rows_before_first, axis=-1) >= 0, axis=-1)
        return in_order & xp.all((x == 0) | (x == 1), axis=(-2, -1))

    def feasible_like(self, prototype: Any) -> Array:
        return jnp.zeros_like(prototype)


decreasing_unit_vector = _DecreasingUnitVector()
discount = _Discount()
feature_matrix = _FeatureMatrix()
log_weights = _LogWeights()
partition = _Partition()
stick_simplex = _StickSimplex()
