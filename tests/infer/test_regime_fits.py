"""Variational fits of a chain, in closed form and by gradients."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import Predictive
from scipy import stats

from numpyro_nonparam import HDPHMM, families
from numpyro_nonparam.truncation import TruncationWarning
from tests import regime_helpers as series
from tests.helpers import fit, fit_svi
from tests.regime_helpers import assert_abac, chain_of, level, levels

KNOWN = families.Gaussian(0.0, 1 / 25, covariance=1.0)


def test_the_bound_lies_just_under_the_evidence():
    y, options = np.array([-6, -5.5, 6, np.nan, 7.0]), {"row_concentration": 1.0, "stickiness": 2.0}
    evidence = series.exact_posterior(
        y, np.arange(5) == 0, lambda y: series.normal_evidence(y, 5), concentration=1.0, **options
    )[2]
    post = fit(chain_of(KNOWN, **options), y)
    assert post["hmm"].num_regimes == 2
    assert evidence - 3 < -post.losses[-1] < evidence
    assert np.all(np.diff(post.losses) < 0)


def test_three_regressions_give_their_coefficients_and_transitions():
    x, y = series.regressions()
    model = chain_of(families.LinearRegression.from_data(x, y), HDPHMM.given)
    found = fit(model, y, x)["hmm"]
    assert_abac(found)
    a, b, c = found.labels[[50, 150, 350]]
    slope = found.intervals()["slope"]
    for regime, own in enumerate((a, b, c)):
        line = stats.linregress(x[regime == series.PATTERN], y[regime == series.PATTERN])
        ends = line.slope + 1.645 * line.stderr * np.array([0, -1, 1])
        np.testing.assert_allclose([part[own] for part in slope], ends, atol=0.01)
    # A stays 198 times and leaves twice, and the prior adds 50 stays and one more move.
    assert found.transitions[a, a] == pytest.approx(248.4 / 251, abs=0.002)
    assert found.transitions[b, a] > 3 * found.transitions[b, c]
    assert found.change_probs.sum() == pytest.approx(3, abs=0.2)
    np.testing.assert_allclose(found.probs.sum(axis=1), 1)
    assert np.std(found.fitted[:, 0] - y) == pytest.approx(0.3, abs=0.03)
    with pytest.raises(ValueError, match="pass `x`"):
        found.forecast(2)
    np.testing.assert_allclose(found.forecast(2, [0.0, 1.0]).mean, -1, atol=0.15)


def test_covariates_beside_a_trend_are_matched_by_name():
    rain, y = series.regressions()
    x = pd.DataFrame({"step": np.arange(400), "rain": rain, "wind": np.cos(np.arange(400))})
    family = families.LinearRegression.from_data(x, y)
    model = chain_of(family, lambda hmm, x, step=0: hmm.given(x, trend=True, first_step=step))
    post = fit(model, y, x[["rain", "wind"]])
    later = post.on(y[200:], x[["wind", "rain"]][200:], 200)["hmm"]
    np.testing.assert_allclose(later.fitted[5:], post["hmm"].fitted[205:], atol=1e-6)
    with pytest.raises(ValueError, match=r"lacks the columns \['wind'\]"):
        post.on(y, x[["rain", "step"]])
    with pytest.raises(ValueError, match="`first_step` has 2 entries"):
        post.on(y, x, [0, 1])["hmm"].labels  # noqa: B018


def test_the_predictive_density_integrates_to_one():
    y, grid = levels(), np.linspace(-40, 40, 801)
    model = chain_of(KNOWN, lambda hmm, lengths: hmm.sequences(lengths))
    post = fit(model, y, [400])
    pairs = np.c_[np.full_like(grid, 5.0), grid].ravel()
    density = np.exp(post.on(pairs, [2] * len(grid))["hmm"].log_density)[:, 1]
    assert density.sum() * 0.1 == pytest.approx(1, abs=1e-3)


def test_fast_switching_is_found_without_stickiness():
    rng, chances = np.random.default_rng(0), np.array([[1, 9, 0], [0, 2, 8], [7, 0, 3]]) / 10
    z = [0]
    for _ in range(1499):
        z.append(rng.choice(3, p=chances[z[-1]]))
    y = rng.poisson(np.array([1, 10, 30])[z])
    found = fit(chain_of(families.Poisson.from_data(y), stickiness=0.0), y)["hmm"]
    order = np.argsort(found.atoms["rate"])
    np.testing.assert_allclose(found.transitions[order][:, order], chances, atol=0.06)


def test_concentrations_are_learned():
    rng = np.random.default_rng(0)
    y = rng.normal(10.0 * (np.cumsum(rng.random(3000) < 0.1) % 4))
    priors = {"concentration": dist.Gamma(1.0, 1.0), "stickiness": dist.LogNormal(3.0, 2.0)}
    post = fit(chain_of(families.Gaussian.from_data(y), **priors), y)
    assert post["hmm"].num_regimes == 4
    assert 1 < np.exp(post.params["hmm/stickiness_auto_start"][0]) < 15


def test_capacity_grows_and_a_cap_warns():
    y = np.random.default_rng(0).normal(np.tile(np.repeat(10.0 * np.arange(25), 20), 2))
    family = families.Gaussian(120.0, 1e-4, covariance=1.0)
    assert fit(chain_of(family), y)["hmm"].num_regimes == 25
    with pytest.raises(ValueError, match="Pass truncation="):
        fit_svi(chain_of(family), y)
    with pytest.warns(TruncationWarning):
        assert fit(chain_of(KNOWN, truncation=2), levels())["hmm"].num_regimes == 2


def test_sites_plates_and_lengths_are_the_same_sequences():
    def by_sites(first, second):
        hmm = HDPHMM("hmm", KNOWN)
        numpyro.sample("first", hmm, obs=first)
        numpyro.sample("second", hmm, obs=second)

    def by_plates(y, kept):
        hmm = HDPHMM("hmm", KNOWN)
        with (
            numpyro.plate("series", 2, dim=-2),
            numpyro.plate("time", 250),
            handlers.mask(mask=kept),
        ):
            numpyro.sample("y", hmm, obs=y)

    y = levels()
    padded = np.append(y, np.zeros(100)).reshape(2, 250)
    first = fit(chain_of(KNOWN, lambda hmm: hmm.sequences([250, 150])), y)
    assert [own.tolist() for own in first["hmm"].change_points] == [[100, 200], [50]]
    assert fit(by_sites, y[:250], y[250:]).losses[-1] == pytest.approx(first.losses[-1])
    masked = fit(by_plates, padded, np.arange(500).reshape(2, 250) < 400)["hmm"]
    np.testing.assert_array_equal(np.hstack(masked.labels)[:400], np.hstack(first["hmm"].labels))


@pytest.mark.slow
@pytest.mark.parametrize("component", [KNOWN, level])
def test_stock_svi_keeps_the_fit(component):
    y = levels()
    model = chain_of(component, truncation=6, row_concentration=dist.Gamma(2.0, 1.0))
    post, result = fit_svi(model, y, steps=100, rate=0.02)
    assert_abac(post["hmm"])
    # Trace_ELBO sums the labels out within each draw, which is a little tighter.
    assert result.losses[-50:].mean() == pytest.approx(post.losses[-1], abs=6)
    draws = Predictive(model, guide=post.guide, params=post.params, num_samples=20)
    simulated = draws(jax.random.key(0), None, steps=300)["y"]
    assert np.mean(np.abs(np.abs(simulated) - 2.5) < 5.5) > 0.95


def test_a_callable_shares_a_site_with_the_rest_of_the_model():
    def model(y, x):
        slope = numpyro.sample("slope", dist.Normal(0.0, 3.0))

        def component():
            loc = numpyro.sample("loc", dist.Normal(0.0, 5.0))
            return lambda x: dist.Normal(loc + slope * x, 1.0)

        numpyro.sample("y", HDPHMM("hmm", component).given(x), obs=y)

    x = np.random.default_rng(1).normal(size=400)
    y = levels() + 2 * x
    y[140:160] = np.nan
    post = fit(model, y, x)
    assert_abac(post["hmm"])
    np.testing.assert_allclose(np.sort(post["hmm"].atoms["loc"]), [-5, 0, 5], atol=0.3)
    assert post.params["slope_auto_start"][0] == pytest.approx(2, abs=0.15)
    assert post["hmm"].log_density.sum() / 380 == pytest.approx(-1.47, abs=0.1)
    np.testing.assert_allclose(post["hmm"].forecast(1, [1.0]).mean, -3, atol=0.4)


@pytest.mark.slow
def test_a_callable_matches_the_closed_form():
    y = levels()
    closed, by_gradients = (fit(chain_of(component), y) for component in (KNOWN, level))
    assert by_gradients.losses[-1] == pytest.approx(closed.losses[-1], abs=0.5)
    np.testing.assert_allclose(
        by_gradients["hmm"].atoms["loc"].sum(), closed["hmm"].atoms["loc"].sum(), atol=0.02
    )


@pytest.mark.slow
def test_regimes_of_symbols_under_a_callable():
    def component():
        return dist.Categorical(numpyro.sample("probs", dist.Dirichlet(np.ones(4))))

    rng, probs = (
        np.random.default_rng(0),
        np.array([[9, 0, 0, 9], [0, 9, 9, 0], [9, 9, 0, 0]]) + 0.5,
    )
    y = np.array([rng.choice(4, p=own / own.sum()) for own in probs[series.PATTERN]])
    assert_abac(fit(chain_of(component), y)["hmm"], within=6)


def test_an_atom_used_elsewhere_is_not_dropped():
    def model(y):
        with handlers.trace() as sites:
            hmm = HDPHMM("hmm", KNOWN, truncation=4)
        numpyro.factor("pull", -50 * (sites["hmm/loc"]["value"] ** 2).sum())
        numpyro.sample("y", hmm, obs=y)

    y = np.random.default_rng(0).normal(2.0, size=100)
    post = fit(model, y)
    assert "gradient steps" in post.guide.explain()
    assert post["hmm"].atoms["loc"] == pytest.approx([y.sum() / 200], abs=0.02)


def bent(how):
    def model(y):
        stickiness = 10 * numpyro.sample("s", dist.Exponential()) if how == "tied" else 50.0
        hmm = HDPHMM("hmm", KNOWN, stickiness=stickiness)
        if how == "factor":
            numpyro.factor("stay", hmm.transitions[0, 0])
        with (
            numpyro.plate("time", len(y), 50 if how == "subsampled" else None) as index,
            handlers.scale(scale=2.0) if how == "scaled" else handlers.trace(),
        ):
            numpyro.sample("y", hmm, obs=y[index] if how == "subsampled" else y)

    return model


@pytest.mark.parametrize("how", ["tied", "factor", "subsampled", "scaled"])
def test_other_models_are_refused(how):
    with pytest.raises(ValueError, match="'stay' depends" if how == "factor" else how):
        fit(bent(how), jax.numpy.asarray(levels()))
