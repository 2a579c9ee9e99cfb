# SPDX-License-Identifier: Apache-2.0
"""A series as the sufficient statistics of its steps, from which any segment's follow."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.design import Design, parts_of
from numpyro_nonparam.families import Multinomial
from numpyro_nonparam.families.base import Family, Hyper, Parameters
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large


class Track(NamedTuple):
    """One observed series."""

    values: Array
    given: Array
    """The covariates that were given, or ``None``."""
    kept: Array
    """False at the steps that are masked."""
    weights: Array
    """The power to which each step's likelihood is raised."""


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
        refuse_large("The steps' statistics", (steps, length), 64, "Use fewer columns.")
        terms, log_base = np.zeros((steps, 3 if design.trend else 1, length)), 0.0
        for values, given, kept, weights in tracks:
            earlier, is_known = design.earlier(values, kept)
            weights = weights * kept * is_known
            values = np.where((weights > 0).reshape(-1, *(1,) * (values.ndim - 1)), values, np.nan)
            _refuse_partial_gaps(family, values)
            (now, base), *others = (
                features_of(family, values, design.covariates(np.full(steps, age), given, earlier))
                for age in (0.0, 1.0 * steps, -1.0 * steps)[: terms.shape[1]]
            )
            own = [now]
            if design.trend:
                after, before = (features - now for features, _ in others)
                own += [(after - before) / (2 * steps), (after + before) / (2 * steps**2)]
            terms += np.stack(own, axis=1) * weights[:, None, None]
            log_base += np.sum(weights * base)
        return cls(family, hyper, terms, log_base)

    def __len__(self) -> int:
        return len(self.terms)

    @cached_property
    def prior(self) -> Parameters:
        return self.family.prior(self.hyper)

    def cells(self, bounds: np.ndarray) -> np.ndarray:
        """The terms of each stretch between these bounds, in the age of its first step."""
        ages = np.arange(len(self)) - np.repeat(bounds[:-1], np.diff(bounds))
        return np.add.reduceat(older(self.terms, ages), bounds[:-1])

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
        return self.family.log_evidence(self.hyper, statistics)

    def posteriors(self, statistics: np.ndarray) -> Parameters:
        return self.family.update(self.prior, statistics)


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
