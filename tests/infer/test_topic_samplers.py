# SPDX-License-Identifier: Apache-2.0

import itertools
from collections import defaultdict

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from scipy.special import gammaln

from numpyro_nonparam import CRPGibbs, Posterior, families, models
from numpyro_nonparam.infer.topics.consensus import pool_copies
from tests.sampler_helpers import assert_mean, normal_evidence, partitions, sample, together
from tests.topic_helpers import DISJOINT, by_site, corpus, distances, three_sites

TINY = np.array([[2, 1, 0], [0, 1, 2]])
WORDS, GROUPS = np.array([0, 0, 1, 1, 2, 2]), np.repeat([0, 1], 3)


def restaurant(labels, concentration):
    sizes = np.bincount(labels)
    logs = len(sizes) * np.log(concentration) + gammaln(sizes).sum()
    return np.exp(logs + gammaln(concentration) - gammaln(concentration + len(labels)))


def franchise(top, group):
    """The chance of each partition of two groups of three, over all seatings and dishes."""
    chances = defaultdict(float)
    for first, second in itertools.product(partitions(3), repeat=2):
        tables = np.append(first, second + first.max() + 1)
        seating = restaurant(first, group) * restaurant(second, group)
        for dishes in partitions(tables.max() + 1):
            chances[tuple(dishes[tables])] += seating * restaurant(dishes, top)
    return np.array(list(chances)), np.array(list(chances.values()))


def word_evidence(labels, smoothing):
    counts = np.zeros((labels.max() + 1, 3, 1))
    np.add.at(counts, (labels, WORDS), 1)
    cells = (gammaln(counts + smoothing) - gammaln(smoothing)).sum(axis=1)
    return np.exp((cells - gammaln(counts.sum(1) + 3 * smoothing) + gammaln(3 * smoothing)).sum(0))


def assert_labels(mcmc, name, counted, labels, chances):
    assert_mean(mcmc.get_samples()[f"{name}/{counted}"], chances @ (labels.max(axis=1) + 1))
    drawn = np.asarray(mcmc.get_extra_fields()["labels"][name])
    assert_mean(together(drawn), chances @ together(labels))


def test_words_match_enumeration():
    labels, chances = franchise(1.5, 0.8)
    assert chances.sum() == pytest.approx(1)
    chances *= [word_evidence(own, 0.3)[0] for own in labels]
    chances /= chances.sum()
    model = models.topics(TINY, concentration=1.5, group_concentration=0.8, smoothing=0.3)
    mcmc = sample(model, TINY, draws=8000)
    assert_labels(mcmc, "topics", "num_topics", labels, chances)

    # The model's own sites predict a document's next word as the enumeration does.
    draws = jax.device_get(mcmc.get_samples())
    drawn = (draws["topics/proportions"] @ draws["topics/probs"])[:, 0]
    expected = []
    for word in range(3):
        total = 0
        for first, second in itertools.product(partitions(4), partitions(3)):
            tables = np.append(first, second + first.max() + 1)
            seating = restaurant(first, 0.8) * restaurant(second, 0.8)
            for dishes in partitions(tables.max() + 1):
                counts = np.zeros((dishes.max() + 1, 3))
                np.add.at(counts, (dishes[tables], np.append(word, WORDS)), 1)
                logs = (gammaln(counts + 0.3) - gammaln(0.3)).sum()
                logs -= (gammaln(counts.sum(axis=1) + 0.9) - gammaln(0.9)).sum()
                total += seating * restaurant(dishes, 1.5) * np.exp(logs)
        expected.append(total)
    assert_mean(drawn, np.array(expected) / sum(expected))


@pytest.mark.slow
def test_learned_hyperparameters_match_quadrature():
    quantiles = (np.arange(200) + 0.5) / 200
    values, smoothings = scipy.stats.gamma.ppf(quantiles, 2, scale=0.5), -np.log(quantiles)
    labels, prior = franchise(values[:, None], values)
    evidence = np.array([word_evidence(own, smoothings) for own in labels])
    chances = prior.sum(axis=(1, 2)) * evidence.sum(axis=1)
    gamma = dist.Gamma(2.0, 2.0)
    model = models.topics(TINY, concentration=gamma, group_concentration=gamma)
    mcmc = sample(model, TINY, draws=20_000)
    assert_labels(mcmc, "topics", "num_topics", labels, chances / chances.sum())
    draws, pairs = mcmc.get_samples(), np.tensordot(evidence.sum(axis=1), prior, 1) / chances.sum()
    assert_mean(draws["topics/concentration"], pairs.sum(axis=1) @ values)
    assert_mean(draws["topics/group_concentration"], pairs.sum(axis=0) @ values)
    expected = prior.sum(axis=(1, 2)) @ evidence @ np.log(smoothings) / chances.sum()
    assert_mean(draws["topics/log_smoothing"], expected)


@pytest.mark.slow
def test_sites_match_enumeration():
    y = np.array([-1.2, -0.9, 0.4, 0.1, 0.6, -1.0])
    (labels, chances), evidence = franchise(1.0, 2.0), normal_evidence(y, 0.4)
    chances *= [np.exp(sum(evidence(own == k) for k in range(own.max() + 1))) for own in labels]
    family = families.Gaussian(0.0, 0.4**2, covariance=0.4**2)
    model = by_site(family, concentration=1.0, group_concentration=2.0)
    mcmc = sample(model, y, GROUPS, draws=8000, start="apart")
    assert_labels(mcmc, "mix", "num_clusters", labels, chances / chances.sum())


@pytest.mark.slow
def test_draws_give_the_planted_topics(tmp_path):
    model = models.topics(counts := corpus(documents=150))
    post = Posterior.from_mcmc(sample(model, counts, draws=100, warmup=50, chains=2), counts)
    summary = post["topics"]
    assert summary.num_topics == 5
    assert distances(DISJOINT, summary.topics).min(axis=1).max() < 0.1
    assert summary.group_concentration == pytest.approx(1.5, rel=0.25)
    assert summary.num_topics_probs[:5].sum() == 0
    post.save(tmp_path / "post")
    new = Posterior.load(tmp_path / "post", model).on(counts[:7])["topics"]
    np.testing.assert_allclose(new.proportions, summary.proportions[:7], rtol=1e-4)


@pytest.mark.slow
def test_draws_give_the_sites_clusters():
    y, site = three_sites()
    mcmc = sample(by_site(families.Gaussian.from_data(y)), y, site, draws=300)
    post = Posterior.from_mcmc(mcmc, y, site)
    np.testing.assert_allclose(np.sort(post["mix"].atoms["loc"]), [-6, 0, 6], atol=0.3)
    np.testing.assert_allclose(np.sort(post["mix"].proportions), [[0, 0.5, 0.5]] * 3, atol=0.03)
    new = post.on(y[:7], site[:7])["mix"]
    np.testing.assert_allclose(new.log_density, post["mix"].log_density[:7])


def test_what_the_sampler_cannot_do_is_refused():
    y, site = three_sites()
    model, key = by_site(families.Gaussian.from_data(y)), jax.random.key(0)
    with pytest.raises(ValueError, match="leave out `parallel`"):
        CRPGibbs(model, parallel=True).init(key, 1, None, (y, site), {})
    with pytest.raises(ValueError, match="missing cells"):
        CRPGibbs(model).init(key, 1, None, (np.where(y > 7, np.nan, y), site), {})


def test_copies_of_a_cluster_are_listed_as_one():
    y = np.random.default_rng(0).normal(np.repeat([6.0, 0, 6, 2], 50))
    family = families.Gaussian.from_data(y)
    statistics = family.features(family.encode(y, None)).reshape(-1, 4, 50).sum(axis=-1).T
    pools = pool_copies(family, family.initial_hyper(), statistics)
    assert pools.tolist() == [[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]]
