# SPDX-License-Identifier: Apache-2.0
r"""
The pass over a corpus: zero-order collapsed updates, with a fold left out in place of a token.

A token of word :math:`w` in document :math:`d` has responsibilities

.. math:: r_k \propto (n_{dk} + \alpha \pi_k) \, \frac{n_{kw} + \eta}{n_k + V \eta},

where the expected counts :math:`n` are those of the other folds. That is a document's factor times
a word's, so the sums of :math:`r` are sparse-times-dense products, and :math:`r` is never formed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.topics import Franchise, cell_sums, optimism
from numpyro_nonparam.engine.topics.corpus import (
    FOLDS,
    Bags,
    Chunk,
    Place,
    blocks,
    deal,
    share,
    stream,
)
from numpyro_nonparam.families.words import Words
from numpyro_nonparam.ops.distributed import total
from numpyro_nonparam.ops.memory import refuse_large


class State(NamedTuple):
    """A fit, as a tree of arrays. A pass overwrites the first two."""

    words: np.ndarray
    """Each fold's expected counts, of shape ``(folds, words, topics)``."""
    documents: np.ndarray
    """The same, of shape ``(folds, documents, topics)``. No other array is local to a process."""
    sizes: np.ndarray
    """The sums of either, of shape ``(folds, topics)``."""
    tables: np.ndarray
    """Each topic's expected number of tables, earlier ones included."""
    concentration: float
    """That of the documents."""
    smoothing: float
    score: float = -np.inf
    """The estimate of the log evidence that the last pass made."""

    @property
    def size(self) -> int:
        return len(self.tables)

    @property
    def pulls(self) -> np.ndarray:
        return self.concentration * self.tables / self.tables.sum()

    def copy(self) -> "State":
        return self._replace(words=self.words.copy(), documents=self.documents.copy())


class Earlier(NamedTuple):
    """What other documents gave the leading topics. It stays as it is."""

    words: np.ndarray
    """Of shape ``(words, topics)``."""
    tables: np.ndarray
    concentration: float
    smoothing: float


class Factors(NamedTuple):
    """The two factors of one fold's responsibilities."""

    words: np.ndarray
    r""":math:`n_{kw} + \eta`, of shape ``(words, topics)``."""
    documents: np.ndarray
    r""":math:`(n_{dk} + \alpha \pi_k) / (n_k + V \eta)`, of shape ``(documents, topics)``."""
    totals: np.ndarray
    r""":math:`n_k + V \eta`."""


class Corpus:
    """
    This process's documents in folds, their prior, and passes over them. All that crosses documents
    is a sum, and goes through :func:`.total`.
    """

    def __init__(
        self,
        counts: scipy.sparse.csr_array,
        family: Words,
        franchise: Franchise,
        seed: int,
        earlier: Earlier | None = None,
    ) -> None:
        self.family, self.franchise, self.place = family, franchise, Place.of(counts)
        self.num_documents, self.num_words = counts.shape
        self.whole = Bags(counts)
        self.folds = [Bags(own) for own in deal(counts, stream(seed, self.place.lots), FOLDS)]
        self.frequencies, self.log_seating, occupied = total(
            (
                counts.sum(axis=0, dtype=float),
                franchise.log_seating(self.whole.lengths),
                np.count_nonzero(self.whole.lengths),
            )
        )
        self.tokens, group = float(self.frequencies.sum()), franchise.group.values
        if not self.tokens:
            raise ValueError("The documents hold no words, so there is nothing to fit.")
        self.earlier = earlier or Earlier(
            np.zeros((self.num_words, 0), np.float32),
            np.zeros(0),
            float(np.clip(self.tokens / occupied / 10, group.min(), group.max())),
            float(family.smoothing(family.initial_hyper())),
        )
        self.kept, self._earlier_sizes = len(self.earlier.tables), self.earlier.words.sum(axis=0)

    @property
    def identity(self) -> np.ndarray:
        """A few numbers that tell this corpus from another, however it is divided."""
        places = self.place.documents + np.arange(self.num_documents)
        by_document = total(self.whole.lengths @ np.cos(places))
        by_word = self.frequencies @ np.cos(np.arange(self.num_words))
        return np.array([self.tokens, by_document, by_word, self.earlier.smoothing])

    def group_concentration(self, state: State) -> np.ndarray:
        """As :meth:`.Prior.peak` gives it, from these documents alone."""
        tables = state.tables.sum() - self.earlier.tables.sum()
        return self.franchise.group_concentration(tables, self.log_seating)

    def random_state(self, rng: np.random.Generator, size: int) -> State:
        """The earlier topics and ``size`` more, which share out each document at random."""
        shape = self.num_documents, self.kept + size
        advice = "Fit some of the documents and add the rest with `StickVI.update`."
        cells = FOLDS, self.num_documents + self.num_words, shape[1]
        refuse_large("The topics' expected counts", cells, 4, advice)
        shares = (
            stream(int(rng.integers(2**63)), self.place.documents * shape[1]).random(shape) ** 8
        )
        shares = (shares / shares.sum(axis=1, keepdims=True)).astype(np.float32)
        words = np.empty((FOLDS, self.num_words, shape[1]), np.float32)
        for fold, out in zip(self.folds, words, strict=True):
            counts = [chunk.counts.ravel() for chunk in fold.chunks]
            fold.collect(
                np.concatenate([np.zeros(0, np.float32), *counts]), shares, np.ones_like(out), out
            )
        words = total(words)
        return State(
            words,
            np.stack([shares * np.float32(fold.lengths[:, None]) for fold in self.folds]),
            words.sum(axis=1, dtype=float),
            np.ones(shape[1]),
            self.earlier.concentration,
            self.earlier.smoothing,
        )

    def sharpened(self, state: State) -> State:
        """Fused topics look flat and make documents look alike. Their priors would keep them so."""
        return state._replace(
            concentration=min(state.concentration, self.earlier.concentration),
            smoothing=min(state.smoothing, 1) if self.family.is_learned else state.smoothing,
        )

    def topic_words(self, state: State) -> np.ndarray:
        """The expected counts of all the folds and the earlier documents: ``(words, topics)``."""
        counts = state.words.sum(axis=0)
        counts[:, : self.kept] += self.earlier.words
        return counts

    def word_folds(self, state: State, rows: slice) -> np.ndarray:
        """Some words' counts in each fold, with the earlier documents' shared out evenly."""
        if not self.kept:
            return state.words[:, rows]
        spare = (0, 0), (0, state.size - self.kept)
        return state.words[:, rows] + np.pad(self.earlier.words[rows] / FOLDS, spare)

    def topic_sizes(self, state: State) -> np.ndarray:
        sizes = state.sizes.sum(axis=0)
        sizes[: self.kept] += self._earlier_sizes
        return sizes

    def factors(self, state: State, fold: int | None, out: Factors | None = None) -> Factors:
        """The factors from the other folds, or from all of them."""
        others = [other for other in range(FOLDS) if other != fold]
        totals = self.topic_sizes(state) - (0 if fold is None else state.sizes[fold])
        totals = np.maximum(totals, 0) + self.num_words * state.smoothing
        words, documents = out[:2] if out else map(np.empty_like, (a[0] for a in state[:2]))
        pulls, scales = state.pulls.astype(np.float32), (1 / totals).astype(np.float32)

        def add(item: tuple[bool, slice]) -> None:
            is_words, rows = item
            counts, result = (state.words, words) if is_words else (state.documents, documents)
            prior = np.float32(state.smoothing) if is_words else pulls
            part = np.add(counts[others[0], rows], prior, out=result[rows])
            for other in others[1:]:
                part += counts[other, rows]
            if is_words:
                part[:, : self.kept] += self.earlier.words[rows]
            else:
                part *= scales

        items = [(True, rows) for rows in blocks(len(words))]
        items += [(False, rows) for rows in blocks(len(documents))]
        share(add, items, words.size + documents.size)
        return Factors(words, documents, totals)

    def sweep(self, state: State, learn: bool = True) -> State:
        """Update each fold in turn, then the weights and, if ``learn``, the hyperparameters."""
        state, factors, held_out = state._replace(sizes=state.sizes.copy()), None, 0.0
        for index, fold in enumerate(self.folds):
            factors = self.factors(state, index, factors)
            ratios, score = local_step(fold, factors, state.documents[index])
            fold.collect(ratios, factors.documents, factors.words, state.words[index])
            score -= fold.lengths @ np.log(self.whole.lengths - fold.lengths + state.concentration)
            sizes = state.documents[index].sum(axis=0, dtype=float)
            state.words[index], state.sizes[index], score = total(
                (state.words[index], sizes, score)
            )
            held_out += score
        return self._global_step(state, held_out, learn)

    def _global_step(self, state: State, held_out: float, learn: bool) -> State:
        smoothing, sizes = state.smoothing, state.sizes.sum(axis=0)
        repeats, excess = by_block(
            lambda rows: cell_sums(self.word_folds(state, rows), smoothing), state.words
        ).sum(axis=1)
        local = by_block(
            lambda rows: cell_sums(state.documents[:, rows], state.pulls), state.documents
        )
        (joined, overfit), whole = total(
            (local, optimism(self.whole.lengths, state.concentration).sum())
        )
        own, sizes = np.maximum(sizes - joined, 1e-3), self.topic_sizes(state)
        excess += overfit.sum() - whole - optimism(sizes, self.num_words * smoothing).sum()
        tables = own + np.pad(self.earlier.tables, (0, state.size - self.kept))
        score = held_out - excess + self.franchise.log_occam(tables)
        state = state._replace(tables=tables, score=float(score))
        if not learn:
            return state
        return state._replace(
            concentration=self.group_concentration(state)[0],
            smoothing=self.family.next_smoothing(smoothing, sizes.sum() - repeats, sizes),
        )


def by_block(function: Callable[[slice], np.ndarray], counts: np.ndarray) -> np.ndarray:
    """The sum of ``function`` over blocks of the rows of ``(folds, rows, topics)``."""
    return np.sum(share(function, blocks(counts.shape[1]), counts.size), axis=0)


def normalizers(rows: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Each entry's sum over topics, from ``(documents, length, K)`` and ``(documents, K)``."""
    return (rows @ documents[:, :, None])[..., 0]


def local_step(bags: Bags, factors: Factors, out: np.ndarray) -> tuple[np.ndarray, float]:
    """
    Write the documents' expected counts to ``out``. Returns each entry's count over its normaliser,
    and the sum over tokens of the log normalisers.
    """
    ratios = np.empty(bags.size, np.float32)

    def update(chunk: Chunk) -> float:
        rows, own = factors.words.take(chunk.words, 0), factors.documents.take(chunk.documents, 0)
        totals = normalizers(rows, own)
        ratio = np.divide(chunk.counts, totals, out=ratios[chunk.span].reshape(totals.shape))
        out[chunk.documents] = (ratio[:, None] @ rows)[:, 0] * own
        return float(np.vdot(chunk.counts, np.log(totals)))

    return ratios, sum(bags.each(update, out.shape[1]))
