# SPDX-License-Identifier: Apache-2.0
"""The Student-t distributions that real-valued families predict with, and their missing cells."""

from typing import NamedTuple

import numpy as np

from numpyro_nonparam.families.covariance import Diagonal, Full
from numpyro_nonparam.families.gaps import Gaps
from numpyro_nonparam.ops.arrays import Array, gammaln, namespace


def log_kernel(tails: Array, cells: Array, distances: Array) -> Array:
    """
    The log density of a standard Student-t in ``cells`` dimensions at a squared distance, less the
    normal's constant. As ``tails`` grows it tends to ``-distances / 2``.
    """
    xp, total = namespace(tails, cells, distances), (tails + cells) / 2
    constant = gammaln(total) - gammaln(tails / 2) - cells / 2 * xp.log(tails / 2)
    return constant - total * xp.log1p(distances / tails)


class Predictive(NamedTuple):
    """
    One Student-t for each of ``K`` components and ``n`` rows, in working units.

    With a diagonal structure and ``joint`` false, each column is a Student-t of its own.
    """

    structure: Diagonal
    loc: np.ndarray
    """Shape ``(K, D, n)``, or ``(K, D, 1)``."""
    root: np.ndarray
    inflation: np.ndarray
    """Multiplies the scale: ``(K, n)``, or ``(K, 1)``."""
    tails: np.ndarray
    joint: bool

    def _condition(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """Conditional residuals; then the distances, log volumes and numbers of present cells."""
        structure, missing = self.structure, np.isnan(x)
        whitener, residuals = structure.invert(self.root), np.where(missing, 0, x - self.loc)
        log_roots = np.log(structure.diagonal(self.root))[..., None]
        if isinstance(structure, Full):
            gaps, precision, cells = (
                Gaps(missing),
                whitener.mT @ whitener,
                (~missing).sum(axis=0, keepdims=True),
            )
            log_volume = log_roots.sum(axis=1, keepdims=True) + np.zeros(x.shape[1])
            if len(gaps.rows):
                where = slice(None), gaps.cells, gaps.rows[gaps.owners]
                minimum = gaps.minimize(precision, (precision @ residuals)[where])
                residuals[where] = minimum.values
                log_volume[:, 0, gaps.rows] -= minimum.log_volume
            distances = ((whitener @ residuals) ** 2).sum(axis=1, keepdims=True)
        else:
            cells = 1 * ~missing
            distances, log_volume = structure.times(whitener, residuals) ** 2, log_roots * cells
            if self.joint:
                distances, log_volume, cells = (
                    a.sum(-2, keepdims=True) for a in (distances, log_volume, cells)
                )
        inflation = self.inflation[:, None]
        return residuals, distances / inflation, log_volume + cells / 2 * np.log(inflation), cells

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """Of the cells that are present, less the normal's constant: ``(K, n)``."""
        _, distances, log_volume, cells = self._condition(x)
        if np.isinf(self.tails).all():
            return (-distances / 2 - log_volume).sum(axis=1)
        if (cells == cells.flat[0]).all():
            cells = cells.flat[0]
        return (log_kernel(self.tails[:, None, None], cells, distances) - log_volume).sum(axis=1)

    def impute(
        self, x: np.ndarray, probs: np.ndarray, rng: np.random.Generator | None
    ) -> np.ndarray:
        """Conditional means, averaged by ``probs``, or draws: ``(D, n)``."""
        residuals, distances, _, cells = self._condition(x)
        means = np.einsum("kdn,kn->dn", self.loc + residuals, probs)
        if rng is None:
            return means
        structure, labels, rows = self.structure, probs.argmax(axis=0), np.arange(x.shape[1])
        if isinstance(structure, Full):
            whitener = structure.invert(self.root)
            noise = Gaps(np.isnan(x)).noise(rng, whitener.mT @ whitener, labels)
        else:
            noise = self.root[labels].T * rng.normal(size=x.shape)
        variance = (self.inflation * probs).sum(axis=0)
        if np.isfinite(self.tails).all():
            tails = self.tails[labels]
            variance = (
                variance * (tails + distances[labels, :, rows].T) / rng.chisquare(tails + cells)
            )
        return means + noise * np.sqrt(variance)
