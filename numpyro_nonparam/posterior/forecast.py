# SPDX-License-Identifier: Apache-2.0
"""The posterior predictive distribution of a new row."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array

OverDraws = Callable[[Callable[..., Array], int], Callable[..., Array]]
"""
From ``f(mixture, *arrays)``, and about how often it will be called, to a function of the arrays
with a row for each draw.
"""

_BISECTIONS = 30


class Forecast:
    """
    The predictive distribution at each of some covariates, or of any row if there are none. It
    averages over draws from the posterior.
    """

    def __init__(
        self,
        over_draws: OverDraws,
        order: np.ndarray,
        check: Callable[[Any], Any],
        centre: Array = 0.0,
    ) -> None:
        self._over_draws, self._order, self._check, self._centre = over_draws, order, check, centre

    def _transform(self, function: Callable[..., Array], calls: int = 1) -> Callable[..., Array]:
        """A real-valued family's centre is taken off, so that JAX's floats need not hold it."""

        def centred(mixture: StickMixture, *arrays: Array) -> Array:
            component = mixture.component.centred()
            return function(
                StickMixture(mixture.log_weights, component, validate_args=False), *arrays
            )

        return self._over_draws(centred if np.any(self._centre) else function, calls)

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean under the clusters that were found. An unseen one may have no finite mean."""

        def mean(mixture: StickMixture) -> Array:
            unseen = np.full(mixture.num_components, -np.inf, np.float32)
            unseen[self._order] = 0
            return StickMixture(
                mixture.log_weights + unseen, mixture.component, validate_args=False
            ).mean

        return self._centre + np.asarray(self._transform(mean)(), float).mean(axis=0)

    def log_density(self, y: Any) -> np.ndarray:
        """The log density of ``y``, which broadcasts against the rows of the covariates."""
        draws = self.log_density_draws(y)
        return logsumexp(draws, axis=0) - np.log(len(draws))

    def log_density_draws(self, y: Any) -> np.ndarray:
        """The same under each draw from the posterior, along a new leading axis."""
        y = self._check(y)
        y = y - self._centre if np.any(self._centre) else y
        return np.asarray(self._transform(lambda mixture: mixture.log_prob(y))(), float)

    @cached_property
    def _cdf(self) -> Callable[[np.ndarray], Array]:
        return self._transform(lambda mixture, y: mixture.cdf(y), _BISECTIONS)

    def cdf(self, y: Any) -> np.ndarray:
        """For scalar data."""
        draws = np.asarray(self._cdf(np.asarray(y, float) - self._centre), float)
        # Some of NumPyro's CDFs are NaN below their support, and at extreme parameters.
        return np.nansum(draws, axis=0) / np.maximum(np.isfinite(draws).sum(axis=0), 1)

    def quantile(self, q: Any) -> np.ndarray:
        """For scalar data. The shape is that of ``q``, then the rows of the covariates."""
        q = np.asarray(q, float)
        if not np.all((q > 0) & (q < 1)):
            raise ValueError(f"`q` must lie strictly between 0 and 1; got {q}.")
        q = q.reshape(q.shape + (1,) * self.mean.ndim)
        # Bisection on asinh of the distance from the mean finds any scale to a relative precision.
        low = np.full(np.broadcast_shapes(q.shape, self.mean.shape), -80.0)
        high, unit = -low, 1e-12 * (np.abs(self.mean) + 1e-6)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_below = self.cdf(self.mean + unit * np.sinh(middle)) < q
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        return self.mean + unit * np.sinh(high)

    def sample(self, rng_key: Array, num_samples: int = 1) -> np.ndarray:
        """Draws, along a new leading axis."""

        def draw(mixture: StickMixture, key: Array) -> Array:
            draws = jax.lax.axis_size("draws")
            key = jax.random.fold_in(key, jax.lax.axis_index("draws"))
            return mixture.sample(key, (-(-num_samples // draws),))

        draws = np.asarray(self._transform(draw)(rng_key)).swapaxes(0, 1)
        draws = draws.reshape(-1, *draws.shape[2:])[:num_samples]
        return draws + self._centre if np.any(self._centre) else draws


def over(make: Callable[[Array], StickMixture], draws: Array) -> OverDraws:
    """For mixtures that ``make`` builds from each row of ``draws``."""

    def transform(function: Callable[..., Array], calls: int) -> Callable[..., Array]:
        def apply(draws: Array, *arrays: Array) -> Array:
            return jax.vmap(lambda draw: function(make(draw), *arrays), axis_name="draws")(draws)

        return partial(programs.jit(apply, calls), draws)

    return transform
