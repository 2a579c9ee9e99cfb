# SPDX-License-Identifier: Apache-2.0
"""The summary of a set of latent features."""

from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy.special import expit, ndtri

from numpyro_nonparam.posterior.summary import ENDS, Estimate, Summary, Table


class FeatureScores(Protocol):
    """What a summary needs from a fit, for the features in use and in their order."""

    def atoms(self) -> dict[str, np.ndarray]: ...

    def loadings(self) -> np.ndarray: ...

    def loading_errors(self) -> np.ndarray:
        """The loadings' posterior standard deviations."""

    def probs(self) -> np.ndarray: ...

    def log_density(self) -> np.ndarray: ...

    def imputed(self) -> np.ndarray: ...


class FeatureSummary(Summary):
    """
    The features of an :class:`~numpyro_nonparam.IBP` that are in use, most common first, but
    with the earlier ones leading after an update. Results
    for rows are computed when first read, from the fitted parameters and each row's own data.

    :ivar chances: each feature's chance of being on in a new row, of shape ``(num_features,)``.
    :ivar num_features_probs: after MCMC, the posterior chances of 0, 1, 2, ... features. Draws
        often hold a few faint ones as well, so its mode can be above ``num_features``.
    :ivar columns: the names of the data's columns, if it was a data frame.
    """

    noun = "feature"
    stored = ("chances", "atoms", "loadings", "columns")

    def __init__(
        self,
        chances: np.ndarray,
        scores: FeatureScores,
        sticks: np.ndarray,
        columns: tuple[Any, ...] | None,
        order: np.ndarray,
    ) -> None:
        """
        :param sticks: the posterior means and standard deviations of the sticks' logits.
        :param order: the stick of each feature.
        """
        self.chances, self.columns = chances, columns
        self._scores, self._sticks, self._order = scores, sticks, order

    @property
    def num_features(self) -> int:
        return len(self.chances)

    @cached_property
    def atoms(self) -> dict[str, np.ndarray]:
        """Posterior means of the sites that have a value for each feature, feature first."""
        return self._scores.atoms()

    @cached_property
    def loadings(self) -> np.ndarray:
        """
        Each feature's effect on each column, of shape ``(num_features, columns)``. Outside the
        linear-Gaussian model it is the atom named ``loadings``, or else the largest, flattened.
        """
        return self._scores.loadings()

    @cached_property
    def probs(self) -> np.ndarray:
        """Each row's chance of each feature, of shape ``(rows, num_features)``."""
        return self._scores.probs()

    @cached_property
    def log_density(self) -> np.ndarray:
        """In the linear-Gaussian model, a lower bound on each row's predictive log density."""
        return self._scores.log_density()

    @cached_property
    def imputed(self) -> np.ndarray:
        """The observed table, with each missing cell replaced by its mean under the fit."""
        return self._scores.imputed()

    def table(self) -> Table:
        """Each feature's chance and loadings, with their intervals."""
        loc, scale = self._sticks
        logits = np.random.default_rng(0).normal(loc, scale, (1000, len(loc)))
        chances = Estimate.from_draws(np.cumprod(expit(logits), axis=1)[:, self._order])
        table: Table = {"chance": chances._replace(mean=self.chances)}
        if self.atoms:
            means, reach = self.loadings.T, ndtri(ENDS[1]) * self._scores.loading_errors().T
            names = self.columns if len(self.columns or ()) == len(means) else None
            for name, mean, own in zip(names or range(len(means)), means, reach, strict=True):
                table[f"loading[{name}]"] = Estimate(mean, mean - own, mean + own)
        return table

    def __repr__(self) -> str:
        return f"FeatureSummary(num_features={self.num_features}, chances={self.chances.round(3)})"
