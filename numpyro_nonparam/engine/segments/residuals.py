# SPDX-License-Identifier: Apache-2.0
"""What the least-squares residuals of a segmentation say about the noise, and about it."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from numpyro_nonparam.engine.segments.hazard import Hazards

FINEST = 1e-10
"""The least variance of noise, as a share of a column's."""

_CORRELATIONS = 1 - np.geomspace(1, 0.005, 16)[:, None]
# A segment's variance is shrunk towards that of all the segments by this many steps.
_POOLED = 4
_LONG = 20


class Noise(NamedTuple):
    variances: np.ndarray
    """Of each column, as a share of the column's own."""
    quiet: np.ndarray
    """What a prior should expect of a segment's variance, which is less if they differ."""
    memory: float
    """How many steps make one independent step."""
    tails: float
    """How much more a sample variance varies than that of normal noise does."""
    length: float
    """Of a typical segment."""


class Residuals:
    """
    :param values: standardised steps by columns, with NaN at the gaps.
    :param covariates: standardised, or ``None``.
    :param rounding: the variance of each column's rounding.
    """

    def __init__(
        self,
        values: np.ndarray,
        covariates: np.ndarray | None,
        rounding: np.ndarray | float,
        changes: np.ndarray,
        trend: bool,
    ) -> None:
        steps, self.trend, self.floor = len(values), trend, np.maximum(rounding, FINEST)
        self.seen, self.starts = ~np.isnan(values), np.r_[0, changes]
        self.labels = labels = np.searchsorted(changes, np.arange(steps), side="right")
        ages = (np.arange(steps) - self.starts[labels]) / np.diff(self.starts, append=steps)[labels]
        design = np.stack([np.ones(steps), ages][: 1 + trend], axis=1)
        design = design if covariates is None else np.hstack([design, covariates])
        self.size, self.values = design.shape[1], np.nan_to_num(values)
        self.coefficients = []
        for column, seen in zip(self.values.T, self.seen.T, strict=True):
            own = design * seen[:, None]
            gram = self._sum(own[:, :, None] * own[:, None]) + 1e-9 * np.eye(self.size)
            fits = np.linalg.solve(gram, self._sum(own * column[:, None])[..., None])[..., 0]
            self.coefficients.append(fits)
            column -= (own * fits[labels]).sum(axis=1)
        self.counts = self._sum(1.0 * self.seen)
        # Each residual's forerunner is the last one that was seen in its segment.
        latest = np.maximum.accumulate(np.where(self.seen, np.arange(steps)[:, None], -1))
        latest = np.vstack([np.full_like(latest[:1], -1), latest[:-1]])
        self.follows = self.seen & (latest >= self.starts[labels, None])
        self.before = np.take_along_axis(self.values, latest, axis=0) * self.follows

    def _sum(self, by_step: np.ndarray) -> np.ndarray:
        return np.add.reduceat(by_step, self.starts)

    def log_error(self) -> float:
        """
        The log of the variance that a first-order autoregression leaves, summed over the columns.
        A change's place takes one degree of freedom, or three between lines, where it is vaguer.
        """
        own, before = self.values, self.before
        explained = (own * before).sum(axis=0) ** 2 / ((before**2).sum(axis=0) + FINEST)
        free = self.counts.sum(axis=0) - len(self.starts) * (self.size + 1 + 2 * self.trend)
        return np.log(((own**2).sum(axis=0) - explained) / np.maximum(free, 1) + self.floor).sum()

    def noise(self) -> Noise:
        """Departures from white, normal noise count only if they are beyond chance."""
        counts, segments = self.counts.sum(axis=0), len(self.starts)
        free = counts - self.size * segments
        # The fit was chosen for its small residuals, so with few to spare they say little.
        variances = (self.values**2).sum(axis=0) / np.maximum(free - 4, 0.5)
        variances = np.where(free > 2, np.minimum(variances, 1), 1)
        length, varies = len(self.values) / max(segments, 2), (variances > FINEST) & (free > 2)
        if not varies.any():
            return Noise(variances, variances, 1.0, 1.0, length)
        residuals, counts = self.values[:, varies], counts[varies]
        squares, chance = (residuals**2).sum(axis=0), 2 / np.sqrt(counts)

        correlations = (residuals * self.before[:, varies]).sum(axis=0) / squares
        # Fitting a segment's mean, or its line, takes some of the autocorrelation with it.
        share = segments / counts
        correlations += (1 + self.trend) * share
        correlations /= np.maximum(1 - (3 + self.trend) * share, 0.01)
        correlations = np.minimum(correlations, 0.999) * (correlations > chance)
        memory = np.mean((1 + correlations) / (1 - correlations))

        # Columns whose noise moves together repeat each other's evidence.
        unit = residuals / np.sqrt(squares)
        copies = ((unit.T @ unit) ** 2).sum() / len(counts) - (len(counts) - 1) / counts.mean()
        memory *= copies if copies > 1.2 else 1

        # A stretch of wandering residuals may be quiet by chance.
        shares = _quiet_share(self._sum(self.values**2).T, self.counts.T) ** (memory < 2)
        own = self._sum(residuals**2) + _POOLED * shares[varies] * squares / counts
        own = own / (self.counts[:, varies] + _POOLED) + self.floor[varies]
        scaled = residuals**2 / own[self.labels]
        tails = (counts * (scaled**2).sum(axis=0) / scaled.sum(axis=0) ** 2 - 1) / 2
        tails = np.where(tails > 1 + chance, tails, 1).max()
        return Noise(variances, shares * variances, memory, tails, length)

    def score(self) -> float:
        """
        Roughly the log posterior of the segmentation, if each column's residuals are a first-order
        autoregression with a variance for each segment.
        """
        changes, rhos = len(self.starts) - 1, _CORRELATIONS
        total = Hazards.unknown(changes, len(self.values)).log_prior(np.array([changes]))[0]
        columns = self.values.T, self.before.T, self.follows.T, self.counts.T, self.floor
        for own, before, follows, counts, floor, lines in zip(
            *columns, self.coefficients, strict=True
        ):
            parts = own**2, own * before, before**2 - own**2 * ~follows
            now, cross, earlier = map(self._sum, parts)
            squares = now - 2 * rhos * cross + rhos**2 * earlier + counts * floor
            if self.trend:  # the best line through wandering noise is not that of least squares
                drifts = self._sum(own * follows) - rhos * self._sum(before)
                squares -= rhos * drifts**2 / np.maximum(counts, 1)
            pooled = (
                squares.sum(axis=1)
                / max(counts.sum(), 1)
                * _quiet_share(squares, counts) ** (rhos[:, 0] < 1 / 3)
            )
            prior = _POOLED * pooled[:, None] + FINEST
            shapes = (_POOLED + counts) / 2
            fits = gammaln(shapes) + _POOLED / 2 * np.log(prior) - shapes * np.log(prior + squares)
            fits = fits.sum(axis=1) + np.count_nonzero(counts) / 2 * np.log1p(-(rhos[:, 0] ** 2))
            fits -= self.size / 2 * (1 + np.log(np.maximum(counts, 1))).sum()
            if self.size == 1 and changes > 2:
                precisions = counts * (1 - rhos) ** 2 / (pooled[:, None] + FINEST)
                fits += _staircase_gain(lines[:, 0], precisions, counts)
            total += fits.max()
        return total


def _staircase_gain(levels: np.ndarray, precisions: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """
    Levels that rise in equal steps take two coefficients, and one variance. This is what that
    saves, less its misfit, or 0: for each row of the levels' precisions.
    """
    total = precisions.sum(axis=1, keepdims=True) + FINEST
    places, levels = (
        own - (precisions * own).sum(axis=1, keepdims=True) / total
        for own in (np.arange(len(levels)), levels)
    )
    rise = (precisions * places * levels).sum(axis=1) ** 2
    rise /= (precisions * places**2).sum(axis=1) + FINEST
    misfit = (precisions * levels**2).sum(axis=1) - rise
    costs = np.log(np.maximum(counts, 1)) + np.log1p(counts / _POOLED)
    # Wandering residuals make any levels look even.
    return np.maximum(np.sort(costs)[:-2].sum() - misfit, 0) / 2 * (_CORRELATIONS[:, 0] < 1 / 3)


def _quiet_share(squares: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """
    The harmonic mean of the longer segments' variances over their plain mean, along the last axis.
    A prior at the plain mean would drown a quiet segment's changes in a loud segment's noise.
    """
    weights, variances = counts * (counts >= _LONG), squares / np.maximum(counts, 1) + FINEST
    product = (weights * variances).sum(-1) * (weights / variances).sum(-1)
    return np.clip((weights.sum(-1) ** 2 + 1) / (product + 1), 1e-3, 1)
