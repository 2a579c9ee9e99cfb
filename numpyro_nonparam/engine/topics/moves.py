# SPDX-License-Identifier: Apache-2.0
"""Merging, deleting and splitting topics. One walk over the corpus prices all moves of a kind."""

import math
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.topics import cell_sums, optimism
from numpyro_nonparam.engine.topics.corpus import FOLDS, Bags, Chunk, blocks, share
from numpyro_nonparam.engine.topics.passes import (
    Corpus,
    Factors,
    State,
    by_block,
    local_step,
    normalizers,
)
from numpyro_nonparam.ops.distributed import total

FEW = 48
"""Up to this many topics, passes are cheap enough for the search to be thorough."""

# With more, moves are priced on only enough folds to hold this many tokens for each topic.
_PRICED_TOKENS = 900
# Pricing a move costs about as much as two topics do in a pass, so only the likeliest are priced.
_FEW_MERGES, _NEAREST_MERGES, _MOST_DELETIONS = 32, 12, 24
_HEIR_STEPS, _MOST_HEIRS = 20, 6
_POWER_STEPS = 4
# A split discounts words with fewer tokens than about this, or it would only cut off one document.
_RARE = 3.0


class Removal(NamedTuple):
    """Hand the tokens of ``topic`` to ``heirs``, which has a share for each topic."""

    topic: int
    heirs: np.ndarray
    is_merge: bool
    gain: float


class Removals:
    """
    Proposes moves that leave one topic fewer. A merge pools two topics. A deletion replaces a topic
    by the mixture of the others that is nearest to it.
    """

    def __init__(self, corpus: Corpus, state: State) -> None:
        self.corpus, self.state, self.sizes = corpus, state, corpus.topic_sizes(state) + 1e-9
        words, sizes = corpus.topic_words(state), self.sizes
        roots = np.sqrt(words), np.sqrt(state.documents.sum(axis=0))
        overlaps = np.stack([roots[0].T @ roots[0], total(roots[1].T @ roots[1])])
        # Copies of a topic share their words, and pieces of one share their documents.
        apart = 1 - overlaps / np.sqrt(np.outer(sizes, sizes))
        entropies = sizes * np.log1p(sizes[:, None] / sizes)
        losses = (entropies + entropies.T) * apart.sum(axis=0)
        topics = np.arange(corpus.kept, state.size)
        apart[:, topics, topics] = np.inf
        pairs = np.unique(np.hstack([_neighbours(own, topics) for own in apart]), axis=1)
        likeliest = np.argsort(losses[*pairs], kind="stable")[: _FEW_MERGES + state.size // 2]
        # Those are all small, but the pieces of a large topic are the most alike.
        nearest = np.argsort(apart.sum(axis=0)[*pairs], kind="stable")[:_NEAREST_MERGES]
        pairs = pairs[:, np.union1d(likeliest, nearest)]
        is_swapped = (pairs[0] >= corpus.kept) & (sizes[pairs[0]] < sizes[pairs[1]])
        self.first, self.second = np.where(is_swapped, pairs[::-1], pairs)
        distinct = sizes[topics] * apart[0, topics].min(axis=1)
        self.deleted = topics[np.argsort(distinct, kind="stable")[:_MOST_DELETIONS]]
        self.heirs = np.stack([self._heirs(words, topic) for topic in self.deleted])

    def _heirs(self, words: np.ndarray, topic: int) -> np.ndarray:
        smoothing, counts = self.state.smoothing, words[:, topic]
        typical = np.flatnonzero(counts >= min(0.5, counts.max()))
        totals = (self.sizes + self.corpus.num_words * smoothing).astype(np.float32)
        chances = (words[typical] + np.float32(smoothing)) / totals
        shares, counts = np.float32(1) * (np.arange(len(totals)) != topic), counts[typical] + 1e-9
        for _ in range(_HEIR_STEPS):
            shares = shares * (counts / (chances @ shares) @ chances)
            shares *= shares > 1e-9 * shares.max()
        shares[np.argsort(shares)[:-_MOST_HEIRS]] = 0
        return shares / shares.sum()

    def compatible(self) -> list[Removal]:
        """The best moves, best first, that hardly change each other's gains."""
        is_gone, inflows, chosen = np.zeros(self.state.size, bool), np.zeros(self.state.size), []
        for move in sorted(self.priced(), key=lambda move: -move.gain):
            heirs = move.heirs > 0.15
            inflow = heirs * move.heirs * self.sizes[move.topic]
            # A topic may inherit from several others only if they are small beside it.
            is_crowded = heirs & (inflows > 0) & (inflows + inflow > self.sizes / 3)
            is_free = not (is_gone[move.topic] or inflows[move.topic] or is_crowded.any())
            if is_free and move.heirs @ is_gone < 0.15:
                is_gone[move.topic], inflows = True, inflows + inflow
                inflows[move.heirs.argmax()] += 1e-9
                chosen.append(move)
        return chosen

    def priced(self) -> list[Removal]:
        """Each move, with what it would add to the score before any refitting."""
        corpus, state, first, second = self.corpus, self.state, self.first, self.second
        gains, factors = -self._document_costs(), None
        enough = max(_PRICED_TOKENS * state.size / corpus.tokens, state.size <= FEW)
        folds = corpus.folds[: math.ceil(FOLDS * enough)]
        for index, fold in enumerate(folds):
            factors = corpus.factors(state, index, factors)
            gains += self._held_out_gains(fold, factors) * FOLDS / len(folds)
        gains = total(gains) - self._word_costs()
        unit = np.eye(state.size, dtype=np.float32)
        moves = [(j, unit[k], True) for k, j in zip(first, second, strict=True)]
        moves += [(k, heirs, False) for k, heirs in zip(self.deleted, self.heirs, strict=True)]
        return [Removal(*move, gain) for move, gain in zip(moves, gains, strict=True)]

    def _held_out_gains(self, bags: Bags, factors: Factors) -> np.ndarray:
        first, second, deleted = self.first, self.second, self.deleted
        smoothing, totals = np.float32(self.state.smoothing), factors.totals.astype(np.float32)
        joint = totals[first] + totals[second] - self.corpus.num_words * smoothing
        stand_ins = factors.words @ (self.heirs * totals[deleted, None] / totals).T
        stand_ins -= factors.words[:, deleted]
        left, right = factors.words.take(first, 1), factors.words.take(second, 1)

        def gains(chunk: Chunk) -> np.ndarray:
            own = factors.documents.take(chunk.documents, 0)
            scales = 1 / normalizers(factors.words.take(chunk.words, 0), own)[..., None]
            one, other = own[:, None, first], own[:, None, second]
            pooled = (one * totals[first] + other * totals[second]) / joint
            merging, part = left.take(chunk.words, 0), right.take(chunk.words, 0)
            merging *= pooled - one
            part *= pooled - other
            merging += part
            merging -= smoothing * pooled
            results = []
            for change in merging, stand_ins.take(chunk.words, 0) * own[:, None, deleted]:
                change *= scales
                change += np.float32(1 + 1e-6)  # rounding must not take the whole chance
                logs = np.log(change, out=change).reshape(chunk.counts.size, -1)
                results.append(chunk.counts.ravel() @ logs - 1e-6 * chunk.counts.sum())
            return np.concatenate(results, dtype=float)

        return sum(bags.each(gains, len(first)), np.zeros(len(first) + len(deleted)))

    def _word_costs(self) -> np.ndarray:
        """The change in the optimism of the topics' words."""
        corpus, state, first, second = self.corpus, self.state, self.first, self.second

        def cells(rows: slice) -> np.ndarray:
            counts = corpus.word_folds(state, rows)
            tables = counts, counts.take(first, -1) + counts.take(second, -1)
            return np.concatenate([cell_sums(table, state.smoothing)[1] for table in tables])

        sizes = np.append(self.sizes, self.sizes[first] + self.sizes[second])
        costs = by_block(cells, state.words) - optimism(sizes, corpus.num_words * state.smoothing)
        return np.append(costs[state.size :] - costs[first] - costs[second], -costs[self.deleted])

    def _document_costs(self) -> np.ndarray:
        """The change in the optimism of the documents' proportions."""
        state, merges = self.state, np.arange(len(self.first))
        deletions, heirs = np.nonzero(self.heirs)
        # Each move has one or more heirs, which each gain a share of its topic.
        moves = np.append(merges, len(merges) + deletions)
        shares = np.append(np.ones(len(merges), np.float32), self.heirs[deletions, heirs])
        gone, heirs = np.append(self.second, self.deleted), np.append(self.first, heirs)

        def grown(counts: np.ndarray) -> np.ndarray:
            return counts.take(heirs, -1) + shares * counts.take(gone[moves], -1)

        def cells(rows: slice) -> np.ndarray:
            counts = state.documents[:, rows]
            own = cell_sums(counts, state.pulls)[1]
            after = cell_sums(grown(counts), grown(state.pulls))[1]
            return np.bincount(moves, after - own[heirs]) - own[gone]

        return by_block(cells, state.documents)


def _neighbours(apart: np.ndarray, topics: np.ndarray) -> np.ndarray:
    """Near pairs with one of ``topics``. None is in over two, or a vague one would be in all."""
    nearest = np.argsort(apart[topics], axis=1, kind="stable")[:, : min(8, len(apart) - 1)]
    pairs = np.unique(np.sort([topics.repeat(nearest.shape[1]), nearest.ravel()], axis=0), axis=1)
    uses, chosen = [0] * len(apart), []
    for one, other in pairs.T[np.argsort(apart[*pairs], kind="stable")].tolist():
        if max(uses[one], uses[other]) < 2:
            uses[one], uses[other] = uses[one] + 1, uses[other] + 1
            chosen.append((one, other))
    return np.array(chosen).T


def remove(state: State, moves: list[Removal]) -> State:
    """The state after compatible moves. The other topics keep their order."""
    kept = np.delete(np.arange(state.size), [move.topic for move in moves])
    pooling = np.eye(state.size, dtype=np.float32).take(kept, 1)
    heirs = np.stack([move.heirs for move in moves]) @ pooling
    inheriting = pooling.copy()
    for move, shares in zip(moves, heirs / heirs.sum(axis=1, keepdims=True), strict=True):
        # The next pass gives a deleted topic's words to whichever heirs suit them.
        inheriting[move.topic], pooling[move.topic] = shares, shares * move.is_merge
    return state._replace(
        words=_times(state.words, pooling, kept),
        documents=_times(state.documents, inheriting, kept),
        sizes=state.sizes @ pooling,
        tables=state.tables @ inheriting,
        score=-np.inf,
    )


def _times(counts: np.ndarray, matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """``counts @ matrix``, on every core. Its ``kept`` rows are the identity."""
    result = np.empty((*counts.shape[:2], len(kept)), np.float32)
    gone = np.setdiff1d(np.flatnonzero(matrix.any(axis=1)), kept)

    def multiply(rows: slice) -> None:
        for own, out in zip(counts[:, rows], result[:, rows], strict=True):
            np.matmul(own.take(gone, 1), matrix[gone], out=out)
            out += own.take(kept, 1)

    share(multiply, blocks(counts.shape[1]), result.size)
    return result


def split(rng: np.random.Generator, corpus: Corpus, state: State, most: int) -> State:
    """Cut the ``most`` least uniform topics in two. The newborn come last."""
    chosen, sides, portions = _cuts(rng, corpus, state, most)
    words = _divide(state.words, chosen, portions)
    documents = _divide(state.documents, chosen, sides)
    sizes = words.sum(axis=1, dtype=float)
    born = sizes[:, state.size :].sum(axis=0) / (corpus.topic_sizes(state)[chosen] + 1e-9)
    tables = np.append(state.tables, state.tables[chosen] * born)
    tables[chosen] *= 1 - born
    return state._replace(
        words=words,
        documents=documents,
        sizes=sizes,
        tables=np.maximum(tables, 1e-3),
        score=-np.inf,
    )


def _cuts(rng: np.random.Generator, corpus: Corpus, state: State, most: int) -> tuple:
    """
    The topics to cut, and the share of each document and of each word that they give up.

    A cut crosses the first axis of a correspondence analysis of the topic's tokens. Those of topic
    ``k`` are the matrix ``documents[d, k] * ratios[d, w] * words[w, k]``, so one product makes a
    power step for all topics.
    """
    bags, factors = corpus.whole, corpus.factors(state, None)
    counts = np.zeros_like(factors.documents)
    ratios = local_step(bags, factors, counts)[0]

    def by_word(scores: np.ndarray) -> np.ndarray:
        sums = np.empty_like(factors.words)
        bags.collect(ratios, factors.documents * scores, factors.words, sums)
        return total(sums)

    def by_document(scores: np.ndarray) -> np.ndarray:
        sums, weighted = np.zeros_like(counts), factors.words * scores

        def add(chunk: Chunk) -> None:
            own = ratios[chunk.span].reshape(len(chunk.documents), 1, -1)
            sums[chunk.documents] = (own @ weighted.take(chunk.words, 0))[:, 0]

        bags.each(add, state.size)
        return sums * factors.documents

    frequencies = by_word(np.ones_like(counts))
    sizes, discounts = frequencies.sum(axis=0) + 1e-9, 1 / (frequencies + _RARE)
    axes = rng.random(frequencies.shape, np.float32) - 0.5
    for _ in range(_POWER_STEPS):
        scores = by_document(axes - np.einsum("wk,wk->k", axes, frequencies) / sizes)
        scores /= counts + _RARE
        moments = total(np.stack([(counts * scores**p).sum(axis=0) for p in (1, 2)])) / sizes
        scores = (scores - moments[0]) / np.sqrt(np.maximum(moments[1] - moments[0] ** 2, 1e-20))
        axes = by_word(scores) * discounts
    strengths = np.einsum("wk,wk,wk->k", axes, axes, frequencies)
    chosen = np.argsort(-strengths, kind="stable")[:most]

    # The newborn takes the side that is less like the topic as it stands, earlier words included.
    sides = (1 + np.tanh(2 * scores)) / 2
    portions = np.clip((by_word(sides) + 0.25) / (frequencies + 0.5), 0, 1)
    flipped = np.einsum("wk,wk->k", portions - 0.5, factors.words) > 0
    sides, portions = (np.abs(flipped[chosen] - a[:, chosen]) for a in (sides, portions))
    return chosen, sides, portions


def _divide(counts: np.ndarray, chosen: np.ndarray, portions: np.ndarray) -> np.ndarray:
    """Move portions of the chosen columns to new ones."""
    size = counts.shape[-1]
    divided = np.empty((*counts.shape[:2], size + len(chosen)), np.float32)

    def divide(rows: slice) -> None:
        kept = np.ones(counts[0, rows].shape, np.float32)
        kept[:, chosen] -= portions[rows]
        np.multiply(counts[:, rows], kept, out=divided[:, rows, :size])
        np.multiply(counts[:, rows].take(chosen, -1), portions[rows], out=divided[:, rows, size:])

    share(divide, blocks(len(portions)), divided.size)
    return divided
