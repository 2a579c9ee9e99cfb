# SPDX-License-Identifier: Apache-2.0
"""Least-squares diagnostics, which say what other covariates are worth a trial fit."""

from typing import NamedTuple

import numpy as np

# What a coefficient must add to the log-likelihood.
_PRICE = 2.0
# An autocorrelation that comes and goes is sought in blocks of these lengths, up to this lag.
_BLOCKS, _LOCAL_LAGS = (20, 100), 4
# Normal scores. A false alarm costs only a trial.
_CORRELATED, _DRIFTING = 3.0, 2.0
_SKEWED = 0.7


class Regressions(NamedTuple):
    """
    A regression for each label, on any number of lags. Arrays have a row for each step.

    :param outside: the covariates that are not lags, a column of ones among them.
    :param past: every column one step back, then two, and so on.
    """

    outside: np.ndarray
    past: np.ndarray
    y: np.ndarray
    labels: np.ndarray

    def scores(self) -> np.ndarray:
        """The normal log-likelihood with 0, 1, ... lags, less the price of the coefficients."""
        table, size = np.hstack(self[:3]), self.y.shape[1]
        parts = [table[self.labels == label] for label in np.unique(self.labels)]
        counts, width = np.array(list(map(len, parts))), table.shape[1]
        grams = np.array([part.T @ part + 1e-9 * len(table) * np.eye(width) for part in parts])
        # A few typical residuals keep a short regime from fitting its own exactly.
        typical = np.linalg.cholesky(grams.sum(axis=0))[-size:, -size:]
        grams[:, -size:, -size:] += width / len(table) * typical @ typical.T
        factors = np.linalg.cholesky(grams)[:, -size:]
        scores = []
        for used in range(self.outside.shape[1], width - size + 1, size):
            rest = factors[..., used:]
            spreads = np.linalg.slogdet(rest @ rest.mT / (counts + width)[:, None, None])[1]
            scores.append(-counts @ spreads / 2 - _PRICE * len(parts) * used * size)
        return np.array(scores)

    def residuals(self, lags: int) -> np.ndarray:
        """In units of each regime's own, and with outliers cut down."""
        x = np.hstack([self.outside, self.past[:, : lags * self.y.shape[1]]])
        errors = np.empty_like(self.y)
        for own in np.unique(self.labels)[:, None] == self.labels:
            error = self.y[own] - x[own] @ np.linalg.lstsq(x[own], self.y[own])[0]
            errors[own] = error / (error.std(axis=0) + 1e-12)
        return errors.clip(-4, 4)

    def is_skewed(self, lags: int) -> bool:
        return bool(np.abs(np.mean(self.residuals(lags) ** 3, axis=0)).max() > _SKEWED)

    def hidden_lag(self, lags: int) -> int:
        """
        The first further lag on which stretches of the residuals depend, or ``lags``. Regimes that
        differ only in such a dependence look like one, in which it may cancel.
        """
        errors, size = self.residuals(lags), self.y.shape[1]
        for lag in range(lags + 1, min(self.past.shape[1] // size, _LOCAL_LAGS) + 1):
            now, before = errors[lag:], errors[:-lag]
            for length in _BLOCKS:
                ends = len(now) // length * length
                a, b = (own[:ends].reshape(-1, length, size) for own in (now, before))
                sums, variances = a.mT @ b, a.mT**2 @ b**2
                own = (array.diagonal(axis1=1, axis2=2) for array in (sums, variances))
                if max(_excess(sums, variances), _excess(*own)) > _CORRELATED:
                    return lag
        return lags

    def drifts(self, lags: int, positions: np.ndarray) -> bool:
        """Whether the residuals slope in time, within regimes or within visits to them."""
        errors = self.residuals(lags)
        is_new = (np.diff(self.labels, prepend=-1) != 0) | (np.diff(positions, prepend=0) < 0)
        for groups in self.labels, is_new.cumsum():
            means = np.bincount(groups, positions) / np.maximum(np.bincount(groups), 1)
            products = errors.T * (positions - means[groups])
            sums, variances = (
                np.array([np.bincount(groups, row) for row in rows])
                for rows in (products, products**2)
            )
            if _excess(sums, variances) > _DRIFTING:
                return True
        return False


def _excess(sums: np.ndarray, variances: np.ndarray) -> float:
    """The normal score of the squares of sums whose means should be 0."""
    varied = variances > 1e-12
    return np.sum(sums[varied] ** 2 / variances[varied] - 1) / np.sqrt(2 * max(varied.sum(), 1))


def is_smooth(table: np.ndarray) -> bool:
    """
    Whether the noise is far from white, whatever levels and lines it lies on. The variance of
    second differences over two steps is about 1 plus the autocorrelation times that over one.

    >>> noise = np.random.default_rng(0).normal(size=(500, 1))
    >>> is_smooth(noise + np.arange(500)[:, None] % 100), is_smooth(noise.cumsum(axis=0))
    (False, True)
    """

    def spread(column: np.ndarray, k: int) -> float:
        bends = np.sort(np.abs(column[2 * k :] - 2 * column[k:-k] + column[: -2 * k]))
        # The largest may be changes.
        return bends[: int(0.8 * np.sum(~np.isnan(bends)))].sum() + 1e-300

    ratios = [np.log(spread(column, 2)) - np.log(spread(column, 1)) for column in table.T]
    return bool(2 * np.mean(ratios) > np.log(1.6))
