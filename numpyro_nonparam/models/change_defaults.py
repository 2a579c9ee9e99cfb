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

from numpyro_nonparam.engine.segments.design import Design
from numpyro_nonparam.engine.segments.residuals import FINEST, Noise, Residuals
from numpyro_nonparam.engine.segments.search import ROUGH, solve
from numpyro_nonparam.engine.segments.steps import Steps, Track
from numpyro_nonparam.families import Family, Gaussian, LinearRegression, Product
from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.arrays import take
from numpyro_nonparam.ops.outliers import rounding_step
from numpyro_nonparam.ops.series import lagged

# The prior, in units of a column's variance: of a segment's level, of its rise over a typical
# segment's length, and of a covariate's effect.
_LEVEL, _RISE, _EFFECT = 2.0, 16.0, 2.0
# The noise's prior counts as this many steps. Its variance rises with the autocorrelation, up to
# this share, since the closer fit of a shorter line to a smooth curve is no evidence of a change.
_DF, _COARSEST = 2.0, 0.1
# Each trial lets the series count as at least this many independent steps. The first is for
# several columns, where a change in one must pay for new coefficients in all.
_EFFECTIVE_STEPS = (200, 100, 50, 20)
_MOST_ROUNDS, _SETTLED = 8, 0.15
# Past this length, levels are tried only if they beat lines on the lines' own segments.
_LONG = 2000
# An autoregression's coefficient changes if segments of this many steps differ by this much in it.
_FEWEST_STEPS, _DISTINCT = 40, 0.5


class Setting(NamedTuple):
    family: Family
    trend: bool
    lags: int
    weight: float
    """The power to which the likelihood is raised."""


class _Trial(NamedTuple):
    score: float
    setting: Setting
    changes: np.ndarray
    noise: Noise
    """That of its residuals."""


class Trials:
    """
    :param values: steps by columns, with NaN at gaps and outliers.
    :param columns: their names, or ``None`` for a family of plain numbers.
    :param x: checked covariates, as a table, and ``names`` theirs.
    """

    def __init__(self, values: np.ndarray, columns: Any, x: Any, names: Any, lags: int) -> None:
        self.values, self.columns, self.x, self.lags = values, columns, x, lags
        own = [f"{name} lag {k + 1}".strip() for k in range(lags) for name in columns or [""]]
        self.names = (*names, *own)
        seen = [column[~np.isnan(column)] for column in values.T]
        spread = np.array([column.std() if np.ptp(column) else 1.0 for column in seen])
        self.units = Units(np.array([np.median(column) for column in seen]), spread)
        self.rounding = (np.array(list(map(rounding_step, seen))) / spread) ** 2 / 12
        variances, memories = np.transpose(list(map(_first_noise, seen)))
        variances, length = variances / spread**2, min(len(values) / 2, 100)
        self.first = Noise(variances, variances, memories.min(), 1.0, length)

        design, self.standard = Design(False, lags), self.units.standardize(values)
        is_known = design.earlier(values, np.ones(len(values), bool))[1]
        self.standard[~np.broadcast_to(is_known, len(values))] = np.nan
        self.count = max(int(np.sum(~np.isnan(self.standard).all(axis=1))), 1)
        self.input_units, self.covariates = Units(np.zeros(0), np.ones(0)), None
        if self.names:
            covariates = design.covariates(None, x, lagged(values, lags)[0] if lags else None)
            self.input_units = Inputs.measure(covariates).units
            self.covariates = self.input_units.standardize(covariates)

    def choose(self, trends: tuple[bool, ...]) -> _Trial:
        """:param trends: the kinds of segment to try: lines, levels or both, in that order."""
        trials = self._descend(trends[0])
        for trend in trends[1:]:
            best = max(trials, key=lambda trial: trial.score)
            if (
                len(self.values) <= _LONG
                or self._residuals(best.changes, trend).score() > best.score
            ):
                trials += self._descend(trend)
        # Of settings that agree on the segments, the last is the truest to the noise.
        return max(reversed(trials), key=lambda trial: trial.score)

    def rival(self, plain: _Trial) -> _Trial:
        """An autoregression, if its coefficient itself changes; otherwise the trial without one."""

        def lead(changes: np.ndarray, *others: tuple[np.ndarray, bool]) -> float:
            without = [(changes, False), (changes, True), *others]
            scores = [Residuals(self.standard, None, self.rounding, *w).score() for w in without]
            return self._residuals(changes, False).score() - max(scores)

        steps = len(self.values)
        if steps > _LONG and lead(np.union1d(plain.changes, np.arange(1, 8) * steps // 8)) < 0:
            return plain
        trial = self.choose((False,))
        residuals = self._residuals(trial.changes, False)
        slopes = residuals.coefficients[0][residuals.counts[:, 0] >= _FEWEST_STEPS, 1]
        if len(slopes) < 2 or np.ptp(slopes) < _DISTINCT:
            return plain
        return trial if lead(trial.changes, (plain.changes, plain.setting.trend)) > 0 else plain

    def _descend(self, trend: bool) -> list[_Trial]:
        """
        Alternate the segmentation and the noise, under ever lower floors. That
        can overshoot, so every trial that is within a factor of 2 of its own noise is a candidate.
        """
        noise, trials = self.first, []
        floors = _EFFECTIVE_STEPS[self.values.shape[1] == 1 :]
        trial = self._try(noise, trend, floors[0])
        for least in floors:
            for _ in range(_MOST_ROUNDS):
                weights = self._weight(trial.noise, least) / trial.setting.weight
                spreads = np.sqrt(self._variances(trial.noise) / self._variances(noise))
                if (error := np.abs(np.log([weights, *spreads])).max()) < _SETTLED:
                    break
                if trial.setting.weight < 1 and error < np.log(2):
                    trials.append(trial)
                noise, trial = trial.noise, self._try(trial.noise, trend, least)
            family = self._family(noise._replace(length=trial.noise.length), trend)
            trials.append(trial._replace(setting=trial.setting._replace(family=family)))
        return trials

    def _try(self, noise: Noise, trend: bool, least: int) -> _Trial:
        setting = Setting(self._family(noise, trend), trend, self.lags, self._weight(noise, least))
        family, steps = setting.family, len(self.values)
        values = self.values.reshape(steps, *family.event_shape)
        track = Track(values, self.x, np.ones(steps, bool), np.full(steps, setting.weight))
        own = Steps.of(family, {}, Design(trend, self.lags), [track])
        changes = solve(own, None, ROUGH, is_rough=True).segmentations.best
        residuals = self._residuals(changes, trend)
        return _Trial(residuals.score(), setting, changes, residuals.noise())

    def _residuals(self, changes: np.ndarray, trend: bool) -> Residuals:
        return Residuals(self.standard, self.covariates, self.rounding, changes, trend)

    def _weight(self, noise: Noise, least: int) -> float:
        return float(
            np.clip(1 / np.maximum(noise.memory, noise.tails), min(least / self.count, 1), 1)
        )

    def _variances(self, noise: Noise) -> np.ndarray:
        quiet = np.maximum(noise.quiet, FINEST)
        return np.minimum(quiet * noise.memory**2, np.maximum(noise.variances, _COARSEST))

    def _family(self, noise: Noise, trend: bool) -> Family:
        names, (centre, scale) = ("step",) * trend + self.names, self.input_units
        units = Units(np.r_[[0.0] * trend, centre], np.r_[[noise.length] * trend, scale])
        inputs = Inputs(units, (len(names),) if len(names) > 1 else (), names) if names else None
        spreads = np.r_[_LEVEL, [_RISE] * trend, [_EFFECT] * len(scale)]
        # Residuals far below the prior's variance would count against every change, in the other
        # columns too. So each step carries a little of that variance, as if it were rounded.
        variances = self._variances(noise)
        blur = self.rounding + FINEST + np.maximum(variances - noise.variances, 0) / 20
        parts = [
            _conjugate(inputs, take(self.units, [i]), blur[[i]], variance, spreads)
            for i, variance in enumerate(variances)
        ]
        if len(parts) > 1:
            pairs = zip(self.columns, parts, strict=True)
            return Product(**{str(name): (part, [name]) for name, part in pairs})
        if self.columns is not None:
            parts[0].event_shape, parts[0].columns = (1,), self.columns
        return parts[0]


def _first_noise(column: np.ndarray) -> tuple[float, float]:
    """
    A low guess at the noise's variance and memory. White noise is safe to start from, but in a long
    series whose noise is not, it makes for a slow first trial with thousands of changes.
    """
    # The largest moves are cut down to size, since they may be the changes.
    moves, correlation = np.diff(column, prepend=column[0]) ** 2 / 2, 0.0
    if len(column) > _LONG:
        # Second differences ignore slopes. Their variances' ratio is about 1 plus the correlation.
        near, far = (
            np.median(np.abs(column[2 * k :] - 2 * column[k:-k] + column[: -2 * k])) for k in (1, 2)
        )
        correlation = np.clip((far / near) ** 2 - 1.2, 0, 0.8) if near else 0.0
    variance = np.minimum(moves, 4 * np.quantile(moves, 0.9)).mean() / (1 - correlation)
    return variance, (1 + correlation) / (1 - correlation)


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
