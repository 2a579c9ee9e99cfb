"""Summaries after MCMC, on data whose clusters are known."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpyro.infer import MCMC
from sklearn.metrics import adjusted_rand_score

from benchmarks import problems
from numpyro_nonparam import CRPGibbs, Posterior, models
from tests.helpers import four_blobs_model
from tests.sampler_helpers import NEAL, exact_posterior, normal_evidence, normal_model, sample

slow = pytest.mark.slow


def posterior(model, y, draws=200, warmup=100, **options):
    """Without the labels, as by default."""
    mcmc = MCMC(
        CRPGibbs(model, **options), num_warmup=warmup, num_samples=draws, progress_bar=False
    )
    mcmc.run(jax.random.key(0), y)
    return Posterior.from_mcmc(mcmc, y)


@pytest.fixture(scope="module")
def blobs():
    y, truth = problems.four_blobs(rows=120)
    return y, truth, posterior(models.mixture(y), y, draws=400, start="together")


def test_the_summary_of_blobs(blobs):
    y, truth, post = blobs
    mix = post["mix"]
    assert mix.num_clusters == mix.num_clusters_probs.argmax() == 4
    assert adjusted_rand_score(truth, mix.labels) == 1
    assert adjusted_rand_score(truth, mix.partition("binder")) == 1
    np.testing.assert_allclose(mix.weights, 0.25)
    np.testing.assert_array_equal(mix.probs.argmax(axis=1), mix.labels)
    means = [y[mix.labels == k].mean(axis=0) for k in range(4)]
    np.testing.assert_allclose(mix.atoms["loc"], means, atol=0.1)
    assert post.diagnostics.keys() == {"mix/num_clusters", "log_density"}

    new = post.on(np.vstack([mix.atoms["loc"], [60.0, 60.0]]))["mix"]
    np.testing.assert_array_equal(new.labels[:4], np.arange(4))
    assert new.log_density[4] < new.log_density[:4].min() - 10


@slow
def test_starts_together_and_apart_agree(blobs):
    y, _, post = blobs
    apart = posterior(post.model, y, draws=400, start="apart")["mix"].coclustering
    np.testing.assert_allclose(post["mix"].coclustering, apart, atol=0.1)
    assert np.abs(post["mix"].coclustering - apart).mean() < 0.005


@slow
def test_a_callable_from_one_cluster():
    y, truth = problems.four_blobs()
    mix = posterior(four_blobs_model, y, start="together")["mix"]
    assert adjusted_rand_score(truth, mix.labels) == 1


def test_coclustering_and_density_against_enumeration():
    y = NEAL[::2]
    labels, chances = exact_posterior(5, normal_evidence(y, 0.3))
    post = posterior(normal_model(True, 0.3), y, draws=4000)
    # A thousand draws, a few sweeps apart, give a chance to within 0.016.
    exact = np.tensordot(chances, labels[:, None] == labels[..., None], 1)
    np.testing.assert_allclose(post["mix"].coclustering, exact, atol=0.07)
    assert post.converged

    grid = np.linspace(-5, 5, 201)
    density = np.exp(post.on(grid)["mix"].log_density)
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.01)
    low, high = (end[80:120] for end in post["mix"].density_band(grid))
    assert np.all((low < density[80:120]) & (density[80:120] < high))


@slow
def test_imputation():
    y = scipy.stats.multivariate_normal(cov=[[1, 0.9], [0.9, 1]]).rvs(400, 0)
    y[0] = 2, np.nan
    mix = posterior(models.mixture(y), y)["mix"]
    assert mix.num_clusters == 1
    assert mix.imputed[0, 1] == pytest.approx(1.8, abs=0.2)


@slow
def test_tight_clusters_far_apart_outgrow_the_default_size():
    truth = np.repeat(np.arange(30), 20)
    y = 1.7e9 + np.random.default_rng(0).normal(1000.0 * truth, 0.01)
    mcmc = sample(models.mixture(y), y, draws=50, warmup=20)
    mix = Posterior.from_mcmc(mcmc, y)["mix"]
    assert adjusted_rand_score(truth, mix.labels) == 1
    assert np.median(mix.atoms["covariance"]) ** 0.5 == pytest.approx(0.01, rel=0.1)


@slow
def test_large_data_from_one_cluster():
    y, truth = problems.large_mixture(rows=20_000, columns=6, clusters=8)
    post = posterior(models.mixture(y), y, draws=10, warmup=30, start="together")
    assert adjusted_rand_score(truth, post["mix"].labels) > 0.98
    # Training rows are scored from their statistics, and others by the model.
    densities = post["mix"].log_density[:100], post.on(y[:100])["mix"].log_density
    np.testing.assert_allclose(*densities, atol=1e-3)


@slow
def test_a_mixed_table_with_rounded_and_missing_cells():
    rng, truth = np.random.default_rng(0), np.arange(150) % 3
    size = np.where(rng.random(150) < 0.1, np.nan, rng.normal(6.0 * truth).round(1))
    columns = {
        "size": size,
        "visits": rng.poisson(1 + 10 * truth),
        "kind": np.array([*"xyz"])[truth],
    }
    frame = pd.DataFrame(columns)
    mix = posterior(models.mixture(frame), frame, draws=100)["mix"]
    assert adjusted_rand_score(truth, mix.labels) == 1
    gaps = np.isnan(size)
    np.testing.assert_allclose(mix.imputed["size"][gaps], 6.0 * truth[gaps], atol=1)
