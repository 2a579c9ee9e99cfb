# SPDX-License-Identifier: Apache-2.0
"""A network from a row's values to its features' log odds: a linear map plus one hidden layer."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from numpyro_nonparam.ops.arrays import Array, namespace

_HIDDEN, _ROWS = 32, 4000
# The prior precision of the weights on the inputs and on the hidden units. The first is weak, as a
# feature is often a clean linear cut. The second leaves the hidden layer nearly unused at first.
_RIDGE = (1e-3, 1.0)


def _with_ones(array: Array) -> Array:
    xp = namespace(array)
    return xp.concatenate([xp.ones((len(array), 1)), array], axis=1)


def _basis(values: Array, seen: Array, units: Array, hidden: Array) -> Array:
    xp = namespace(values, seen, units, hidden)
    inputs = _with_ones(xp.where(seen, (values - units[0]) / units[1], 0.0))
    return xp.concatenate([inputs, xp.tanh(inputs @ hidden)], axis=1)


def encode(values: Array, seen: Array, network: Sequence[tuple[Array, Array]]) -> Array:
    """
    The log odds, of shape ``(rows, slots)``.

    :param network: for each of :func:`fit_encoder`'s arrays, its start and a step from there. A
        unit step in every weight moves a layer's result by about one.
    """
    units, hidden, output = network
    hidden, output = (start + step / len(start) ** 0.5 for start, step in (hidden, output))
    return _basis(values, seen, units[0], hidden) @ output


def fit_encoder(values: np.ndarray, seen: np.ndarray, logits: np.ndarray) -> list[np.ndarray]:
    """The columns' units, random hidden weights, and output weights that match ``logits``."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(values))[:_ROWS]
    values, seen = np.asarray(values, float)[rows], np.asarray(seen)[rows]
    table = np.ma.masked_array(np.where(seen, values, 0), ~seen)
    spread = table.std(axis=0).filled(0)
    units = np.stack([table.mean(axis=0).filled(0), np.where(spread > 0, spread, 1.0)])
    hidden = rng.normal(size=(1 + values.shape[1], _HIDDEN)) / np.sqrt(1 + values.shape[1])
    basis = _basis(values, seen, units, hidden)
    ridge = np.repeat(_RIDGE, [len(hidden), _HIDDEN])

    output = np.zeros((basis.shape[1], logits.shape[1]))
    for k, targets in enumerate(expit(logits[rows]).T):
        if targets.sum() < 1e-3:
            output[0, k] = logits[:, k].min()
        else:
            output[:, k] = _logistic_regression(basis, targets, ridge)
    return [units, hidden, output]


def _logistic_regression(basis: np.ndarray, targets: np.ndarray, ridge: np.ndarray) -> np.ndarray:
    def loss(weights: np.ndarray) -> float:
        logits = basis @ weights
        return np.sum(np.logaddexp(0, logits) - targets * logits) + ridge @ weights**2 / 2

    weights = np.zeros(basis.shape[1])
    for _ in range(20):
        chances = expit(basis @ weights)
        hessian = (basis.T * (chances * (1 - chances))) @ basis + np.diag(ridge)
        step = np.linalg.solve(hessian, basis.T @ (targets - chances) - ridge * weights)
        weights = min((weights + size * step for size in (1, 0.25, 0.05)), key=loss)
    return weights
