# SPDX-License-Identifier: Apache-2.0
"""
Missing real cells, which a collapsed sampler fills in so that every row has statistics.

A filled cell would tie its row to its cluster. So once a sweep, given the atoms, each incomplete
row draws its label with its gaps integrated out, and then draws the gaps.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from numpyro_nonparam.engine.gibbs.restaurant import pick, uniforms
from numpyro_nonparam.families.base import Family
from numpyro_nonparam.ops.arrays import Array, cholesky, invert_lower

_BATCH = 256


def _rounding(family: Any) -> np.ndarray:
    """The variance that a family adds to the square of each encoded column."""
    if hasattr(family, "parts"):
        return np.concatenate([_rounding(part) for part in family.parts])
    noise = getattr(family, "noise", np.zeros(0))
    return np.pad(noise, (family.width - len(noise), 0))


class MissingCells(NamedTuple):
    """Its methods take *extended* rows: zero in each gap, above flags that mark the gaps."""

    rows: Array
    """The incomplete rows."""
    cells: Array
    """Each one's missing columns, padded with present ones, where ``is_gap`` is false."""
    is_gap: Array
    unrounding: Array

    @classmethod
    def of(cls, family: Family, x: np.ndarray) -> tuple[Self, np.ndarray]:
        """From encoded rows with NaN in each gap. Also returns the extended rows."""
        missing = np.isnan(x)
        rows = np.flatnonzero(missing.any(axis=0))
        own = missing[:, rows].T
        cells = np.argsort(~own, axis=1, kind="stable")[:, : own.sum(axis=1).max()]
        # A filled cell was never rounded, so what the family adds for rounding is taken off again.
        unit = np.eye(len(x))
        squares = (family.features(unit) + family.features(-unit)) / 2 - family.features(0 * unit)
        gaps = cls(rows, cells, np.take_along_axis(own, cells, axis=1), squares * _rounding(family))
        return gaps, np.vstack([np.nan_to_num(x), missing])

    @property
    def width(self) -> int:
        return self.unrounding.shape[1]

    def start(self, extended: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Each gap at its cluster's mean."""
        values, missing = np.split(extended, 2)
        totals = np.array([np.bincount(labels, row) for row in (*values, *(1 - missing))])
        means = totals[: self.width] / np.maximum(totals[self.width :], 1)
        return means[self.cells, labels[self.rows, None]] * self.is_gap

    def features(self, family: Family, extended: Array) -> Array:
        return family.features(extended[: self.width]) - self.unrounding @ extended[self.width :]

    def fill(self, extended: Array, fills: Array) -> Array:
        return extended.at[self.cells, self.rows[:, None]].add(fills)

    def draw(
        self, key: Array, family: Family, extended: Array, natural: Array, log_weights: Array
    ) -> tuple[Array, Array]:
        """
        Each incomplete row's component and gaps. A log-likelihood is quadratic in the gaps, so its
        slope and curvature at zero give their normal conditional, and its integral.
        """

        def log_likelihoods(x: Array) -> Array:
            return natural @ family.features(x[:, None])[:, 0]

        origin = jnp.zeros(self.width)
        slopes = jax.jacfwd(log_likelihoods)(origin)
        precisions = -jax.jacfwd(jax.jacfwd(log_likelihoods))(origin)

        def draw_row(row: Any) -> tuple[Array, Array]:
            column, cells, is_gap, uniform = row
            among = precisions[:, cells[:, None], cells]
            roots = cholesky(jnp.where(is_gap & is_gap[:, None], among, jnp.eye(len(cells))))
            slope = (slopes[:, cells] - precisions[:, cells] @ column[: self.width]) * is_gap
            inverses = invert_lower(roots)
            white = (inverses * slope[:, None]).sum(axis=-1)
            logits = natural @ self.features(family, column[:, None])[:, 0] + log_weights
            logits += (white**2 / 2 - jnp.log(roots.diagonal(axis1=1, axis2=2))).sum(axis=1)
            place = pick(jnp.where(jnp.isnan(logits), -jnp.inf, logits), uniform[0])
            gaps = (white[place] + ndtri(uniform[1:])) @ inverses[place]
            return place, gaps * is_gap

        uniform = uniforms(key, len(self.rows), 1 + self.cells.shape[1])
        rows = extended[:, self.rows].T, self.cells, self.is_gap, uniform
        return lax.map(draw_row, rows, batch_size=min(_BATCH, len(self.rows)))
