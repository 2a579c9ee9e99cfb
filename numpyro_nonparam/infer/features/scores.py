# SPDX-License-Identifier: Apache-2.0
"""What a fitted linear-Gaussian feature model says about some rows, a piece at a time."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.special import expit, rel_entr

from numpyro_nonparam.engine.features.passes import FeatureRows
from numpyro_nonparam.engine.features.rows import Loadings, Table, energies
from numpyro_nonparam.engine.features.scales import Learned
from numpyro_nonparam.infer.factors import Fitted, normal_parameters
from numpyro_nonparam.infer.features.form import LinearForm
from numpyro_nonparam.ops.batches import Batches, joined_rows, loaded
from numpyro_nonparam.ops.memory import refuse_large

# A loading is clear at this many standard deviations, unless it is under a third of the clearest.
# The others say what is rare.
_CLEAR, _RARE, _FEW_ROWS = 4, 0.04, 4.5


class LinearScores:
    """:param rows: the rows, less their known offset, with NaN in missing cells."""

    def __init__(self, form: LinearForm, rows: Batches, fitted: dict[str, Fitted]) -> None:
        self.form, self.rows, self.fitted, features = form, rows, fitted, form.sites
        features.check_shapes(fitted, [form.normals["loadings"]])
        ranks, log_odds = fitted[features.listed].start, features.log_odds(fitted)
        order = features.numbered(ranks)
        mean, scale = self._normal("loadings")
        order = order[~self._is_stray(mean[order], scale[order], expit(log_odds[order]))]
        # Cuts of correlated noise are not listed, but each row still needs them, so they go last.
        self.order, cuts = order[ranks[order] > 0], order[ranks[order] < 0]
        self.used, self.size = np.append(self.order, cuts), len(self.order)
        self.log_odds, self.mean, self.scale = (a[self.used] for a in (log_odds, mean, scale))
        self.intercept = np.zeros(form.num_columns)
        if "intercept" in form.normals:
            self.intercept = self._normal("intercept")[0][0]
        chances, shared = expit(log_odds[cuts]), mean[cuts]
        self.noise_mean = chances @ shared
        self.noise_factors = shared * np.sqrt(chances * (1 - chances))[:, None]
        """The cuts' loadings as those of standard normal variables."""

    def _is_stray(self, mean: np.ndarray, scale: np.ndarray, chances: np.ndarray) -> np.ndarray:
        """Which features only soak up outlying cells, which normal noise cannot explain."""
        scores = np.abs(mean) / scale
        columns = np.sum(scores > np.maximum(_CLEAR, scores.max(axis=1, keepdims=True) / 3), axis=1)
        rows = np.median(1 / (scale**2 * self.precision), axis=1)
        is_narrow = (columns <= 1) | ((rows < _FEW_ROWS) & (columns <= mean.shape[1] / 4))
        return is_narrow & (chances < _RARE) & (mean.shape[1] > 1)

    def _normal(self, part: str) -> list[np.ndarray]:
        normal = normal_parameters(self.fitted[self.form.normals[part]])
        return [self.form.as_table(part, array) for array in normal]

    def atoms(self) -> dict[str, np.ndarray]:
        name, axis = self.form.normals["loadings"], self.form.axis
        assert axis is not None
        mean = normal_parameters(self.fitted[name])[0]
        return {name: np.moveaxis(mean, axis, 0)[self.order]}

    def loadings(self) -> np.ndarray:
        return self.mean[: self.size]

    def loading_errors(self) -> np.ndarray:
        return self.scale[: self.size]

    @cached_property
    def precision(self) -> np.ndarray:
        """Of each column's noise."""
        noise = self.form.priors.noise
        if not isinstance(noise, Learned):
            return noise.value * np.ones(self.form.num_columns)
        normal = normal_parameters(self.fitted[self.form.scales["noise"]])
        return noise.belief(np.reshape(normal, (2, -1))).mean * np.ones(self.form.num_columns)

    def _per_row(
        self, function: Callable[[Table, np.ndarray], np.ndarray], width: int
    ) -> np.ndarray:
        """``function`` of each piece and its features' chances, rows first."""
        if not self.rows.in_memory:
            advice = "Use `post.on` with a slice of the rows."
            refuse_large("The result", (len(self.rows), width), 8, advice)
        # The intercept is taken out of the table, which leaves zeros in its place.
        mean, scale = (np.pad(array.T, ((0, 0), (1, 0))) for array in (self.mean, self.scale))
        parameters = Loadings.independent(mean, scale**2), self.precision, self.log_odds
        hints = [hint[self.used] for hint in self.form.sites.hints(self.fitted)]

        def piece(start: int, table: Table) -> np.ndarray:
            chunks = []
            for chunk, energy in energies(table, *parameters):
                probs = energy.search()
                for hint in hints:
                    own = hint[:, start : start + len(table.values)][:, chunk]
                    probs = energy.better(probs, energy.sweep(own))
                chunks.append(energy.sweep(probs, times=4).T)
            return function(table, np.concatenate(chunks))

        return joined_rows(FeatureRows(self.rows, self.intercept).each(piece), len(self.rows))

    def probs(self) -> np.ndarray:
        return self._per_row(lambda _, probs: probs[:, : self.size], self.size)

    def log_density(self) -> np.ndarray:
        def bounds(table: Table, probs: np.ndarray) -> np.ndarray:
            squares = (table.values - probs @ self.mean) ** 2 + probs @ self.scale**2
            squares += (probs * (1 - probs)) @ self.mean**2
            cells = (np.log(self.precision / (2 * np.pi)) - self.precision * squares) / 2
            on, off = expit(self.log_odds), expit(-self.log_odds)
            divergence = rel_entr(probs, on) + rel_entr(1 - probs, off)
            cells = cells if table.observed is None else cells * table.observed
            return cells.sum(axis=1) - divergence.sum(axis=1)

        return self._per_row(bounds, 1)

    def imputed(self) -> np.ndarray:
        factors, count = self.noise_factors, len(self.noise_factors)
        weighted = factors * self.precision

        def means(table: Table, probs: np.ndarray) -> np.ndarray:
            mean = probs[:, : self.size] @ self.loadings() + self.noise_mean
            if table.observed is None or not count:
                return mean
            grams = table.observed @ (weighted[:, None] * factors).reshape(count**2, -1).T
            pulls = ((table.values - mean) * table.observed) @ weighted.T
            precisions = grams.reshape(-1, count, count) + np.eye(count)
            return mean + np.linalg.solve(precisions, pulls[..., None])[..., 0] @ factors

        filled = self._per_row(means, self.form.num_columns)
        filled += self.intercept + self.form.offset
        values = loaded(self.form.cells)
        np.copyto(filled, values, where=~np.isnan(values))
        return filled.reshape(self.form.shape)
