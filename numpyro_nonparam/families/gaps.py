# SPDX-License-Identifier: Apache-2.0
"""Integrating missing cells out of quadratic forms, in NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Minimum(NamedTuple):
    """Of each of ``K`` forms :math:`z^T Q z` over each row's missing cells, which start at zero."""

    values: np.ndarray
    """Where each gap ends up: ``(K, gaps)``."""
    fall: np.ndarray
    """How far the form falls: ``(K, rows)``."""
    log_volume: np.ndarray
    """Half the log determinant of :math:`C = Q_{MM}^{-1}`, the missing cells' covariance."""
    products: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Sums the values' outer products by the first weights, and :math:`C` by the second."""


class _Group(NamedTuple):
    """The rows that lack the same number ``m`` of cells."""

    rows: slice
    gaps: slice
    patterns: np.ndarray
    """The distinct sets of missing cells, ``(m, P)``."""
    repeats: np.ndarray
    """How many consecutive rows have each."""


class Gaps:
    """
    The missing cells of some rows. Work goes as the cube of the number that a row lacks, not of the
    number of columns, and is done once for rows that lack the same ones.

    :param missing: a mask of shape ``(Z, n)``.
    :ivar rows: the incomplete rows, in the order that results for rows have.
    :ivar cells: each gap's column, in the order that results for gaps have.
    :ivar owners: each gap's place in ``rows``.
    """

    def __init__(self, missing: np.ndarray) -> None:
        self.size, counts = len(missing), missing.sum(axis=0)
        # Random multipliers give each set of cells its own number, under its count.
        codes = counts + np.random.default_rng(0).random(self.size) @ missing / self.size
        self.rows = np.argsort(codes)[np.sum(counts == 0) :]
        self.groups, cells, owners = [], [np.zeros(0, int)], [np.zeros(0, int)]
        row = gap = 0
        for count, size in zip(*np.unique(counts[self.rows], return_counts=True), strict=True):
            rows, gaps = slice(row, row := row + size), slice(gap, gap := gap + size * count)
            own = np.nonzero(missing[:, self.rows[rows]].T)[1].reshape(size, count).T
            starts = np.flatnonzero(np.diff(own, prepend=-1).any(axis=0))
            self.groups.append(_Group(rows, gaps, own[:, starts], np.diff(starts, append=size)))
            cells.append(own.ravel())
            owners.append(np.tile(np.arange(rows.start, row), count))
        self.cells, self.owners = np.concatenate(cells), np.concatenate(owners)

    def _inverses(self, forms: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        return [
            _invert(
                forms.reshape(len(forms), -1).take(
                    group.patterns[:, None] * self.size + group.patterns, axis=1
                )
            )
            for group in self.groups
        ]

    def minimize(self, forms: np.ndarray, slopes: np.ndarray) -> Minimum:
        """
        :param forms: symmetric matrices of shape ``(K, Z, Z)``.
        :param slopes: :math:`Qz` at each gap: ``(K, gaps)``.
        """
        size, inverses, steps = len(forms), self._inverses(forms), []
        values, (fall, log_volume) = np.empty_like(slopes), np.empty((2, size, len(self.rows)))
        for (rows, gaps, patterns, repeats), (inverse, log_determinant) in zip(
            self.groups, inverses, strict=True
        ):
            slope = slopes[:, gaps].reshape(size, len(patterns), -1)
            steps.append(np.einsum("kabn,kbn->kan", np.repeat(-inverse, repeats, axis=-1), slope))
            values[:, gaps] = steps[-1].reshape(size, -1)
            fall[:, rows] = -np.einsum("kan,kan->kn", steps[-1], slope)
            log_volume[:, rows] = np.repeat(-log_determinant / 2, repeats, axis=-1)

        def products(weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
            total, offsets = (
                np.zeros(forms.size),
                np.arange(size).reshape(-1, 1, 1, 1) * self.size**2,
            )
            for (rows, _, patterns, repeats), (inverse, _), step in zip(
                self.groups, inverses, steps, strict=True
            ):
                terms = (step * weights[:, None, rows])[:, :, None] * step[:, None]
                masses = shares[:, None, None, rows]
                if len(repeats) < terms.shape[-1]:
                    starts = np.cumsum(repeats) - repeats
                    terms, masses = (np.add.reduceat(a, starts, axis=-1) for a in (terms, masses))
                terms += inverse * masses
                places = offsets + (patterns[:, None] * self.size + patterns)
                total += np.bincount(places.ravel(), terms.ravel(), forms.size)
            return total.reshape(forms.shape)

        return Minimum(values, fall, log_volume, products)

    def noise(self, rng: np.random.Generator, forms: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For each row, a draw with covariance :math:`C` under its own form: ``(Z, n)``."""
        draws = np.zeros((self.size, len(labels)))
        for (rows, gaps, patterns, repeats), (inverse, _) in zip(
            self.groups, self._inverses(forms), strict=True
        ):
            own, pattern_of = self.rows[rows], np.repeat(np.arange(len(repeats)), repeats)
            roots = np.linalg.cholesky(inverse[labels[own], :, :, pattern_of])
            noise = np.einsum("nab,bn->an", roots, rng.normal(size=(len(patterns), len(own))))
            draws[self.cells[gaps].reshape(noise.shape), own] = noise
        return draws


def _invert(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    Invert positive definite matrices of shape ``(K, m, m, P)`` in place, a border at a time, and
    give their log determinants. They are tiny and many, so a LAPACK call for each would cost more.
    """
    log_determinant = np.zeros((len(matrices), matrices.shape[-1]))
    for i in range(matrices.shape[1]):
        done, border = matrices[:, :i, :i], matrices[:, i, :i]
        line = np.einsum("kabp,kbp->kap", done, border)
        pivot = matrices[:, i, i] - np.einsum("kap,kap->kp", line, border)
        scaled = line / -pivot[:, None]
        done -= line[:, :, None] * scaled[:, None]
        matrices[:, i, :i], matrices[:, :i, i], matrices[:, i, i] = scaled, scaled, 1 / pivot
        log_determinant += np.log(pivot)
    return matrices, log_determinant
