# SPDX-License-Identifier: Apache-2.0
"""The mixture as a scikit-learn estimator."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from numpyro_nonparam import families, models
from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.estimators.base import Estimator

_FORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "full": lambda matrices: matrices,
    "diag": lambda matrices: matrices.diagonal(axis1=-2, axis2=-1).copy(),
    "spherical": lambda matrices: matrices[..., 0, 0],
}


class DPGaussianMixture(DensityMixin, Estimator):
    """
    :func:`~numpyro_nonparam.models.mixture` with the fitted attributes and the methods of
    scikit-learn's ``BayesianGaussianMixture``. Missing cells are allowed. ``score_samples`` is the
    posterior predictive log density.

    :param n_components: a cap, or ``None``. With a cap the attributes have that many components, as
        in scikit-learn, and those that are not in use come last, with no weight.
    :param covariance_type: ``"full"``, ``"diag"`` or ``"spherical"``.
    :param weight_concentration_prior: the concentration; by default 1.
    :param tol: as ``tolerance``, and ``max_iter`` as ``max_steps``, in ``StickVI``.

    >>> X = np.random.default_rng(0).normal(np.repeat([[-5.0], [5.0]], 50, axis=0))
    >>> DPGaussianMixture(random_state=0).fit(X).weights_.round(1)
    array([0.5, 0.5])
    """

    _process = "mix"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        covariance_type: str = "full",
        weight_concentration_prior: float | None = None,
        tol: float = 1e-6,
        max_iter: int = 5000,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.weight_concentration_prior = weight_concentration_prior
        self.tol, self.max_iter = tol, max_iter
        self.random_state, self.verbose = random_state, verbose

    def _model(self, X: Any) -> Callable[..., Any]:
        if self.covariance_type not in _FORMS:
            raise ValueError(
                f"`covariance_type` must be one of {list(_FORMS)}; got {self.covariance_type!r}."
            )
        family = families.Gaussian.from_data(X, covariance=self.covariance_type)
        options = {"concentration": self._concentration, "truncation": self.n_components}
        return models.mixture(X, family, **options)

    @property
    def _concentration(self) -> float:
        return 1.0 if self.weight_concentration_prior is None else self.weight_concentration_prior

    def _describe(self, summary: Any) -> None:
        used = self.n_components_ = summary.num_clusters
        size, form = self.n_components or used, _FORMS[self.covariance_type]
        # The last of these parameters is the prior, which is the posterior of an unused component.
        places = np.minimum(np.append(np.arange(size), used), used)
        parameters = jax.tree.map(lambda leaf: leaf[places], summary._scores.parameters)
        atoms = summary.family.estimate(parameters)
        self._matrices = atoms["covariance"][:-1]
        self.weights_ = np.pad(summary.weights, (0, size - used))
        self.means_, self.mean_prior_ = atoms["loc"][:-1], atoms["loc"][-1]
        self.mean_precision_ = parameters.mean_precision[:-1]
        self.mean_precision_prior_ = parameters.mean_precision[-1]
        self.degrees_of_freedom_, self.degrees_of_freedom_prior_ = (
            parameters.df[:-1],
            parameters.df[-1],
        )
        self.covariances_ = form(self._matrices)
        self.covariance_prior_ = form(atoms["covariance"][-1] * parameters.df[-1])
        roots = np.triu(np.linalg.inv(np.linalg.cholesky(self._matrices)).mT)
        self.precisions_cholesky_, self.precisions_ = form(roots), form(roots @ roots.mT)
        counts = self.mean_precision_ - self.mean_precision_prior_
        self.weight_concentration_prior_ = self._concentration
        later = np.append(np.cumsum(counts[:0:-1])[::-1], 0)
        self.weight_concentration_ = 1 + counts, self._concentration + later

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the model, and give each row's most probable cluster."""
        return self.fit(X).posterior_[self._process].labels

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable cluster."""
        return self._on(X).labels

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's chance of each component."""
        return np.pad(self._on(X).probs, ((0, 0), (0, len(self.weights_) - self.n_components_)))

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        return self._on(X).log_density

    def score(self, X: Any, y: Any = None) -> float:
        """The rows' mean log density."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows drawn from the fitted components, and their labels."""
        check_is_fitted(self)
        rng = check_random_state(self.random_state)
        counts = rng.multinomial(check_size("n_samples", n_samples), self.weights_)
        parts = zip(self.means_, np.linalg.cholesky(self._matrices), counts, strict=True)
        rows = [mean + rng.normal(size=(n, len(mean))) @ root.T for mean, root, n in parts]
        return np.vstack(rows), np.repeat(np.arange(len(counts)), counts)
