# SPDX-License-Identifier: Apache-2.0

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from numpyro_nonparam import StickVI, families, models
from numpyro_nonparam.engine.topics import refine
from numpyro_nonparam.posterior import TopicSummary
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import compilations, fit
from tests.topic_helpers import (
    BARS,
    DISJOINT,
    SPARSE,
    by_site,
    corpus,
    distances,
    fit_topics,
)

WORDS = [f"w{column}" for column in range(100)]


@pytest.fixture(scope="module")
def post():
    return fit_topics(corpus())


@pytest.mark.parametrize("spare", [None, 10, 45])
@pytest.mark.parametrize(
    ("topics", "options"),
    [
        (DISJOINT, {}),
        (BARS, {"documents": 1000, "length": 100, "mixing": 1.0}),
        (SPARSE, {"documents": 1000, "length": 80, "mixing": 0.1}),
    ],
    ids=["disjoint", "bars", "sparse"],
)
def test_planted_topics_are_recovered_whatever_the_cap(topics, options, spare):
    counts = corpus(topics, seed=spare or 0, **options)
    post = fit_topics(counts, truncation=spare and len(topics) + spare)
    assert post.converged
    assert post["topics"].num_topics == len(topics)
    assert distances(topics, post["topics"].topics).min(axis=1).max() < 0.15


@pytest.mark.slow
def test_bars_are_counted_in_a_small_corpus():
    # Any nine of the ten span the same space, so only the priors favour the tenth, by 50 nats.
    found = [fit_topics(corpus(BARS, 500, 50, 1.0, seed))["topics"].num_topics for seed in range(8)]
    assert found.count(10) >= 6


def test_one_topic_is_not_divided():
    topic = np.random.default_rng(0).dirichlet(np.full(500, 0.3), 1)
    assert fit_topics(corpus(topic, length=100))["topics"].num_topics == 1


def test_topics_that_mostly_overlap_are_told_apart():
    topics = np.random.default_rng(0).dirichlet(np.ones(300), 8)
    summary = fit_topics(corpus(topics, 500, 80, 0.05))["topics"]
    assert summary.num_topics == 8
    # Only a large second topic shows in a document. About 100 have one: a standard error of 10%.
    assert summary.group_concentration == pytest.approx(0.4, rel=0.3)
    assert summary.smoothing == pytest.approx(1, rel=0.18)


def test_topics_too_faint_for_the_passes_are_found():
    topics = np.random.default_rng(0).dirichlet(np.full(300, 3.0), 8)
    summary = fit_topics(corpus(topics, 500, 80, 0.05))["topics"]
    assert summary.num_topics == 8
    # Each is 0.21 from their mean.
    assert distances(topics, summary.topics).min(axis=1).max() < 0.15


def test_bursts_of_words_are_not_taken_for_faint_topics():
    rng = np.random.default_rng(0)
    counts = corpus(rng.dirichlet(np.full(300, 0.5), 3), 300, 60)
    counts.data += rng.binomial(counts.data, 0.2)
    assert fit_topics(counts)["topics"].num_topics == 3


def test_bursts_in_long_documents_are_not_taken_for_faint_topics():
    rng = np.random.default_rng(0)
    chances = rng.dirichlet([0.2, 0.2], 200) @ rng.dirichlet(np.full(400, 0.5), 2)
    lengths = rng.lognormal(3, 1.8, 200).astype(int)
    counts = rng.multinomial(lengths, [rng.dirichlet(3000 * own) for own in chances])
    assert fit_topics(counts)["topics"].num_topics == 2


def test_copied_documents_are_not_taken_for_faint_topics():
    counts = corpus(np.random.default_rng(0).dirichlet(np.ones(1200), 3), 150, 300).toarray()
    assert fit_topics(np.vstack([counts, counts[:4]]))["topics"].num_topics == 3


def test_more_topics_than_the_model_starts_with():
    topics = np.random.default_rng(0).dirichlet(np.full(1000, 0.02), 110)
    summary = fit_topics(corpus(topics, 1500, 60, 0.01))["topics"]
    assert summary.num_topics == 110
    # Each rests on thousands of occupied cells.
    assert summary.group_concentration == pytest.approx(1.1, rel=0.1)
    assert summary.smoothing == pytest.approx(0.02, rel=0.1)


def test_a_dominant_topic_among_many_is_listed_once():
    rng = np.random.default_rng(0)
    topics, weights = rng.dirichlet(np.full(1000, 0.02), 52), 1 / np.arange(1, 53)
    counts = rng.multinomial(60, rng.dirichlet(2 * weights / weights.sum(), 2500) @ topics)
    assert fit_topics(counts)["topics"].num_topics == 52


def test_a_second_fit_compiles_nothing():
    fit_topics(corpus(documents=30))
    with compilations() as compiled:
        assert fit_topics(corpus(documents=33))["topics"].proportions.shape == (33, 5)
    assert not compiled


def test_a_rare_topic_is_found():
    counts = scipy.sparse.vstack([corpus(DISJOINT[:4], 1000), corpus(DISJOINT[4:], 5)])
    summary = fit_topics(counts)["topics"]
    assert summary.num_topics == 5
    assert distances(DISJOINT, summary.topics)[4].argmin() == 4


def test_a_cap_that_binds_warns():
    with pytest.warns(TruncationWarning, match="cap of 3"):
        assert fit_topics(corpus(), truncation=3)["topics"].num_topics == 3
    assert fit_topics(corpus(), truncation=5)["topics"].num_topics == 5
    assert fit_topics(corpus(DISJOINT[:1]), truncation=1)["topics"].num_topics == 1


@pytest.mark.parametrize("mixing", [0.05, 0.3])
@pytest.mark.parametrize("smoothing", [0.02, 0.2])
def test_concentration_and_smoothing_are_learned(mixing, smoothing):
    topics = np.random.default_rng(1).dirichlet(np.full(300, smoothing), 8)
    summary = fit_topics(corpus(topics, 500, 80, mixing))["topics"]
    assert summary.num_topics == 8
    # Each rests on at least 300 occupied cells, so its standard error is under 6%.
    assert summary.group_concentration == pytest.approx(8 * mixing, rel=0.18)
    assert summary.smoothing == pytest.approx(smoothing, rel=0.18)


def test_a_sample_of_a_large_corpus_gives_the_hyperparameters(monkeypatch):
    monkeypatch.setattr(refine, "_SWEEP_WORK", 1_500_000)
    topics = np.random.default_rng(1).dirichlet(np.full(300, 0.2), 8)
    summary = fit_topics(corpus(topics, 1500, 80, 0.05))["topics"]
    assert summary.group_concentration == pytest.approx(0.4, rel=0.18)
    assert summary.smoothing == pytest.approx(0.2, rel=0.18)


def test_documents_that_mix_heavily_still_give_their_topics():
    assert fit_topics(corpus(mixing=3.0))["topics"].num_topics == 5


def test_overlapping_clusters_give_the_sites_concentration():
    rng, site = np.random.default_rng(0), np.repeat(np.arange(300), 30)
    counts = rng.multinomial(30, rng.dirichlet(np.full(3, 0.5 / 3), 300))
    y = rng.normal(np.tile([0.0, 2, 4], 300).repeat(counts.ravel()))
    summary = fit(by_site(families.Gaussian.from_data(y)), y, site)["mix"]
    assert summary.num_clusters == 3
    # About 150 sites plainly hold a second cluster, so the standard error is about 8%.
    assert summary.group_concentration == pytest.approx(0.5, rel=0.25)
    # Each cluster has about 3,000 rows, so this is about three standard errors.
    np.testing.assert_allclose(summary.atoms["covariance"], 1, atol=0.12)


def test_fixed_hyperparameters_are_kept():
    post = fit_topics(corpus(), concentration=2.0, group_concentration=1.5, smoothing=0.1)
    assert (post["topics"].group_concentration, post["topics"].smoothing) == (1.5, 0.1)
    assert post["topics"].num_topics == 5


def test_the_summary_is_normalised_and_sorted(post):
    summary = post["topics"]
    assert summary.proportions.shape == (300, 5)
    assert np.all(np.diff(summary.weights) <= 0)
    for shares in summary.weights, summary.topics, summary.proportions:
        np.testing.assert_allclose(shares.sum(axis=-1), 1)


def test_new_documents(post):
    new = np.zeros((7, 100), int)
    new[0, :40] = 1
    new[2:] = corpus(documents=5, seed=1).toarray()
    summary, places = post.on(new)["topics"], distances(DISJOINT, post["topics"].topics).argmin(1)
    assert summary.proportions.shape == (7, 5)
    assert summary.log_density.shape == (7,)
    np.testing.assert_allclose(summary.proportions[0, places[:2]], 0.5, atol=0.03)
    np.testing.assert_allclose(summary.proportions[1], summary.weights)
    assert summary.log_density[1] == 0
    with pytest.raises(ValueError, match="no perplexity"):
        _ = post.on(new[1:2])["topics"].perplexity


def test_uniform_topics_have_the_vocabulary_as_their_perplexity():
    uniform = TopicSummary(np.array([3.0, 1]), np.full((2, 100), 0.01), 1.0, 0.1, None, corpus)
    assert uniform.perplexity == pytest.approx(100)


def test_held_out_perplexity_is_near_that_of_the_truth(post):
    # With disjoint topics, the true predictive is a Dirichlet-multinomial's over their blocks.
    new, rng = corpus(seed=1), np.random.default_rng(0)
    blocks = new @ (DISJOINT > 0).T
    scored = rng.binomial(blocks, 0.2)
    seen = blocks - scored + 0.3
    truth = 20 * np.exp(-np.sum(scored * np.log(seen / seen.sum(1, keepdims=True))) / scored.sum())
    assert post.on(new)["topics"].perplexity == pytest.approx(truth, rel=0.04)


def test_top_words(post):
    columns = post["topics"].top_words(n=20)
    assert sorted(map(sorted, columns)) == np.arange(100).reshape(5, 20).tolist()
    expected = [[WORDS[column] for column in top[:3]] for top in columns]
    by_word = {word: column for column, word in reversed(list(enumerate(WORDS)))}
    mappings = by_word, pd.Series(by_word), dict(enumerate(WORDS))
    for vocabulary in WORDS, np.array(WORDS, object), pd.Series(WORDS), *mappings:
        assert post["topics"].top_words(vocabulary, 3) == expected
    named = fit_topics(corpus(), vocabulary=WORDS)
    assert named["topics"].top_words(n=3) == expected
    assert ", ".join(expected[0]) in str(named)
    with pytest.raises(ValueError, match="99 words, but the counts have 100"):
        post["topics"].top_words(WORDS[1:])
    with pytest.raises(TypeError, match="in order"):
        post["topics"].top_words(set(WORDS))


def test_sparse_counts_stay_sparse():
    # Dense, this would take 16 GB.
    small = corpus(length=30).tocoo()
    counts = scipy.sparse.coo_array((small.data, small.coords), (50_000, 40_000))
    summary = fit_topics(counts, truncation=6, smoothing=0.01)["topics"]
    assert summary.num_topics == 5
    assert summary.proportions.shape == (50_000, 5)


@pytest.mark.parametrize(
    "counts",
    [[[3]], [[1, 0, 0]], [[1, 2], [0, 0]], [[5, 5, 0]] * 20, np.eye(30), [[10**7, 0], [0, 10**7]]],
)
def test_degenerate_corpora_give_a_finite_fit(counts):
    summary = fit_topics(counts)["topics"]
    assert 1 <= summary.num_topics <= 2
    assert np.isfinite(summary.proportions).all()
    assert np.isfinite(summary.perplexity)


def test_running_out_of_steps_warns():
    model = models.topics(counts := corpus())
    with pytest.warns(UserWarning, match="did not converge"):
        post = StickVI(model, progress_bar=False, max_steps=3).run(jax.random.key(0), counts)
    assert not post.converged
