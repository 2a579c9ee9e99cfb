# SPDX-License-Identifier: Apache-2.0
"""A mixture's local steps on one chunk of rows, in NumPy or under ``jit``."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.families.base import Scorer
from numpyro_nonparam.ops.arrays import Array, namespace, normalize


class Totals(NamedTuple):
    """What a pass returns."""

    statistics: np.ndarray
    evidence: float
    """The sum over rows of the log normaliser of their responsibilities."""
    error: float = 0.0
    """The rounding error to expect in ``evidence``."""


def local_step(
    score: Scorer, natural: Array, log_weights: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """The statistics ``(K, F)``, the responsibilities ``(K, n)`` and each row's evidence."""
    log_likelihoods, summarize = score(natural)
    responsibilities, evidence = normalize(log_likelihoods + log_weights[:, None])
    return summarize(responsibilities * weights), responsibilities, evidence


def draw_labels(
    score: Scorer, natural: Array, log_weights: Array, quantiles: Array
) -> tuple[Array, Array]:
    """The label at each row's quantile of its responsibilities, and each row's evidence."""
    logits = score(natural)[0] + log_weights[:, None]
    with np.errstate(over="ignore"):  # a vastly distant component's share is 0 all the same
        shares, evidence = normalize(logits.astype(np.float32))
    return labels_at(shares, quantiles), evidence


def labels_at(shares: Array, quantiles: Array) -> Array:
    running = namespace(shares).tri(len(shares) - 1, len(shares), dtype=np.float32) @ shares
    return (running < quantiles).sum(axis=0, dtype=np.int16)


def is_wide(statistics: int, columns: int) -> bool:
    """Whether rows have so many more statistics than columns that writing those out is dear."""
    return statistics > 12 * columns


def uniforms(seed: tuple[int, int], start: int, size: int) -> np.ndarray:
    """
    A number in (0, 1] for each row from ``start``. A row gets the same one however the rows are
    cut up or shared out.

    :param seed: a seed, and the place of row 0 among the rows of all the processes.
    """
    return 1 - np.random.Generator(np.random.PCG64(seed[0]).advance(seed[1] + start)).random(size)


def add_up(results: Iterable[Any]) -> list[Any]:
    """The sums of tuples, place by place. Only the running sums are held."""
    return list(reduce(lambda a, b: [i + j for i, j in zip(a, b, strict=True)], results))
