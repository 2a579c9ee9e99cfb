# SPDX-License-Identifier: Apache-2.0
"""The posterior predictive distribution of a new row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, take

_BISECTIONS = 30


@dataclass(frozen=True)
class OverDraws:
    """The mixtures that ``make`` builds from the rows of ``draws``, taken one at a time."""

    make: Callable[[Array], StickMixture]
    draws: Any

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.draws)[0])

    def each(self, function: Callable[[StickMixture, Array], Array]) -> np.ndarray:
        """A function of each mixture and its number, along a new leading axis."""

        def apply(*pairs: Any) -> Array:
            return jax.lax.map(lambda pair: function(self.make(pair[0]), pair[1]), pairs)

        return np.asarray(programs.jit(apply, calls=1)(self.draws, np.arange(self.count)))

    def total(
        self, function: Callable[..., Array], add: Any = jnp.add, calls: int = 1
    ) -> Callable[..., np.ndarray]:
        """From ``function(mixture, *arrays)`` to its sum, by the ufunc ``add``, over the draws."""

        def apply(draws: Any, *arrays: Array) -> Array:
            def term(draw: Any) -> Array:
                return function(self.make(draw), *arrays)

            start = jnp.full_like(jax.eval_shape(term, take(draws, 0)), add.identity)
            return jax.lax.scan(lambda total, draw: (add(total, term(draw)), None), start, draws)[0]

        compiled = programs.jit(apply, calls)
        return lambda *arrays: np.asarray(compiled(self.draws, *arrays), float)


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
        def centred(draw: Array) -> StickMixture:
            mixture = over_draws.make(draw)
            return StickMixture(
                mixture.log_weights, mixture.component.centred(), validate_args=False
            )

        # A real-valued family's centre is taken off, so that JAX's floats need not hold it.
        self._mixtures = OverDraws(centred, over_draws.draws) if np.any(centre) else over_draws
        self._order, self._check, self._centre = order, check, centre

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean under the clusters that were found. An unseen one may have no finite mean."""

        def mean(mixture: StickMixture) -> Array:
            unseen = np.full(mixture.num_components, -np.inf, np.float32)
            unseen[self._order] = 0
            return StickMixture(
                mixture.log_weights + unseen, mixture.component, validate_args=False
            ).mean

        return self._centre + self._mixtures.total(mean)() / self._mixtures.count

    def log_density(self, y: Any) -> np.ndarray:
        """The log density of ``y``, which broadcasts against the rows of the covariates."""
        y = self._centred(y)
        total = self._mixtures.total(lambda mixture: mixture.log_prob(y), jnp.logaddexp)()
        return total - np.log(self._mixtures.count)

    def log_density_draws(self, y: Any) -> np.ndarray:
        """The same under each draw from the posterior, along a new leading axis."""
        y = self._centred(y)
        return self._mixtures.each(lambda mixture, _: mixture.log_prob(y)).astype(float)

    def _centred(self, y: Any) -> Array:
        y = self._check(y)
        return y - self._centre if np.any(self._centre) else y

    @cached_property
    def _cdf(self) -> Callable[[np.ndarray], np.ndarray]:
        def cdf(mixture: StickMixture, y: Array) -> Array:
            # Some of NumPyro's CDFs are NaN below their support, and at extreme parameters.
            chances = mixture.cdf(y)
            return jnp.stack([jnp.nan_to_num(chances), jnp.isfinite(chances)])

        return self._mixtures.total(cdf, calls=_BISECTIONS)

    def cdf(self, y: Any) -> np.ndarray:
        """For scalar data."""
        total, count = self._cdf(np.asarray(y, float) - self._centre)
        return total / np.maximum(count, 1)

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

        shape = (-(-num_samples // self._mixtures.count),)
        draws = self._mixtures.each(
            lambda mixture, number: mixture.sample(jax.random.fold_in(rng_key, number), shape)
        ).swapaxes(0, 1)
        draws = draws.reshape(-1, *draws.shape[2:])[:num_samples]
        return draws + self._centre if np.any(self._centre) else draws
