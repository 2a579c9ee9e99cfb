# SPDX-License-Identifier: Apache-2.0

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood

from numpyro_nonparam import HDP, Posterior, families, models
from tests.helpers import fit, fit_svi
from tests.topic_helpers import (
    DISJOINT,
    SPARSE,
    by_site,
    corpus,
    distances,
    fit_topics,
    three_sites,
)

KEY = jax.random.key(0)


@pytest.mark.slow
def test_stock_svi_keeps_the_topics():
    model = models.topics(counts := corpus(documents=100), truncation=8)
    post, result = fit_svi(model, counts, rate=0.02, steps=200)
    assert result.losses[-50:].mean() < result.losses[:50].mean()
    assert post["topics"].num_topics == 5
    assert distances(DISJOINT, post["topics"].topics).min(axis=1).max() < 0.15


def test_predictive_takes_sparse_counts_and_simulates_new_documents():
    post = fit_topics(counts := corpus(documents=60))
    predictive = Predictive(post.model, guide=post.guide, params=post.params, num_samples=2)
    assert jax.eval_shape(lambda: predictive(KEY, counts))["topics/proportions"].shape == (
        2,
        60,
        20,
    )
    assert jax.eval_shape(lambda: predictive(KEY, num_documents=7))["counts"].shape == (2, 7, 100)


def test_stock_svi_names_the_size_that_it_needs():
    counts = corpus(SPARSE, 500, 60, 0.05)
    with pytest.raises(ValueError, match="Pass truncation=40"):
        fit_svi(models.topics(counts), counts)


@pytest.mark.slow
def test_stock_svi_takes_minibatches_of_sites_rows():
    y, names = three_sites()
    site, family = np.unique(names, return_inverse=True)[1], families.Gaussian.from_data(y)

    def model(y):
        mix = HDP("mix", family, site, truncation=6)
        with numpyro.plate("rows", len(y), subsample_size=100) as rows:
            numpyro.sample("y", mix[rows], obs=numpyro.subsample(jax.numpy.asarray(y), 0))

    summary = fit_svi(model, y, rate=0.01)[0]["mix"]
    np.testing.assert_allclose(np.sort(summary.proportions), [[0, 0.5, 0.5]] * 3, atol=0.05)


@pytest.mark.slow
def test_the_posterior_predictive_imitates_each_document():
    post = fit_topics(counts := corpus(documents=100, mixing=0.05))
    predictive = Predictive(post.model, guide=post.guide, params=post.params, num_samples=20)
    blocks = jax.jit(predictive)(KEY)["counts"].mean(axis=0) @ (DISJOINT > 0).T
    assert np.abs(blocks - counts @ (DISJOINT > 0).T).mean() < 1
    draws = post.guide.sample_posterior(KEY, post.params, sample_shape=(20,))
    assert log_likelihood(post.model, draws, counts)["counts"].shape == (20, 100)


@pytest.mark.slow
def test_nuts_runs_on_the_same_model():
    y, site = three_sites(20)
    family = families.Gaussian(0.0, 0.02, covariance=1.0)
    options = {"concentration": 3.0, "group_concentration": dist.Gamma(10.0, 2.0), "truncation": 4}
    mcmc = MCMC(
        NUTS(by_site(family, **options)), num_warmup=200, num_samples=200, progress_bar=False
    )
    mcmc.run(KEY, y, site)
    draws = mcmc.get_samples()
    means = (draws["mix/proportions"] * draws["mix/loc"][:, None]).sum(axis=-1).mean(axis=0)
    np.testing.assert_allclose(means, [-3, 3, 0], atol=0.7)


def test_a_saved_fit_scores_new_rows_identically(tmp_path):
    counts, new = corpus(documents=100), corpus(documents=7, seed=1)
    post = fit_topics(counts, vocabulary=[f"w{i}" for i in range(100)])
    post.save(tmp_path / "topics")
    loaded = Posterior.load(tmp_path / "topics", models.topics(new))
    assert loaded["topics"].top_words() == post["topics"].top_words()
    np.testing.assert_array_equal(
        loaded.on(new)["topics"].log_density, post.on(new)["topics"].log_density
    )

    y, site = three_sites()
    post = fit(by_site(families.Gaussian.from_data(y)), y, site)
    post.save(tmp_path / "sites")
    loaded = Posterior.load(tmp_path / "sites", by_site(families.Gaussian.from_data(y[:9])))
    np.testing.assert_array_equal(
        loaded.on(y[-7:], site[-7:])["mix"].log_density, post["mix"].log_density[-7:]
    )
