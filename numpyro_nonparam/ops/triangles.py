# SPDX-License-Identifier: Apache-2.0
"""
Cholesky factors and their inverses in JAX, a few matrices at a time.

On the CPU, JAX shares a large batch of factorisations among its threads and waits for them. With as
many such batches at once as there are threads, each waits for ever. So no batch here is large
enough to be shared, even under ``vmap``.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# The multiplications in one batch.
_WORK = 50_000


def _in_turns(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    @jax.custom_batching.custom_vmap
    def apply(matrices: Array) -> Array:
        count, size = math.prod(matrices.shape[:-2]), matrices.shape[-1]
        batch = max(_WORK // size**3, 1)
        if count <= batch:
            return function(matrices)

        def in_turns(matrices: Array) -> Array:
            flat = matrices.reshape(count, size, size)
            whole = jnp.pad(flat, ((0, -count % batch), (0, 0), (0, 0)))
            results = lax.map(function, whole.reshape(-1, batch, size, size))
            return results.reshape(whole.shape)[:count].reshape(matrices.shape)

        return lax.platform_dependent(matrices, cpu=in_turns, default=function)

    apply.def_vmap(lambda _, is_batched, matrices: (apply(matrices), is_batched[0]))
    return jax.jit(apply)


def _invert(lower: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return jax.scipy.linalg.solve_triangular(lower, identity, lower=True)


_inverses, _factors = _in_turns(_invert), _in_turns(jnp.linalg.cholesky)


@jax.custom_jvp
def inverse(lower: Array) -> Array:
    """Of lower-triangular matrices."""
    return _inverses(lower)


@inverse.defjvp
@jax.default_matmul_precision("highest")
def _inverse_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = inverse(*primals)
    return result, -result @ jnp.tril(tangents[0]) @ result


@jax.custom_jvp
def factor(matrices: Array) -> Array:
    """The lower Cholesky factors of positive definite matrices."""
    return _factors(matrices)


@factor.defjvp
@jax.default_matmul_precision("highest")
def _factor_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    lower, (change,) = factor(*primals), tangents
    white = inverse(lower)
    white = white @ (change + change.mT) @ white.mT / 2
    return lower, lower @ (
        jnp.tril(white) - jnp.eye(white.shape[-1], dtype=white.dtype) * white / 2
    )
