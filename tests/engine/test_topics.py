# SPDX-License-Identifier: Apache-2.0

import itertools

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from scipy.special import gammaln

from numpyro_nonparam import families
from numpyro_nonparam.allocations.topics import (
    Franchise,
    Prior,
    cell_sums,
    optimism,
)
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.topics import corpus as layout
from numpyro_nonparam.engine.topics.moves import Removals, remove, split
from numpyro_nonparam.engine.topics.passes import Corpus
from numpyro_nonparam.engine.topics.search import Search
from numpyro_nonparam.engine.topics.tokens import Cells, Tokens
from tests.topic_helpers import BARS, DISJOINT, SPARSE, corpus, distances

GRID = np.arange(-6, 7, 0.05)
GAMMA = Prior(GRID, np.exp(GRID), GRID - np.exp(GRID) / 10)


def prepared(counts):
    family = families.Words(counts.shape[1])
    return Corpus(family.check(counts, "counts"), family, Franchise(GAMMA, GAMMA), seed=0)


def dense_folds(data, counts):
    dealt = layout.deal(data.family.check(counts, "counts"), layout.stream(0, 0), layout.FOLDS)
    return np.array([fold.toarray() for fold in dealt])


def predictions(state, fold):
    """The terms of each token's chance, given the other folds: ``(documents, words, topics)``."""
    words, documents = (np.delete(a, fold, 0).sum(axis=0, dtype=float) for a in state[:2])
    topics, shares = words + state.smoothing, documents + state.pulls
    return (shares / shares.sum(axis=1, keepdims=True))[:, None] * topics / topics.sum(axis=0)


def joining(size, pull):
    """How many of a Chinese restaurant's customers are expected to join a table."""
    return np.sum(np.arange(size) / (pull + np.arange(size)))


@pytest.mark.parametrize("pull", [0.01, 1.0, 300.0])
@pytest.mark.parametrize("size", [2, 3, 50, 10**5])
def test_cell_sums_match_the_exact_formulas(size, pull):
    # Two folds whose product says that the count is sure.
    counts = (size + np.array([-1, 1]) * size**0.5).reshape(2, 1, 1) / 2
    expected = joining(size, pull), optimism(size, pull)
    np.testing.assert_allclose(cell_sums(counts, pull)[:, 0], expected, atol=1e-3)


def test_optimism_is_leave_one_out_less_the_evidence():
    counts, pulls = np.array([0, 1, 2, 7, 40]), np.array([0.3, 0.01, 0.5, 2.0, 0.1])
    n, total = counts.sum(), pulls.sum()
    held_out = counts[1:] @ np.log((pulls + counts - 1)[1:] / (total + n - 1))
    evidence = scipy.stats.dirichlet_multinomial.logpmf(counts, pulls, n)
    evidence -= gammaln(n + 1) - gammaln(counts + 1).sum()
    assert optimism(counts, pulls).sum() - optimism(n, total) == pytest.approx(held_out - evidence)


@pytest.mark.parametrize(("tokens", "chance"), [(1, 1.0), (30, 1.0), (40, 0.001)])
def test_cell_sums_are_right_for_sure_counts_and_for_unlikely_ones(tokens, chance):
    rng, pull = np.random.default_rng(0), 0.5
    counts = chance * rng.multinomial(tokens, np.full(layout.FOLDS, 1 / layout.FOLDS), 5000)
    sizes = np.arange(tokens + 1.0)
    terms = np.array([[joining(n, pull) for n in sizes], optimism(sizes, pull)])
    np.testing.assert_allclose(
        cell_sums(counts.T[..., None], pull)[:, 0] / 5000,
        terms @ scipy.stats.binom.pmf(sizes, tokens, chance),
        rtol=0.05,
    )


def test_a_tabulated_prior_finds_the_conjugate_peak():
    value, free, spread = GAMMA.peak(399 * GRID - 19.9 * np.exp(GRID))
    np.testing.assert_allclose([value, free, spread], [20, np.log(20), 0.05], rtol=0.02)


def test_folds_divide_the_tokens_at_random():
    counts = scipy.sparse.csr_array(np.full((400, 5), [1, 8, 8, 0, 10**6]) * 1.0)
    folds = np.array([f.toarray() for f in layout.deal(counts, np.random.default_rng(0), 4)])
    np.testing.assert_allclose(folds.sum(axis=0), counts.toarray())
    assert folds[..., 1:3].var() == pytest.approx(8 * 3 / 16, rel=0.1)


@pytest.mark.parametrize("threaded", [False, True])
def test_a_pass_is_the_update_written_out(monkeypatch, threaded):
    if threaded:
        monkeypatch.setattr(layout, "_THREADED_CELLS", 2)
        monkeypatch.setattr(layout, "_ROWS", 16)
        monkeypatch.setattr(layout, "_ENTRIES", 16)
    counts = corpus(BARS, 40, np.arange(40))
    data = prepared(counts)
    state = data.random_state(np.random.default_rng(0), 6)
    expected = state._replace(words=state.words.copy(), documents=state.documents.copy())
    for fold, own in enumerate(dense_folds(data, counts)):
        terms = predictions(expected, fold)
        shares = own[..., None] * terms / terms.sum(axis=-1, keepdims=True)
        expected.words[fold], expected.documents[fold] = shares.sum(axis=0), shares.sum(axis=1)
    state = data.sweep(state)
    np.testing.assert_allclose(state.words, expected.words, rtol=1e-4)
    np.testing.assert_allclose(state.documents, expected.documents, rtol=1e-4)


def test_the_score_of_one_topic_is_its_evidence():
    counts = corpus(np.random.default_rng(0).dirichlet(np.ones(50), 1), 200)
    family = families.Words(50, smoothing=1.0)
    franchise = Franchise(Prior.fixed(1e-6), Prior.fixed(1.0))
    data = Corpus(family.check(counts, "counts"), family, franchise, seed=0)
    state = data.sweep(data.random_state(np.random.default_rng(0), 1))
    evidence = family.log_evidence({}, np.append(0, counts.sum(axis=0)))
    # Leaving a fold out costs about a sixth of a nat for each word, and varies by a few nats.
    assert state.score == pytest.approx(evidence, abs=25)


def test_a_merge_is_priced_as_if_it_were_made():
    counts = corpus(documents=60)
    data = prepared(counts)
    state = data.random_state(np.random.default_rng(0), 8)
    for _ in range(10):
        state = data.sweep(state)

    def score(state):
        folds = enumerate(dense_folds(data, counts))
        held_out = sum(np.sum(own * np.log(predictions(state, f).sum(-1))) for f, own in folds)
        cells = cell_sums(state.words, state.smoothing), cell_sums(state.documents, state.pulls)
        totals = optimism(state.sizes.sum(axis=0), 100 * state.smoothing)
        return held_out - np.sum(cells[0][1] + cells[1][1] - totals)

    merges = [move for move in Removals(data, state).priced() if move.is_merge]
    assert len(merges) > 4
    for move in merges:
        assert move.gain == pytest.approx(score(remove(state, [move])) - score(state), abs=0.1)


def test_a_split_parts_two_fused_topics():
    data, rng = prepared(corpus(DISJOINT[:2])), np.random.default_rng(0)
    state = split(rng, data, data.sweep(data.random_state(rng, 1)), 1)
    words = data.topic_words(state)
    np.testing.assert_allclose(words.sum(axis=1), data.frequencies, rtol=1e-4)
    assert distances(DISJOINT[:2], (words / words.sum(axis=0)).T).min(axis=1).max() < 0.25


@pytest.mark.parametrize("start", [1, 200])
def test_the_starting_size_does_not_matter(start):
    data = prepared(corpus(SPARSE, 800, 80, 0.1))
    assert Search(np.random.default_rng(0), data, Stopping()).run(start).state.size == 30


@pytest.mark.parametrize("size", [3, 50])
def test_a_label_is_drawn_from_the_counts_of_the_other_tokens(size):
    # Every token has a document and a word to itself, so that it sees the priors alone.
    rng, draws = np.random.default_rng(0), 20_000
    pulls, words = rng.uniform(0.2, 1, (2, size))
    counts, totals = scipy.sparse.eye_array(draws, draws + 1).tocsr(), rng.uniform(1, 3, size) * 1e8
    tokens = Tokens(rng, counts, np.tile(words, (draws + 1, 1)), np.ones((draws, size)))
    assert scipy.stats.chisquare(np.bincount(tokens.labels), draws * words / words.sum())[1] > 1e-3
    tokens.sweep(
        tokens.cells(tokens.words).add_to(np.vstack([np.tile(words, (draws, 1)), totals])),
        tokens.cells(tokens.documents).add_to(np.tile(pulls, (draws, 1))),
    )
    chances = pulls * words / (totals + draws * words)
    expected = draws * chances / chances.sum()
    assert scipy.stats.chisquare(np.bincount(tokens.labels), expected)[1] > 1e-3


def test_sweeps_reach_a_documents_exact_posterior():
    rng, draws, pulls = np.random.default_rng(0), 4001, np.array([0.1, 0.4])
    words = np.array([[0.7, 0.2], [0.1, 0.3], [0.2, 0.5]])
    tokens = Tokens(rng, scipy.sparse.csr_array(np.ones((draws, 3))), words, np.ones((draws, 2)))
    for _ in range(30):
        counts = tokens.cells(tokens.documents).add_to(np.zeros((draws, 2)))
        tokens.sweep(words, counts + pulls, is_held=True)
    exact = np.zeros(4)
    for labels in itertools.product([0, 1], repeat=3):
        prior = gammaln(pulls + np.bincount(labels, minlength=2)).sum()
        exact[sum(labels)] += np.exp(prior) * words[range(3), labels].prod()
    drawn = np.bincount(counts[:, 1].astype(int))
    assert scipy.stats.chisquare(drawn, draws * exact / exact.sum())[1] > 1e-3


def test_expected_tables_are_those_of_a_restaurant():
    cells, pulls = Cells(np.zeros(2, int), np.arange(2), np.array([7, 30])), np.array([0.2, 3.0])
    expected = 7 - joining(7, 0.2), 30 - joining(30, 3.0)
    np.testing.assert_allclose(pulls * cells.tables(pulls), expected)
