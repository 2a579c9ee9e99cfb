# SPDX-License-Identifier: Apache-2.0
"""Rows that would mislead the search for clusters: copies of other rows, and gross outliers."""

from typing import Any

import numpy as np

from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.families.units import are_far

# Fewer distinct rows than the first are never taken for originals. Fewer than the second are in
# doubt, unless they outnumber the repeats of each by the third.
_LEAST_DISTINCT, _MANY_DISTINCT, _OUTNUMBER = 20, 100, 5


def distinct(points: np.ndarray) -> Any:
    """The result of :func:`numpy.unique_all` for the rows of ``points``, of shape ``(C, n)``."""
    return np.unique_all((points * np.cos(np.arange(len(points)))[:, None]).sum(axis=0))


def originals(rows: Rows) -> Rows | None:
    """
    The data that these rows are copies of, if they are. Rows are also equal by chance, but then not
    all a multiple of some number of times, nor in two columns that each tell the others apart.
    """
    points = rows.family.coordinates(rows.x)
    _, firsts, groups, counts = distinct(points)
    if len(counts) < _LEAST_DISTINCT or np.mean(counts > 1) < 0.25:
        return None
    copies, usual = np.gcd.reduce(counts), np.median(counts[counts > 1])
    signs = copies > 1, _are_continuous(points[:, firsts])
    if not (all(signs) if are_few(len(counts), usual) else any(signs)):
        return None
    if copies == 1:
        # A row that is repeated far more often than the others is a cluster of no width.
        copies = np.where(counts > 10 * usual, usual, counts)
    return rows.take(firsts, np.bincount(groups, rows.weights) / copies / rows.weights[firsts])


def are_few(count: int, repeats: float) -> bool:
    """Whether so many distinct rows, each so often repeated, may well be as many clusters."""
    return bool(count < min(_MANY_DISTINCT, _OUTNUMBER * repeats))


def _are_continuous(points: np.ndarray) -> bool:
    has_few_ties = (np.diff(np.sort(points)) > 0).mean(axis=1) > 0.9
    if has_few_ties.sum() < 2:
        return False
    # One rounded measurement in two units tells its own values apart too.
    return np.abs(np.corrcoef(points[has_few_ties].argsort().argsort())).min() < 0.999


def without_copies(sample: Rows) -> Rows:
    """
    Each distinct row of a sample of large data once, if all are repeated about equally often. Where
    likely rows are repeated more, the counts are data.
    """
    _, firsts, groups, counts = distinct(sample.family.coordinates(sample.x))
    if not 200 <= len(counts) < len(sample):
        return sample
    rate = np.mean(counts[groups] - 1)  # of Poisson counts, which give this many distinct rows
    is_even = len(counts) < 1.1 * len(sample) * -np.expm1(-rate) / rate
    return sample.take(np.sort(firsts)) if is_even else sample


def are_outliers(rows: Rows) -> np.ndarray:
    """
    The few rows that lie so far out that a learned prior would widen to reach them. That raises the
    price of every cluster, and so fuses near ones.
    """
    if rows.family.initial_hyper() and len(rows) >= _LEAST_DISTINCT:
        far = are_far(rows.family.coordinates(rows.x).T).sum(axis=1) > 0
        if far.mean() < 0.1:
            return far
    return np.zeros(len(rows), bool)
