# SPDX-License-Identifier: Apache-2.0
"""The summary of a set of latent features."""

from functools import cached_property
from typing import Protocol

import numpy as np


class FeatureScores(Protocol):
    """What a summary needs from a fit, for the features in use and in their order."""

    def atoms(self) -> dict[str, np.ndarray]: ...

    def loadings(self) -> np.ndarray: ...

    def probs(self) -> np.ndarray: ...

    def imputed(self) -> np.ndarray: ...


class FeatureSummary:
    """
    The features of an :class:`~numpyro_nonparam.IBP` that are in use, most common first. Results
    for rows are computed when first read, from the fitted parameters and each row's own data.

    :ivar chances: each feature's chance of being on in a new row, of shape ``(num_features,)``.
    """

    def __init__(self, chances: np.ndarray, scores: FeatureScores) -> None:
        self.chances = chances
        self._scores = scores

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
    def imputed(self) -> np.ndarray:
        """The observed table, with each missing cell replaced by its mean under the fit."""
        return self._scores.imputed()

    def __repr__(self) -> str:
        return f"FeatureSummary(num_features={self.num_features}, chances={self.chances.round(3)})"
