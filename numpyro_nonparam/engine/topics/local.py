# SPDX-License-Identifier: Apache-2.0
"""Documents under topics that are held still."""

import numpy as np
import scipy.sparse

from numpyro_nonparam.engine.topics.corpus import Bags, Chunk, deal
from numpyro_nonparam.engine.topics.passes import normalizers

_STEPS, _SCORED_FOLDS = 50, 5


def proportions(
    counts: scipy.sparse.csr_array, topics: np.ndarray, pulls: np.ndarray
) -> np.ndarray:
    r"""
    Each document's :math:`\theta_k \propto \alpha \pi_k + n_k`, by 50 steps of EM from :math:`\pi`.

    :param topics: of shape ``(K, words)``.
    :param pulls: :math:`\alpha \pi`.
    """
    words, prior = np.ascontiguousarray(topics.T, np.float32), pulls.astype(np.float32)
    result = np.tile(pulls, (counts.shape[0], 1))

    def fit(chunk: Chunk) -> None:
        rows, own = words.take(chunk.words, 0), np.tile(prior, (len(chunk.documents), 1))
        for _ in range(_STEPS):
            own = own * ((chunk.counts / normalizers(rows, own))[:, None] @ rows)[:, 0] + prior
        result[chunk.documents] = own

    Bags(counts).each(fit, _STEPS * len(pulls))
    return result / result.sum(axis=1, keepdims=True)


def log_chances(
    counts: scipy.sparse.csr_array, topics: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """The sum of each document's tokens' log chances, at these proportions."""
    words, result = np.ascontiguousarray(topics.T), np.zeros(counts.shape[0])

    def score(chunk: Chunk) -> None:
        chances = normalizers(words.take(chunk.words, 0), shares[chunk.documents])
        result[chunk.documents] = (chunk.counts * np.log(chances)).sum(axis=1)

    Bags(counts).each(score, len(topics))
    return result


def completion(counts: scipy.sparse.csr_array, topics: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """:func:`log_chances` of each fifth of the tokens, at the proportions of the other four."""
    folds = deal(counts, np.random.default_rng(0), _SCORED_FOLDS)
    parts = [log_chances(own, topics, proportions(counts - own, topics, pulls)) for own in folds]
    return np.sum(parts, axis=0)
