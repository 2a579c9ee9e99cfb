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
# A document with this much leverage on the further directions is counted at half its size.
_HEAVY = 0.1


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

    matrices = _matrices(tokens, shuffled)
    # The largest singular value of noise varies by about this share.
    spread = side ** (-2 / 3)

    def spectra(length: int) -> list[np.ndarray]:
        return [_leading(rng, matrix, size + length)[0][size:] for matrix in matrices]

    def count() -> int:
        if np.divide(*spectra(1)) < 1 + 3 * spread:
            return 0
        values, noise = spectra(2 * most + 2)
        levels = np.maximum(values[-1] / noise[::-1], 1)
        excess = (values / (levels * noise[0]) - 1)[: most + 1]
        missed = int(np.argmax(excess < spread))
        return missed if excess[0] > 3 * spread and levels[missed] < 1.25 else 0

    if not (missed := count()):
        return 0
    # Copies of a document stand clear too. But they fill a direction, and a faint topic is spread.
    vectors = _leading(rng, matrices[0], size + missed)[1][:, size:]
    if not (is_heavy := (vectors**2).sum(axis=1) > _HEAVY).any():
        return missed
    for matrix in matrices:
        matrix.data *= np.where(is_heavy, 0.5, 1).repeat(np.diff(matrix.indptr))
    return min(missed, count())


def _matrices(tokens: Tokens, shuffled: np.ndarray) -> list[scipy.sparse.csr_array]:
    """
    The counts and their copy, scaled as for a correspondence analysis that discounts rare rows.

    Bursts make a long document, or one word, noisier than the rest, and it would stand clear by
    itself. So each is shrunk until its residuals compare with its copy's as the median one's do.
    That leaves the rank as it is.
    """
    rows, ones = (tokens.documents, tokens.words), np.ones(len(shuffled))
    shares, topics = (
        tokens.cells(own).add_to(np.zeros((length, tokens.size)))
        for own, length in zip(rows, tokens.shape, strict=True)
    )
    factors = shares / np.maximum(shares.sum(axis=0), 1), topics
    totals = [shares.sum(axis=1), topics.sum(axis=1)]
    pair = [
        scipy.sparse.csr_array((ones, (tokens.documents, own)), tokens.shape).tocoo()
        for own in (tokens.words, shuffled)
    ]
    # A cell's squared residual is this, and the square of its expected count.
    squares = [
        own.data * (own.data - 2 * np.einsum("ik,ik->i", factors[0][own.row], factors[1][own.col]))
        for own in pair
    ]
    weights = [np.tile(1 / (own + own[own > 0].mean()), (2, 1)) for own in totals]
    for axis, other in (0, 1), (1, 0):
        noise = []
        for matrix, square, weight in zip(pair, squares, weights[other], strict=True):
            gram = factors[other].T * weight @ factors[other]
            cells = square * weight[matrix.coords[other]]
            noise.append(
                np.bincount(matrix.coords[axis], cells, tokens.shape[axis])
                + (factors[axis] @ gram * factors[axis]).sum(axis=1)
            )
        ratios = (noise[0] + 1e-9) / (noise[1] + 1e-9)
        ratios /= np.median(ratios[totals[axis] > 0])
        weights[axis] *= np.minimum([1 / ratios, ratios], 1)
    for matrix, by_document, by_word in zip(pair, *weights, strict=True):
        matrix.data *= np.sqrt(by_document[matrix.row] * by_word[matrix.col])
    return [matrix.tocsr() for matrix in pair]


def _leading(
    rng: np.random.Generator, matrix: scipy.sparse.csr_array, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The largest singular values, and their vectors over the documents."""
    from scipy.sparse.linalg import svds

    vectors, values, _ = svds(matrix, size, tol=1e-2, v0=rng.standard_normal(min(matrix.shape)))
    order = np.argsort(-values)
    return values[order], vectors[:, order]


def part(rng: np.random.Generator, corpus: Corpus, state: State, size: int) -> State:
    """Split topics until there are ``size``, under priors that let them differ."""
    state = corpus.sharpened(state)
    while state.size < size:
        state = split(rng, corpus, state, size - state.size)
        for _ in range(_PASSES):
            state = corpus.sweep(state, learn=False)
    return state
