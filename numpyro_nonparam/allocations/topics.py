# SPDX-License-Identifier: Apache-2.0
"""The Chinese restaurant franchise, given how many items each group has in each component."""

from typing import NamedTuple

import numpy as np

from numpyro_nonparam.distributions import LogitBeta
from numpyro_nonparam.ops.arrays import Array, digamma, gammaln, namespace

# A component's pull on a group is kept above this, so that its stick's logit fits in a float32.
_LEAST_PULL = 1e-10
_STIRLING = np.log(2 * np.pi) / 2


def later_sums(values: Array) -> Array:
    """For all but the last column, the sum of those after it."""
    return namespace(values).cumsum(values[..., :0:-1], axis=-1)[..., ::-1]


def group_sticks(pulls: Array) -> LogitBeta:
    r"""The sticks of :math:`\mathrm{Dirichlet}(\alpha \pi)`, given :math:`\alpha \pi`."""
    pulls = namespace(pulls).maximum(pulls, _LEAST_PULL)
    return LogitBeta(pulls[..., :-1], later_sums(pulls), validate_args=False)


def log_shares(pulls: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The log chance that a group's next item is of each component."""
    shapes = pulls + counts
    return np.log(shapes / shapes.sum(axis=-1, keepdims=True))


def optimism(counts: np.ndarray, pull: Array) -> np.ndarray:
    r"""
    How much better a cell's items are predicted each from all the others than each from the earlier
    ones: :math:`n \log(a + n - 1) - \log \Gamma(a + n) + \log \Gamma(a)`, which is zero up to
    one item. Over a Dirichlet's cells, less the same for their total, it is the leave-one-out score
    minus the log evidence.
    """
    n = np.maximum(counts, 1, dtype=float)
    return n * np.log(pull + (n - 1)) - gammaln(pull + n) + gammaln(pull)


def cell_sums(counts: np.ndarray, pulls: Array) -> np.ndarray:
    r"""
    For each column of expected counts ``(folds, rows, K)``, the number of tokens that join a table,
    and the :func:`optimism`. Under a pull :math:`a`, :math:`n` tokens fill
    :math:`a (\psi(a + n) - \psi(a))` tables on average.

    Both depend on how a count :math:`n` varies, and not on its mean alone. Products across folds
    estimate :math:`E[n (n - 1)]`, and so the size of the cell that a token finds itself in. Between
    one and two, that size is the mean of those two.
    """
    totals, pulls = counts.sum(axis=0), np.full(counts.shape[-1], pulls, float)
    pairs, across = totals * totals, 1 - 1 / len(counts)
    pairs -= np.einsum("frk,frk->rk", counts, counts)
    places = np.flatnonzero(pairs > totals * across)
    columns, tokens = places % len(pulls), totals.take(places)
    sizes, own = 1 + pairs.take(places) / (tokens * across), pulls[columns]
    pairs.put(places, 0)
    twos = pairs.sum(axis=0) / across / 2
    # Every total is at least two, where Stirling's series is good to 1e-3 and many times faster.
    total = np.add(own, sizes, dtype=float)
    logs, inverse, cells = np.log(total), 1 / total, tokens / sizes
    tables = 1 + own * (logs - inverse * (0.5 + inverse / 12) - digamma(pulls + 1)[columns])
    rising = (total - 0.5) * logs - total + inverse / 12 - (gammaln(pulls) - _STIRLING)[columns]
    joined, excess = tokens - cells * tables, tokens * np.log(total - 1) - cells * rising
    return np.stack(
        [
            twos / (1 + pulls) + np.bincount(columns, joined, len(pulls)),
            twos * np.log1p(1 / pulls) + np.bincount(columns, excess, len(pulls)),
        ]
    )


class Prior(NamedTuple):
    """A prior on a concentration, tabulated. A fixed concentration is a table of one."""

    free: np.ndarray
    """Evenly spaced points in unconstrained space."""
    values: np.ndarray
    log_mass: np.ndarray

    @classmethod
    def fixed(cls, value: float) -> "Prior":
        return cls(np.zeros(1), np.array([value], float), np.zeros(1))

    def peak(self, log_likelihood: np.ndarray) -> np.ndarray:
        """The posterior's mode, and its mode and standard deviation in unconstrained space."""
        if len(self.free) == 1:
            return np.array([self.values[0], 0.0, 0.0])
        heights, spacing = self.log_mass + log_likelihood, self.free[1] - self.free[0]
        top = int(np.clip(np.nanargmax(heights), 1, len(heights) - 2))
        below, middle, above = heights[top - 1 : top + 2]
        bend = max(2 * middle - below - above, spacing**2 / 4)
        free = self.free[top] + spacing * np.clip((above - below) / (2 * bend), -1, 1)
        return np.array([np.interp(free, self.free, self.values), free, spacing / np.sqrt(bend)])


class Franchise(NamedTuple):
    r"""
    The two concentrations, which depend on the data only through the numbers of tables
    :math:`m_k`, their sum :math:`m` and the groups' sizes :math:`n_g`:

    .. math:: p(m \mid \gamma, \alpha) \propto
        \frac{\gamma^K \, \Gamma(\gamma)}{\Gamma(\gamma + m)} \;
        \alpha^m \prod_g \frac{\Gamma(\alpha)}{\Gamma(\alpha + n_g)}.
    """

    top: Prior
    group: Prior

    def log_seating(self, sizes: np.ndarray) -> np.ndarray:
        """The log of the product over groups of these sizes, at each tabulated ``group`` value."""
        sizes, repeats = np.unique(sizes, return_counts=True)
        values = self.group.values[:, None]
        return (gammaln(values) - gammaln(values + sizes)) @ repeats

    def group_concentration(self, tables: float, log_seating: np.ndarray) -> np.ndarray:
        r""":math:`\alpha`, as :meth:`Prior.peak` gives it."""
        return self.group.peak(tables * np.log(self.group.values) + log_seating)

    def _log_dishes(self, tables: np.ndarray) -> np.ndarray:
        values = self.top.values
        return len(tables) * np.log(values) + gammaln(values) - gammaln(values + tables.sum())

    def concentration(self, tables: np.ndarray) -> np.ndarray:
        r""":math:`\gamma`, as :meth:`Prior.peak` gives it."""
        return self.top.peak(self._log_dishes(tables))

    def log_occam(self, tables: np.ndarray) -> float:
        """What integrating the shared weights out adds to the log probability at their best."""
        tables = np.maximum(tables, 1)
        dishes = np.logaddexp.reduce(self.top.log_mass + self._log_dishes(tables))
        return float(dishes + gammaln(tables).sum() - tables @ np.log(tables / tables.sum()))
