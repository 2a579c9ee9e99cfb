"""Mixtures with covariates, groups, censoring and latent rows."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import Predictive, Trace_ELBO
from sklearn.metrics import adjusted_rand_score

from benchmarks.problems import with_gaps
from numpyro_nonparam import DPMixture, Gate, families
from tests.helpers import fit, fit_svi, normal_component

KEY = jax.random.key(0)


def given(make_mixture):
    def model(x, y=None):
        mix = make_mixture()
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", mix.given(x), obs=y)

    return model


def two_lines(rows=400):
    rng = np.random.default_rng(0)
    x, labels = rng.uniform(-3, 3, rows), np.arange(rows) % 2
    return x, rng.normal(np.where(labels, 2 * x, 5 - x), 0.2)


def test_a_mixture_of_regressions_in_any_units():
    x, y = two_lines()
    x, y = 1e4 + 100 * x, 1e-3 * y
    family = families.LinearRegression.from_data(x, y)
    post, _ = fit_svi(given(lambda: DPMixture("mix", family)), x, y)
    atoms, order = post["mix"].atoms, np.argsort(post["mix"].atoms["slope"])
    assert "gradient" not in post.guide.explain()
    assert_allclose(atoms["slope"][order] * 1e5, [-1, 2], atol=0.03)
    assert_allclose((atoms["intercept"] + 1e4 * atoms["slope"])[order] * 1e3, [5, 0], atol=0.06)
    assert_allclose(atoms["covariance"] ** 0.5 * 1e3, 0.2, rtol=0.2)
    forecast = post["mix"].predictive([1e4])
    assert_allclose(forecast.mean * 1e3, 2.5, atol=0.2)
    assert_allclose(forecast.quantile([0.25, 0.75])[:, 0] * 1e3, [0, 5], atol=0.1)
    assert_allclose(
        forecast.log_density([0.0]), post.on([1e4], [0.0])["mix"].log_density, atol=0.05
    )


def test_a_function_of_covariates():
    def line():
        a, b = numpyro.sample("a", dist.Normal(0, 10)), numpyro.sample("b", dist.Normal(0, 10))
        return lambda x: dist.Normal(a + b * x, 0.2)

    x, y = two_lines()
    post = fit(given(lambda: DPMixture("mix", line)), x, y)
    assert_allclose(np.sort(post["mix"].atoms["b"]), [-1, 2], atol=0.03)
    draws = post["mix"].predictive(np.zeros(3)).sample(KEY, 1000)
    assert draws.shape == (1000, 3) and 0.4 < np.mean(np.abs(draws) < 1) < 0.6


def test_several_outputs_make_a_vector_autoregression():
    rng, series = np.random.default_rng(0), np.zeros((1201, 2))
    matrices = np.array([[[0.9, 0.2], [-0.3, 0.7]], [[-0.7, 0.0], [0.1, -0.6]]])
    for t in range(1200):
        series[t + 1] = series[t] @ matrices[t // 100 % 2] + rng.normal(size=2)
    x, y = series[:-1], series[1:].copy()
    y[::9, 0] = np.nan
    family = families.LinearRegression.from_data(x, y)
    slopes = fit(given(lambda: DPMixture("mix", family)), x, y)["mix"].atoms["slope"]
    assert_allclose(slopes[np.argsort(-slopes[:, 0, 0])], matrices, atol=0.12)


def test_exposures_and_trials():
    rng, labels = np.random.default_rng(0), np.arange(600) % 2
    sizes = rng.integers(20, 200, 600)
    events, successes = rng.poisson(sizes * (0.1 + labels)), rng.binomial(sizes, 0.2 + labels / 2)
    poisson = families.Poisson.from_data(events, exposure=sizes)
    binomial = families.Binomial.from_data(successes, sizes)
    rates = fit(given(lambda: DPMixture("mix", poisson)), sizes, events)["mix"].atoms["rate"]
    chances = fit(given(lambda: DPMixture("mix", binomial)), sizes, successes)["mix"].atoms["probs"]
    assert_allclose([np.sort(rates), np.sort(chances)], [[0.1, 1.1], [0.2, 0.7]], atol=0.02)


@pytest.mark.parametrize(
    ("link", "run"),
    [("logit", fit), pytest.param("probit", lambda *a: fit_svi(*a)[0], marks=pytest.mark.slow)],
)
def test_density_regression(link, run):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 400)
    y = rng.normal(np.where(x < 0, 2 * x, 5 - x), 0.2)
    family, gate = families.LinearRegression.from_data(x, y), Gate(x, link)
    post = run(given(lambda: DPMixture("mix", family, gate=gate)), x, y)
    new = np.array([-2.5, -2, -1, -0.5, 1, 2, 2.5])
    truth, forecast = np.where(new < 0, 2 * new, 5 - new), post["mix"].predictive(new)
    assert post["mix"].num_clusters == 2
    assert_allclose(forecast.mean, truth, atol=0.1)
    assert_allclose(
        forecast.quantile([0.05, 0.95]) - truth, np.outer([-0.33, 0.33], np.ones(7)), atol=0.12
    )
    draws = Predictive(post.model, guide=post.guide, params=post.params, num_samples=200)(KEY, new)
    assert_allclose(np.median(draws["y"], axis=0), truth, atol=0.15)


def at_equal_weights(component):
    with handlers.substitute(data={"mix/sticks": np.zeros(1)}):
        return DPMixture("mix", component)


def test_a_group_has_one_label():
    y, index = np.array([0, 1, 0, 0, 9, 7, 8, 11, 0, 0, 1, 0]), np.repeat(["c", "a", "b"], 4)
    mix, order = (
        at_equal_weights(dist.Poisson(np.array([0.5, 9.0]))),
        np.random.default_rng(0).permutation(12),
    )
    assert_allclose(mix.grouped(index[order]).log_prob(y[order]).sum(), -15.9968, atol=1e-3)
    traced = jax.jit(lambda index: mix.grouped(index).log_prob(y).sum())(np.repeat([70, 3, 500], 4))
    assert_allclose(traced, -15.9968, atol=1e-3)
    kept = np.arange(12) != 5
    assert_allclose(
        mix.grouped(index).mask(kept).log_prob(y).sum(),
        mix.grouped(index[kept]).log_prob(y[kept]).sum(),
        1e-6,
    )
    high = mix.grouped(index).sample(KEY, (500,)).reshape(500, 3, 4) > 3
    assert np.mean(high.all(-1) | ~high.any(-1)) > 0.93


def subjects(seed=0):
    rng = np.random.default_rng(seed)
    index, labels = np.repeat(np.arange(30), rng.integers(2, 13, 30)), np.arange(30) % 3
    x = rng.normal(size=len(index))
    return index, x, rng.normal(3.0 * (labels[index] - 1) + 0.5 * x, 0.5), labels


def test_groups_in_closed_form():
    index, x, y, labels = subjects()
    family = families.LinearRegression.from_data(x, y)

    def model(index, x, y):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix.given(x).grouped(index), obs=y)

    post, result = fit_svi(model, index, x, y)
    assert "gradient" not in post.guide.explain()
    assert adjusted_rand_score(labels, post["mix"].labels) == 1
    assert_allclose(result.losses.mean(), post.losses[-1], atol=3)
    assert post["mix"].log_density.shape == (30,)


def one_label_each(index, x, y):
    slope, noise = (
        numpyro.sample("slope", dist.Normal(0, 2)),
        numpyro.sample("noise", dist.HalfNormal(1)),
    )

    def component():
        intercept = numpyro.sample("loc", dist.Normal(0.0, 5.0))
        return lambda x: dist.Normal(intercept + slope * x, noise)

    mix = DPMixture("mix", component)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", mix.given(x).grouped(index), obs=y)


def random_effects(index, x, y):
    slope, noise = (
        numpyro.sample("slope", dist.Normal(0, 2)),
        numpyro.sample("noise", dist.HalfNormal(1)),
    )
    mix = DPMixture("mix", families.Gaussian(0.0, 0.01, 4.0, 0.4))
    with numpyro.plate("subjects", 30):
        intercept = numpyro.sample("intercept", mix)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(intercept[index] + slope * x, noise), obs=y)


@pytest.mark.parametrize("model", [one_label_each, random_effects])
@pytest.mark.parametrize(
    ("seed", "run"), [(0, fit), pytest.param(1, lambda *a: fit_svi(*a)[0], marks=pytest.mark.slow)]
)
def test_subjects_with_a_shared_slope(model, seed, run):
    *data, labels = subjects(seed)
    post = run(model, *data)
    assert post["mix"].num_clusters == 3 and adjusted_rand_score(labels, post["mix"].labels) == 1
    assert_allclose(np.sort(post["mix"].atoms["loc"]), [-3, 0, 3], atol=0.3)
    assert abs(post.params["slope_auto_start"][0] - 0.5) < 0.1


def test_subsampling_may_not_cut_groups():
    def model(index, y):
        mix = DPMixture("mix", normal_component)
        with numpyro.plate("rows", len(y), subsample_size=10) as rows:
            numpyro.sample("y", mix.grouped(jnp.asarray(index)[rows]), obs=jnp.asarray(y)[rows])

    with pytest.raises(ValueError, match="cut groups"):
        fit(model, subjects()[0], subjects()[2])


def test_a_censored_row():
    mix = at_equal_weights(dist.Exponential(np.array([1.0, 0.1])))
    assert_allclose(dist.RightCensoredDistribution(mix, True).log_prob(5.0), -1.1821, atol=1e-4)


def exponential_component():
    return dist.Exponential(numpyro.sample("rate", dist.Gamma(0.5, 0.5)))


@pytest.mark.parametrize(
    "component", [families.Exponential(0.5, 0.5), exponential_component], ids=["family", "callable"]
)
def test_censored_times(component):
    times = np.random.default_rng(0).exponential(np.repeat([0.2, 10.0], 1000))

    def model(times, censored):
        mix = DPMixture("mix", component)
        with numpyro.plate("rows", len(times)):
            numpyro.sample("t", dist.RightCensoredDistribution(mix, censored), obs=times)

    post, result = fit_svi(model, np.minimum(times, 12), times > 12)
    assert ("gradient" in post.guide.explain()) == callable(component)
    assert_allclose(np.sort(post["mix"].atoms["rate"]), [0.1, 5], rtol=0.15)
    assert_allclose(result.losses.mean(), post.losses[-1], atol=10)
    assert_allclose(post["mix"].predictive().cdf(12.0), 1 - np.exp(-1.2) / 2, atol=0.02)


def test_a_transformed_mixture():
    y = np.random.default_rng(0).lognormal(np.repeat([-2.0, 2.0], 200), 0.3)

    def model(y):
        mix = dist.TransformedDistribution(
            DPMixture("mix", normal_component), dist.transforms.ExpTransform()
        )
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    assert_allclose(np.sort(fit(model, y)["mix"].atoms["loc"]), [-2, 2], atol=0.06)


def test_beta_components():
    def component():
        return dist.Beta(
            numpyro.sample("a", dist.LogNormal(1, 1.5)), numpyro.sample("b", dist.LogNormal(1, 1.5))
        )

    def model(y):
        mix = DPMixture("mix", component)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    rng = np.random.default_rng(0)
    post = fit(model, np.append(rng.beta(5, 15, 150), rng.beta(15, 5, 150)))
    density = np.exp(post.on(np.linspace(0.005, 0.995, 100))["mix"].log_density)
    peaks = (density[1:-1] > density[:-2]) & (density[1:-1] > density[2:])
    assert post["mix"].num_clusters == peaks.sum() == 2 and density[0] < 0.1


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda mix, x: mix, r"use `mix.given\(x\)`"),
        (lambda mix, x: mix.given(np.column_stack([x, x])), "each row must have 1 covariates"),
        (lambda mix, x: mix.given(np.where(x > 2.9, np.nan, x)), "covariates may not be missing"),
        (lambda mix, x: mix.given(x).grouped([1, 2]), "a group for each row"),
    ],
)
def test_misuse(use, message):
    x, y = two_lines()
    family = families.LinearRegression.from_data(x, y)
    with pytest.raises(ValueError, match=message):
        fit(lambda: numpyro.sample("y", use(DPMixture("mix", family), x), obs=y))


def test_noisy_random_effects_are_one_cluster_and_the_bound_is_a_bound():
    y = np.random.default_rng(0).normal(0, np.hypot(0.5, 1.5), 300)

    def model(y):
        mix = DPMixture("mix", families.Gaussian(0.0, 0.01, 4.0, 0.4), truncation=6)
        with numpyro.plate("studies", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", mix), 1.5), obs=y)

    post = fit(model, y)
    sampled = jax.jit(lambda: Trace_ELBO(200).loss(KEY, post.params, post.model, post.guide, y))()
    assert post["mix"].num_clusters == 1
    assert_allclose(post.losses[-1], sampled, atol=10)


@pytest.mark.parametrize("family", [families.Gaussian, families.StudentT])
def test_groups_whose_rows_have_gaps(family):
    rng, index = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    whole = rng.normal(3.0 * (index % 3)[:, None], size=(300, 2))
    y = with_gaps(whole)
    family = family.from_data(y)
    post = fit(lambda: numpyro.sample("y", DPMixture("mix", family).grouped(index), obs=y))
    assert "gradient" not in post.guide.explain() and np.diff(post.losses).max() < 1e-8
    assert adjusted_rand_score(np.arange(60) % 3, post["mix"].labels) == 1
    assert (post["mix"].imputed - whole)[np.isnan(y)].std() < 1.3
    assert np.isfinite(post["mix"].log_density).all()
