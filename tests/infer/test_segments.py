"""A change-point process under every kind of inference, against enumeration."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive, Trace_ELBO, log_likelihood
from scipy import stats
from scipy.special import softmax

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families
from numpyro_nonparam.processes.change_points import ChangePoints
from tests.helpers import fit, fit_svi
from tests.segment_helpers import Enumeration, regression_evidence

Y = np.array([0.1, 0.9, 0.2, 3.1, np.nan, 4.4, 3.2, 0.3])
X = np.array([0.3, 1.2, -0.4, -0.8, 0.1, 1.0, -0.5, 0.2])
LEVELS = families.Gaussian(1.0, 0.05, 4.0, 1.0)
LINES = families.LinearRegression([1.0, 0.0], [0.05, 2.0], 4.0, 1.0)
KEY = jax.random.key(0)


def observe(series, y):
    with numpyro.plate("steps", series.batch_shape[0]):
        numpyro.sample("y", series, obs=y)


def lines(y=None):
    observe(ChangePoints("segments", LINES, 8, trend=True), y)


def shared_slope(y):
    slope = numpyro.sample("slope", dist.Normal())
    observe(ChangePoints("segments", LEVELS, len(y)), y - slope * X)


def of_levels(y, hazard=None):
    def evidence(s, e):
        return regression_evidence(y[s:e], np.ones((e - s, 1)), [1.0], 0.05, 4.0, 1.0)

    return Enumeration(len(y), evidence, hazard)


@cache
def of_lines():
    def evidence(s, e):
        design = np.vander(np.arange(e - s), 2, increasing=True)
        return regression_evidence(Y[s:e], design, [1.0, 0.0], np.array([0.05, 2.0]), 4.0, 1.0)

    return Enumeration(8, evidence)


@cache
def of_shared_slope():
    """The slope's mean and standard deviation, and the chances of a change."""
    grid = np.linspace(-2, 3, 26)
    each = [of_levels(Y - slope * X) for slope in grid]
    weights = softmax([own.log_evidence for own in each] - grid**2 / 2)
    mean = weights @ grid
    return mean, (weights @ (grid - mean) ** 2) ** 0.5, weights @ [e.change_probs for e in each]


def sample(model, *args, draws=2000):
    mcmc = MCMC(CRPGibbs(model), num_warmup=200, num_samples=draws, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc


def test_the_summary_and_the_guide_are_the_posterior():
    exact, post = of_lines(), fit(lines, Y)
    segments = post["segments"]
    np.testing.assert_allclose(segments.change_probs, exact.change_probs, atol=1e-5)
    np.testing.assert_allclose(segments.num_segments_probs, exact.count_probs, atol=1e-5)
    assert segments.change_points.tolist() == exact.best.tolist()
    assert -post.losses[-1] == pytest.approx(exact.log_evidence, abs=1e-4)
    np.testing.assert_allclose(
        segments.draw_changes(KEY, 4000).mean(0), exact.change_probs, atol=0.03
    )
    # The model's own densities give the evidence, which checks them, the guide and its atoms.
    loss = jax.jit(lambda: Trace_ELBO(1000).loss(KEY, post.params, lines, post.guide, Y))()
    assert -loss == pytest.approx(exact.log_evidence, abs=0.06)


def test_stock_svi_predictive_and_log_likelihood():
    post, result = fit_svi(lines, Y, steps=50)
    np.testing.assert_allclose(post["segments"].change_probs, of_lines().change_probs, atol=1e-5)
    sites = [
        "y",
        *(f"segments/{own}" for own in ["changes", "atoms", "intercept", "slope", "covariance"]),
    ]
    draws = Predictive(
        lines, guide=post.guide, params=result.params, num_samples=2000, return_sites=sites
    )(KEY)
    changes, intercept, slope, variance = (
        np.asarray(draws[site]) for site in sites[1:2] + sites[3:]
    )
    np.testing.assert_allclose(changes.mean(0), of_lines().change_probs, atol=0.06)
    ages = np.arange(8) - np.maximum.accumulate(changes * np.arange(8), axis=1)
    expected = stats.norm(intercept + slope * ages, variance**0.5)
    assert stats.kstest(expected.cdf(draws.pop("y")).ravel(), "uniform").pvalue > 1e-3
    pointwise = log_likelihood(lines, draws, Y)["y"]
    np.testing.assert_allclose(pointwise, np.nan_to_num(expected.logpdf(Y)), atol=1e-3, rtol=1e-3)


def test_the_sampler_draws_exactly():
    mcmc = sample(lines, Y)
    draws, exact = mcmc.get_samples(), of_lines()
    np.testing.assert_allclose(draws["segments/changes"].mean(0), exact.change_probs, atol=0.04)
    counts = np.bincount(draws["segments/num_segments"], minlength=9) / 2000
    np.testing.assert_allclose(counts, exact.count_probs, atol=0.04)
    post = Posterior.from_mcmc(mcmc, Y)
    assert post.converged
    np.testing.assert_allclose(post["segments"].change_probs, exact.change_probs, atol=1e-5)
    assert post.on(Y[::-1])["segments"].num_segments == 3


@pytest.mark.slow
def test_the_sampler_with_a_shared_slope():
    mean, spread, change_probs = of_shared_slope()
    mcmc = sample(shared_slope, Y, draws=3000)
    slopes, post = mcmc.get_samples()["slope"], Posterior.from_mcmc(mcmc, Y)
    assert (slopes.mean(), slopes.std()) == pytest.approx((mean, spread), abs=0.05)
    np.testing.assert_allclose(post["segments"].change_probs, change_probs, atol=0.05)
    assert post.on(Y)["segments"].change_points.tolist() == [3, 7]


def test_a_shared_slope_keeps_its_doubt_about_the_levels():
    # The covariate is far from 0, so the slope is 5 times as uncertain as if the levels were known.
    rng = np.random.default_rng(0)
    x, levels = rng.normal(5, 1, 150), np.repeat([0.0, 4.0, 1.0], 50)
    y = levels + 2 * x + rng.normal(0, 0.5, 150)

    def model(y):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        observe(ChangePoints("segments", families.Gaussian(0, 1e-3, 50, 12.5), 150), y - slope * x)

    design = np.c_[x, np.eye(3).repeat(50, axis=0)]
    expected = np.linalg.lstsq(design, y)[0]
    errors = 0.5 * np.linalg.inv(design.T @ design).diagonal() ** 0.5
    for post in fit(model, y), fit_svi(model, y, steps=200, rate=0.01)[0]:
        assert post["segments"].change_points.tolist() == [50, 100]
        slopes = post.guide.sample_posterior(KEY, post.params, sample_shape=(500,))["slope"]
        assert slopes.mean() == pytest.approx(expected[0], abs=errors[0] / 2)
        assert slopes.std() == pytest.approx(errors[0], rel=0.2)
    mean, low, high = post["segments"].coefficients["loc"]
    np.testing.assert_allclose(mean, expected[1:], atol=0.15)
    np.testing.assert_allclose(high - low, 3.29 * errors[1:], rtol=0.2)


def test_a_shared_noise_level_and_hazard():
    y = np.random.default_rng(0).normal(np.repeat([50.0, 58.0, 52.0, 60.0], 40), 0.7)

    def model(y):
        noise = numpyro.sample("noise", dist.HalfNormal(3.0))
        family = families.Gaussian(0.0, 1e-4, covariance=noise**2)
        observe(ChangePoints("segments", family, 160, hazard=dist.Beta(1.0, 20.0)), y)

    post = fit(model, y)
    assert post["segments"].change_points.tolist() == [40, 80, 120]
    draws = post.guide.sample_posterior(KEY, post.params, sample_shape=(500,))
    residuals = y - y.reshape(4, 40).mean(axis=1).repeat(40)
    assert draws["noise"].mean() == pytest.approx(residuals.std(), rel=0.05)
    assert draws["segments/hazard"].mean() == pytest.approx(4 / 180, rel=0.15)
    # The family's units follow the noise, and the levels must not.
    assert draws["segments/loc"][:, 20].mean() == pytest.approx(y[:40].mean(), abs=0.03)
    assert draws["segments/loc"][:, 20].std() == pytest.approx(residuals.std() / 40**0.5, rel=0.15)


def test_masks_scales_scopes_and_a_second_series():
    def model(y):
        with handlers.scope(prefix="a"):
            segments = ChangePoints("segments", families.Poisson(2.0, 0.5), 6, hazard=0.2)
            with handlers.mask(mask=y >= 0), handlers.scale(scale=2.0):
                observe(segments, y)
            numpyro.sample("other", segments.given(exposure), obs=other)

    y, other, exposure = (
        np.array([1, 0, -1, 8, 9, 4]),
        np.array([0, 3, 20, 9, 4, 2]),
        np.arange(1, 7),
    )
    rates = np.linspace(1e-3, 30, 6000)[:, None]
    each = 2 * np.where(y >= 0, stats.poisson.logpmf(y, rates), 0)
    each += stats.poisson.logpmf(other, rates * exposure)
    prior = stats.gamma.pdf(rates[:, 0], 2.0, scale=2.0)
    exact = Enumeration(
        6, lambda s, e: np.log(np.trapezoid(prior * np.exp(each[:, s:e].sum(1)), rates[:, 0])), 0.2
    )
    segments = fit(model, y)["a/segments"]
    np.testing.assert_allclose(segments.change_probs, exact.change_probs, atol=1e-4)
    assert segments.log_evidence == pytest.approx(exact.log_evidence, abs=1e-3)


@pytest.mark.slow
def test_beside_other_processes():
    rng = np.random.default_rng(0)
    y, z = rng.normal(np.repeat([0.0, 5.0], 30)), rng.normal(np.repeat([0.0, 9.0, 3.0], 20))
    clusters = families.Gaussian.from_data(y)

    def model(y):
        hazard = numpyro.sample("hazard", dist.Beta(1.0, 10.0))
        numpyro.sample("y", ChangePoints("first", LEVELS, 60, hazard=hazard), obs=y)
        numpyro.sample("z", ChangePoints("second", LEVELS, 60, hazard=hazard), obs=z)
        mix = DPMixture("mix", clusters)
        with numpyro.plate("rows", 60):
            numpyro.sample("rows_y", mix, obs=y)

    post = fit(model, y)
    assert post["first"].change_points.tolist() == [30]
    assert post["second"].change_points.tolist() == [20, 40]
    assert post["mix"].num_clusters == 2


def penalised(y):
    segments = ChangePoints("segments", LEVELS, 8)
    numpyro.factor("penalty", -segments.changes.sum())
    observe(segments, y)


def shifted_by_itself(y):
    segments = ChangePoints("segments", LEVELS, 8)
    observe(segments, y - segments.atoms[:, 0])


def transformed(y):
    series = ChangePoints("segments", LEVELS, 8)
    observe(dist.TransformedDistribution(series, dist.transforms.ExpTransform()), np.exp(X))


def nested(y):
    with numpyro.plate("steps", 8):
        numpyro.sample("y", ChangePoints("segments", LEVELS, 8), obs=y)


def latent_series(y):
    state = numpyro.sample("state", ChangePoints("segments", LEVELS, 8))
    numpyro.sample("y", dist.Normal(state, 0.3), obs=np.nan_to_num(y))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (penalised, "'penalty' depends on 'segments/changes'"),
        (shifted_by_itself, "depend on 'segments/atoms'"),
        (transformed, "censored or transformed"),
        (nested, "Move it out of the plate"),
        (handlers.condition(lines, {"segments/changes": np.zeros(8)}), "is conditioned"),
        (handlers.scale(lines, 2.0), "masked or scaled"),
        (latent_series, "the series 'state' is latent. Use CRPGibbs"),
    ],
)
def test_a_model_that_it_would_misfit_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        fit(model, Y)


def test_nuts_is_refused_with_the_alternative():
    with pytest.raises(ValueError, match=r"are discrete.* Use `CRPGibbs`"):
        MCMC(NUTS(lines), num_warmup=1, num_samples=1, progress_bar=False).run(KEY, Y)


@pytest.mark.slow
def test_the_sampler_with_a_latent_series():
    def model(y):
        family = families.Gaussian(1.0, 0.05, covariance=0.3)
        state = numpyro.sample("state", ChangePoints("segments", family, 8))
        numpyro.sample("y", dist.Normal(state, 0.4), obs=y)

    def evidence(s, e):
        covariance = 0.46 * np.eye(e - s) + 0.3 / 0.05
        return stats.multivariate_normal(np.ones(e - s), covariance).logpdf(y[s:e])

    y = np.nan_to_num(Y, nan=2.0)
    found = Posterior.from_mcmc(sample(model, y, draws=4000), y)["segments"]
    np.testing.assert_allclose(found.change_probs, Enumeration(8, evidence).change_probs, atol=0.05)
