# SPDX-License-Identifier: Apache-2.0
"""The sticky hierarchical Dirichlet process on a chain's transitions, given their counts."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import (
    expected_log_weights,
    log_marginal,
    log_mean_weights,
)
from numpyro_nonparam.allocations.topics import Prior
from numpyro_nonparam.ops.arrays import Array, digamma, gammaln

# Far down the sticks the weights vanish, and the log of a Dirichlet draw would leave the floats.
_LEAST_CONCENTRATION = 1e-6
_TABLE_ROUNDS = 3


class Concentrations(NamedTuple):
    r""":math:`\gamma`, :math:`\alpha` and :math:`\kappa`, under the names of their arguments."""

    concentration: Array
    row_concentration: Array
    stickiness: Array

    def rows(self, weights: Array) -> Array:
        r"""The Dirichlet parameters :math:`\alpha \beta_k + \kappa \delta_{jk}` of the rows."""
        shared = self.row_concentration * weights + _LEAST_CONCENTRATION
        return shared + self.stickiness * np.eye(len(weights), dtype=np.int8)

    @property
    def total(self) -> Array:
        return self.row_concentration + self.stickiness


class Counts(NamedTuple):
    """The variational posterior of a chain's weights and rows, for the states that are in use."""

    moves: np.ndarray
    """The expected number of transitions from each state to each."""
    firsts: np.ndarray
    """The expected number of sequences that begin in each state."""
    draws: np.ndarray
    """How often each state was drawn from the shared weights: its tables, and ``firsts``."""
    concentrations: Concentrations
    log_weights: np.ndarray
    r""":math:`E \log \beta`."""
    bound: float
    """A lower bound on the expected log probability of the labels."""

    def potentials(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights of first states and of moves, for a variational pass."""
        weights, own = np.exp(self.log_weights), self.concentrations
        totals = own.total + self.moves.sum(axis=1, keepdims=True)
        return weights, np.exp(digamma(own.rows(weights) + self.moves) - digamma(totals))


@dataclass(frozen=True)
class Chain:
    r"""
    The prior on a chain's labels. With the rows integrated out, and
    :math:`a_{jk} = \alpha e^{E \log \beta_k} + \kappa \delta_{jk}`, their expected log probability
    is at least

    .. math:: \sum_{jk} \log \frac{\Gamma(a_{jk} + n_{jk})}{\Gamma(a_{jk})}
        - \sum_j \log \frac{\Gamma(\alpha + \kappa + n_{j \cdot})}{\Gamma(\alpha + \kappa)}
        + \sum_k f_k E \log \beta_k - \mathrm{KL}(q(\beta) \,\|\, p(\beta)),

    because the log of a rising factorial is convex in its length and, for whole lengths, in the log
    of its base. Only states in use are written out, and they take the sticks in order of size.

    :param start: the concentrations, or for those in ``grids`` where their search starts.
    :param grids: the concentrations that are learned, each as its posterior mode.
    :param truncation: the number of states, of which the last takes all that is left.
    """

    start: Concentrations
    grids: dict[str, Prior] = field(default_factory=dict)
    truncation: int | None = None

    def _sticks(self, concentration: Array, size: int) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones(size - (size == self.truncation))
        return ones, np.multiply.outer(concentration, ones)

    def _by_size(self, function: Array, concentration: float, draws: np.ndarray) -> np.ndarray:
        order, result = np.argsort(-draws, kind="stable"), np.empty(len(draws))
        result[order] = function(*self._sticks(concentration, len(draws)), draws[order])
        return result

    def fit(
        self, moves: np.ndarray, firsts: np.ndarray, last: Concentrations | None = None
    ) -> Counts:
        """The posterior given these counts. ``last`` is the concentrations' last estimate."""
        own = last or self.start
        draws = firsts + np.minimum(moves - np.diag(moves.diagonal()), 1).sum(axis=0)
        for _ in range(_TABLE_ROUNDS):
            weights = np.exp(self._by_size(expected_log_weights, own.concentration, draws))
            rows = own.rows(weights)
            rises = (digamma(rows + moves) - digamma(rows)).sum(axis=0)
            draws = firsts + own.row_concentration * weights * rises
        log_weights = self._by_size(expected_log_weights, own.concentration, draws)
        counts = Counts(moves, firsts, draws, own, log_weights, 0.0)
        log_prior = 0.0
        for name, grid in self.grids.items():
            value, free, _ = self.peak(counts, name)
            own = own._replace(**{name: value})
            log_prior += np.interp(free, grid.free, grid.log_mass)
            counts = counts._replace(concentrations=own)
        if "concentration" in self.grids:
            log_weights = self._by_size(expected_log_weights, own.concentration, draws)
            counts = counts._replace(log_weights=log_weights)
        bound = self._of_rows(counts, own) + self._of_weights(counts, own.concentration)
        return counts._replace(bound=float(bound + (firsts - draws) @ log_weights + log_prior))

    def _of_weights(self, counts: Counts, concentration: Array) -> Array:
        draws = -np.sort(-counts.draws)
        return log_marginal(*self._sticks(concentration, len(draws)), draws)

    def _of_rows(self, counts: Counts, own: Concentrations) -> Array:
        """For concentrations that may be vectors."""
        sources, targets = np.nonzero(counts.moves > 1e-14)
        own = Concentrations(*(np.asarray(value)[..., None] for value in own))
        a = own.row_concentration * np.exp(counts.log_weights[targets]) + _LEAST_CONCENTRATION
        a = a + own.stickiness * (sources == targets)
        rises = gammaln(a + counts.moves[sources, targets]) - gammaln(a)
        falls = gammaln(own.total + counts.moves.sum(axis=1)) - gammaln(own.total)
        return rises.sum(axis=-1) - falls.sum(axis=-1)

    def peak(self, counts: Counts, name: str) -> np.ndarray:
        """A learned concentration given the others, as :meth:`Prior.peak` gives it."""
        grid = self.grids[name]
        if name == "concentration":
            return grid.peak(self._of_weights(counts, grid.values))
        varied = counts.concentrations._replace(**{name: grid.values})
        return grid.peak(self._of_rows(counts, varied))

    def means(
        self, moves: np.ndarray, draws: np.ndarray, own: Concentrations
    ) -> tuple[np.ndarray, np.ndarray]:
        """The posterior mean weights and rows. What they lack of 1 goes to states not in use."""
        weights = np.exp(self._by_size(log_mean_weights, own.concentration, draws))
        return weights, (own.rows(weights) + moves) / (own.total + moves.sum(axis=1, keepdims=True))
