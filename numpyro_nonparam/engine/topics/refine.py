# SPDX-License-Identifier: Apache-2.0
r"""
Stochastic EM on the topics that a search found.

Under a pull :math:`a < 1` a count's posterior is skewed: mostly zero, and now and then large. The
passes put it at its mode on a log scale, about :math:`\sqrt a` posterior widths from zero, where
its mean is about :math:`a` widths. So absent topics and words seem present, which inflates both
:math:`\alpha` and :math:`\eta`. Labels drawn by a blocked Gibbs sampler have no such bias.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.topics import Franchise
from numpyro_nonparam.engine.ascent import expectations
from numpyro_nonparam.engine.steps import add_up
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.engine.topics.corpus import share, stream
from numpyro_nonparam.engine.topics.groups import GroupedRows, GroupState, members
from numpyro_nonparam.engine.topics.passes import Corpus, State
from numpyro_nonparam.ops.arrays import digamma, normalize
from numpyro_nonparam.ops.distributed import Share, total

MOST_REFINED = 96
"""With more topics than this, the sweeps would take longer than the search."""

# Sweeps are averaged in windows, until the hyperparameters' logs drift by less than this in one.
_WINDOW, _MOST_WINDOWS, _DRIFT = 80, 6, 0.05
# A sweep's most work, in tokens times topics, and what a gamma draw costs in those units.
_WORK, _DRAW = 8_000_000, 10
_TOKENS, _DOCUMENTS = 8192, 256
# A sample of a corpus needs this many documents for each topic.
_LEAST_DOCUMENTS = 10


class Estimates(NamedTuple):
    words: np.ndarray
    """Expected counts, earlier ones included, of shape ``(words, topics)``."""
    documents: np.ndarray
    tables: np.ndarray
    group_concentration: np.ndarray
    """As :meth:`.Prior.peak` gives it."""
    smoothing: float

    @classmethod
    def of(cls, corpus: Corpus, state: State) -> "Estimates":
        """Those of the passes."""
        documents, peak = state.documents.sum(0, dtype=float), corpus.group_concentration(state)
        return cls(corpus.topic_words(state), documents, state.tables, peak, state.smoothing)


class Tokens:
    """Some documents' tokens. Their random numbers depend only on their places in the corpus."""

    def __init__(self, counts: scipy.sparse.csr_array, size: int) -> None:
        entries, self.shape, self.size = counts.tocoo(), counts.shape, size
        self.documents, self.words = (
            own.astype(np.intp).repeat(entries.data.astype(int)) for own in entries.coords
        )
        self.first_document, self.first_token = (
            Share.of(number).start for number in (counts.shape[0], len(self.words))
        )

    def uniforms(self, rng: np.random.Generator) -> np.ndarray:
        return stream(int(rng.integers(2**63)), self.first_token).random(len(self.words))

    def labels(
        self, rng: np.random.Generator, words: np.ndarray, documents: np.ndarray
    ) -> np.ndarray:
        """Draw each token's topic in proportion to ``words[w] * documents[d]``."""
        choices, labels = self.uniforms(rng).astype(np.float32), np.empty(len(self.words), np.intp)
        words, documents = (np.maximum(own, 1e-18, dtype=np.float32) for own in (words, documents))

        def draw(start: int) -> None:
            own = slice(start, start + _TOKENS)
            chances = words.take(self.words[own], 0)
            chances *= documents.take(self.documents[own], 0)
            running = np.ascontiguousarray(chances.T)
            for before, row in itertools.pairwise(running):  # faster than `cumsum`
                row += before
            labels[own] = (running[:-1] < choices[own] * running[-1]).sum(axis=0, dtype=np.int16)

        share(draw, list(range(0, len(labels), _TOKENS)), len(labels) * self.size)
        return labels

    def count(self, axis: int, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Sum by topic and by document (``axis`` 0) or word (1)."""
        cells = (self.words if axis else self.documents) * self.size + labels
        return np.bincount(cells, weights, self.shape[axis] * self.size).reshape(-1, self.size)

    def shares(self, rng: np.random.Generator, labels: np.ndarray, pulls: np.ndarray) -> np.ndarray:
        """Draw ``Gamma(pulls + counts)``, as a draw of the prior and an exponential a token."""
        seed, (first, skip) = int(rng.integers(2**63)), divmod(self.first_document, _DOCUMENTS)
        draws = [
            np.random.default_rng([seed, block]).standard_gamma(pulls, (_DOCUMENTS, self.size))
            for block in range(first, first + (skip + self.shape[0]) // _DOCUMENTS + 1)
        ]
        prior = np.concatenate(draws)[skip : skip + self.shape[0]]
        return prior + self.count(0, labels, -np.log1p(-self.uniforms(rng)))


def expected_tables(counts: np.ndarray, pulls: np.ndarray) -> np.ndarray:
    """For each column of whole counts, the expected number of tables that they fill."""
    rows, columns = np.nonzero(counts)
    sums = digamma(pulls[columns] + counts[rows, columns]) - digamma(pulls)[columns]
    return pulls * np.bincount(columns, sums, len(pulls))


def _settled(sweeps: Iterator[tuple]) -> list[np.ndarray]:
    """The means over the last window of what each sweep gives, of which the first is watched."""
    before = np.inf
    for _ in range(_MOST_WINDOWS):
        means = [own / _WINDOW for own in add_up(itertools.islice(sweeps, _WINDOW))]
        if np.abs(np.log(means[0]) - before).max() < _DRIFT:
            break
        before = np.log(means[0])
    return means


@serial_blas()
def refine(
    rng: np.random.Generator, corpus: Corpus, counts: scipy.sparse.csr_array, found: Estimates
) -> Estimates:
    r"""
    Sample the labels, with an EM step on the weights, :math:`\alpha` and :math:`\eta` after each
    sweep, and average the later sweeps.

    Of a large corpus only evenly spaced documents are sampled, and they give only :math:`\alpha`
    and :math:`\eta`. Their topics are sampled too, since the passes' blurred ones would explain
    away stray words.
    """
    size, family, earlier = len(found.tables), corpus.family, corpus.earlier
    used = np.flatnonzero(corpus.whole.lengths)
    places, room = Share.of(len(used)), _WORK / size - _DRAW * corpus.num_words
    step = math.ceil((corpus.tokens + _DRAW * places.total) / max(room, 1))
    if not 1 < size <= MOST_REFINED or step > max(places.total / (_LEAST_DOCUMENTS * size), 1):
        return found
    chosen = used[-places.start % step :: step]
    if total(corpus.whole.lengths[chosen].sum()) > 2 * room:  # a few documents hold most tokens
        return found
    tokens = Tokens(counts[chosen], size)
    seating = total(corpus.franchise.log_seating(corpus.whole.lengths[chosen]))
    before = np.pad(earlier.words, ((0, 0), (0, size - corpus.kept)))
    seated = np.pad(earlier.tables, (0, size - corpus.kept))

    def sweeps(smoothing: float, pulls: np.ndarray) -> Iterator[tuple]:
        topics, shares = found.words + smoothing, found.documents[chosen] + pulls
        while True:
            labels = tokens.labels(rng, topics / (topics.sum(axis=0) + 1e-300), shares)
            documents = tokens.count(0, labels)
            words, own = total((tokens.count(1, labels), expected_tables(documents, pulls)))
            concentration = corpus.franchise.group_concentration(own.sum(), seating)[0]
            tables = np.maximum(own + seated, 1)
            pulls = concentration * tables / tables.sum()
            if not corpus.kept:  # earlier documents left only expected counts
                filled = expected_tables(words, np.full(size, smoothing)).sum()
                smoothing = family.next_smoothing(smoothing, filled, words.sum(axis=0))
            topics = rng.standard_gamma(before + words + smoothing)
            shares = tokens.shares(rng, labels, pulls)
            yield np.array([concentration, smoothing]), own, words, documents

    pulls = found.group_concentration[0] * found.tables / found.tables.sum()
    hyper, own, words, sampled = _settled(sweeps(found.smoothing, pulls))
    found = found._replace(
        group_concentration=corpus.franchise.group_concentration(own.sum(), seating),
        smoothing=float(hyper[1]),
    )
    if step > 1:
        return found
    documents = np.zeros_like(found.documents)
    documents[chosen], tables = sampled, np.maximum(own + seated, 1)
    return found._replace(words=before + words, documents=documents, tables=tables)


@serial_blas()
def refine_groups(
    rng: np.random.Generator, data: GroupedRows, franchise: Franchise, state: GroupState
) -> tuple[np.ndarray, np.ndarray]:
    """
    The groups' counts and the components' tables, likewise, with the components held still. Each
    row is a token of a word of its own.
    """
    size, counts, tables = state.size, state.counts.sum(axis=0), state.tables
    if size == 1 or size * (len(data.groups) + _DRAW * data.num_groups) > _WORK:
        return counts, tables
    natural = expectations(data.rows.family, state.hyper, state.statistics)[0]
    likelihoods = data.logits(natural, np.zeros_like(counts), lambda a: normalize(a)[0].T)
    rows = members(data.groups, data.num_groups, data.rows.weights).tocsr()
    tokens, seating = Tokens(rows, size), franchise.log_seating(rows.sum(axis=1))

    def sweeps(pulls: np.ndarray, shares: np.ndarray) -> Iterator[tuple]:
        while True:
            labels = tokens.labels(rng, likelihoods, shares)
            own = tokens.count(0, labels)
            filled = np.maximum(expected_tables(own, pulls), 1)
            concentration = franchise.group_concentration(filled.sum(), seating)[0]
            pulls = concentration * filled / filled.sum()
            shares = tokens.shares(rng, labels, pulls)
            yield concentration, own, filled

    _, counts, tables = _settled(sweeps(state.pulls, counts + state.pulls))
    return counts, tables
