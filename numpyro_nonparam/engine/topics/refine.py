# SPDX-License-Identifier: Apache-2.0
r"""
Stochastic EM on the topics that a search found.

Under a pull :math:`a < 1` a count's posterior is skewed: mostly zero, and now and then large. The
passes put it at its mode on a log scale, about :math:`\sqrt a` posterior widths from zero, where
its mean is about :math:`a` widths. So absent topics and words seem present, which inflates both
:math:`\alpha` and :math:`\eta`. Labels drawn by a Gibbs sampler have no such bias.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.topics import Franchise
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.mixtures.steps import add_up
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.engine.topics.faint import count_missed, part
from numpyro_nonparam.engine.topics.groups import GroupedRows, GroupState, members
from numpyro_nonparam.engine.topics.passes import Corpus, State
from numpyro_nonparam.engine.topics.tokens import Cells, Tokens
from numpyro_nonparam.ops.arrays import digamma, normalize
from numpyro_nonparam.ops.distributed import Share, gather_rows

# Work is counted in tokens times topics, with this many topics more for a token's own cost. A
# sample is cut to the first amount a sweep if it can be. The first three windows may cost the
# second, and later ones must end within half of it.
_OVERHEAD, _SWEEP_WORK, _WORK = 30, 8e6, 1.2e9
# A sample keeps at least this many documents, and tokens, for each topic.
_LEAST_DOCUMENTS, _LEAST_TOKENS = 10, 2000
# Sweeps are averaged in windows that double, until the hyperparameters' logs drift by under this.
_SHORTEST, _WINDOW, _LONGEST, _DRIFT = 3, 16, 128, 0.05
# EM creeps where the labels are unsure, so each step repeats this much of the last.
_MOMENTUM = 0.6
# Fused topics look flat, so under this smoothing there are none.
_FLAT = 0.1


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


def _settled(tokens: Tokens, sweeps: Iterator[tuple], extra: float = 0) -> tuple[list, list, int]:
    """
    The means over the last window of what each sweep gives, and that window's length.

    :param sweeps: yields some arrays, of which the first is watched; and the :class:`Cells` by
        document, and perhaps by word.
    :param extra: any further work for each token.
    """
    affordable = _WORK / (len(tokens.labels) * (tokens.size + _OVERHEAD + extra))
    length, done, before = int(np.clip(affordable / 4, _SHORTEST, _WINDOW / 2)), 0, np.inf
    most = max(min(affordable / 2, 2 * _LONGEST), 4 * length)
    while True:
        sums: list[np.ndarray] = []
        counts: list[np.ndarray] = []
        for own, cells in itertools.islice(sweeps, length):
            shapes = ((rows, tokens.size) for rows in tokens.shape[: len(cells)])
            counts = counts or [np.zeros(shape, np.float32) for shape in shapes]
            sums = add_up([sums, own] if sums else [own])
            for found, table in zip(cells, counts, strict=True):
                found.add_to(table)
        means, done = [own / length for own in sums], done + length
        is_still = length >= _WINDOW and np.abs(means[0] - before).max() < _DRIFT
        if is_still or 2 * done > most:
            return means, [table / length for table in counts], length
        before, length = means[0], done


def _tables(cells: Cells, pulls: np.ndarray) -> np.ndarray:
    """Each topic's expected number of tables."""
    return pulls * np.bincount(cells.topics, cells.tables(pulls[cells.topics]), len(pulls))


def _wanted(size: int) -> float:
    """The tokens in a sample."""
    return max(_SWEEP_WORK / (size + _OVERHEAD), _LEAST_TOKENS * size)


def _spacing(tokens: float, documents: int, size: int) -> int:
    """That of the documents in a sample."""
    return int(max(min(tokens / _wanted(size), documents / (_LEAST_DOCUMENTS * size)), 1))


def _sample(
    rng: np.random.Generator, corpus: Corpus, counts: scipy.sparse.csr_array, size: int
) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """This process's part of some evenly spaced documents, and the counts of all of those."""
    used = np.flatnonzero(corpus.whole.lengths)
    places, wanted = Share.of(len(used)), _wanted(size)
    step = _spacing(corpus.tokens, places.total, size)
    chosen = used[-places.start % step :: step]
    sample = gather_rows(counts[chosen])
    lengths = sample.sum(axis=1)
    if lengths.sum() > 2 * wanted:  # thinning long documents changes neither hyperparameter
        kept = np.minimum(2 * wanted / len(lengths) / lengths, 1).repeat(np.diff(sample.indptr))
        sample.data = 1.0 * rng.binomial(sample.data.astype(np.int64), kept)
    return chosen, sample


def _labelled(
    rng: np.random.Generator, corpus: Corpus, counts: scipy.sparse.csr_array, state: State
) -> tuple[np.ndarray, Tokens]:
    """As :func:`_sample`, with labels drawn from the passes' estimates."""
    chosen, sample = _sample(rng, corpus, counts, state.size)
    factors = corpus.factors(state, None)
    return chosen, Tokens(rng, sample, factors.words, gather_rows(factors.documents[chosen]))


def _estimates(corpus: Corpus, state: State, chosen: np.ndarray, tokens: Tokens) -> Estimates:
    r"""
    Sample the labels, with an EM step on the weights, :math:`\alpha` and :math:`\eta` after each
    sweep. A sample of the corpus, or a short run, gives only :math:`\alpha` and :math:`\eta`.
    """
    size, family, franchise, earlier = state.size, corpus.family, corpus.franchise, corpus.earlier
    seating = franchise.log_seating(np.bincount(tokens.documents))
    before = np.pad(earlier.words, ((0, 0), (0, size - corpus.kept)))
    seated, sizes = np.pad(earlier.tables, (0, size - corpus.kept)), before.sum(axis=0, dtype=float)
    # Earlier documents left only expected counts, so their smoothing stands for their tables.
    prior = corpus.num_words * earlier.smoothing
    filled = prior * (digamma(prior + sizes) - digamma(prior)).sum()

    def sweeps() -> Iterator[tuple]:
        hyper, velocity, pulls = np.log([state.concentration, state.smoothing]), 0, state.pulls
        while True:
            documents, words = tokens.cells(tokens.documents), tokens.cells(tokens.words)
            own, smoothing = _tables(documents, pulls), float(np.exp(hyper[1]))
            held = before[words.rows, words.topics] + smoothing if corpus.kept else smoothing
            steps = (
                franchise.group_concentration(own.sum(), seating)[0],
                family.next_smoothing(
                    smoothing,
                    filled + smoothing * words.tables(held).sum(),
                    sizes + np.bincount(tokens.labels, None, size),
                ),
            )
            velocity = np.log(steps) - hyper + _MOMENTUM * velocity
            hyper, tables = hyper + velocity, np.maximum(own + seated, 1)
            yield (hyper, own), (documents, words)
            pulls = np.exp(hyper[0]) * tables / tables.sum()
            tokens.sweep(
                words.add_to(before + np.float32(np.exp(hyper[1]))),
                documents.add_to(np.tile(np.float32(pulls), (tokens.shape[0], 1))),
            )

    (hyper, own), (documents, words), length = _settled(tokens, sweeps())
    found = Estimates.of(corpus, state)._replace(
        group_concentration=franchise.group_concentration(own.sum(), seating),
        smoothing=float(np.exp(hyper[1])) if family.is_learned else state.smoothing,
    )
    if len(tokens.labels) < corpus.tokens or length < _WINDOW:
        return found
    first = Share.of(len(chosen)).start
    found.documents[chosen] = documents[first : first + len(chosen)]
    # The passes' counts are biased and the sampler's noisy, so the first count as one more window.
    words = (_WINDOW * found.words + length * (before + words)) / (_WINDOW + length)
    return found._replace(words=words, tables=np.maximum(own + seated, 1))


@serial_blas()
def refine(
    rng: np.random.Generator, corpus: Corpus, counts: scipy.sparse.csr_array, state: State, cap: int
) -> tuple[Estimates, bool]:
    """The estimates, with any faint topics that the search missed, and whether ``cap`` binds."""
    chosen, tokens = _labelled(rng, corpus, counts, state)
    size = state.size + (count_missed(rng, tokens) if state.smoothing > _FLAT else 0)
    if min(size, cap) > state.size:
        state = part(rng, corpus, state, min(size, cap))
        chosen, tokens = _labelled(rng, corpus, counts, state)
    return _estimates(corpus, state, chosen, tokens), size > cap


@serial_blas()
def refine_groups(
    rng: np.random.Generator, data: GroupedRows, franchise: Franchise, state: GroupState
) -> tuple[GroupState, np.ndarray]:
    r"""
    Likewise for rows in groups, each of which is a token of a word of its own. Returns the state,
    and :math:`\alpha` as :meth:`.Prior.peak` gives it.
    """
    size, step = state.size, _spacing(len(data.groups), data.num_groups, state.size)
    counts, chosen = state.counts.sum(axis=0)[::step], np.flatnonzero(data.groups % step == 0)
    data = GroupedRows(data.rows.take(chosen), data.groups[chosen] // step, len(counts))
    rows = members(data.groups, data.num_groups, data.rows.weights).tocsr()
    seating, certain = franchise.log_seating(rows.sum(axis=1)), np.where(np.eye(size), 0, -np.inf)

    def likelihoods(statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        natural = expectations(data.rows.family, state.hyper, statistics)[0]
        return natural, data.logits(natural, 0 * counts, lambda a: np.float32(normalize(a)[0].T))

    def sweeps(pulls: np.ndarray, natural: np.ndarray, chances: np.ndarray) -> Iterator[tuple]:
        labelled = GroupedRows(data.rows, np.zeros(len(chosen), np.intp), size)
        while True:
            cells, labelled.groups[tokens.words] = tokens.cells(tokens.documents), tokens.labels
            tables = np.maximum(_tables(cells, pulls), 1)
            concentration = franchise.group_concentration(tables.sum(), seating)[0]
            statistics = labelled.sweep(natural, certain)[0]
            yield (np.log(concentration), tables, statistics), (cells,)
            pulls, (natural, chances) = (
                concentration * tables / tables.sum(),
                likelihoods(statistics),
            )
            tokens.sweep(chances, cells.add_to(np.tile(pulls, (len(counts), 1))), is_held=True)

    first = likelihoods(state.statistics)
    tokens = Tokens(rng, rows, first[1], counts + state.pulls)
    passes = 2 * state.statistics.shape[1] + state.statistics.size / 16
    (_, tables, statistics), (counts,), length = _settled(
        tokens, sweeps(state.pulls, *first), passes
    )
    if step == 1 and length >= _WINDOW:
        state = state._replace(statistics=statistics, counts=counts[None], tables=tables)
    return state, franchise.group_concentration(tables.sum(), seating)
