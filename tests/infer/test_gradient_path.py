"""``StickVI`` on models with no closed form."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions.transforms import OrderedTransform
from sklearn.metrics import adjusted_rand_score

from benchmarks.problems import NORMAL_MEANS, four_blobs, three_normals
from numpyro_nonparam import GEM, DPMixture, StickVI, families
from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import (
    blob_component,
    compilations,
    fit,
    fit_svi,
    four_blobs_model,
    normal_component,
    observing,
    three_normals_model,
)

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]
both_ways = pytest.mark.parametrize(
    "run", [fit, lambda *args, seed: fit_svi(*args, seed=seed)[0]], ids=["StickVI", "SVI"]
)


def assert_three_normals(summary):
    assert summary.num_clusters == 3
    assert_allclose(summary.weights, 1 / 3, atol=0.05)
    assert_allclose(np.sort(summary.atoms["loc"]), NORMAL_MEANS, atol=0.05)


@both_ways
@pytest.mark.parametrize("seed", SEEDS)
def test_three_normals(run, seed):
    assert_three_normals(run(three_normals_model, three_normals(seed)[0], seed=seed)["mix"])


@both_ways
@pytest.mark.parametrize("seed", SEEDS)
def test_four_blobs(run, seed):
    y, labels = four_blobs(seed)
    summary = run(four_blobs_model, y, seed=seed)["mix"]
    assert summary.num_clusters == 4 and adjusted_rand_score(labels, summary.labels) > 0.99


def test_a_ready_distribution_with_ordered_means():
    def mixture():
        means = dist.Normal().expand([10]).to_event(1)
        loc = numpyro.sample("means", dist.TransformedDistribution(means, OrderedTransform()))
        with numpyro.plate("components", 10):
            scale = numpyro.sample("sds", dist.HalfNormal(1.0))
        concentration = numpyro.sample("alpha", dist.Gamma(1.0, 1.0))
        return DPMixture("mix", dist.Normal(loc, scale), concentration=concentration)

    post = fit(observing(mixture), three_normals()[0])
    assert_three_normals(post["mix"])
    assert_allclose(post["mix"].atoms["means"], post["mix"].atoms["loc"])
    grid = np.arange(-8, 8, 0.02)
    assert_allclose(np.exp(post.on(grid)["mix"].log_density).sum() * 0.02, 1, atol=0.01)


def test_it_agrees_with_the_closed_form_where_there_is_one():
    y, _ = four_blobs()
    family = families.Gaussian(np.zeros(2), 0.2, covariance=1.0)
    exact = fit(observing(lambda: DPMixture("mix", family, concentration=0.1, truncation=10)), y)
    post = fit(four_blobs_model, y)
    assert_allclose(post.losses[-1], exact.losses[-1], atol=0.05)
    assert_allclose(post["mix"].log_density, exact["mix"].log_density, atol=0.05)


def test_splits_find_what_the_gaussian_guess_cannot_and_capacity_grows():
    def component():
        return dist.Normal(numpyro.sample("loc", dist.Normal(0.0, 50.0)), 0.1)

    # A flat density needs many narrow components, though a few broad Gaussians would do.
    y = np.random.default_rng(0).uniform(0, 8, 1500)
    post = fit(observing(lambda: DPMixture("mix", component)), y)
    assert post["mix"].num_clusters > 20
    assert_allclose(post["mix"].log_density.mean(), -np.log(8), atol=0.05)


def test_merges_join_what_the_gaussian_guess_cuts_up():
    def component():
        return dist.Exponential(numpyro.sample("rate", dist.LogNormal(0.0, 5.0)))

    y = np.random.default_rng(0).exponential(np.repeat([1.0, 100.0], 500))
    summary = fit(observing(lambda: DPMixture("mix", component)), y)["mix"]
    assert_allclose(np.sort(summary.atoms["rate"]), [0.01, 1], rtol=0.15)


def test_counts():
    def component():
        return dist.Poisson(numpyro.sample("rate", dist.Gamma(1.0, 0.05)))

    y = np.random.default_rng(0).poisson(np.repeat([1.0, 12.0, 50.0], 300))
    summary = fit(observing(lambda: DPMixture("mix", component)), y.astype(float).tolist())["mix"]
    assert_allclose(np.sort(summary.atoms["rate"]), [1, 12, 50], rtol=0.15)


@pytest.mark.parametrize(("scale", "shift"), [(1000.0, 50_000.0), (0.001, 0.0)])
def test_any_units(scale, shift):
    def component():
        loc = numpyro.sample("loc", dist.Normal(shift, scale))
        return dist.Normal(loc, numpyro.sample("scale", dist.HalfNormal(scale)))

    y = three_normals()[0] * scale + shift
    summary = fit_svi(observing(lambda: DPMixture("mix", component)), y)[0]["mix"]
    assert_allclose((np.sort(summary.atoms["loc"]) - shift) / scale, NORMAL_MEANS, atol=0.05)


def test_data_that_float32_cannot_tell_apart_is_refused():
    with pytest.raises(ValueError, match="enable_x64"):
        fit(three_normals_model, three_normals()[0] + 1.7e9)


def test_many_rows_keep_a_small_cluster():
    y = np.append(three_normals(rows=20_000)[0], np.linspace(5, 5.3, 10))
    summary = fit(observing(lambda: DPMixture("mix", normal_component)), y)["mix"]
    assert_allclose(np.sort(summary.atoms["loc"]), [-2, 0, 2, 5.15], atol=0.05)


def test_a_shared_latent_and_a_param_are_fitted_alongside():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = rng.normal(np.repeat([-3.0, 3.0], 300) + 0.7 * x, 0.5)

    def model(x, y):
        noise = numpyro.param("noise", 2.0, constraint=dist.constraints.positive)
        slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
        mix = DPMixture("mix", lambda: dist.Normal(numpyro.sample("loc", dist.Normal(0, 5)), noise))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y - slope * x)

    post = fit(model, x, y)
    assert_allclose(np.sort(post["mix"].atoms["loc"]), [-3, 3], atol=0.1)
    assert_allclose(
        [post.params["slope_auto_start"][0], post.params["noise"]], [0.7, 0.5], atol=0.06
    )


def test_an_extra_factor_is_never_dropped():
    y = np.random.default_rng(0).normal(3.0, 1.0, 100)
    family = families.Gaussian(0.0, 0.01, covariance=1.0)

    def mixture():
        mix = DPMixture("mix", family, truncation=1)
        numpyro.factor("pull", -50 * jnp.sum(mix.component.mean**2))
        return mix

    post = fit(observing(mixture), y)
    assert "'pull' depends on 'mix/atoms'" in post.guide.explain()
    assert_allclose(post["mix"].atoms["loc"], y.sum() / 200.01, atol=0.01)


def test_a_cap_that_binds_warns():
    with pytest.warns(TruncationWarning, match="binds"):
        fit(observing(lambda: DPMixture("mix", blob_component, truncation=3)), four_blobs()[0])


def test_running_out_of_steps_warns():
    import jax

    with pytest.warns(UserWarning, match="did not converge"):
        post = StickVI(four_blobs_model, max_steps=1).run(jax.random.key(0), four_blobs()[0])
    assert not post.converged


@pytest.mark.parametrize(
    "mixture",
    [
        lambda weights, component: StickMixture(jnp.log(weights), component),
        lambda weights, component: dist.MixtureSameFamily(dist.Categorical(weights), component),
    ],
    ids=["StickMixture", "MixtureSameFamily"],
)
def test_a_finite_mixture_of_gem_weights(mixture):
    def make():
        weights = numpyro.sample("weights", GEM(1.0, 10))
        with numpyro.plate("components", 10):
            return mixture(weights, normal_component())

    assert_three_normals(fit(observing(make), three_normals()[0])["weights"])


def test_a_second_fit_with_similar_rows_compiles_nothing():
    def slope():
        slope = numpyro.sample("slope", dist.Normal(0.0, 5.0))
        return lambda x: dist.Normal(slope * x, 0.1)

    def model(x, y):
        mix = DPMixture("mix", slope)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix.given(x), obs=y)

    for rows, slopes in [(200, [-2.0, 3.0]), (230, [-3.0, 1.0, 4.0])]:
        rng = np.random.default_rng(rows)
        x, labels = rng.uniform(1, 2, rows), rng.integers(len(slopes), size=rows)
        with compilations() as compiled:
            mix = fit(model, x, rng.normal(np.take(slopes, labels) * x, 0.1))["mix"]
            found = mix.atoms["slope"][mix.labels]
        np.testing.assert_allclose(found, np.take(slopes, labels), atol=0.05)
    assert not compiled
