# SPDX-License-Identifier: Apache-2.0
"""The summary of a change-point process."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import jax
import numpy as np

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.engine.segments.design import Design, parts_of
from numpyro_nonparam.engine.segments.search import Solution
from numpyro_nonparam.engine.segments.steps import Steps, Track, features_of
from numpyro_nonparam.families import Product
from numpyro_nonparam.families.base import Family, Incomplete
from numpyro_nonparam.ops.arrays import Array, take
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.series import Dates, Series, fill_forward, lagged
from numpyro_nonparam.posterior.estimates import atom_columns, atom_draws
from numpyro_nonparam.posterior.series import SeriesSummary
from numpyro_nonparam.posterior.summary import ENDS, Estimate, Table

_PATHS = 4000


class SegmentSummary(SeriesSummary):
    """
    Where a series changes. ``change_probs`` and ``num_segments_probs`` average over all the
    segmentations. The rest describes the most probable one, with its segments in order of time.

    :param solve: gives the posterior over segmentations.
    :param variants: gives the steps under some draws of the model's other latent sites, if they
        depend on any.
    """

    noun = "segment"
    stored: tuple[str, ...] = (
        "num_segments",
        "num_segments_probs",
        "change_steps",
        "change_points",
        "atoms",
        "coefficients",
        "log_evidence",
        "_dates",
    )

    def __init__(
        self,
        series: Series,
        design: Design,
        track: Track,
        solve: Callable[[], Solution],
        variants: Callable[[], list[Steps]],
    ) -> None:
        self.series, self._design, self._track = series, design, track
        self._solve, self._variants = solve, variants

    @classmethod
    def restored(cls, attributes: dict[str, Any], table: Table) -> Self:
        if dates := attributes.get("_dates"):
            attributes = attributes | {"change_points": dates.as_index()}
        return super().restored(attributes, table)

    @cached_property
    def _dates(self) -> Dates | None:
        return Dates.of(self.change_points)

    @cached_property
    def _solution(self) -> Solution:
        return self._solve()

    @property
    def _family(self) -> Family:
        return self._solution.steps.family

    @cached_property
    def change_steps(self) -> np.ndarray:
        """The position of the first step of each segment after the first."""
        return self._solution.segmentations.best

    @cached_property
    def change_probs(self) -> np.ndarray:  # type: ignore[override]
        """For each step, the chance that a new segment starts there."""
        return self._solution.change_probs

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        """Each step's segment, from 0."""
        return np.searchsorted(self.change_steps, np.arange(len(self.values)), side="right")

    @cached_property
    def num_segments(self) -> int:
        return len(self.change_steps) + 1

    @cached_property
    def num_segments_probs(self) -> np.ndarray:
        """Entry ``k`` is the chance that there are ``k`` segments."""
        return self._solution.segmentations.count_probs

    @cached_property
    def log_evidence(self) -> float:
        """Of the series, given any other latent sites at their posterior centre."""
        return float(self._solution.log_evidence)

    @property
    def outliers(self) -> Any:
        """The steps that have values but were masked, as entries of :attr:`index`."""
        is_masked = ~self._track.kept & ~np.isnan(self.values).all(axis=1)
        return self.series.at(np.flatnonzero(is_masked))

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.r_[0, self.change_steps, len(self.values)]

    @cached_property
    def _statistics(self) -> np.ndarray:
        return self._solution.steps.statistics(self.change_steps)

    @cached_property
    def _posteriors(self) -> Any:
        return self._solution.steps.posteriors(self._statistics)

    @cached_property
    def atoms(self) -> dict[str, np.ndarray]:
        """Each segment's parameters, under the family's names and in the user's units."""
        return {k: np.asarray(v) for k, v in self._family.estimate(self._posteriors).items()}

    @cached_property
    def _atom_draws(self) -> dict[str, np.ndarray]:
        draws = [
            _draws_by_part(steps.family, steps.posteriors(steps.statistics(self.change_steps)))
            for steps in self._variants() or [self._solution.steps]
        ]
        return {key: np.concatenate([own[key] for own in draws]) for key in draws[0]}

    @cached_property
    def coefficients(self) -> dict[str, Estimate]:
        """:attr:`atoms` with their 90% intervals, given the segmentation."""
        return {
            key: Estimate.from_draws(self._atom_draws[key])._replace(mean=mean)
            for key, mean in self.atoms.items()
        }

    def table(self) -> Table:
        starts = self.series.at(self._bounds[:-1])
        columns = {
            "start": starts if starts.dtype.kind in "iuf" else list(starts.astype(str)),
            "steps": np.diff(self._bounds),
        }
        return columns | atom_columns(self.atoms, self._atom_draws, self._family)

    def _covariates(self, earlier: Any) -> Any:
        ages = np.arange(1.0 * len(self.values)) - self._bounds[self.labels]
        return self._design.covariates(ages, self._track.given, earlier)

    def _predict(self, segment: int, rows: int, covariates: Any, rng: Any = None) -> np.ndarray:
        """The mean of new steps in a segment, or with ``rng`` a draw of each."""
        blank = np.full((rows, *self._family.event_shape), np.nan)
        own = take(self._posteriors, slice(segment, segment + 1))
        filled = self._family.impute(own, Incomplete(blank, covariates, np.ones((1, rows))), rng)
        return np.broadcast_to(filled, (rows, self._family.size))

    @cached_property
    def fitted(self) -> np.ndarray:  # type: ignore[override]
        """Each step's expected value in its segment, gaps included: ``(steps, columns)``."""
        lags = self._design.lags
        x = self._covariates(lagged(self._known, lags)[0] if lags else None)
        return self._season(0, len(self.values)) + np.concatenate(
            [
                self._predict(segment, end - start, None if x is None else x[start:end])
                for segment, (start, end) in enumerate(pairwise(self._bounds))
            ]
        )

    def _season(self, start: int, count: int) -> Any:
        season = self._track.season
        return 0 if season is None else season.at(start + np.arange(count))

    @property
    def _known(self) -> np.ndarray:
        return np.where(
            self._track.kept[:, None], self.values - self._season(0, len(self.values)), np.nan
        )

    @cached_property
    def log_density(self) -> np.ndarray:
        """
        Of each step given the others in its segment, outliers included. It is 0 at a gap, and at a
        step that lags one.
        """
        (_, _, kept, weights, _), steps = self._track, self._solution.steps
        values = self._track.adjusted
        earlier, is_known = self._design.earlier(values, kept)
        features, log_base = features_of(self._family, values, self._covariates(earlier))
        features *= np.reshape(is_known, (-1, 1))
        others = self._statistics[self.labels] - np.reshape(weights * kept, (-1, 1)) * features
        return (steps.score(others + features) - steps.score(others) + log_base) * is_known

    def draw_changes(self, rng_key: Array, num_samples: int = 1) -> np.ndarray:
        """Independent segmentations, as flags of shape ``(num_samples, steps)``."""
        shape = check_size("num_samples", num_samples), len(self.values)
        refuse_large("The draws", shape, 1, "Take fewer.")
        rng = np.random.default_rng(np.asarray(jax.random.key_data(rng_key)))
        draws, starts, _ = self._solution.segmentations.draw(rng, shape[0])
        flags = np.zeros(shape, bool)
        flags[draws, starts] = starts > 0
        return flags

    def forecast(self, steps: int, x: Any = None) -> Estimate:
        """
        The next values with their 90% intervals, if the last segment goes on. They have the form of
        the series, and continue its pandas index if it has one.

        :param steps: how many.
        :param x: their covariates, if the series was given any.
        """
        design, last, rng = self._design, self.num_segments - 1, np.random.default_rng(0)
        steps = check_size("steps", steps)
        if x is None and self._track.given is not None:
            raise ValueError("The series has covariates, so give `x` for the steps to forecast.")
        x, found = design.check(self._family, x, steps), []
        # The first path follows the mean, and the others are draws.
        earlier = fill_forward(self._known)[::-1][
            np.arange(design.lags).clip(0, len(self.values) - 1)
        ]
        paths = np.tile(earlier.ravel(), (1 + _PATHS, 1))
        for step in range(steps):
            ages = np.full(len(paths), 1.0 * (self._bounds[-1] - self._bounds[-2] + step))
            given = None if x is None else np.repeat(x[step : step + 1], len(paths), axis=0)
            own = design.covariates(ages, given, paths if design.lags else None)
            mean = self._predict(last, 1, take(own, slice(1)))
            draws = self._predict(last, _PATHS, take(own, slice(1, None)), rng)
            found.append([mean[0], *np.quantile(draws, ENDS, axis=0, method="inverted_cdf")])
            paths = np.hstack([np.vstack([mean, draws]), paths])[:, : paths.shape[1]]
        bounds = self._carried_on(np.swapaxes(found, 0, 1))
        return self._ahead(Estimate(*bounds + self._season(len(self.values), steps)))

    def _carried_on(self, forecast: np.ndarray) -> np.ndarray:
        """
        Tempering stands for autocorrelated residuals. So under it the last segment's residuals go
        on as a first-order autoregression, if they are clearly one.

        :param forecast: the mean and the ends, each of steps by columns.
        """
        is_real = all(part.is_real for part, _ in parts_of(self._family))
        if self._design.lags or not is_real or np.max(self._track.weights) >= 1:
            return forecast
        errors = (self._known + self._season(0, len(self.values)) - self.fitted)[self._bounds[-2] :]
        seen, errors = ~np.isnan(errors), np.nan_to_num(errors)
        squares = errors[1:] ** 2 * seen[:-1] + errors[:-1] ** 2 * seen[1:]
        rho = 2 * (errors[1:] * errors[:-1]).sum(axis=0) / (squares.sum(axis=0) + 1e-300)
        rho = np.where(rho**2 * (seen[1:] & seen[:-1]).sum(axis=0) > 4, rho.clip(-1, 1), 0)
        ages = seen[::-1].argmax(axis=0)
        shares = rho ** (ages + np.arange(1, forecast.shape[1] + 1)[:, None])
        mean = forecast[0] + shares * errors[-1 - ages, np.arange(len(ages))]
        return mean + (forecast - forecast[0]) * np.sqrt(1 - shares**2)


def _draws_by_part(family: Family, posteriors: Any) -> dict[str, np.ndarray]:
    """The parts of a product are often alike, and so can share one small compiled program."""
    if not isinstance(family, Product):
        return atom_draws(family, posteriors)
    return {
        f"{label}/{key}": draws
        for label, part, own in zip(family.labels, family.parts, posteriors, strict=True)
        for key, draws in atom_draws(part, own).items()
    }
