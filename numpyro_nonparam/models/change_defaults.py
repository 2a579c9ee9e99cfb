# SPDX-License-Identifier: Apache-2.0
"""
Choosing the ready-made change-point model's prior, and the weight of a step, by trial fits.

Residuals with the autocorrelation time :math:`\\tau` hold the information of :math:`n / \\tau`
independent steps, so the likelihood is raised to the power :math:`1 / \\tau`. But residuals depend
on the segmentation, and missed changes look like autocorrelation. So trial fits propose a few
settings, and the likelihood of autoregressive residuals decides among their segmentations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.design import Design
from numpyro_nonparam.engine.segments.residuals import FINEST, Noise, Residuals
from numpyro_nonparam.engine.segments.search import ROUGH, solve
from numpyro_nonparam.engine.segments.seasons import Season
from numpyro_nonparam.engine.segments.steps import Steps, Track
from numpyro_nonparam.families import Family
from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.units import Units
from numpyro_nonparam.models.change_prior import Column, Covariate, Prior
from numpyro_nonparam.ops.outliers import rounding_step
from numpyro_nonparam.ops.series import lagged

# The prior, in units of a column's variance: of a segment's rise over a typical segment's length,
# and of a covariate's effect.
_RISE, _EFFECT = 16.0, 2.0
# The noise's prior variance rises with the autocorrelation, up to this share, since the closer fit
# of a shorter line to a smooth curve is no evidence of a change.
_COARSEST = 0.1
# Each trial lets the series count as at least this many independent steps. The first is for
# several columns, where a change in one must pay for new coefficients in all.
_EFFECTIVE_STEPS = (200, 100, 50, 20)
_MOST_ROUNDS, _SETTLED = 8, 0.15
# Past this length, levels are tried only if, on the lines' own segments, they come within this many
# nats a segment of the lines. They need not win there, since a line can straddle a small jump.
_LONG, _ALLOWANCE = 2000, 3.0
# A series has changes if any well-tempered trial gains this many nats by them, settled or not.
_DECISIVE = 20.0
# Noise wanders if it takes this many steps to make an independent one.
_WANDERING = 10
# An autoregression's coefficient changes if segments of this many steps differ by this much in it.
_FEWEST_STEPS, _DISTINCT = 40, 0.5


class Setting(NamedTuple):
    prior: Prior | Family
    trend: bool
    lags: int
    weight: float
    """The power to which the likelihood is raised."""
    seasons: tuple[Season, ...] = ()

    @property
    def family(self) -> Family:
        return self.prior if isinstance(self.prior, Family) else self.prior.family()


class Trial(NamedTuple):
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
    :param blur: the least variance of each column's rounding.
    """

    def __init__(
        self, values: np.ndarray, columns: Any, x: Any, names: Any, lags: int, blur: Any = 0.0
    ) -> None:
        self.values, self.columns, self.x, self.lags = values, columns, x, lags
        own = [f"{name} lag {k + 1}".strip() for k in range(lags) for name in columns or [""]]
        self.names, self._highest = (*names, *own), -np.inf
        seen = [column[~np.isnan(column)] for column in values.T]
        spread = np.array([column.std() if np.ptp(column) else 1.0 for column in seen])
        self.units = Units(np.array([np.median(column) for column in seen]), spread)
        self.blur = np.maximum(np.array(list(map(rounding_step, seen))) ** 2 / 12, blur)
        self.rounding = self.blur / spread**2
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

    def choose(self, trends: tuple[bool, ...]) -> Trial:
        """:param trends: the kinds of segment to try: lines, levels or both, in that order."""
        trials = self._descend(trends[0])
        for trend in trends[1:]:
            best = max(trials, key=lambda trial: trial.score)
            least = best.score - _ALLOWANCE * len(best.changes)
            # What a line leaves of a staircase looks like autocorrelation.
            is_open = len(self.values) <= _LONG or (len(best.changes) < 3 and best.noise.memory > 1)
            if is_open or self.residuals(best.changes, trend).score() > least:
                trials += self._descend(trend)
        # Of settings that agree on the segments, the last is the truest to the noise.
        best = max(reversed(trials), key=lambda trial: trial.score)
        best = self._unbroken(best, trends) or best
        if not len(best.changes) and self._highest > best.score + _DECISIVE:
            broken = [trial for trial in reversed(trials) if len(trial.changes)]
            return max(broken, key=lambda trial: trial.score, default=best)
        return best

    def _unbroken(self, best: Trial, trends: tuple[bool, ...]) -> Trial | None:
        """
        A trial without changes, if wandering noise alone explains the series better. A random walk
        has fewer independent steps than any of the floors allows.
        """
        if not len(best.changes):
            return None
        wholes = [self.residuals(best.changes[:0], trend) for trend in trends]
        whole = max(wholes, key=Residuals.score)
        if whole.score() < best.score or (own := whole.noise()).memory < _WANDERING:
            return None
        for noise in (own, own._replace(memory=self.count)):
            if not len((trial := self._try(noise, whole.trend, 2)).changes):
                return trial
        return None

    def errors(self, changes: np.ndarray, trend: bool) -> np.ndarray:
        """What these segments leave of the series, in its units, with NaN at the gaps."""
        residuals = self.residuals(changes, trend)
        return np.where(residuals.seen, residuals.values * self.units.scale, np.nan)

    def cleaner(self, changes: np.ndarray, trend: bool) -> Callable[[np.ndarray], np.ndarray]:
        """The map from any columns to what these segments leave of them, with 0 at the gaps."""
        gaps = np.where(np.isnan(self.standard).all(axis=1), np.nan, 0)[:, None]
        return lambda table: Residuals(table + gaps, self.covariates, 0.0, changes, trend).values

    def rival(self, plain: Trial) -> Trial:
        """An autoregression, if its coefficient itself changes; otherwise the trial without one."""

        def lead(changes: np.ndarray, *others: tuple[np.ndarray, bool]) -> float:
            without = [(changes, False), (changes, True), *others]
            scores = [Residuals(self.standard, None, self.rounding, *w).score() for w in without]
            return self.residuals(changes, False).score() - max(scores)

        steps = len(self.values)
        if steps > _LONG and lead(np.union1d(plain.changes, np.arange(1, 8) * steps // 8)) < 0:
            return plain
        trial = self.choose((False,))
        residuals = self.residuals(trial.changes, False)
        slopes = residuals.coefficients[0][residuals.counts[:, 0] >= _FEWEST_STEPS, 1]
        if len(slopes) < 2 or np.ptp(slopes) < _DISTINCT:
            return plain
        return trial if lead(trial.changes, (plain.changes, plain.setting.trend)) > 0 else plain

    def _descend(self, trend: bool) -> list[Trial]:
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
            prior = self._prior(noise._replace(length=trial.noise.length), trend)
            trials.append(trial._replace(setting=trial.setting._replace(prior=prior)))
        return trials

    def _try(self, noise: Noise, trend: bool, least: int) -> Trial:
        setting = Setting(self._prior(noise, trend), trend, self.lags, self._weight(noise, least))
        family, steps = setting.family, len(self.values)
        values = self.values.reshape(steps, *family.event_shape)
        track = Track(values, self.x, np.ones(steps, bool), np.full(steps, setting.weight))
        own = Steps.of(family, {}, Design(trend, self.lags), [track])
        changes = solve(own, None, ROUGH, is_rough=True).segmentations.best
        residuals = self.residuals(changes, trend)
        trial = Trial(residuals.score(), setting, changes, residuals.noise())
        if setting.weight < 0.5:
            self._highest = max(self._highest, trial.score)
        return trial

    def residuals(self, changes: np.ndarray, trend: bool) -> Residuals:
        return Residuals(self.standard, self.covariates, self.rounding, changes, trend)

    def _weight(self, noise: Noise, least: int) -> float:
        return float(
            np.clip(1 / np.maximum(noise.memory, noise.tails), min(least / self.count, 1), 1)
        )

    def _variances(self, noise: Noise) -> np.ndarray:
        quiet = np.maximum(noise.quiet, FINEST)
        return np.minimum(quiet * noise.memory**2, np.maximum(noise.variances, _COARSEST))

    def _prior(self, noise: Noise, trend: bool) -> Prior:
        # Residuals far below the prior's variance would count against every change, in the other
        # columns too. So each step carries a little of that variance, as if it were rounded.
        variances = self._variances(noise)
        blur = self.rounding + FINEST + np.maximum(variances - noise.variances, 0) / 20
        columns = np.transpose([*self.units, variances, blur]).tolist()
        inputs = zip(self.names, np.transpose(self.input_units).tolist(), strict=True)
        covariates = [Covariate("step", 0.0, noise.length, _RISE)] * trend
        covariates += [Covariate(name, centre, scale, _EFFECT) for name, (centre, scale) in inputs]
        return Prior(self.columns, tuple(Column(*own) for own in columns), tuple(covariates))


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
