# SPDX-License-Identifier: Apache-2.0
"""
The local step of families whose statistics are the moments ``[1, x, products of x]``.

A missing cell is a local latent variable. Given the component it is normal, so its moments, and
what it adds to the bound, have closed forms.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.families.covariance import Diagonal, Full
from numpyro_nonparam.families.gaps import Gaps
from numpyro_nonparam.ops.arrays import Array, namespace

# Past the first width, NumPy is faster with a product for each component than with each row's outer
# product written out. XLA writes those out up to the second.
_WIDE, _WIDE_IN_JAX = 16, 160

# Squares are inflated by this share, so that rounding never leaves a scatter matrix indefinite.
_GUARD = 1e-13
# In a wide sum, rows with under this share of the largest weight are left out.
_NEGLIGIBLE = 1e-12


class Local(NamedTuple):
    quadratic: Array
    """The natural parameters times each row's moments, with missing cells at their means."""
    log_volume: Array
    """Half the log determinant of the missing cells' covariance."""
    summarize: Callable[[Array, Array], Array]
    """Sums the rows' moments by the first weights, and those covariances by the second."""


def _extra_squares(x: Array, noise: Array) -> Array:
    return noise[:, None] + _GUARD * x * x


def moments(structure: Diagonal, x: Array, noise: Array) -> Array:
    """:param noise: the variance of the rounding in each column."""
    xp = namespace(x)
    return xp.concatenate([xp.ones_like(x[:1]), x, structure.products(x, _extra_squares(x, noise))])


def local_step(structure: Diagonal, x: Array, noise: Array) -> Callable[[Array], Local]:
    """Prepare rows of shape ``(D, n)``. Only NumPy rows may have missing cells."""
    is_numpy = namespace(x) is np
    if is_numpy and (missing := np.isnan(x)).any():
        prepare = _with_gaps if isinstance(structure, Full) else _with_independent_gaps
        return prepare(structure, np.where(missing, 0, x), missing, noise)
    if structure.block > _WIDE:
        return _wide(x, noise)
    features = moments(structure, x, noise)
    return lambda natural: Local(natural @ features, 0.0, lambda weights, _: weights @ features.T)


def sums(structure: Diagonal, x: np.ndarray, noise: np.ndarray, weights: np.ndarray) -> Array:
    """The weighted sums of complete rows' moments, ``(K, F)``."""
    if structure.block > _WIDE:
        return _widened(_own_sums(_lifted(x), weights), noise)
    return weights @ moments(structure, x, noise).T


@cache
def _places(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each moment's place in the flat outer product of ``[1, x]``, and each entry's moment."""
    rows, columns = Full(size).pairs
    flat = np.append(np.arange(1 + size), (rows + 1) * (1 + size) + columns + 1)
    positions = np.pad(Full(size).unpack(np.arange(1 + size, len(flat))), (1, 0))
    positions[0] = positions[:, 0] = np.arange(1 + size)
    return flat.astype(np.int32), positions.astype(np.int32)


def pack(matrices: Array) -> Array:
    """Sums of the outer products of ``[1, x]`` as moments."""
    size = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], size**2).take(_places(size - 1)[0], axis=-1)


def unpack(packed: Array, size: int) -> Array:
    """The inverse of :func:`pack`, for ``size`` columns."""
    return namespace(packed).take(packed, _places(size)[1], axis=-1)


def forms_of(natural: Array, size: int) -> Array:
    """
    The matrices :math:`Q` for which ``natural @ moments`` is :math:`-z^T Q z / 2` at ``[1, x]``.
    """
    return unpack(natural, size) * (-1 - np.eye(1 + size, dtype=np.int8))


def natural_of(forms: Array) -> Array:
    """The inverse of :func:`forms_of`."""
    return pack(forms / (-1 - np.eye(forms.shape[-1])))


def _lifted(x: Array) -> Array:
    """``[1, x]``. NumPy keeps each row's values together, to select rows quickly."""
    if isinstance(x, np.ndarray):
        z = np.ones((x.shape[1], 1 + len(x)))
        z[:, 1:] = x.T
        return z.T
    return jnp.concatenate([jnp.ones_like(x[:1]), x])


def _own_sums(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In many columns a row belongs to few components, so each takes only its own rows."""
    matrices = np.empty((len(weights), len(z), len(z)))
    for matrix, row in zip(matrices, weights, strict=True):
        own = np.flatnonzero(row > _NEGLIGIBLE * row.max(initial=0))
        scaled = z.T.take(own, axis=0)
        scaled *= np.sqrt(row[own, None], dtype=float)
        np.matmul(scaled.T, scaled, out=matrix)
    return pack(matrices)


def _widened(packed: Array, noise: Array) -> Array:
    """Summed plain moments, with what :func:`moments` adds to each square."""
    xp, size = namespace(packed), len(noise)
    head, squares, rest = xp.split(packed, [1 + size, 1 + 2 * size], axis=1)
    return xp.concatenate([head, squares + _GUARD * squares + head[:, :1] * noise, rest], axis=1)


def _plain_products(z: Array) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
    """``natural @ t`` and ``weights @ t.T``, where ``t`` is the packed outer products of ``z``."""
    xp, size = namespace(z), len(z) - 1
    if xp is not np and size <= _WIDE_IN_JAX:
        # XLA writes one gathered product in half the time that it takes for `moments`.
        rows, columns = np.divmod(_places(size)[0], 1 + size)
        products = z[rows] * z[columns]
        return lambda natural: natural @ products, lambda weights: weights @ products.T

    def halved(form: Array) -> Array:
        return xp.einsum("nd,nd->n", z.T @ form, z.T) / -2

    if xp is np:
        return lambda n: np.stack(list(map(halved, forms_of(n, size)))), partial(_own_sums, z)
    return (
        lambda natural: lax.map(halved, forms_of(natural, size)),
        lambda weights: pack(lax.map(lambda row: (row * z) @ z.T, weights)),
    )


def _wide(x: Array, noise: Array) -> Callable[[Array], Local]:
    xp, size = namespace(x), len(x)
    times, summed = _plain_products(_lifted(x))

    def step(natural: Array) -> Local:
        one, linear, squares, rest = xp.split(natural, [1, 1 + size, 1 + 2 * size], axis=1)
        plain = [one + (squares @ noise)[:, None], linear, squares + _GUARD * squares, rest]
        quadratic = times(xp.concatenate(plain, axis=1))
        return Local(quadratic, 0.0, lambda weights, _: _widened(summed(weights), noise))

    return step


def _with_gaps(
    structure: Diagonal, x: np.ndarray, missing: np.ndarray, noise: np.ndarray
) -> Callable[[Array], Local]:
    size, gaps = len(x), Gaps(np.pad(missing, ((1, 0), (0, 0))))
    at_zero, squares = local_step(structure, x, noise), slice(1 + size, 1 + 2 * size)
    absent_noise = noise[:, None] * missing if noise.any() else None
    # The gaps of one column share a row of each form, so a product for each column covers them all.
    by_column = np.argsort(gaps.cells.astype(np.int16), kind="stable")
    ends = np.cumsum(np.bincount(gaps.cells, minlength=1 + size))
    runs = [(cell, slice(*run)) for cell, run in enumerate(pairwise(ends), 1) if run[0] < run[1]]
    back, owners = np.argsort(by_column), gaps.rows[gaps.owners[by_column]]
    z = np.vstack([np.ones(len(owners)), x.take(owners, axis=1)])
    places = np.full(x.shape[1], len(gaps.rows))
    places[gaps.rows] = np.arange(len(gaps.rows))

    def spread(incomplete: np.ndarray) -> np.ndarray:
        return np.hstack([incomplete, np.zeros((len(incomplete), 1))]).take(places, axis=1)

    def step(natural: Array) -> Local:
        plain, forms = at_zero(natural), forms_of(natural, size)
        slopes = np.hstack([forms[:, cell] @ z[:, run] for cell, run in runs])
        minimum = gaps.minimize(forms, slopes.take(back, axis=1))

        def summarize(weights: Array, shares: Array) -> Array:
            own = weights.take(gaps.rows, axis=1)
            matrices = minimum.products(
                own, own if shares is weights else shares.take(gaps.rows, axis=1)
            )
            weighted = minimum.values.take(by_column, axis=1) * weights.take(owners, axis=1)
            for cell, run in runs:
                cross = weighted[:, run] @ z[:, run].T
                matrices[:, cell] += cross
                matrices[:, :, cell] += cross
            packed = pack(matrices) + plain.summarize(weights, shares)
            if absent_noise is not None:
                packed[:, squares] -= weights @ absent_noise.T
            return packed

        quadratic = plain.quadratic + spread(minimum.fall / 2)
        if absent_noise is not None:
            quadratic -= natural[:, squares] @ absent_noise
        return Local(quadratic, spread(minimum.log_volume), summarize)

    return step


def _with_independent_gaps(
    structure: Diagonal, x: np.ndarray, missing: np.ndarray, noise: np.ndarray
) -> Callable[[Array], Local]:
    size, lacks = len(x), missing.astype(float)
    features = moments(structure, x, noise)
    features[1 + size :] -= structure.pool(noise[:, None] * lacks, axis=0)

    def step(natural: Array) -> Local:
        linear = natural[:, 1 : 1 + size]
        variance = -structure.group / 2 / natural[:, 1 + size :] * np.ones(size)
        mean = linear * variance

        def summarize(weights: Array, shares: Array) -> Array:
            packed, masses = weights @ features.T, weights @ lacks.T
            packed[:, 1 : 1 + size] += masses * mean
            packed[:, 1 + size :] += structure.pool(masses * mean**2 + shares @ lacks.T * variance)
            return packed

        quadratic = natural @ features + (linear * mean / 2) @ lacks
        return Local(quadratic, np.log(variance) / 2 @ lacks, summarize)

    return step


def log_base(x: np.ndarray, log_scales: np.ndarray) -> Array:
    """The normal's constant and the Jacobian, for the cells that are present."""
    terms = -log_scales - math.log(2 * math.pi) / 2
    missing = np.isnan(x)
    return terms @ ~missing if missing.any() else terms.sum()
