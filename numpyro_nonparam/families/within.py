# SPDX-License-Identifier: Apache-2.0
"""How columns vary together within clusters, measured before any cluster is known."""

import numpy as np

from numpyro_nonparam.families.units import Units

# With fewer columns each cluster learns its own correlations cheaply, and rows lie too close
# together for their neighbours to show any.
_LEAST_COLUMNS, _LEAST_ROWS = 8, 40
# The nats that correlations must be worth in each row.
_LEAST_GAIN = 1.0
_ROUNDS = 4
# Rows share no covariance if the log of their scale has a larger standard deviation than this.
_MOST_UNEVEN = 0.3


def within_covariance(table: np.ndarray, units: Units) -> np.ndarray | None:
    """
    A multiple of the covariance that clusters share, or ``None`` if that is nearly diagonal or
    they share none. It would then make components cheap, and cut skewed clusters into slices.

    In many columns, a row's nearest neighbour is little more than another draw from its cluster.
    So their differences have the clusters' covariance, which is then the metric of the next round.

    :param table: rows of shape ``(n, D)``, which may have missing cells.
    :param units: those of the result.
    """
    columns = table.shape[1]
    if columns < _LEAST_COLUMNS:
        return None
    size = min(len(table), max(1000, 10 * columns))
    x = units.standardize(table[np.random.default_rng(0).choice(len(table), size, replace=False)])
    x = x[np.sort(np.unique(np.nan_to_num(x) @ np.cos(np.arange(columns)), return_index=True)[1])]
    if len(x) < _LEAST_ROWS:
        return None
    covariance, halves = np.eye(columns), (x[::2], x[1::2])
    for progress in np.arange(1, _ROUNDS + 1) / _ROUNDS:
        whitener = np.linalg.inv(np.linalg.cholesky(covariance))
        (first, lengths), (second, more) = (_scatter(half, whitener) for half in halves)
        spread = np.sqrt(np.maximum((first + second).diagonal() / 2, 1e-30))
        first, second = (scatter / spread / spread[:, None] for scatter in (first, second))
        correlation = (_held_out(first, second) + _held_out(second, first)) / 2
        covariance = correlation * spread * spread[:, None]
        gain = (np.log(correlation.diagonal()).sum() - np.linalg.slogdet(correlation)[1]) / 2
        if gain < progress * _LEAST_GAIN:
            return None
    # A squared length is the squared scale times a chi-squared, whose log has variance 2 / D.
    low, high = np.quantile(np.log(np.append(lengths, more) + 1e-300), [0.25, 0.75])
    if ((high - low) / 1.35) ** 2 - 2 / columns > (2 * _MOST_UNEVEN) ** 2:
        return None
    return covariance / covariance.diagonal().max()


def _scatter(x: np.ndarray, whitener: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row less its nearest neighbour: the mean outer product, and the squared lengths."""
    white = np.nan_to_num(x) @ whitener.T
    distances = (white * white).sum(axis=1) / 2 - white @ white.T
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argmin(axis=1)
    lengths = ((white - white[nearest]) ** 2).sum(axis=1)
    # The neighbour of an outlier, or of a cluster's only row, belongs to another cluster.
    differences = (x - x[nearest])[lengths <= 3 * np.median(lengths)]
    present, differences = 1.0 - np.isnan(differences), np.nan_to_num(differences)
    return differences.T @ differences / np.maximum(present.T @ present, 1), lengths


def _held_out(fitted: np.ndarray, other: np.ndarray) -> np.ndarray:
    """One sample's axes with the other's variances along them, which noise does not spread out."""
    axes = np.linalg.eigh(fitted)[1]
    variances = (other @ axes * axes).sum(axis=0)
    # Gaps can leave variances below zero, by about as much as they are in doubt.
    return axes * np.maximum(variances, max(1e-4, -variances.min())) @ axes.T
