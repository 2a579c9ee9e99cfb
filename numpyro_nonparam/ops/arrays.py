# SPDX-License-Identifier: Apache-2.0
"""
One formula, two array libraries.

Small steps whose shapes keep changing run in NumPy, in float64 and with nothing to compile. The
same functions run under :func:`jax.jit` when they are handed JAX arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
import scipy.special

from numpyro_nonparam.ops import triangles

Array = Any
"""A NumPy or a JAX array."""


def namespace(*arrays: Array) -> Any:
    """:mod:`jax.numpy` if any argument is a JAX array, otherwise :mod:`numpy`."""
    return jnp if any(map(_is_jax, arrays)) else np


def _is_jax(array: Array) -> bool:
    # The first test is many times faster than the second, and small fits make thousands.
    return type(array) is not np.ndarray and isinstance(array, jax.Array)


def gammaln(x: Array) -> Array:
    return (jax.scipy.special if _is_jax(x) else scipy.special).gammaln(x)


def digamma(x: Array) -> Array:
    return (jax.scipy.special if _is_jax(x) else scipy.special).digamma(x)


def log_factorial(counts: np.ndarray) -> np.ndarray:
    """For whole numbers. Where they are small, a table is many times faster than ``gammaln``."""
    most = int(counts.max(initial=0))
    if most > counts.size:
        return gammaln(counts + 1)
    return gammaln(np.arange(1.0, most + 2))[counts.astype(np.intp)]


def cholesky(matrix: Array) -> Array:
    """The lower Cholesky factors of a batch of matrices."""
    return triangles.factor(matrix) if _is_jax(matrix) else np.linalg.cholesky(matrix)


def invert_lower(matrix: Array) -> Array:
    """The inverse of a batch of lower-triangular matrices."""
    size = matrix.shape[-1]
    if size == 1:
        return 1 / matrix
    if _is_jax(matrix):
        return triangles.inverse(matrix)
    # NumPy has no triangular solver and SciPy's loops over the batch in Python. Halving the matrix
    # leaves all the work to batched products.
    if size <= 16:
        return np.linalg.inv(matrix.mT).mT  # an upper triangle needs no pivoting
    top, bottom = slice(size // 2), slice(size // 2, size)
    inverse = np.zeros_like(matrix)
    inverse[..., top, top] = first = invert_lower(matrix[..., top, top])
    inverse[..., bottom, bottom] = second = invert_lower(matrix[..., bottom, bottom])
    inverse[..., bottom, top] = -second @ matrix[..., bottom, top] @ first
    return inverse


def normalize(logits: Array) -> tuple[Array, Array]:
    """The softmax and the log-sum-exp over the first axis."""
    xp = namespace(logits)
    peak = logits.max(axis=0)
    # Stopping short of the denormal numbers keeps exp, and the products that follow, fast.
    chances = xp.exp(xp.maximum(logits - peak, -80.0))
    total = chances.sum(axis=0)
    return chances * (1 / total), peak + xp.log(total)


def take(tree: Any, index: Any) -> Any:
    """Index the first axis of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index], tree)
