# SPDX-License-Identifier: Apache-2.0
r"""
Positive unknowns of a feature model: precisions and the concentration.

Each enters the bound as :math:`a \log x - b x`, so one update serves them all, whatever the prior
and however the model turns its latent site into :math:`x`.
"""

from typing import NamedTuple

import numpy as np

GRID = np.linspace(-80, 80, 1601)
"""The unconstrained values at which a site's prior is tabulated."""

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
_DERIVATIVES = WEIGHTS * np.stack([np.ones_like(NODES), NODES, NODES**2 - 1])


class Belief(NamedTuple):
    """A normal over the site's unconstrained value, and what follows for :math:`x`."""

    mean: np.ndarray
    mean_log: np.ndarray
    divergence: float = 0.0
    normal: np.ndarray | None = None
    """The locations and scales, stacked. ``None`` if :math:`x` is known."""

    def terms(self, a: np.ndarray | float, b: np.ndarray | float) -> float:
        """Its share of the bound."""
        return float(np.sum(a * self.mean_log - b * self.mean)) - self.divergence


class Known(NamedTuple):
    value: np.ndarray

    def update(self, a: np.ndarray | float, b: np.ndarray | float, last: Belief | None) -> Belief:
        return last or Belief(self.value, np.log(self.value))


class Learned:
    r"""
    :param log_values: :math:`\log x` at each point of ``GRID``, of shape ``(points, columns)``.
    :param log_prior: the site's log density there: ``(points, 1)`` if all columns share one value,
        and otherwise ``(points, columns)``.
    """

    def __init__(self, log_values: np.ndarray, log_prior: np.ndarray) -> None:
        self.size, self.columns = log_prior.shape[1], np.arange(log_values.shape[1])
        usable = np.isfinite(log_values) & np.isfinite(log_prior)
        share = np.where(usable, log_prior * self.size / len(self.columns), -1e40)
        self.table = np.stack([np.where(usable, log_values, 0.0), share], axis=-1)
        self._neighbours = len(self.columns) * np.arange(-1, 2).reshape(3, 1, 1)

    def _pool(self, terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=-1, keepdims=True) if self.size == 1 else terms

    def lookup(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log of :math:`x`, and each column's share of the log prior, by parabolas."""
        position = ((points - GRID[0]) / (GRID[1] - GRID[0])).clip(1, len(GRID) - 2)
        index = np.rint(position).astype(int)
        t, cells = (position - index)[..., None], index * len(self.columns) + self.columns
        low, mid, high = self.table.reshape(-1, 2).take(cells + self._neighbours, axis=0)
        found = mid + t * ((high - low) + t * (high + low - 2 * mid)) / 2
        return found[..., 0], found[..., 1]

    def belief(self, normal: np.ndarray) -> Belief:
        """The belief with these locations and scales."""
        return self._belief(normal, *self.lookup(normal[0] + normal[1] * NODES[:, None]))

    def _belief(self, normal: np.ndarray, logs: np.ndarray, prior: np.ndarray) -> Belief:
        entropy = np.log(normal[1] * np.sqrt(2 * np.pi * np.e)).sum()
        divergence = -entropy - (WEIGHTS @ prior).sum()
        return Belief(WEIGHTS @ np.exp(logs), WEIGHTS @ logs, divergence, normal)

    def update(self, a: np.ndarray | float, b: np.ndarray | float, last: Belief | None) -> Belief:
        """Newton's method on the bound, with derivatives from Stein's identity."""

        def density(logs: np.ndarray, prior: np.ndarray) -> np.ndarray:
            return self._pool(a * logs - b * np.exp(logs) + prior)

        def evaluate(normal: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
            found = self.lookup(normal[0] + normal[1] * NODES[:, None])
            moments = _DERIVATIVES @ density(*found)
            moments[0] += np.log(normal[1])
            return moments, found

        if last is None or last.normal is None:
            peak = GRID[density(self.table[..., 0], self.table[..., 1]).argmax(axis=0)]
            normal = np.stack([peak, np.full(self.size, 0.05)])
        else:
            normal = last.normal
        (moments, found), stride = evaluate(normal), np.ones(self.size)
        for _ in range(40):
            value, slope, curvature = moments[0], moments[1], np.maximum(-moments[2], 0.1)
            if np.max(stride * (slope**2 / curvature + np.log(curvature) ** 2)) < 1e-3:
                break
            shift = np.clip(normal[1] * slope / curvature, -2, 2)
            trial = np.stack([normal[0] + stride * shift, normal[1] / curvature ** (stride / 2)])
            moments, found = evaluate(trial)
            worse = ~(moments[0] >= value)
            normal, stride = np.where(worse, normal, trial), np.where(worse, stride / 4, stride)
            if worse.any():
                moments, found = evaluate(normal)
        return self._belief(normal, *found)


Positive = Known | Learned
