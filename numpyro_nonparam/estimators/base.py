# SPDX-License-Identifier: Apache-2.0
"""What the estimators share: checking input, running ``StickVI``, and pickling."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from numpyro_nonparam.infer import StickVI
from numpyro_nonparam.posterior import Posterior


class Estimator(BaseEstimator):
    """
    :ivar posterior_: the :class:`~numpyro_nonparam.Posterior`.
    :ivar n_components_: the number of components in use.
    """

    _process: ClassVar[str]
    _input: ClassVar[dict[str, Any]] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
    tol: float
    max_iter: int
    random_state: Any
    verbose: int

    def _model(self, X: Any) -> Callable[..., Any]:
        raise NotImplementedError

    def _describe(self, summary: Any) -> None:
        """Set the fitted attributes."""
        raise NotImplementedError

    def _validate(self, X: Any, reset: bool) -> Any:
        return validate_data(self, X, reset=reset, **self._input)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the rows of ``X``. ``y`` is ignored."""
        X = self._validate(X, reset=True)
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        options: Any = {"tolerance": self.tol, "max_steps": self.max_iter}
        post = StickVI(self._model(X), progress_bar=bool(self.verbose), **options).run(key, X)
        assert post.losses is not None
        self.posterior_, self.converged_, self.n_iter_ = post, post.converged, len(post.losses)
        self.lower_bounds_ = list(-post.losses)
        self.lower_bound_, self._fitted_params = self.lower_bounds_[-1], self.get_params()
        self._describe(post[self._process])
        return self

    def _on(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.posterior_.on(self._validate(X, reset=False))[self._process]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._input["ensure_all_finite"] == "allow-nan"
        return tags

    # A model is a closure, so a pickle holds what a file would, and the model is made again.

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {key: state[key]._contents() for key in state.keys() & {"posterior_"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "posterior_" in state:
            rows = np.arange(2.0)[:, None] + np.ones(self.n_features_in_)
            model = type(self)(**self._fitted_params)._model(rows)
            tree, meta = state["posterior_"]
            self.posterior_ = Posterior._from_contents(tree, meta, model)
