# SPDX-License-Identifier: Apache-2.0
"""A collapsed Gibbs sampler of tokens' labels that moves a sixteenth of them at once."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse

from numpyro_nonparam.engine.topics.corpus import share, tokens_of
from numpyro_nonparam.ops.arrays import Array, digamma

# Two tokens that move at once miss each other's move. With this many turns, few pairs do.
_TURNS = 16
# The chances that are held at once, so that they stay in the cache.
_CELLS = 2**18
# Among more topics than this, a token draws a run of topics and then one of those.
_ONE_RUN = 32


class Cells(NamedTuple):
    """The counts that are not zero, in a table with a column for each topic."""

    rows: np.ndarray
    topics: np.ndarray
    counts: np.ndarray

    def tables(self, pulls: Array) -> np.ndarray:
        """The expected number of tables that each cell's tokens fill, over its pull."""
        return digamma(pulls + self.counts) - digamma(pulls)

    def add_to(self, table: np.ndarray) -> np.ndarray:
        table[self.rows, self.topics] += self.counts
        return table


class Tokens:
    """
    Some documents' tokens, with a label each.

    :param words: with ``documents``, the factors from which the first labels are drawn.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        counts: scipy.sparse.csr_array,
        words: np.ndarray,
        documents: np.ndarray,
    ) -> None:
        self.rng, self.shape, self.size = rng, counts.shape, words.shape[1]
        runs = 1 if self.size <= _ONE_RUN else math.ceil(math.sqrt(self.size / 3))
        self.run = math.ceil(self.size / runs)
        self.width = math.ceil(self.size / self.run) * self.run
        # Each turn's tokens lie together, and no two of them were neighbours in a document.
        self.documents, self.words = (
            np.concatenate([own[turn::_TURNS] for turn in range(_TURNS)], dtype=np.intp)
            for own in tokens_of(counts)
        )
        self.labels, tables = (
            np.zeros_like(self.words),
            (self._table(words), self._table(documents)),
        )
        self.labels = self._draw(0, len(self.words), *tables, np.ones(self.width), (0, 0))

    def cells(self, rows: np.ndarray) -> Cells:
        """The counts by ``documents``, or by ``words``."""
        cells = rows * self.size + self.labels
        if max(self.shape) * self.size > 2 * len(cells):
            places, counts = np.unique(cells, return_counts=True)
        else:  # a small table is quicker to fill than its tokens are to sort
            counts = (table := np.bincount(cells))[places := np.flatnonzero(table > 0)]
        return Cells(*np.divmod(places, self.size), counts)

    def sweep(self, words: np.ndarray, documents: np.ndarray, is_held: bool = False) -> None:
        """
        Draw each label in proportion to ``documents[d] * words[w] / words.sum(axis=0)``, where both
        are counts plus their priors, less the token itself. The tables may be overwritten.

        :param is_held: whether ``words`` are likelihoods instead, which no label changes.
        """
        words, documents, totals = self._table(words), self._table(documents), np.ones(self.width)
        if not is_held:
            totals[: self.size] = (np.ones(len(words), np.float32) @ words)[: self.size]
        stop = 0
        for turn in range(_TURNS):
            start, stop = stop, stop + len(range(turn, len(self.labels), _TURNS))
            new = self._draw(start, stop, words, documents, 1 / totals, (1 - is_held, 1))
            moved = np.flatnonzero(new != self.labels[start:stop])
            own, new = start + moved, new[moved]
            old, self.labels[own] = self.labels[own], new
            _move(documents, self.documents[own], old, new)
            if not is_held:
                _move(words, self.words[own], old, new)
                totals += np.bincount(new, None, self.width) - np.bincount(old, None, self.width)

    def _table(self, values: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(values, np.float32)
        return np.pad(values, ((0, 0), (0, spare))) if (spare := self.width - self.size) else values

    def _draw(
        self,
        first: int,
        last: int,
        words: np.ndarray,
        documents: np.ndarray,
        scales: np.ndarray,
        selves: tuple[int, int],
    ) -> np.ndarray:
        """:param selves: what a token itself adds to each of the two tables."""
        run, runs, scales = self.run, self.width // self.run, (scales / scales.min()).astype("f4")
        # Products with triangles of ones are several times faster than `cumsum`.
        within, across = (np.tri(size, dtype=np.float32) for size in (run, runs))
        choices, step = 1 - self.rng.random(last - first, np.float32), _CELLS // self.width

        def draw(start: int) -> np.ndarray:
            own = slice(start, min(start + step, last))
            chances, shares = words.take(self.words[own], 0), documents.take(self.documents[own], 0)
            rows = np.arange(len(chances))
            cells = rows * self.width + self.labels[own]
            word, document = chances.take(cells) - selves[0], shares.take(cells) - selves[1]
            chances *= shares
            chances.put(cells, np.maximum(word, 0) * np.maximum(document, 0) + 1e-30)
            choice = choices[start - first :][:step]
            if runs == 1:
                running = within * scales @ chances.T
                return _first_above(running, choice * running[-1])
            sums = chances.reshape(-1, runs, run).swapaxes(0, 1) @ scales.reshape(runs, run, 1)
            running = across @ sums[..., 0]
            chosen = _first_above(running, levels := choice * running[-1])
            levels -= running[chosen - 1, rows] * (chosen > 0)
            chances = chances.reshape(-1, run).take(rows * runs + chosen, 0)
            chances *= scales.reshape(-1, run).take(chosen, 0)
            return chosen * run + _first_above(within @ chances.T, levels)

        parts = share(draw, list(range(first, last, step)), (last - first) * self.width)
        return np.minimum(np.concatenate([np.zeros(0, np.intp), *parts]), self.size - 1)


def _first_above(running: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return (running[:-1] < levels).sum(axis=0, dtype=np.int8).astype(np.intp)


def _move(table: np.ndarray, rows: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    starts, cells = rows * table.shape[1], table.reshape(-1)
    np.add.at(cells, starts + new, np.float32(1))
    np.subtract.at(cells, starts + old, np.float32(1))
