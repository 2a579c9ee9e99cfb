# SPDX-License-Identifier: Apache-2.0
"""
How many components are enough: bounds before a fit, and a check and pruning after it.

Everything here runs on the host in float64, takes plain numbers and compiles nothing.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import digamma, poch

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.ops.partitions import mean_num_clusters, seat_one_more
from numpyro_nonparam.ops.special import log_rising

__all__ = [
    "Pruned",
    "TruncationCheck",
    "TruncationWarning",
    "check",
    "components_needed",
    "concentration_for",
    "expected_num_clusters",
    "feature_error_bound",
    "features_needed",
    "mixture_error_bound",
    "num_clusters_probs",
    "prune",
    "tail_mass",
]


class TruncationWarning(UserWarning):
    """A fit used every component that it was allowed."""


def tail_mass(truncation: int, concentration: float, discount: float = 0.0) -> float:
    r"""
    The prior mean of the mass beyond :math:`K - 1` sticks, which the last of :math:`K` components
    takes. The sticks are independent, so it is

    .. math:: \prod_{k=1}^{K-1} E(1 - v_k)
        = \prod_{k=1}^{K-1} \frac{\alpha + k d}{\alpha + k d + 1 - d}.

    >>> round(tail_mass(4, 1.0), 6)
    0.125
    """
    num_sticks = check_size("truncation", truncation) - 1
    concentration, discount = _check_prior(concentration, discount)
    if num_sticks * discount <= 1e-17 * concentration:  # every factor rounds to the same number
        return math.exp(-num_sticks * math.log1p(1 / concentration))
    # A ratio of rising factorials, symmetric in these two; the smaller count cancels least.
    count, offset = sorted([num_sticks, (1 - discount) / discount])
    start = concentration / discount + 1
    return math.exp(log_rising(start, count) - log_rising(start + offset, count))


def mixture_error_bound(
    truncation: int, concentration: float, discount: float = 0.0, *, num_rows: int
) -> float:
    r"""
    A bound on the total variation distance between the prior predictive distributions of :math:`n`
    rows under the truncated and the infinite mixture, for any components.

    Give both the same sticks and atoms. Their data can be made equal unless a row's label falls in
    the tail, of mass :math:`R`. That has chance :math:`1 - E(1 - R)^n`, which by Jensen's
    inequality is at most :math:`1 - (1 - E R)^n`.

    >>> round(mixture_error_bound(20, 1.0, num_rows=1000), 4)
    0.0019
    """
    num_rows = check_size("num_rows", num_rows)
    mass = tail_mass(truncation, concentration, discount)
    return -math.expm1(num_rows * math.log1p(-mass)) if mass < 1 else 1.0


def feature_error_bound(truncation: int, concentration: float, *, num_rows: int) -> float:
    r"""
    A bound on the chance that any of :math:`n` rows of an Indian buffet has a feature beyond the
    first :math:`K` sticks, and so on the total variation distance that dropping those causes.

    The chances under :math:`\pi_K` are a Poisson process of intensity :math:`\alpha / \pi`, so the
    number of them in use is Poisson with a mean of at most :math:`n \alpha \pi_K`. By Jensen's
    inequality the chance is at most :math:`1 - \exp(-n \alpha (\alpha / (1 + \alpha))^K)`.

    >>> round(feature_error_bound(40, 3.0, num_rows=20), 4)
    0.0006
    """
    last_chance = tail_mass(check_size("truncation", truncation) + 1, concentration)
    return -math.expm1(-check_size("num_rows", num_rows) * float(concentration) * last_chance)


def components_needed(
    concentration: float, discount: float = 0.0, *, tolerance: float = 1e-3, num_rows: int = 1
) -> int:
    """
    The smallest truncation whose :func:`mixture_error_bound` is at most ``tolerance``. For one
    row, the default, that bound is the :func:`tail_mass`.

    With a discount :math:`d` the answer grows as ``(num_rows / tolerance) ** (d / (1 - d))``, so
    it can be far more than a computer can hold.

    >>> components_needed(1.0), components_needed(1.0, num_rows=1000)
    (11, 21)
    """
    return _smallest_size(
        lambda size: mixture_error_bound(size, concentration, discount, num_rows=num_rows),
        tolerance,
    )


def features_needed(concentration: float, *, tolerance: float = 1e-3, num_rows: int = 1) -> int:
    """
    The smallest truncation whose :func:`feature_error_bound` is at most ``tolerance``.

    >>> features_needed(3.0, num_rows=20)
    39
    """
    return _smallest_size(
        lambda size: feature_error_bound(size, concentration, num_rows=num_rows), tolerance
    )


def num_clusters_probs(
    num_rows: int, concentration: float, discount: float = 0.0
) -> NDArray[np.float64]:
    """
    The prior chances of 0, 1, ..., ``num_rows`` clusters. Those under 1e-300 may come out as 0.

    >>> (24 * num_clusters_probs(4, 1.0)).round(6).tolist()
    [0.0, 6.0, 11.0, 6.0, 1.0]
    """
    concentration, discount = _check_prior(concentration, discount)
    probs = np.zeros(check_size("num_rows", num_rows) + 1)
    probs[1], width = 1.0, 3
    for seated in range(1, num_rows):
        probs[:width] = seat_one_more(probs[:width], seated, concentration, discount)
        if probs[width - 1] > 1e-300:
            width += 1
        else:  # leaving out counts that cannot be reached keeps the work far below quadratic
            probs[width - 1] = 0.0
    return probs


def expected_num_clusters(num_rows: int, concentration: float, discount: float = 0.0) -> float:
    """
    The prior mean number of clusters.

    >>> round(expected_num_clusters(4, 1.0), 4)
    2.0833
    """
    num_rows = check_size("num_rows", num_rows)
    concentration, discount = _check_prior(concentration, discount)
    if num_rows <= 10_000:
        return float(mean_num_clusters(num_rows, concentration, discount))
    # The closed form needs no array over rows. It divides by the discount, so a tiny one is 0.
    if discount < 1e-6:
        return 1 + concentration * float(
            digamma(concentration + num_rows) - digamma(concentration + 1)
        )
    growth = poch(concentration + num_rows, discount) / poch(concentration + 1, discount)
    return float((concentration + discount) * growth - concentration) / discount


def concentration_for(num_clusters: float, num_rows: int, discount: float = 0.0) -> float:
    """
    The concentration at which the prior mean number of clusters is ``num_clusters``.

    >>> round(concentration_for(50 / 24, 4), 6)
    1.0
    """
    from scipy.optimize import brentq  # slow to import

    def mean(log_concentration: float) -> float:
        return expected_num_clusters(num_rows, math.exp(log_concentration), discount)

    if not mean(-100) < num_clusters < num_rows:
        raise ValueError(
            f"With {num_rows} rows and discount {discount}, `num_clusters` must lie strictly "
            f"between {mean(-100):.6g} and {num_rows}; got {num_clusters}."
        )
    return math.exp(brentq(lambda x: mean(x) - num_clusters, -100, 100))


class TruncationCheck(NamedTuple):
    """The result of :func:`check`."""

    binds: bool
    share_full: float
    """The share of draws in which no component is spare."""
    most_in_use: int
    """The largest number of components in use in any draw."""


def check(counts: ArrayLike, *, min_rows: float = 0.5, tolerance: float = 0.01) -> TruncationCheck:
    """
    Check that a fit left a component spare, and give a :class:`TruncationWarning` if not.

    It reads counts because the weight of an empty component depends on the concentration.

    :param counts: rows in each component or feature, of shape ``(K,)`` for summed
        responsibilities or ``(..., K)`` for posterior draws.
    :param min_rows: the count from which a component is in use.
    :param tolerance: the share of draws that may use every component.

    >>> check([120.0, 80.0, 0.01])
    TruncationCheck(binds=False, share_full=0.0, most_in_use=2)
    """
    in_use = _check_amounts("counts", counts) >= min_rows
    size, share_full = in_use.shape[-1], float(in_use.all(axis=-1).mean())
    if share_full > tolerance:
        warnings.warn(
            f"All {size} components are in use in {share_full:.0%} of the posterior, so the "
            f"truncation may hide more. Fit again with a truncation of {2 * size}.",
            TruncationWarning,
            stacklevel=2,
        )
    return TruncationCheck(share_full > tolerance, share_full, int(in_use.sum(axis=-1).max()))


class Pruned(NamedTuple):
    """The result of :func:`prune`."""

    weights: NDArray[np.float64]
    atoms: Any
    indices: NDArray[np.intp]
    """Where each kept component was before."""
    dropped_mass: float


def prune(weights: ArrayLike, atoms: Any = None, *, min_weight: float = 0.01) -> Pruned:
    """
    Drop light components, sort the rest by weight and renormalise. The heaviest always stays.

    :param weights: a vector of ``K`` weights or counts.
    :param atoms: an array, or a pytree of arrays, with the component on the first axis.
    :param min_weight: the smallest share of the total to keep.

    >>> pruned = prune([0.2, 0.001, 0.6], {"loc": np.array([1.0, 2.0, 3.0])})
    >>> pruned.weights.round(2).tolist(), pruned.atoms["loc"].tolist()
    ([0.75, 0.25], [3.0, 1.0])
    """
    shares = _check_amounts("weights", weights)
    if shares.ndim != 1 or not shares.any():
        raise ValueError(f"`weights` must be one vector with a positive sum; got {shares!r}.")
    shares = shares / shares.sum()
    order = np.argsort(-shares, kind="stable")
    kept, dropped = np.split(order, [max(1, int(np.sum(shares >= min_weight)))])

    def select(atom: ArrayLike) -> NDArray:
        if np.shape(atom)[:1] != shares.shape:
            raise ValueError(
                f"Each array in `atoms` needs a first axis of size {shares.size}, one entry for "
                f"each weight; got shape {np.shape(atom)}."
            )
        return np.asarray(atom)[kept]

    weights = shares[kept] / shares[kept].sum()
    return Pruned(weights, jax.tree.map(select, atoms), kept, float(shares[dropped].sum()))


def _check_prior(concentration: float, discount: float) -> tuple[float, float]:
    if not 0 < float(concentration) < math.inf:
        raise ValueError(f"`concentration` must be positive and finite; got {concentration}.")
    if not 0 <= float(discount) < 1:
        raise ValueError(f"`discount` must be at least 0 and under 1; got {discount}.")
    return float(concentration), float(discount)


def _check_amounts(name: str, values: ArrayLike) -> NDArray[np.float64]:
    array = np.asarray(values, np.float64)
    if array.ndim == 0 or array.size == 0 or not np.all(np.isfinite(array) & (array >= 0)):
        raise ValueError(f"`{name}` must be an array of finite, non-negative numbers; got {array}.")
    return array


def _smallest_size(bound: Callable[[int], float], tolerance: float) -> int:
    if not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` must lie strictly between 0 and 1; got {tolerance}.")
    too_few, enough = 0, 1
    while bound(enough) > tolerance:
        too_few, enough = enough, 2 * enough
        if enough > 1e300:
            raise ValueError("No size under 1e300 will do; raise `tolerance` or lower `discount`.")
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (middle, enough) if bound(middle) > tolerance else (too_few, middle)
    return enough
