# SPDX-License-Identifier: Apache-2.0
"""Stick-breaking weights, given how many rows each component holds."""

from dataclasses import dataclass, field, replace

import numpy as np

from numpyro_nonparam.distributions import GEM, LogitBeta, SymmetricDirichlet
from numpyro_nonparam.ops.arrays import Array, digamma, gammaln, namespace, normalize
from numpyro_nonparam.ops.sticks import break_sticks


def stick_prior(concentration: Array, discount: Array, size: int, symmetric: bool) -> LogitBeta:
    """The ``size - 1`` sticks of Pitman-Yor weights, or of symmetric Dirichlet ones."""
    if symmetric:
        return SymmetricDirichlet(concentration, size, validate_args=False).sticks
    return GEM(concentration, size, discount, validate_args=False).sticks


def beta_parameters(sticks: LogitBeta) -> tuple[Array, Array]:
    """The two concentrations of each stick, which the functions below call taken and left."""
    taken, left = sticks.concentration1, sticks.concentration0
    xp = namespace(taken, left)
    return xp.broadcast_to(taken, sticks.batch_shape), xp.broadcast_to(left, sticks.batch_shape)


def stick_posterior(taken: Array, left: Array, counts: Array) -> tuple[Array, Array]:
    """Update beta parameters. There are as many sticks as counts, or one fewer if they end."""
    xp, sticks = namespace(counts), taken.shape[-1]
    # Summed from the far end, so that the sum after the last count is exactly zero.
    later = xp.concatenate([0 * counts[..., :1], counts[..., :0:-1]], axis=-1).cumsum(-1)[..., ::-1]
    return taken + counts[..., :sticks], left + later[..., :sticks]


def _log_beta(a: Array, b: Array) -> Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def log_marginal(taken: Array, left: Array, counts: Array) -> Array:
    """The log probability of labels with these counts, with the sticks integrated out."""
    return (_log_beta(*stick_posterior(taken, left, counts)) - _log_beta(taken, left)).sum(-1)


def expected_log_weights(taken: Array, left: Array, counts: Array) -> Array:
    """The posterior mean of the log weights."""
    a, b = stick_posterior(taken, left, counts)
    total = digamma(a + b)
    return break_sticks(digamma(a) - total, digamma(b) - total)[..., : len(counts)]


def log_mean_weights(taken: Array, left: Array, counts: Array) -> Array:
    """The log of the posterior mean of the weights."""
    a, b = stick_posterior(taken, left, counts)
    xp = namespace(a, b)
    return break_sticks(-xp.log1p(b / a), -xp.log1p(a / b))[..., : len(counts)]


@dataclass(frozen=True)
class Sticks:
    """
    The prior on a mixture's weights. Only components that hold rows are ever written out, so
    nothing here depends on a capacity that does not bind.

    A learned concentration is integrated out over a grid, which suits any prior.
    """

    concentration: np.ndarray
    """The grid, of shape ``(G,)``. A fixed concentration is a grid of one."""
    log_prior: np.ndarray
    """The log prior mass of each grid point."""
    discount: float = 0.0
    truncation: int | None = None
    """The number of components, of which the last takes all that is left."""
    symmetric: bool = False
    _priors: dict[int, tuple[Array, Array]] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def fixed(cls, concentration: float) -> "Sticks":
        return cls(np.array([concentration], float), np.zeros(1))

    def _prior(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        if size not in self._priors:
            total = self.truncation or size + 1
            sticks = stick_prior(self.concentration, self.discount, total, self.symmetric)
            taken, left = beta_parameters(sticks)
            self._priors[size] = taken[:, :size], left[:, :size]
        return self._priors[size]

    def log_marginal(self, counts: np.ndarray) -> np.ndarray:
        """The log probability of the labels at each grid point, or for each row of counts."""
        return log_marginal(*self._prior(counts.shape[-1]), counts)

    def posterior(self, counts: np.ndarray) -> tuple[np.ndarray, float]:
        """The posterior over the grid, and the log probability of the labels."""
        return normalize(self.log_prior + self.log_marginal(counts))

    def expectations(self, counts: np.ndarray) -> tuple[np.ndarray, float]:
        """The expected log weights, and the KL divergence of their posterior from the prior."""
        chances, log_probability = self.posterior(counts)
        log_weights = chances @ expected_log_weights(*self._prior(len(counts)), counts)
        return log_weights, counts @ log_weights - log_probability

    def mean_weights(self, counts: np.ndarray) -> np.ndarray:
        return self.posterior(counts)[0] @ np.exp(
            log_mean_weights(*self._prior(len(counts)), counts)
        )

    def pinned(self, counts: np.ndarray) -> "Sticks":
        """This prior with the concentration fixed at its posterior mean, for quick estimates."""
        mean = self.posterior(counts)[0] @ self.concentration
        return replace(self, concentration=np.array([mean]), log_prior=np.zeros(1))

    def order(self, counts: np.ndarray) -> np.ndarray:
        """Largest first, unless the prior prefers the present order, as it can at a cap."""
        order = np.argsort(-counts, kind="stable")
        if len(counts) == self.truncation and (
            self.posterior(counts[order])[1] < self.posterior(counts)[1]
        ):
            return np.arange(len(counts))
        return order
