# SPDX-License-Identifier: Apache-2.0
"""Sparse counts, laid out so that work on them is batched products."""

import os
from collections import ChainMap
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from numpyro_nonparam.engine.threads import spread
from numpyro_nonparam.ops import distributed

T = TypeVar("T")

FOLDS = 4
# The entries in a chunk, and the rows in a block. With a few hundred topics they stay in the cache,
# and each NumPy call is long enough for threads seldom to wait for Python.
_ENTRIES, _ROWS = 2048, 1024
# A word's copies in one document are dealt to the folds in at most this many lots.
_MOST_LOTS = 256
# Work on fewer cells than this is over before another thread has woken.
_THREADED_CELLS = 2_000_000


def share(function: Callable[[T], object], items: list[T], cells: int) -> list:
    """``function`` of each item, in order, on every core if there are enough cells to work on."""
    cores = min(len(items), cells // (_THREADED_CELLS // 2))
    if cores < 2 or (cores := min(cores, os.cpu_count() or 1)) < 2:
        return [function(item) for item in items]
    # One task for each core, drawing from one queue, since a task for each item would cost more.
    queue = iter(list(enumerate(items)))
    hands = spread(lambda _: {place: function(item) for place, item in queue}, range(cores))
    results = ChainMap(*hands)
    return [results[place] for place in range(len(items))]


def blocks(rows: int) -> list[slice]:
    return [slice(start, start + _ROWS) for start in range(0, rows, _ROWS)]


def tokens_of(counts: scipy.sparse.csr_array) -> list[np.ndarray]:
    """Each token's document, and its word."""
    entries = counts.tocoo()
    return [own.astype(np.int32).repeat(entries.data.astype(int)) for own in entries.coords]


class Chunk(NamedTuple):
    """Documents of about one length, padded with counts of zero."""

    documents: np.ndarray
    words: np.ndarray
    """Of shape ``(documents, length)``, as are the counts."""
    counts: np.ndarray
    span: slice
    """Where its entries lie among those of all the chunks."""


class Bags:
    """A documents-by-words matrix, in chunks."""

    def __init__(self, counts: scipy.sparse.csr_array) -> None:
        self.shape, self.lengths = counts.shape, counts.sum(axis=1, dtype=float)
        self.chunks: list[Chunk] = []
        entries = np.diff(counts.indptr)
        order = np.argsort(-entries, kind="stable")[: np.count_nonzero(entries)]
        first = self.size = 0
        while first < len(order):
            steps = np.arange(entries[order[first]])
            documents = order[first : (first := first + max(_ENTRIES // len(steps), 1))]
            is_real = steps < entries[documents, None]
            places = (counts.indptr[documents, None] + steps) * is_real
            values = (counts.data[places] * is_real).astype(np.float32)
            span = slice(self.size, self.size + values.size)
            self.chunks.append(Chunk(documents, counts.indices[places], values, span))
            self.size = span.stop

    @cached_property
    def _by_word(self) -> list[tuple[scipy.sparse.csr_array, np.ndarray]]:
        """For each block of words, a words-by-documents matrix and the places of its entries."""
        words, documents, real = (np.zeros(self.size, np.int32) for _ in range(3))
        for chunk in self.chunks:
            words[chunk.span], real[chunk.span] = chunk.words.ravel(), chunk.counts.ravel() > 0
            documents[chunk.span] = chunk.documents.repeat(chunk.words.shape[1])
        places = np.flatnonzero(real)
        matrix = scipy.sparse.csr_array(
            (places, (words[places], documents[places])), self.shape[::-1]
        )
        parts = [matrix[block] for block in blocks(self.shape[1])]
        return [(part.astype(np.float32), part.data) for part in parts]

    def collect(
        self, entries: np.ndarray, by_document: np.ndarray, factor: np.ndarray, out: np.ndarray
    ) -> None:
        """
        Set ``out`` to ``factor * (matrix.T @ by_document)``, where the matrix holds ``entries`` in
        the order of the chunks.
        """

        def multiply(item: tuple) -> None:
            block, (matrix, places) = item
            matrix.data = entries.take(places)
            np.multiply(matrix @ by_document, factor[block], out=out[block])

        items = list(zip(blocks(self.shape[1]), self._by_word, strict=True))
        share(multiply, items, self.size * out.shape[1])

    def each(self, function: Callable[[Chunk], T], topics: int) -> list[T]:
        return share(function, self.chunks, self.size * topics)


class Place(NamedTuple):
    """
    What comes before some documents in their corpus. Their random numbers are read from there on,
    so that the fit does not depend on how the corpus is divided.
    """

    documents: int = 0
    lots: int = 0

    @classmethod
    def of(cls, counts: scipy.sparse.csr_array) -> "Place":
        """The place of this process's documents."""
        sizes = counts.shape[0], int(np.minimum(counts.data, _MOST_LOTS).sum())
        return cls(*(distributed.Share.of(size).start for size in sizes))


def stream(seed: int, skip: int) -> np.random.Generator:
    """A generator that has already given ``skip`` uniform numbers."""
    return np.random.Generator(np.random.PCG64(seed).advance(int(skip)))


def deal(
    counts: scipy.sparse.csr_array, rng: np.random.Generator, size: int
) -> list[scipy.sparse.csr_array]:
    """Send each token to a random one of ``size`` folds."""
    lots = np.minimum(counts.data, _MOST_LOTS).astype(np.intp)
    cells = np.repeat(np.arange(len(lots)) * size, lots)
    cells += (rng.random(len(cells)) * size).astype(np.intp)
    dealt = np.bincount(cells, minlength=size * len(lots)).reshape(-1, size)
    folds = []
    for own in dealt.T:
        fold = counts.copy()
        fold.data = own * counts.data / np.maximum(lots, 1)
        fold.eliminate_zeros()
        folds.append(fold)
    return folds
