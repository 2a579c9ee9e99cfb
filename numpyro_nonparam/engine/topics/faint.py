# SPDX-License-Identifier: Apache-2.0
"""
Topics that share so many words that the passes' score cannot see what parting them gains.

The expected counts of :math:`K` topics have rank :math:`K`. So each further singular value that
stands clear of the noise is a topic that the search missed.
"""

import numpy as np
import scipy.sparse

from numpyro_nonparam.engine.topics.moves import split
from numpyro_nonparam.engine.topics.passes import Corpus, State
from numpyro_nonparam.engine.topics.tokens import Tokens

_MOST_MISSED, _PASSES = 24, 10


def count_missed(rng: np.random.Generator, tokens: Tokens) -> int:
    """
    The fewest singular values to set aside, after as many as there are topics, for the rest to fall
    away as those of noise do. Noise is a copy of the corpus with each topic's words shuffled among
    its tokens. Only the shape is compared, since words that come in bursts raise the level.
    In real text the rest never look like noise, and nothing is said.
    """
    size, documents, words = tokens.size, tokens.documents, tokens.words
    side = min(np.count_nonzero(np.bincount(own)) for own in (documents, words))
    if (most := min(_MOST_MISSED, side // 8 - size)) < 1:
        return 0
    shuffled = np.empty_like(words)
    order = np.lexsort((rng.random(len(words)), tokens.labels))
    shuffled[np.argsort(tokens.labels, kind="stable")] = words[order]

    def spectra(length: int) -> list[np.ndarray]:
        return [_spectrum(rng, documents, own, size + length)[size:] for own in (words, shuffled)]

    # The largest singular value of noise varies by about this share.
    spread = side ** (-2 / 3)
    if np.divide(*spectra(1)) < 1 + 3 * spread:
        return 0
    values, noise = spectra(2 * most + 2)
    levels = np.maximum(values[-1] / noise[::-1], 1)
    excess = (values / (levels * noise[0]) - 1)[: most + 1]
    missed = int(np.argmax(excess < spread))
    return missed if excess[0] > 3 * spread and levels[missed] < 1.25 else 0


def _spectrum(
    rng: np.random.Generator, documents: np.ndarray, words: np.ndarray, size: int
) -> np.ndarray:
    """The leading singular values of a correspondence analysis that discounts rare rows."""
    from scipy.sparse.linalg import svds

    weights = np.ones(len(words))
    for rows in documents, words:
        totals = np.bincount(rows)
        weights /= np.sqrt(totals + totals[totals > 0].mean())[rows]
    matrix = scipy.sparse.csr_array((weights, (documents, words)))
    start = rng.standard_normal(min(matrix.shape))
    return np.sort(svds(matrix, size, tol=1e-2, v0=start, return_singular_vectors=False))[::-1]


def part(rng: np.random.Generator, corpus: Corpus, state: State, size: int) -> State:
    """Split topics until there are ``size``, under priors that let them differ."""
    state = corpus.sharpened(state)
    while state.size < size:
        state = split(rng, corpus, state, size - state.size)
        for _ in range(_PASSES):
            state = corpus.sweep(state, learn=False)
    return state
