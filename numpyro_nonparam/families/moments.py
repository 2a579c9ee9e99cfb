# SPDX-License-Identifier: Apache-2.0
"""
The local step of families whose statistics are the moments ``[1, x, products of x]``.

A missing cell is a local latent variable. Given the component it is normal, so its moments, and
what it adds to the bound, have closed forms.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.families.covariance import Diagonal, Full
from numpyro_nonparam.families.gaps import Gaps
from numpyro_nonparam.ops.arrays import Array, namespace

# Past these widths, writing out each row's outer product costs more than it saves.
_WIDE_IN_NUMPY, _WIDE_IN_JAX = 16, 64

# Squares are inflated by this share, so that rounding never leaves a scatter matrix indefinite.
_GUARD = 1e-13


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
    if structure.block > (_WIDE_IN_NUMPY if is_numpy else _WIDE_IN_JAX):
        return _wide(Full(len(x)), x, noise)
    features = moments(structure, x, noise)
    return lambda natural: Local(natural @ features, 0.0, lambda weights, _: weights @ features.T)


def pack(matrices: Array) -> Array:
    """Sums of the outer products of ``[1, x]`` as moments."""
    rows, columns = Full(matrices.shape[-1] - 1).pairs
    parts = [matrices[..., 0, :], matrices[..., rows + 1, columns + 1]]
    return namespace(matrices).concatenate(parts, axis=-1)


def unpack(packed: Array, size: int) -> Array:
    """The inverse of :func:`pack`, for ``size`` columns."""
    positions = np.pad(Full(size).unpack(np.arange(1 + size, packed.shape[-1])), (1, 0))
    positions[0] = positions[:, 0] = np.arange(1 + size)
    return packed[..., positions.astype(np.int32)]


def forms_of(natural: Array, size: int) -> Array:
    """
    The matrices :math:`Q` for which ``natural @ moments`` is :math:`-z^T Q z / 2` at ``[1, x]``.
    """
    return unpack(natural, size) * (-1 - np.eye(1 + size, dtype=np.int8))


def natural_of(forms: Array) -> Array:
    """The inverse of :func:`forms_of`."""
    return pack(forms / (-1 - np.eye(forms.shape[-1])))


def _wide(structure: Full, x: Array, noise: Array) -> Callable[[Array], Local]:
    xp, size = namespace(x), structure.columns
    z, extra = xp.concatenate([xp.ones_like(x[:1]), x]), _extra_squares(x, noise)
    squares = slice(1 + size, 1 + 2 * size)

    def summarize(weights: Array, _: Array) -> Array:
        packed = pack(xp.stack([(row * z) @ z.T for row in weights]))
        return packed + xp.pad(
            weights @ extra.T, ((0, 0), (1 + size, packed.shape[1] - squares.stop))
        )

    def step(natural: Array) -> Local:
        values = xp.stack([xp.einsum("dn,dn->n", form @ z, z) for form in forms_of(natural, size)])
        return Local(natural[:, squares] @ extra - values / 2, 0.0, summarize)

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
