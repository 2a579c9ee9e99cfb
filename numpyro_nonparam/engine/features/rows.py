# SPDX-License-Identifier: Apache-2.0
"""The local step of the linear-Gaussian feature model, in NumPy or under ``jit``."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from numpyro_nonparam.allocations.features import (
    Energy,
    TracedEnergy,
    entropy,
)
from numpyro_nonparam.ops.arrays import Array, namespace

# Cells in the largest array that a chunk of rows needs: small enough to stay in cache.
_CHUNK = 2**19


class Table(NamedTuple):
    values: np.ndarray
    """Of shape ``(rows, columns)``, with 0 in missing cells."""
    observed: np.ndarray | None
    """``None`` if no cell is missing."""

    @classmethod
    def of(cls, values: np.ndarray) -> "Table":
        """From values with NaN in missing cells."""
        missing = np.isnan(values)
        return cls(np.where(missing, 0, values), ~missing) if missing.any() else cls(values, None)

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(self.values[rows], None if self.observed is None else self.observed[rows])


class Statistics(NamedTuple):
    """Sums over rows of the observed cells, with :math:`x = (1, z)`."""

    gram: np.ndarray
    """:math:`E x x^T`, for each column or for all."""
    cross: np.ndarray
    """:math:`y E x`, of shape ``(columns, 1 + K)``."""
    squares: np.ndarray
    counts: np.ndarray
    """:math:`E x`, over all rows."""
    entropy: float

    @classmethod
    def of(cls, table: Table, probs: Array, used: Array = 1.0) -> "Statistics":
        """:param used: 0 for rows that are padding, whose values and chances must be 0 too."""
        xp = namespace(probs)
        design = xp.column_stack([xp.ones(probs.shape[1]) * used, probs.T])

        def gram_of(x: Array) -> Array:
            gram = x.T @ x
            return xp.where(np.eye(len(gram), dtype=bool), gram[0], gram)

        total = gram_of(design)
        gram = total[None]
        if table.observed is not None and xp is np:
            gram = total - np.array([gram_of(design[~seen]) for seen in table.observed.T])
        elif table.observed is not None:
            gram = lax.map(lambda seen: gram_of(design * seen[:, None]), table.observed.T)
        squares = xp.einsum("nd,nd->d", table.values, table.values)
        return cls(gram, table.values.T @ design, squares, total[0], entropy(probs).sum())

    def plus(self, other: "Statistics", sign: float = 1) -> "Statistics":
        """The sums over both sets of rows. The other's lack any features past its own."""
        spare = (0, len(self.counts) - len(other.counts))
        if spare[1]:
            gram, cross = (
                np.pad(other.gram, ((0, 0), spare, spare)),
                np.pad(other.cross, ((0, 0), spare)),
            )
            other = other._replace(gram=gram, cross=cross, counts=np.pad(other.counts, spare))
        return jax.tree.map(lambda a, b: a + sign * b, self, other)

    def select(self, features: np.ndarray) -> "Statistics":
        own = np.append(0, 1 + features)
        gram, cross = self.gram[:, own[:, None], own], self.cross[:, own]
        return self._replace(gram=gram, cross=cross, counts=self.counts[own])

    def pack(self) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in self[::-1]])

    @classmethod
    def unpack(cls, packed: np.ndarray, columns: int, features: int) -> "Statistics":
        size = 1 + features
        parts = np.split(packed, np.cumsum([1, size, columns, columns * size]))
        gram, cross = parts[4].reshape(-1, size, size), parts[3].reshape(columns, size)
        return cls(gram, cross, parts[2], parts[1], parts[0][0])


class Loadings(NamedTuple):
    """Each column's normal over its intercept and loadings."""

    mean: np.ndarray
    covariance: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.covariance.diagonal(axis1=1, axis2=2)

    @property
    def second(self) -> np.ndarray:
        return self.covariance + self.mean[:, :, None] * self.mean[:, None]

    @classmethod
    def independent(cls, mean: np.ndarray, variance: np.ndarray) -> "Loadings":
        return cls(mean, variance[:, :, None] * np.eye(mean.shape[1]))


def energy_of(table: Table, loadings: Loadings, precision: Array, log_odds: Array) -> Energy:
    """The rows' expected log joints."""
    xp, columns, size = namespace(table.values), table.values.shape[1], len(log_odds)
    precision = xp.broadcast_to(precision, columns)
    second = (loadings.second[:, 1:] * precision[:, None, None]).reshape(columns, -1).T
    if table.observed is None:
        gram = second.sum(axis=1, keepdims=True)
    else:
        gram = second @ table.observed.T.astype(float)
    gram = gram.reshape(size, size + 1, gram.shape[1])
    field = loadings.mean[:, 1:].T * precision @ table.values.T - gram[:, 0] + log_odds[:, None]
    return (Energy if xp is np else TracedEnergy)(field, gram[:, 1:])


def energies(
    table: Table, loadings: Loadings, precision: np.ndarray, log_odds: np.ndarray
) -> Iterator[tuple[slice, Energy]]:
    """:func:`energy_of`, a chunk at a time."""
    step = max(_CHUNK // max(256, 0 if table.observed is None else len(log_odds) ** 2), 64)
    for chunk in (slice(start, start + step) for start in range(0, len(table.values), step)):
        yield chunk, energy_of(table.take(chunk), loadings, precision, log_odds)
