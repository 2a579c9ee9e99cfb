# SPDX-License-Identifier: Apache-2.0
"""
Choosing the ready-made change-point model's prior, and the weight of a step, by trial fits.

Residuals with the autocorrelation time :math:`\\tau` hold the information of :math:`n / \\tau`
independent steps, so the likelihood is raised to the power :math:`1 / \\tau`. But residuals depend
on the segmentation, and missed changes look like autocorrelation. So trial fits propose a few
settings, and the likelihood of autoregressive residuals decides among their segmentations.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammaln

from numpyro_nonparam.engine.segments.design import Design
from numpyro_nonparam.engine.segments.hazard import Hazards
from numpyro_nonparam.engine.segments.search import solve
from numpyro_nonparam.engine.segments.steps import Steps, Track
from numpyro_nonparam.families import Family, Gaussian, LinearRegression, Product
from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.outliers import rounding_step
from numpyro_nonparam.ops.series import lagged

# The prior, in units of a column's variance: of a segment's level, of its rise over a typical
# segment's length, and of a covariate's effect.
_LEVEL, _RISE, _EFFECT = 2.0, 16.0, 2.0
# The noise's prior counts as this many steps. Its variance rises with the autocorrelation, up to
# this share, since the closer fit of a shorter line to a smooth curve is no evidence of a change.
_DF, _COARSEST, _FINEST = 2.0, 0.1, 1e-8
# Each trial lets the series count as at least this many independent steps.
_EFFECTIVE_STEPS = (20, 50, 100)
_MOST_ROUNDS, _ROUGH = 8, 0.05
# Past this length, levels are tried only if they beat lines on the lines' own segments.
_LONG = 2000


class Setting(NamedTuple):
    family: Family
    trend: bool
    weight: float


class _Noise(NamedTuple):
    variances: np.ndarray
    """Of each column, as a share of the column's own."""
    memory: float
    """How many steps make one independent step."""
    length: float
    """Of a typical segment."""


class Trials:
    """
    :param values: steps by columns, with NaN at gaps and outliers.
    :param columns: their names, or ``None`` for a family of plain numbers.
    :param x: checked covariates, as a table, and ``names`` theirs.
    """

    def __init__(self, values: np.ndarray, columns: Any, x: Any, names: Any, lags: int) -> None:
        self.values, self.columns, self.x, self.names, self.lags = values, columns, x, names, lags
        seen = [column[~np.isnan(column)] for column in values.T]
        spread = np.array([column.std() if np.ptp(column) else 1.0 for column in seen])
        self.units = Units(np.array([np.median(column) for column in seen]), spread)
        self.rounding = (np.array(list(map(rounding_step, seen))) / spread) ** 2 / 12
        moves = [np.diff(column, prepend=column[0]).var() / 2 for column in seen]
        self.first = _Noise(moves / spread**2, 1.0, min(len(values) / 2, 100))
        earlier, is_known = Design(False, lags).earlier(values, np.ones(len(values), bool))
        self.standard = self.units.standardize(values)
        self.standard[~np.broadcast_to(is_known, len(values))] = np.nan
        self.count = max(np.count_nonzero(~np.isnan(self.standard).all(axis=1)), 1)
        others = Design(False, lags).covariates(
            None, x, earlier if not lags else lagged(values, lags)[0]
        )
        self.others = None if others is None else Inputs.measure(others).design(others)[:, 1:]
        self.other_units = (
            Units(np.zeros(0), np.ones(0)) if others is None else Inputs.measure(others).units
        )

    def choose(self, trends: tuple[bool, ...]) -> Setting:
        """:param trends: the kinds of segment to try: lines, levels or both, in that order."""
        found: list[tuple[float, Setting]] = []
        changes = np.zeros(0, int)
        for trend in trends:
            if (
                found
                and len(self.values) > _LONG
                and self._score(changes, trend) < max(score for score, _ in found)
            ):
                break
            noise, changes = self._settle(trend)
            tried = {self._weight(noise, _EFFECTIVE_STEPS[0]): changes}
            for weight in (self._weight(noise, least) for least in _EFFECTIVE_STEPS):
                setting = Setting(self._family(noise, trend), trend, weight)
                if weight not in tried:
                    tried[weight] = self._segment(setting)
                found.append((self._score(tried[weight], trend), setting))
        return max(found, key=lambda pair: pair[0])[1]

    def _weight(self, noise: _Noise, least: int) -> float:
        return min(max(1 / noise.memory, least / self.count), 1.0)

    def _settle(self, trend: bool) -> tuple[_Noise, np.ndarray]:
        """From independent noise, alternate the segmentation and its residuals' noise."""
        noise = self.first
        for round_ in range(_MOST_ROUNDS):
            weight = self._weight(noise, _EFFECTIVE_STEPS[0])
            changes = self._segment(Setting(self._family(noise, trend), trend, weight))
            following = self._noise(changes, trend)
            ratios = np.r_[self._variances(following) / self._variances(noise)] ** 0.5
            ratios = np.r_[ratios, self._weight(following, _EFFECTIVE_STEPS[0]) / weight]
            if np.abs(np.log(ratios)).max() < 0.15 or round_ == _MOST_ROUNDS - 1:
                break
            noise = following
        return noise._replace(length=following.length), changes

    def _segment(self, setting: Setting) -> np.ndarray:
        family, steps = setting.family, len(self.values)
        values = self.values.reshape(steps, *family.event_shape)
        track = Track(values, self.x, np.ones(steps, bool), np.full(steps, setting.weight))
        own = Steps.of(family, {}, Design(setting.trend, self.lags), [track])
        return solve(own, None, _ROUGH, is_rough=True).segmentations.best

    def _variances(self, noise: _Noise) -> np.ndarray:
        variances = np.maximum(noise.variances, _FINEST)
        return np.minimum(variances * noise.memory**2, np.maximum(variances, _COARSEST))

    def _family(self, noise: _Noise, trend: bool) -> Family:
        size, variances = len(self.units.scale), self._variances(noise)
        lags = [
            f"{name} lag {k + 1}".strip() for k in range(self.lags) for name in self.columns or [""]
        ]
        names = ("step",) * trend + (*self.names, *lags)
        centre, scale = self.other_units
        units = Units(np.r_[[0.0] * trend, centre], np.r_[[noise.length] * trend, scale])
        spreads = np.r_[_LEVEL, [_RISE] * trend, [_EFFECT] * len(scale)]
        inputs = Inputs(units, (len(names),) if len(names) > 1 else (), names) if names else None
        parts = [
            _conjugate(inputs, Units(*(a[[i]] for a in self.units)), self.rounding[[i]], v, spreads)
            for i, v in enumerate(variances)
        ]
        if self.columns is None:
            return parts[0]
        if size == 1:
            parts[0].event_shape, parts[0].columns = (1,), self.columns
            return parts[0]
        return Product(**{str(n): (part, [n]) for n, part in zip(self.columns, parts, strict=True)})

    def _residuals(self, changes: np.ndarray, trend: bool) -> tuple[np.ndarray, np.ndarray, int]:
        """Of least squares in each segment, 0 at gaps; each step's segment; the coefficients."""
        steps, starts = len(self.values), np.r_[0, changes]
        labels = np.searchsorted(changes, np.arange(steps), side="right")
        ages = (np.arange(steps) - starts[labels]) / np.diff(starts, append=steps)[labels]
        design = np.stack([np.ones(steps), ages][: 1 + trend], axis=1)
        design = design if self.others is None else np.hstack([design, self.others])
        residuals = []
        for column in self.standard.T:
            own, y = design * ~np.isnan(column)[:, None], np.nan_to_num(column)
            gram = np.add.reduceat(own[:, :, None] * own[:, None], starts)
            moments = np.add.reduceat(own * y[:, None], starts)[..., None]
            fits = np.linalg.solve(gram + 1e-9 * np.eye(design.shape[1]), moments)[..., 0]
            residuals.append(y - (own * fits[labels]).sum(axis=1))
        return np.stack(residuals, axis=1), labels, design.shape[1]

    def _noise(self, changes: np.ndarray, trend: bool) -> _Noise:
        residuals, labels, size = self._residuals(changes, trend)
        seen, segments = ~np.isnan(self.standard), len(changes) + 1
        counts, squares = np.maximum(seen.sum(axis=0), 1), (residuals**2).sum(axis=0)
        variances = squares / np.maximum(counts - size * segments, 1)
        pairs = np.maximum((seen[1:] & seen[:-1]).sum(axis=0) + 1, 1)
        products = (residuals[1:] * residuals[:-1]).sum(axis=0) * counts / pairs
        # Fitting a segment's mean, or its line, takes some of the autocorrelation with it.
        share = segments / counts
        correlations = products / (squares + counts * _FINEST) + (1 + trend) * share
        correlations = np.minimum(correlations / np.maximum(1 - (3 + trend) * share, 0.01), 0.999)
        varies = variances > _FINEST
        correlation = correlations[varies].mean() if varies.any() else 0.0
        if correlation < 2 / np.sqrt(self.count):
            correlation = 0.0
        memory = (1 + correlation) / (1 - correlation)
        if varies.sum() > 1:
            # Columns whose noise moves together repeat each other's evidence.
            unit = residuals[:, varies] / np.sqrt(squares[varies])
            shared = ((unit.T @ unit) ** 2).mean(axis=0).sum() - (varies.sum() - 1) / self.count
            memory *= shared if shared > 1.2 else 1
        return _Noise(variances, memory, len(labels) / max(segments, 2))

    def _score(self, changes: np.ndarray, trend: bool) -> float:
        """
        Roughly the log posterior of a segmentation if each column's residuals are a first-order
        autoregression, with a variance for each segment.
        """
        (residuals, _, size), starts = self._residuals(changes, trend), np.r_[0, changes]
        steps = len(residuals)
        total = Hazards.unknown(len(changes), steps).log_prior(np.array([len(changes)]))[0]
        rhos = 1 - np.geomspace(1, 0.005, 16)[:, None]
        for own, column, rounding in zip(residuals.T, self.standard.T, self.rounding, strict=True):
            seen = ~np.isnan(column)
            is_led = seen & np.r_[False, seen[:-1]]
            is_led[starts] = False
            before = np.roll(own, 1) * is_led
            sums = [seen, own**2 * is_led, own * before, before**2, own**2 * ~is_led]
            counts, now, cross, earlier, fresh = (np.add.reduceat(1.0 * a, starts) for a in sums)
            squares = now - 2 * rhos * cross + rhos**2 * earlier + (1 - rhos**2) * fresh
            squares += counts * max(rounding, _FINEST)
            prior = 4 * squares.sum(axis=1, keepdims=True) / max(counts.sum(), 1) + _FINEST
            shapes = 2 + counts / 2
            fits = gammaln(shapes) + 2 * np.log(prior) - shapes * np.log(prior + squares)
            fits = fits.sum(axis=1) + np.sum(seen & ~is_led) / 2 * np.log1p(-(rhos[:, 0] ** 2))
            total += fits.max() - size / 2 * (1 + np.log(np.maximum(counts, 1))).sum()
        return total


def _conjugate(
    inputs: Inputs | None, units: Units, rounding: np.ndarray, variance: float, spreads: np.ndarray
) -> Any:
    """One column's family, whose coefficients have these prior variances in working units."""
    precisions, scale = variance / spreads, _DF * variance
    family: Any
    if inputs is None:
        family = Gaussian(0.0, precisions[0], _DF, scale)
    else:
        family = LinearRegression(np.zeros(len(spreads)), precisions, _DF, scale)
        family.inputs = inputs
    # The prior above is for standardised data. Its working units carry it to the user's.
    family.noise = rounding / scale
    family.units = Units(units.centre, units.scale * family.units.scale)
    return family
