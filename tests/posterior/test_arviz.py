import arviz
import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro.infer import MCMC
from scipy.special import logsumexp
from scipy.stats import norm

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families, models
from tests.helpers import fit

pytestmark = pytest.mark.filterwarnings(
    "ignore:Estimated shape parameter", "ignore:The default method used"
)

RNG = np.random.default_rng(0)
VALUES = RNG.normal(np.repeat([-4.0, 4.0], 60))
FEATURES = RNG.normal((RNG.random((120, 2)) < 0.4) @ RNG.normal(0, 3, (2, 5)), 0.3)


def sample(model, y):
    kernel = CRPGibbs(model)
    mcmc = MCMC(
        kernel,
        num_warmup=50,
        num_samples=200,
        num_chains=2,
        progress_bar=False,
        chain_method="sequential",
    )
    mcmc.run(jax.random.key(0), y)
    return Posterior.from_mcmc(mcmc, y)


def elpd(data):
    result = arviz.loo(data)
    return result.elpd if hasattr(result, "elpd") else result.elpd_loo


def test_dimensions_bear_the_users_names():
    frame = pd.DataFrame({"a": VALUES, "b": RNG.normal(size=120)}, [f"r{i}" for i in range(120)])
    data = fit(models.mixture(frame), frame).to_arviz(num_samples=20)
    components = "chain", "draw", "mix.components"
    assert data.posterior["mix.weights"].dims == components
    assert data.posterior["mix.covariance"].dims == (*components, "columns", "columns_bis")
    assert data.log_likelihood["y"].dims == ("chain", "draw", "rows")
    assert data.observed_data["y"].sel(rows="r3", columns="b") == frame.loc["r3", "b"]


def test_log_likelihoods_are_those_of_the_draws_and_compare_ranks_models():
    data = fit(models.mixture(VALUES), VALUES).to_arviz()
    weights, loc, variance = (
        data.posterior[f"mix.{name}"].values[0, :50, None]
        for name in ("weights", "loc", "covariance")
    )
    expected = logsumexp(norm.logpdf(VALUES[:, None], loc, variance**0.5), b=weights, axis=-1)
    np.testing.assert_allclose(data.log_likelihood["y"].values[0, :50], expected, atol=2e-3)

    with pytest.warns(UserWarning, match="binds"):
        one = fit(models.mixture(VALUES, truncation=1), VALUES).to_arviz()
    sampled = sample(models.mixture(VALUES), VALUES).to_arviz()
    assert (
        sampled.posterior["mix.num_clusters"].shape == sampled.sample_stats["lp"].shape == (2, 200)
    )
    assert elpd(sampled) == pytest.approx(elpd(data), abs=3)
    assert arviz.compare({"one": one, "variational": data, "sampled": sampled}).index[-1] == "one"


def test_masked_rows_and_factors_are_no_observations():
    family, seen = families.Gaussian.from_data(VALUES), np.arange(120) % 4 > 0

    def model(y):
        mix = DPMixture("mix", family)
        numpyro.factor("constant", 1.0)
        with numpyro.plate("rows", len(y)), numpyro.handlers.mask(mask=seen):
            numpyro.sample("y", mix, obs=y)

    terms = fit(model, VALUES).to_arviz(num_samples=10).log_likelihood
    assert list(terms.data_vars) == ["y"]
    np.testing.assert_array_equal(terms["y_rows"], np.flatnonzero(seen))


@pytest.mark.parametrize("method", [fit, pytest.param(sample, marks=pytest.mark.slow)])
def test_features_are_summed_out_of_the_log_likelihood(method):
    post = method(models.latent_features(FEATURES), FEATURES)
    data = post.to_arviz(num_samples=200)
    assert "z" not in data.posterior
    if method is sample:
        probs, counts = post["features"].num_features_probs, data.posterior["features.num_features"]
        assert probs @ np.arange(len(probs)) == pytest.approx(float(counts.mean()))
    # Enumerate the four vectors at the posterior means.
    summary, patterns = post["features"], np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    intercept, noise = (
        data.posterior[name].values.mean(axis=(0, 1)) for name in ("intercept", "noise")
    )
    cells = norm.logpdf(FEATURES[:, None], intercept + patterns @ summary.loadings, noise)
    prior = np.where(patterns, summary.chances, 1 - summary.chances).prod(axis=1)
    expected = logsumexp(cells.sum(axis=-1), b=prior, axis=-1)
    found = np.median(data.log_likelihood["y"].values, axis=(0, 1))
    assert np.abs(found - expected).mean() < 0.15
    assert np.abs(summary.log_density - expected).mean() < 0.15
    assert post.on(FEATURES[:7]).to_arviz(num_samples=5).log_likelihood["y"].shape[-1] == 7


def test_rounding_does_not_count_against_a_family():
    y = np.round(RNG.normal(size=500))
    post = fit(models.mixture(y), y)
    terms = post.to_arviz(num_samples=50).log_likelihood["y"]
    assert float(terms.mean()) == pytest.approx(post["mix"].log_density.mean(), abs=0.01)


def test_groups_are_left_out_whole():
    family, subjects = families.Gaussian.from_data(VALUES), np.arange(120) // 6

    def model(y):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix.grouped(subjects), obs=y)

    post = fit(model, VALUES)
    terms = post.to_arviz(num_samples=200).log_likelihood["y"]
    assert terms.dims == ("chain", "draw", "groups")
    np.testing.assert_allclose(terms.mean(["chain", "draw"]), post["mix"].log_density, atol=0.5)


def test_a_series_own_segments_do_not_score_another(tmp_path):
    y = pd.Series(VALUES, pd.period_range("2020-01", periods=120, freq="M"))
    post = fit(models.change_points(y), y)
    assert post.on(y).to_arviz(num_samples=4).log_likelihood["steps"].dtype.kind == "M"
    with pytest.raises(ValueError, match="describes the training rows"):
        post.on(y * -1).to_arviz()
