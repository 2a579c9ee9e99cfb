# SPDX-License-Identifier: Apache-2.0
"""The block for a linear-Gaussian feature model that nothing else in the model touches."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import expit, rel_entr

from numpyro_nonparam.engine.feature_linear import LinearFeatures, Loadings, Table, energies
from numpyro_nonparam.engine.feature_scales import Learned
from numpyro_nonparam.engine.feature_search import MOST_FEATURES, elbow_room, fit_linear
from numpyro_nonparam.engine.feature_sticks import fit_sticks
from numpyro_nonparam.infer import factors, feature_factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings, report_full, roomy_size
from numpyro_nonparam.infer.factors import Factor, Fitted, normal_parameters
from numpyro_nonparam.infer.feature_form import LinearForm
from numpyro_nonparam.infer.feature_sites import FeatureSites, check_resolution


class LinearFeatureBlock(Block):
    """
    Closed-form steps and moves, with true Bernoulli factors.

    :raises NotLinear: if they would be invalid for this model.
    """

    method = "closed form"

    def __init__(self, features: FeatureSites) -> None:
        self.features, self.form = features, LinearForm(features)
        self.sites = features.connected
        self.factors = dict.fromkeys(sorted(self.sites - {self.form.y}), Factor(factors.normal))
        self.factors[self.form.normals["loadings"]] = Factor(feature_factors.loadings)
        self.factors |= features.factors(partial(feature_factors.draws, temperature=0.0))
        values, seen = (self.form.as_table("noise", a) for a in features.data(self.form.y))
        self.values, self.seen = values, seen

    def table(self, centre: np.ndarray) -> Table:
        """The data less their known offset, and less ``centre``."""
        values = self.values - self.form.offset - centre
        return Table(values, None) if self.seen.all() else Table(values * self.seen, self.seen)

    def fit(self, settings: Settings) -> BlockFit:
        features, form = self.features, self.form
        if not self.seen.any():
            raise ValueError(f"Every cell of {form.y!r} is missing, so there is nothing to fit.")
        # Sums of squares about a far origin would cancel to nothing, so the intercept absorbs it.
        centre = np.zeros(form.num_columns)
        if "intercept" in form.normals:
            centre = self.table(centre).values.sum(axis=0) / self.seen.sum(axis=0).clip(1)
        priors = form.priors._replace(means=form.priors.means - np.outer([1, 0], centre))
        problem = LinearFeatures(self.table(centre), priors)

        size, cap = features.size, features.process.truncation
        search_up_to = partial(fit_linear, settings.rng, problem, settings.stopping)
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

        order = np.argsort(-state.probs.sum(axis=1), kind="stable")
        counts = np.pad(state.probs[order].sum(axis=1), (0, size - len(order)))
        starts = features.starts(state.probs[order], size)
        starts[features.sticks], prior = fit_sticks(counts, features.num_rows, state.beliefs[3])
        loadings, bound = problem.factorized(state)
        normals = np.stack([loadings.mean.T, np.sqrt(loadings.variance.T)])
        normals[0, 0] += centre
        starts[form.normals["loadings"]] = self._as_site(normals[:, 1 + order], size)
        small: dict[str, Any] = {
            name: normals[:, 0] for part, name in form.normals.items() if part == "intercept"
        }
        for part, name in form.scales.items():
            small[name] = state.beliefs[priors._fields.index(part)].normal
        shapes = features.structure.shapes
        starts |= {name: normal.reshape(2, *shapes[name].shape) for name, normal in small.items()}
        grown = {features.name: size} if size != features.size else {}
        return BlockFit(starts, search.finish(bound + prior), grown)

    def _as_site(self, normals: np.ndarray, size: int) -> np.ndarray:
        """Loadings in the site's own layout. Unused features have no width."""
        axis, shapes = self.form.axis, self.features.structure.shapes
        assert axis is not None
        columns = np.delete(shapes[self.form.normals["loadings"]].shape, axis)
        normals = np.pad(normals, ((0, 0), (0, size - normals.shape[1]), (0, 0)))
        return np.moveaxis(normals.reshape(2, size, *columns), 1, axis)

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        return self.features.summary(fitted, _LinearScores(self, fitted))


class _LinearScores:
    def __init__(self, block: LinearFeatureBlock, fitted: dict[str, Fitted]) -> None:
        self.block, self.fitted, self.form = block, fitted, block.form
        self.log_odds, name = block.features.log_odds(fitted), self.form.normals["loadings"]
        block.features.check_shapes(fitted, [name])
        self.mean, self.scale = (part[: len(self.log_odds)] for part in self._normal("loadings"))
        self.intercept = np.zeros(self.form.num_columns)
        if "intercept" in self.form.normals:
            self.intercept = self._normal("intercept")[0][0]

    def _normal(self, part: str) -> list[np.ndarray]:
        normal = normal_parameters(self.fitted[self.form.normals[part]])
        return [self.form.as_table(part, array) for array in normal]

    def atoms(self) -> dict[str, np.ndarray]:
        name, axis = self.form.normals["loadings"], self.form.axis
        assert axis is not None
        mean = normal_parameters(self.fitted[name])[0]
        return {name: np.moveaxis(mean, axis, 0)[: len(self.log_odds)]}

    def loadings(self) -> np.ndarray:
        return self.mean

    def loading_errors(self) -> np.ndarray:
        return self.scale

    @cached_property
    def precision(self) -> np.ndarray:
        """Of each column's noise."""
        noise = self.form.priors.noise
        if not isinstance(noise, Learned):
            return noise.value * np.ones(self.form.num_columns)
        normal = normal_parameters(self.fitted[self.form.scales["noise"]])
        return noise.belief(np.reshape(normal, (2, -1))).mean * np.ones(self.form.num_columns)

    @cached_property
    def _probs(self) -> np.ndarray:
        # The intercept is taken out of the table, which leaves zeros in its place.
        mean, scale = (np.pad(array.T, ((0, 0), (1, 0))) for array in (self.mean, self.scale))
        loadings, table = Loadings.independent(mean, scale**2), self.block.table(self.intercept)
        hints, chunks = self.block.features.hints(self.fitted), []
        for chunk, energy in energies(table, loadings, self.precision, self.log_odds):
            probs = energy.search()
            for hint in hints:
                probs = energy.better(probs, energy.sweep(hint[:, chunk]))
            chunks.append(energy.sweep(probs, times=4).T)
        return np.concatenate(chunks)

    def probs(self) -> np.ndarray:
        return self._probs

    def log_density(self) -> np.ndarray:
        probs, residuals = self._probs, self.block.table(self.intercept).values
        squares = (residuals - probs @ self.mean) ** 2 + probs @ self.scale**2
        squares += (probs * (1 - probs)) @ self.mean**2
        cells = (np.log(self.precision / (2 * np.pi)) - self.precision * squares) / 2
        divergence = rel_entr(probs, expit(self.log_odds)) + rel_entr(
            1 - probs, expit(-self.log_odds)
        )
        return (cells * self.block.seen).sum(axis=1) - divergence.sum(axis=1)

    def imputed(self) -> np.ndarray:
        means = self._probs @ self.mean + self.intercept + self.form.offset
        return np.where(self.block.seen, self.block.values, means).reshape(self.form.shape)
