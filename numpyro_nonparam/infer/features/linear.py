# SPDX-License-Identifier: Apache-2.0
"""The block for a linear-Gaussian feature model that nothing else in the model touches."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from numpyro_nonparam.engine.features.correlated import cuts_of_noise
from numpyro_nonparam.engine.features.fit import (
    SAMPLE_ROWS,
    fit_linear,
    fit_streamed,
    parameters_of,
)
from numpyro_nonparam.engine.features.linear import LinearFeatures, State
from numpyro_nonparam.engine.features.passes import FeatureRows
from numpyro_nonparam.engine.features.rows import Statistics, Table
from numpyro_nonparam.engine.features.scales import Known
from numpyro_nonparam.engine.features.search import MOST_FEATURES, elbow_room
from numpyro_nonparam.engine.features.sticks import fit_sticks
from numpyro_nonparam.engine.mixtures.sources import refuse_copies
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted
from numpyro_nonparam.infer.features import factors as feature_factors
from numpyro_nonparam.infer.features.form import LinearForm
from numpyro_nonparam.infer.features.scores import LinearScores
from numpyro_nonparam.infer.features.sites import FeatureSites, check_resolution
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.batches import Batches, loaded
from numpyro_nonparam.ops.samples import take_shared

# The guide gets no factors for the rows of a file or a stream if they would have more cells.
_MOST_LOGITS = 2**22


class LinearFeatureBlock(Block):
    """
    Closed-form steps and moves, with true Bernoulli factors.

    :raises NotLinear: if they would be invalid for this model.
    """

    method = "closed form"
    modes = frozenset({"batches", "processes", "checkpoint", "update"})

    def __init__(self, features: FeatureSites) -> None:
        self.features, self.form = features, LinearForm(features)
        self.sites = features.connected
        self.factors = dict.fromkeys(sorted(self.sites - {self.form.y}), Factor(factors.normal))
        self.factors[self.form.normals["loadings"]] = Factor(feature_factors.loadings)
        self.factors |= features.factors(partial(feature_factors.draws, temperature=0.0))
        self.sums = f"{features.name}/statistics"
        self.factors[self.sums] = Factor(None)
        cells, offset = self.form.cells, self.form.offset
        self.rows = cells
        """The data less their known offset, with NaN in missing cells."""
        if np.any(offset):
            is_even = self.form.is_streamed
            self.rows = (
                cells.map(lambda a: a - offset) if is_even else Batches(cells.source - offset)
            )

    @cached_property
    def seen(self) -> np.ndarray:
        return ~np.isnan(loaded(self.form.cells))

    @cached_property
    def values(self) -> np.ndarray:
        """The data, with 0 in missing cells."""
        return np.nan_to_num(loaded(self.form.cells))

    def _earlier(self, starts: dict[str, np.ndarray]) -> tuple[np.ndarray, Statistics]:
        """The centre and the statistics of the earlier rows."""
        columns, size = self.form.num_columns, int(np.count_nonzero(starts[self.features.listed]))
        found = starts[self.form.normals["loadings"]][0].size // len(starts[self.features.listed])
        if found != columns:
            raise ValueError(f"The earlier rows had {found} columns, but these have {columns}.")
        if size > (self.features.process.truncation or size):
            raise ValueError(
                f"The posterior has more features than the cap of {self.features.name!r}."
            )
        return starts[self.sums][:columns], Statistics.unpack(
            starts[self.sums][columns:], columns, size
        )

    def _problem(self, settings: Settings) -> tuple[FeatureRows, LinearFeatures]:
        """The rows, and the problem in memory: on all of them, or else on a sample."""
        form, share, devices = self.form, distributed.Share.of(len(self.rows)), settings.devices
        index = np.arange(min(share.total, 2 * SAMPLE_ROWS))
        if share.total > len(index):
            index = np.sort(settings.rng.choice(share.total, SAMPLE_ROWS, replace=False))
        values = take_shared(self.rows, share, index)
        table = Table.of(values)
        seen = (
            np.full(form.num_columns, len(index))
            if table.observed is None
            else table.observed.sum(0)
        )
        if not seen.any():
            raise ValueError(f"Every cell of {form.y!r} is missing, so there is nothing to fit.")
        # Sums of squares about a far origin would cancel to nothing, so the intercept absorbs it.
        centre, past = table.values.sum(axis=0) / seen.clip(1) * ("intercept" in form.normals), None
        if settings.earlier:
            centre, past = self._earlier(settings.earlier)
        priors = form.priors._replace(means=form.priors.means - np.outer([1, 0], centre))
        problem = LinearFeatures(Table.of(values - centre), priors, past)
        return FeatureRows(self.rows, centre, devices), problem

    def _identity(self, rows: FeatureRows, problem: LinearFeatures) -> Any:
        """What tells this problem from others. It must be the same on every process."""
        tables = [p.value if isinstance(p, Known) else p.table for p in problem.priors[:4]]
        prior = np.array([np.arcsinh(table).sum() for table in (*tables, problem.priors.means)])
        distributed.agree(prior, f"prior of {self.features.name!r}")
        refuse_copies(len(self.rows), np.zeros(0), self.rows.head)
        # A saved state has a value for each row, so their order matters.
        wave = np.cos(np.arange(problem.num_rows)) @ problem.table.values
        if problem.num_rows < rows.share.total:  # the rows outside the sample may have changed
            sums = rows.each(lambda _, table: np.square(table.values).sum(axis=0))
            wave = np.append(wave, distributed.total(sum(sums)))
        return prior, rows.share.total, rows.centre, wave

    def _own_probs(self, rows: FeatureRows, state: State, size: int) -> np.ndarray:
        """The chances of this process's rows, unless they are too many to hold."""
        if state.probs.shape[1]:
            return state.probs[:, rows.share.start : rows.share.stop]
        if not self.rows.in_memory and len(self.rows) * size > _MOST_LOGITS:
            return state.probs
        return np.hstack(list(rows.each(lambda _, table: parameters_of(state).probs(table))))

    def fit(self, settings: Settings) -> BlockFit:
        features, form, (rng, stopping, *_) = self.features, self.form, settings
        rows, problem = self._problem(settings)
        size, cap, priors = features.size, features.process.truncation, problem.priors
        checkpoint = settings.checkpoint.within("features", self._identity(rows, problem), cap or 0)

        def search_up_to(limit: int) -> Any:
            place = checkpoint.within(f"{limit}")
            if problem.num_rows == rows.share.total:
                return fit_linear(rng, problem, stopping, limit, place)
            return fit_streamed(rng, rows, problem, stopping, limit, place)

        state, search = search_up_to(MOST_FEATURES if cap is None else elbow_room(cap))
        if cap is None and len(state.probs) >= MOST_FEATURES:
            report_full(features.name, MOST_FEATURES, MOST_FEATURES, None)
        if cap is None and settings.may_grow and len(state.probs) >= size:
            size = roomy_size(len(state.probs))
        elif len(state.probs) > size:
            report_full(features.name, cap, size, len(state.probs))
            state, search = search_up_to(size)
        if not settings.may_grow:
            check_resolution(form.y, self.values, state.beliefs[0].mean ** -0.5)

        total, counts = state.statistics.counts[0], state.statistics.counts[1:]
        order, spare = np.argsort(-counts, kind="stable"), (0, size - len(counts))
        starts = features.starts(self._own_probs(rows, state, size)[order], size)
        ranks = 1.0 + np.minimum(order, problem.fixed)
        is_cut = cuts_of_noise(problem.table, parameters_of(state))
        if settings.earlier:
            earlier = settings.earlier[features.listed]
            is_cut[: problem.fixed] = earlier[features.numbered(earlier)] < 0
        starts[features.listed] = np.pad(np.where(is_cut[order], -ranks, ranks), spare)
        numbered = state.statistics.select(order[np.argsort(ranks, kind="stable")])
        starts[self.sums] = np.append(rows.centre, numbered.pack())
        starts[features.sticks], prior = fit_sticks(
            np.pad(counts[order], spare), total, state.beliefs[3]
        )
        loadings, bound = problem.factorized(state)
        normals = np.stack([loadings.mean.T, np.sqrt(loadings.variance.T)])
        normals[0, 0] += rows.centre
        starts[form.normals["loadings"]] = self.as_site(normals[:, 1 + order], size)
        small: dict[str, Any] = {
            name: normals[:, 0] for part, name in form.normals.items() if part == "intercept"
        }
        for part, name in form.scales.items():
            small[name] = state.beliefs[priors._fields.index(part)].normal
        shapes = features.structure.shapes
        starts |= {name: normal.reshape(2, *shapes[name].shape) for name, normal in small.items()}
        grown = {features.name: size} if size != features.size else {}
        return BlockFit(starts, search.finish(bound + prior), grown)

    def as_site(self, normals: np.ndarray, size: int) -> np.ndarray:
        """Loadings in the site's own layout. Unused features have no width."""
        axis, shapes = self.form.axis, self.features.structure.shapes
        assert axis is not None
        columns = np.delete(shapes[self.form.normals["loadings"]].shape, axis)
        normals = np.pad(normals, ((0, 0), (0, size - normals.shape[1]), (0, 0)))
        return np.moveaxis(normals.reshape(2, size, *columns), 1, axis)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        scores = LinearScores(self.form, self.rows, fitted)
        return self.features.summary(fitted, scores, scores.order)
