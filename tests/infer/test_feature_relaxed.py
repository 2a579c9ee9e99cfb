"""Features under other likelihoods, and the guides' draws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

from benchmarks.feature_problems import five_features, matched, planted, planted_bernoulli
from numpyro_nonparam import IBP, AutoIBPGuide, AutoStickGuide, DPMixture, Posterior
from numpyro_nonparam.infer.features.factors import FeatureDraws
from numpyro_nonparam.truncation import TruncationWarning
from tests.feature_helpers import assert_recovers, bernoulli, feature_model, known_noise
from tests.helpers import fit, fit_svi, four_blobs_model

slow = pytest.mark.slow


def test_bernoulli_under_stock_svi_and_on_new_rows():
    y, z, loadings = planted_bernoulli(rows=307)
    post, result = fit_svi(feature_model(bernoulli), y[:300], rate=0.01, steps=500)
    assert "z: relaxed" in post.guide.explain()
    assert_recovers(post["features"], z[:300], loadings, wrong=0.05, error=0.3)
    assert np.mean(result.losses[:100]) == pytest.approx(post.losses[-1], rel=0.01)
    order = matched(post["features"].probs, z[:300])[0]
    assert np.mean((post.on(y[300:])["features"].probs[:, order] > 0.5) == z[300:]) > 0.9


@slow
@pytest.mark.parametrize("seed", range(1, 9))
def test_bernoulli_on_other_seeds(seed):
    y, z, _ = planted_bernoulli(seed)
    assert_recovers(fit(feature_model(bernoulli), y, seed=seed)["features"], z, wrong=0.05)


def test_coin_flips_have_no_features():
    y = np.random.default_rng(0).integers(2, size=(200, 20))
    summary = fit(feature_model(bernoulli), y)["features"]
    assert summary.probs.shape == (200, 0) and summary.loadings.shape == (0, 20)


def test_poisson_with_positive_loadings_and_missing_cells():
    rng, z = np.random.default_rng(1), planted(0, 200, 1, 3, chances=(0.2, 0.8))[1]
    loadings = rng.gamma(1.0, 8.0, (3, 20))
    y, seen = rng.poisson(z @ loadings + 0.1), rng.random((200, 20)) < 0.8
    model = feature_model(
        lambda a: lambda z: dist.Poisson(z @ a + 0.1).mask(seen), dist.Gamma(1.0, 0.1)
    )
    summary = fit(model, np.where(seen, y, -1))["features"]
    assert_recovers(summary, z, loadings, wrong=0.01, error=0.1)
    assert np.std((summary.imputed - z @ loadings)[~seen]) < 1


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 4))])
def test_features_times_real_weights(seed):
    def likelihood(loadings):
        sd = numpyro.sample("sd", dist.HalfNormal(1.0))
        weights = dist.Normal().expand([len(loadings)]).to_event(1)
        return lambda z: dist.Normal((z * numpyro.sample("weights", weights)) @ loadings, sd)

    rng, (_, z, loadings) = np.random.default_rng(seed + 1), planted(seed, 200, 15, 3)
    y = rng.normal((z * rng.normal(size=z.shape)) @ loadings, 0.1)
    summary = fit(feature_model(likelihood, dist.Normal(), truncation=8), y)["features"]
    assert_recovers(summary, z, wrong=0.05)  # a weight near 0 hides its feature
    found = summary.loadings[matched(summary.probs, z)[0]]
    assert np.all(np.abs(np.corrcoef(found, loadings)[:3, 3:].diagonal()) > 0.98)


def own_scales(ibp):
    with ibp.plate:
        scales = numpyro.sample("scales", dist.HalfNormal(2.0))
        return numpyro.sample("loadings", dist.Normal(np.zeros(12), scales[:, None]).to_event(1))


def no_prior(ibp):
    return numpyro.param("loadings", np.zeros((ibp.size, 12), np.float32))


@pytest.mark.parametrize("draw_loadings", [own_scales, no_prior])
def test_loadings_with_loose_priors_give_the_right_count(draw_loadings):
    def model(y):
        ibp = IBP("features", truncation=8)
        loadings, sd = draw_loadings(ibp), numpyro.sample("sd", dist.HalfNormal(1.0))
        with numpyro.plate("rows", len(y)):
            cells = dist.Normal(numpyro.sample("z", ibp) @ loadings, sd)
            numpyro.sample("y", cells.to_event(1), obs=y)

    for seed in range(3):
        y, z, loadings = planted(seed, 200, 12, 4, noise=0.3)
        assert_recovers(fit(model, y)["features"], z, loadings, wrong=0.005, error=0.15)


def test_a_cap_that_just_fits_binary_data_is_silent():
    rng, z = np.random.default_rng(0), planted(0, 400, 1, 4, chances=(0.3, 0.6))[1]
    y = rng.random((400, 24)) < np.where(np.repeat(z, 6, axis=1), 0.95, 0.05)

    def noisy_or(loadings):
        return lambda z: dist.Bernoulli(probs=1 - 0.95 * jnp.exp(-z @ loadings))

    model = feature_model(noisy_or, dist.Exponential(1.0), truncation=4)
    assert_recovers(fit(model, y)["features"], z, wrong=0.01)


def heavy_tails(loadings):
    return lambda z: dist.Laplace(z @ loadings, 0.4)


def test_a_cap_that_binds_warns():
    with pytest.warns(TruncationWarning, match="binds"):
        fit(feature_model(heavy_tails, truncation=2), planted(0, 100, 12, 4)[0])


@slow
def test_capacity_grows():
    y, z, _ = planted(0, 500, 50, 22, chances=(0.1, 0.5))
    assert_recovers(fit(feature_model(heavy_tails), y)["features"], z, wrong=0.01)


@slow
def test_features_that_share_their_noise_with_a_mixture():
    y, z, loadings = five_features()
    x = np.random.default_rng(0).normal(np.repeat([-1.0, 0.0, 1.0], 40), 0.1)

    def model(y, x):
        sd = numpyro.sample("sd", dist.HalfNormal(1.0))
        feature_model(known_noise(sd), truncation=8)(y)
        mix = DPMixture("mix", lambda: dist.Normal(numpyro.sample("loc", dist.Normal()), sd))
        with numpyro.plate("points", len(x)):
            numpyro.sample("x", mix, obs=x)

    post, _ = fit_svi(model, y, x, rate=0.01, steps=100)
    assert_recovers(post["features"], z, loadings)
    np.testing.assert_allclose(np.sort(post["mix"].atoms["loc"]), [-1, 0, 1], atol=0.06)


@pytest.mark.parametrize("temperature", [1.0, 0.1, 1e-6])
def test_straight_through_draws_give_the_bernoulli_divergence(temperature):
    def divergence(logits):
        q, p = (FeatureDraws(x, temperature, True) for x in (logits, jnp.log(jnp.full(1, 4.0))))
        z = q.sample(jax.random.key(0), (100_000,))
        return jnp.mean(q.log_prob(z) - p.log_prob(z))

    value, slope = jax.jit(jax.value_and_grad(divergence))(jnp.log(jnp.full(1, 3 / 7)))
    assert value == pytest.approx(0.3 * np.log(3 / 8) + 0.7 * np.log(7 / 2), abs=0.015)
    assert np.isfinite(slope) and slope <= 0


@pytest.mark.parametrize("encoder", [False, True])
def test_minibatches_that_the_model_selects(encoder):
    y, z, loadings = planted(0, 1000, 15, 4, noise=0.3)
    model = feature_model(known_noise(0.3), batch=100, truncation=6)
    guide = AutoIBPGuide(model, straight_through=True, encoder=encoder)
    post, result = fit_svi(model, y, rate=0.01, guide=guide)
    assert_recovers(post["features"], z, loadings, wrong=1e-3, error=0.05)
    assert np.mean(result.losses) == pytest.approx(post.losses[-1], rel=0.02)
    assert any(len(value) == 1000 for value in result.params.values()) != encoder
    drawn = guide.sample_posterior(jax.random.key(0), result.params)["z"]
    assert set(np.unique(drawn)) == {0, 1} and matched(np.asarray(drawn), z)[1] < 0.005


def test_an_encoder_learns_from_minibatches_that_are_passed_in():
    y, z, loadings = planted(0, 5000, 15, 4, noise=0.3)

    def model(batch):
        ibp = IBP("features", truncation=6)
        with ibp.plate:
            a = numpyro.sample("loadings", dist.Normal().expand([15]).to_event(1))
        with numpyro.plate("rows", 5000, subsample_size=len(batch)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("z", ibp) @ a, 0.3).to_event(1), obs=batch
            )

    with pytest.raises(ValueError, match="encoder=True"):
        fit_svi(model, y[:200])
    guide = AutoIBPGuide(model, encoder=True)
    svi = SVI(model, guide, numpyro.optim.Adam(0.02), Trace_ELBO())
    state, update = svi.init(jax.random.key(0), y[:200]), jax.jit(svi.update)
    for batch in np.split(y, 25) * 20:
        state, _ = update(state, batch)
    # The first batch alone leaves the loadings more than 5% out.
    post = Posterior.from_svi(guide, svi.get_params(state), y)
    assert_recovers(post["features"], z, loadings, wrong=1e-3, error=0.025)


def test_another_guide_gets_only_what_belongs_to_no_feature():
    def likelihood(loadings):
        sd = numpyro.sample("sd", dist.HalfNormal(1.0))
        return lambda z: dist.Laplace(z @ loadings, sd)

    y, z, _ = planted(0, 80, 10, 2, noise=0.3, chances=(0.3, 0.5))
    model = feature_model(likelihood, truncation=4)
    post, _ = fit_svi(model, y, guide=AutoStickGuide(model, other_guide=AutoNormal))
    assert [line for line in post.guide.explain().splitlines() if "other" in line] == [
        "sd: other_guide"
    ]
    assert_recovers(post["features"], z)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="`temperature` must be positive"):
        AutoIBPGuide(four_blobs_model, temperature=0.0)
    with pytest.raises(ValueError, match="Use AutoStickGuide"):
        fit_svi(four_blobs_model, np.zeros((5, 2)), guide=AutoIBPGuide(four_blobs_model))
    with pytest.raises(ValueError, match="a row with no features"):
        fit(
            feature_model(lambda a: lambda z: dist.Poisson(z @ a), dist.Gamma(1.0)), np.ones((9, 2))
        )
