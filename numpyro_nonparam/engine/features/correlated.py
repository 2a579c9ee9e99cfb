# SPDX-License-Identifier: Apache-2.0
"""
Telling features from correlated noise.

Under independent noise, a normal variable that several columns share is cut up into binary
features. They fit worse than a full covariance does in their place, and true features do not.
"""

import numpy as np
from scipy.special import expit

from numpyro_nonparam.allocations.features import entropy
from numpyro_nonparam.engine.features.passes import Parameters
from numpyro_nonparam.engine.features.rows import Table

_MOST_ROWS = 4000
# The least variance of any direction, in units of the noise. Exact data have none at all.
_FLOOR = 0.05
# Nats a row. Weak true features that a fit has blended lose up to about half of this.
_MARGIN = 0.1


def cuts_of_noise(table: Table, parameters: Parameters) -> np.ndarray:
    """Which features do no more than cut up correlated normal noise."""
    mean, size = parameters.loadings.mean, len(parameters.log_odds)
    table = table.take(slice(0, None, 1 + len(table.values) // _MOST_ROWS))
    is_cut = np.zeros(size, bool)
    if not size or len(table.values) < 5 * size:
        return is_cut
    rng, scale = np.random.default_rng(0), np.sqrt(parameters.precision)
    axes = np.linalg.qr((mean[:, 1:].T * scale).T)[0]
    if len(table.values) > 10 * len(mean):
        axes = np.eye(len(mean))

    def simulate(chances: np.ndarray) -> np.ndarray:
        signal = mean[:, 0] + (rng.random(chances.shape) < chances).T @ mean[:, 1:].T
        return signal + rng.normal(size=signal.shape) / scale

    def scores(table: Table) -> tuple[np.ndarray, np.ndarray]:
        probs, values = parameters.probs(table), table.values
        if table.observed is not None:
            values = np.where(table.observed, values, simulate(probs))
        return values * scale @ axes, probs

    found = scores(table)
    if (is_doubtful := _doubtful(*found)).any():
        # A weak feature is doubtful too, and mean-field chances lose a little even to true ones.
        # So the loss must be clearly more than on rows that are simulated from the fit.
        values = simulate(expit(parameters.log_odds)[:, None] * np.ones(len(table.values)))
        seen = table.observed
        simulated = scores(Table(values if seen is None else values * seen, seen))
        loss, usual = (_loss(*own, is_doubtful) for own in (found, simulated))
        is_cut = is_doubtful & (loss > max(usual, 0) + _MARGIN * len(values) + 2 * len(axes.T))
    return is_cut


def _covariance(values: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """The expected covariance of the features and then the columns."""
    covariance = np.atleast_2d(np.cov(np.vstack([probs, values.T]), bias=True))
    extra = np.append((probs * (1 - probs)).mean(axis=1) + 1e-6, np.zeros(values.shape[1]))
    return covariance + np.diag(extra)


def _prices(probs: np.ndarray) -> np.ndarray:
    """Each feature's divergence from its prior, for one row."""
    return entropy(probs.mean(axis=1)) - entropy(probs).mean(axis=1)


def _doubtful(values: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """The features that add nothing to a full covariance, when the best are added first."""
    size, (rows, columns) = len(probs), values.shape
    prices = _prices(probs) + columns * np.log1p(probs.sum(axis=1)) / 2 / rows
    prior = _covariance(values, probs)
    prior[size:, size:] += _FLOOR * np.eye(columns)
    posterior, prior = np.linalg.inv(np.linalg.inv(prior)[:size, :size]), prior[:size, :size]
    left, order, gains = np.arange(size), [], [0.0]
    for _ in range(size):
        own = np.log(prior[left, left] / posterior[left, left]) / 2 - prices[left]
        k, left = left[own.argmax()], np.delete(left, own.argmax())
        prior, posterior = (c - np.outer(c[k], c[k] / c[k, k]) for c in (prior, posterior))
        order.append(k)
        gains.append(gains[-1] + own.max())
    return np.isin(np.arange(size), order[np.argmax(gains) :])


def _loss(values: np.ndarray, probs: np.ndarray, is_doubtful: np.ndarray) -> float:
    """By how much a full covariance beats the doubtful features with independent noise."""

    def residual(probs: np.ndarray) -> np.ndarray:
        full, size = _covariance(values, probs), len(probs)
        explained = full[size:, :size] @ np.linalg.solve(full[:size, :size], full[:size, size:])
        return full[size:, size:] - explained + _FLOOR * np.eye(values.shape[1])

    independent = np.log(residual(probs).diagonal()).sum()
    correlated = np.linalg.slogdet(residual(probs[~is_doubtful]))[1]
    # A full covariance also gains from true features that occur together, which their prior
    # ignores. So their mutual information, taken as that of normal variables, is refunded.
    among = _covariance(values[:, :0], probs)
    joint = np.linalg.slogdet(among)[1] - np.linalg.slogdet(among[~is_doubtful][:, ~is_doubtful])[1]
    refund = (np.log(among.diagonal()[is_doubtful]).sum() - joint) / 2
    price = _prices(probs[is_doubtful]).sum() - refund
    return len(values) * ((independent - correlated) / 2 + price)
