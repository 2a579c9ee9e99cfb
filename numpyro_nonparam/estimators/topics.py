# SPDX-License-Identifier: Apache-2.0
"""The topic model as a scikit-learn transformer."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_non_negative

from numpyro_nonparam import models
from numpyro_nonparam.estimators.base import Estimator


class HDPTopicModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """
    :func:`~numpyro_nonparam.models.topics` as a transformer, from whole counts of words to each
    document's proportions of the topics. ``components_`` holds each topic's chance of each word,
    and ``weights_`` the topics' weights.

    :param max_components: a cap, or ``None``.
    :param tol: as ``tolerance``, and ``max_iter`` as ``max_steps``, in ``StickVI``.
    """

    _process = "topics"
    _input = {"dtype": np.float64, "accept_sparse": "csr", "ensure_all_finite": True}

    def __init__(
        self,
        max_components: int | None = None,
        *,
        tol: float = 1e-6,
        max_iter: int = 5000,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.max_components, self.tol, self.max_iter = max_components, tol, max_iter
        self.random_state, self.verbose = random_state, verbose

    def _validate(self, X: Any, reset: bool) -> Any:
        X = super()._validate(X, reset)
        check_non_negative(X, type(self).__name__)
        return X

    def _model(self, X: Any) -> Callable[..., Any]:
        return models.topics(X, truncation=self.max_components)

    def _describe(self, summary: Any) -> None:
        self.n_components_ = self._n_features_out = summary.num_topics
        self.components_, self.weights_ = summary.topics, summary.weights

    def transform(self, X: Any) -> np.ndarray:
        """Each document's proportions."""
        return self._on(X).proportions

    def score(self, X: Any, y: Any = None) -> float:
        """The documents' total log density, by document completion."""
        return float(self._on(X).log_density.sum())

    def perplexity(self, X: Any) -> float:
        """The documents' perplexity, by document completion."""
        return self._on(X).perplexity

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # `categorical` is scikit-learn's only way to say that values must be whole.
        tags.input_tags.sparse = tags.input_tags.positive_only = tags.input_tags.categorical = True
        return tags
