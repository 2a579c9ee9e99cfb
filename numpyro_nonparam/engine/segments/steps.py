# SPDX-License-Identifier: Apache-2.0
"""A series as the sufficient statistics of its steps, from which any segment's follow."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.design import Design, parts_of
from numpyro_nonparam.engine.segments.seasons import Waves
from numpyro_nonparam.families import Multinomial
from numpyro_nonparam.families.base import Family, Hyper, Parameters
from numpyro_nonparam.ops.arrays import Array, take
from numpyro_nonparam.ops.memory import refuse_large

_PIECE, _FEWEST_ROWS = 2**16, 4096


class Track(NamedTuple):
    """One observed series."""

    values: Array
    given: Array
    """The covariates that were given, or ``None``."""
    kept: Array
    """False at the steps that are masked."""
    weights: Array
    """The power to which each step's likelihood is raised."""
    season: Waves | None = None

    @property
    def adjusted(self) -> Array:
        """The values less their season."""
        if self.season is None:
            return self.values
        return self.values - self.season.at(np.arange(len(self.values))).reshape(self.values.shape)


def features_of(family: Family, values: np.ndarray, covariates: Array) -> tuple[Array, Array]:
    """Each step's statistics, ``(steps, F)``, and its ``log_base``. A gap adds nothing."""
    x = family.encode(values, covariates)
    features, log_base = family.features(x).T, family.log_base(x)
    if np.isnan(features).any():
        lengths = getattr(family, "lengths", None)
        ends = accumulate(lengths, initial=1) if lengths else (0, None)
        for start, end in pairwise(ends):
            part = features[:, start:end]
            part[np.isnan(part).any(axis=1)] = 0
    return features, log_base


@dataclass(frozen=True)
class Steps:
    """
    With a trend, a step's statistics depend on where its segment starts. They are quadratic in its
    age, so three coefficients stand for them. Otherwise there is one.

    :ivar terms: those coefficients, weighted, of shape ``(steps, 1 or 3, F)``.
    :ivar log_base: the part of the log evidence that no segmentation changes.
    """

    family: Family
    hyper: Hyper
    terms: np.ndarray
    log_base: float

    @classmethod
    def of(cls, family: Family, hyper: Hyper, design: Design, tracks: list[Track]) -> "Steps":
        """The statistics of series that share their segments and parameters."""
        steps, length = len(tracks[0].values), family.natural(family.prior(hyper)).shape[-1]
        refuse_large("The steps' statistics", (steps, length), 32, "Use fewer columns.")
        terms, log_base = np.zeros((steps, 3 if design.trend else 1, length)), 0.0
        for track in tracks:
            values, (_, given, kept, weights, _) = track.adjusted, track
            earlier, is_known = design.earlier(values, kept)
            weights = weights * kept * is_known
            values = np.where((weights > 0).reshape(-1, *(1,) * (values.ndim - 1)), values, np.nan)
            _refuse_partial_gaps(family, values)
            for own in _pieces(steps, terms[0].size):
                inputs = take((values, given, earlier), own)
                unweighted, base = _terms_of(family, design, steps, *inputs)
                terms[own] += unweighted * weights[own, None, None]
                log_base += np.sum(weights[own] * base)
        return cls(family, hyper, terms, log_base)

    def __len__(self) -> int:
        return len(self.terms)

    @cached_property
    def prior(self) -> Parameters:
        return self.family.prior(self.hyper)

    def cells(self, bounds: np.ndarray) -> np.ndarray:
        """The terms of each stretch between these bounds, in the age of its first step."""
        ages = np.arange(len(self)) - np.repeat(bounds[:-1], np.diff(bounds))
        cells = np.zeros((len(bounds) - 1, *self.terms.shape[1:]))
        for own in _pieces(len(self), self.terms[0].size):
            first, last = np.searchsorted(bounds, [own.start, own.stop - 1], side="right")
            starts = np.maximum(bounds[first - 1 : last] - own.start, 0)
            cells[first - 1 : last] += np.add.reduceat(older(self.terms[own], ages[own]), starts)
        return cells

    def statistics(self, changes: np.ndarray) -> np.ndarray:
        """Of each segment of a segmentation."""
        return self.cells(np.r_[0, changes, len(self)].astype(int))[:, 0]

    def spans(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The statistics of any segments. Those that share a start share their sums."""
        bounds = np.unique(np.r_[0, starts, ends, len(self)])
        cells, statistics = self.cells(bounds), np.empty((len(starts), self.terms.shape[-1]))
        first, last = np.searchsorted(bounds, starts), np.searchsorted(bounds, ends)
        order = np.argsort(first, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(first[order])) + 1):
            own = slice(first[group[0]], last[group].max())
            sums = older(cells[own], bounds[own] - bounds[own.start])[:, 0].cumsum(axis=0)
            statistics[group] = sums[last[group] - own.start - 1]
        return statistics

    def score(self, statistics: np.ndarray) -> np.ndarray:
        """Each segment's log evidence, less its ``log_base``."""
        pieces = _pieces(*statistics.shape) or [slice(0)]
        return np.hstack([self.family.log_evidence(self.hyper, statistics[own]) for own in pieces])

    def posteriors(self, statistics: np.ndarray) -> Parameters:
        return self.family.update(self.prior, statistics)


def _pieces(rows: int, width: int) -> list[slice]:
    """Runs of rows that stay in the processor's cache."""
    size = max(_PIECE // width, _FEWEST_ROWS)
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _terms_of(
    family: Family, design: Design, reach: int, values: np.ndarray, given: Array, earlier: Array
) -> tuple[np.ndarray, Array]:
    """Some steps' terms and ``log_base``, from their statistics at the ages 0 and ±``reach``."""

    def at(age: float) -> tuple[Array, Array]:
        ages = np.full(len(values), age, float)
        return features_of(family, values, design.covariates(ages, given, earlier))

    now, log_base = at(0)
    if not design.trend:
        return now[:, None], log_base
    after, before = at(reach)[0] - now, at(-reach)[0] - now
    slope, bend = (after - before) / (2 * reach), (after + before) / (2 * reach**2)
    return np.stack([now, slope, bend], axis=1), log_base


def older(terms: np.ndarray, ages: Array) -> np.ndarray:
    """Polynomials :math:`f(a)`, of shape ``(n, 1 or 3, F)``, as :math:`f(a + ages)`."""
    if terms.shape[1] == 1:
        return terms
    ages, shifted = np.reshape(ages, (-1, 1)), terms.copy()
    bend = terms[:, 2] * ages
    shifted[:, 1] += bend
    shifted[:, 0] += shifted[:, 1] * ages
    shifted[:, 1] += bend
    return shifted


def _refuse_partial_gaps(family: Family, values: np.ndarray) -> None:
    for part, places in parts_of(family):
        if len(places) > 1 and (part.is_real or isinstance(part, Multinomial)):
            missing = np.isnan(values[:, places])
            if (partial := missing.any(axis=1) & ~missing.all(axis=1)).any():
                raise ValueError(
                    f"Step {partial.argmax()} lacks some of the columns of a "
                    f"{type(part).__name__} family but not all, so its segment's evidence has no "
                    "closed form. Give each column a family of its own in a `families.Product`, "
                    "as `models.change_points` does, or mask the step."
                )
