# SPDX-License-Identifier: Apache-2.0
"""Integrating missing cells out of quadratic forms, in NumPy."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np


class Filled(NamedTuple):
    """Rows completed by each of ``K`` quadratic forms :math:`z^T Q z`."""

    z: np.ndarray
    """The rows at the forms' minima over their missing cells: ``(K, Z, n)``."""
    minima: np.ndarray
    """The forms' values there: ``(K, n)``."""
    log_volume: np.ndarray
    """Half the log determinant of :math:`C = Q_{MM}^{-1}`, the missing cells' covariance."""
    covariance: Callable[[np.ndarray], np.ndarray]
    """From weights ``(K, n)`` to the weighted sum of those covariances, ``(K, Z, Z)``."""


class _Group(NamedTuple):
    """The rows that lack the same number ``m`` of cells."""

    rows: np.ndarray
    cells: np.ndarray
    """Each row's missing cells: ``(m, rows)``."""
    patterns: np.ndarray
    """The distinct columns of ``cells``."""
    pattern_of: np.ndarray


class Gaps:
    """
    The missing cells of some rows. Work goes as the cube of the number that a row lacks, not of the
    number of columns, and is done once for rows that lack the same ones.

    :param missing: a mask of shape ``(Z, n)``.
    """

    def __init__(self, missing: np.ndarray) -> None:
        self.size, self.counts = len(missing), missing.sum(axis=0)
        # Random multipliers give each set of cells its own number.
        codes = np.random.default_rng(0).integers(2**62, size=self.size)
        self.groups = []
        for count in np.flatnonzero(np.bincount(self.counts)[1:]) + 1:
            rows = np.flatnonzero(self.counts == count)
            cells = np.nonzero(missing[:, rows].T)[1].reshape(len(rows), count).T
            _, first, inverse = np.unique(
                codes[cells].sum(0), return_index=True, return_inverse=True
            )
            self.groups.append(_Group(rows, cells, cells[:, first], inverse))

    def _inverses(self, forms: np.ndarray) -> Iterator[tuple[_Group, np.ndarray, np.ndarray]]:
        for group in self.groups:
            yield group, *_invert(forms[:, group.patterns[:, None], group.patterns])

    def fill(self, forms: np.ndarray, z: np.ndarray) -> Filled:
        """
        :param forms: symmetric matrices of shape ``(K, Z, Z)``.
        :param z: the rows, with zeros in the missing cells: ``(Z, n)`` or ``(K, Z, n)``.
        """
        slopes = forms @ z
        filled = np.broadcast_to(z, slopes.shape).copy()
        minima, log_volume = np.einsum("kzn,kzn->kn", slopes, filled), np.zeros(slopes.shape[::2])
        inverses = list(self._inverses(forms))
        for (rows, cells, _, pattern_of), inverse, log_determinant in inverses:
            slope = slopes[:, cells, rows]
            step = -np.einsum("kabn,kbn->kan", inverse[..., pattern_of], slope)
            filled[:, cells, rows] = step
            minima[:, rows] += np.einsum("kan,kan->kn", step, slope)
            log_volume[:, rows] = -log_determinant[:, pattern_of] / 2

        def covariance(weights: np.ndarray) -> np.ndarray:
            total, offsets = np.zeros(forms.size), np.arange(len(forms))[:, None]
            for (rows, _, patterns, pattern_of), inverse, _ in inverses:
                size = patterns.shape[1]
                masses = np.bincount(
                    (offsets * size + pattern_of).ravel(), weights[:, rows].ravel()
                )
                places = (
                    offsets[..., None, None] * self.size**2
                    + patterns[:, None] * self.size
                    + patterns
                )
                terms = inverse * masses.reshape(-1, 1, 1, size)
                total += np.bincount(places.ravel(), terms.ravel(), forms.size)
            return total.reshape(forms.shape)

        return Filled(filled, minima, log_volume, covariance)

    def noise(self, rng: np.random.Generator, forms: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each row, a draw with covariance :math:`C` under its own form: ``(Z, n)``."""
        draws = np.zeros((self.size, len(labels)))
        for (rows, cells, _, pattern_of), inverse, _ in self._inverses(forms):
            roots = np.linalg.cholesky(inverse[labels[rows], :, :, pattern_of])
            draws[cells, rows] = np.einsum("nab,bn->an", roots, rng.normal(size=cells.shape))
        return draws


def _invert(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    Invert positive definite matrices of shape ``(K, m, m, P)`` in place, by the sweep operator, and
    give their log determinants. They are tiny and many, so a LAPACK call for each would cost more.
    """
    log_determinant = np.zeros((len(matrices), matrices.shape[-1]))
    for i in range(matrices.shape[1]):
        pivot, line = matrices[:, i, i].copy(), matrices[:, i].copy()
        scaled = line / pivot[:, None]
        matrices -= line[:, :, None] * scaled[:, None]
        matrices[:, i], matrices[:, :, i], matrices[:, i, i] = scaled, scaled, -1 / pivot
        log_determinant += np.log(pivot)
    return -matrices, log_determinant
