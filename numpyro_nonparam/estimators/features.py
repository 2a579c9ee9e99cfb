# SPDX-License-Identifier: Apache-2.0
"""Latent features as a scikit-learn transformer."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted

from numpyro_nonparam import models
from numpyro_nonparam.estimators.base import Estimator


class IBPFactorAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """
    :func:`~numpyro_nonparam.models.latent_features` as a transformer, from rows to their chances of
    each binary feature. Missing cells are allowed. As in scikit-learn's ``FactorAnalysis``,
    ``components_`` holds the loadings, ``mean_`` the intercept, and ``noise_variance_`` the noise.

    :param max_components: a cap, or ``None``.
    :param noise: ``"columns"`` or ``"shared"``.
    :param tol: as ``tolerance``, and ``max_iter`` as ``max_steps``, in ``StickVI``.
    """

    _process = "features"

    def __init__(
        self,
        max_components: int | None = None,
        *,
        noise: Literal["columns", "shared"] = "columns",
        tol: float = 1e-6,
        max_iter: int = 5000,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.max_components, self.noise = max_components, noise
        self.tol, self.max_iter = tol, max_iter
        self.random_state, self.verbose = random_state, verbose

    def _model(self, X: Any) -> Callable[..., Any]:
        return models.latent_features(X, noise=self.noise, truncation=self.max_components)

    def _describe(self, summary: Any) -> None:
        self.n_components_ = self._n_features_out = summary.num_features
        self.components_, self.weights_ = summary.loadings, summary.chances
        scores = summary._scores
        self.mean_ = scores.intercept + scores.noise_mean
        self.noise_variance_ = 1 / scores.precision + (scores.noise_factors**2).sum(axis=0)

    def transform(self, X: Any) -> np.ndarray:
        """Each row's chance of each feature."""
        return self._on(X).probs

    def inverse_transform(self, X: Any) -> np.ndarray:
        """The mean of rows that have these features."""
        check_is_fitted(self)
        return self.mean_ + check_array(X, ensure_min_features=0) @ self.components_

    def score_samples(self, X: Any) -> np.ndarray:
        """A lower bound on each row's log density."""
        return self._on(X).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of :meth:`score_samples`."""
        return float(self.score_samples(X).mean())
