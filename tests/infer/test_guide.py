"""``AutoStickGuide`` with stock NumPyro."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import (
    SVI,
    Predictive,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceMeanField_ELBO,
    log_likelihood,
)
from numpyro.infer.autoguide import AutoGuide, AutoMultivariateNormal
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from benchmarks.problems import BLOB_CENTRES, four_blobs
from numpyro_nonparam import (
    GEM,
    AutoStickGuide,
    DPMixture,
    Posterior,
    RelaxedBernoulli,
    families,
    models,
)
from numpyro_nonparam.distributions import LogitBeta, LogitReparam
from numpyro_nonparam.infer.proposal import _numpy_draw
from tests.helpers import blob_component, fit, fit_svi

BLOBS, LABELS = four_blobs()
FAMILY = families.Gaussian.from_data(BLOBS)
KEY = jax.random.key(1)


def assert_blobs(summary, scale=1.0, shift=0.0):
    assert summary.num_clusters == 4 and adjusted_rand_score(LABELS, summary.labels) > 0.99
    centres = (summary.atoms["loc"] - shift) / scale
    assert_allclose(centres[np.argsort(centres[:, 0])], sorted(BLOB_CENTRES.tolist()), atol=0.3)


@pytest.mark.parametrize(
    ("scale", "shift", "rate", "loss"),
    [
        (1000.0, 50_000.0, 0.05, Trace_ELBO(3)),
        (1.0, 1.7e9, 0.05, TraceMeanField_ELBO()),
        pytest.param(0.001, 0.0, 0.05, Trace_ELBO(), marks=pytest.mark.slow),
        pytest.param(0.001, 0.0, 0.01, Trace_ELBO(), marks=pytest.mark.slow),
    ],
)
def test_svi_keeps_the_fit_at_any_scale(scale, shift, rate, loss):
    y = BLOBS * scale + shift
    model = models.mixture(y, concentration=dist.Gamma(1.0, 1.0))
    post, result = fit_svi(model, y, rate=rate, steps=1000, loss=loss)
    assert isinstance(post.guide, AutoGuide) and post.converged
    assert_blobs(post["mix"], scale, shift)
    # The model's own density, under the guide's draws, gives the engine's bound.
    assert_allclose(np.mean(result.losses), post.losses[-1], atol=5)


def test_predictive_and_log_likelihood():
    post = fit(models.mixture(BLOBS), BLOBS)
    y = Predictive(post.model, guide=post.guide, params=post.params, num_samples=20)(KEY)["y"]
    assert y.shape == (20, 800, 2)
    assert np.mean(np.linalg.norm(y[..., None, :] - BLOB_CENTRES, axis=-1).min(-1) < 4) > 0.99

    draws = post.guide.sample_posterior(KEY, post.params, sample_shape=(500,))
    pointwise = log_likelihood(post.model, draws, BLOBS)["y"]
    assert_allclose(np.log(np.exp(pointwise).mean(axis=0)), post["mix"].log_density, atol=0.15)
    assert_allclose(np.mean(draws["mix/weights"][:, :4], axis=0), 0.25, atol=0.01)


def test_gradient_steps_repair_a_displaced_start_and_params_hold_the_whole_fit():
    post = fit(models.mixture(BLOBS), BLOBS)
    displaced = dict(post.params)
    displaced["mix/atoms_auto_step"] = np.zeros_like(post.params["mix/atoms_auto_step"])
    displaced["mix/atoms_auto_step"][:4, :2] = 8
    guide = AutoStickGuide(post.model)
    svi = SVI(post.model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    result = svi.run(KEY, 600, BLOBS, init_params=displaced, progress_bar=False)
    assert result.losses[0] > post.losses[-1] + 100
    again = Posterior.from_svi(AutoStickGuide(post.model), result.params, BLOBS)
    assert_allclose(
        np.sort(again["mix"].atoms["loc"], 0), np.sort(post["mix"].atoms["loc"], 0), atol=0.06
    )


def test_a_reused_guide_is_refitted_and_its_old_params_still_hold():
    model = models.mixture(BLOBS)
    guide = AutoStickGuide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    first, second = (svi.get_params(svi.init(KEY, y)) for y in (BLOBS, BLOBS[LABELS < 2]))
    assert Posterior.from_svi(guide, second, BLOBS[LABELS < 2])["mix"].num_clusters == 2
    assert_blobs(Posterior.from_svi(guide, first, BLOBS)["mix"])


def test_subsampling_with_a_latent_for_each_row():
    extra = np.linspace(-3, 3, len(BLOBS))

    def model(y):
        mix = DPMixture("mix", FAMILY)
        with numpyro.plate("rows", len(y), subsample_size=100):
            numpyro.sample("y", mix, obs=numpyro.subsample(y, event_dim=1))
            own = numpyro.sample("own", dist.Normal())
            numpyro.sample("extra", dist.Normal(own), obs=numpyro.subsample(extra, event_dim=0))

    post, _ = fit_svi(model, BLOBS, rate=0.01)
    assert_blobs(post["mix"])
    assert np.abs(post.guide.median(post.params)["own"] - extra / 2).mean() < 0.15


def test_minibatches_as_arguments():
    def model(batch, rows=800):
        mix = DPMixture("mix", FAMILY)
        with numpyro.plate("rows", rows, subsample_size=len(batch)):
            numpyro.sample("y", mix, obs=batch)

    guide = AutoStickGuide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO())
    batches = BLOBS.reshape(8, 100, 2)
    state, _ = jax.lax.scan(svi.update, svi.init(KEY, batches[0]), np.tile(batches, (40, 1, 1)))
    assert_blobs(Posterior.from_svi(guide, svi.get_params(state), BLOBS)["mix"])
    with pytest.raises(ValueError, match="pass it all of them"):
        fit(model, batches[0])

    # A sorted table's first batch holds one cluster.
    batches = BLOBS[BLOBS[:, 0].argsort()].reshape(8, 100, 2)
    params = svi.get_params(svi.init(KEY, batches[0]))
    for other_rows in (batches[0],), (BLOBS[:400], 400):
        assert Posterior.from_svi(guide, params, *other_rows)["mix"].num_clusters == 1
    assert_blobs(Posterior.from_svi(guide, params, BLOBS)["mix"])


def test_scopes_two_mixtures_and_other_latents():
    z = np.random.default_rng(0).normal(40.0, 3.0, 200)

    def part(component, y):
        mix = DPMixture("mix", component)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    def model(y, z):
        with handlers.scope(prefix="a"):
            part(FAMILY, y)
        mean = numpyro.sample("mean", dist.Normal(0.0, 100.0))
        with numpyro.plate("others", len(z)):
            numpyro.sample("z", dist.Normal(mean, 3.0), obs=z)
        with handlers.scope(prefix="b"):
            part(blob_component, y)

    post, _ = fit_svi(model, BLOBS, z, loss=TraceMeanField_ELBO())
    assert_blobs(post["a/mix"])
    assert_blobs(post["b/mix"])
    assert "a/mix/atoms: closed form" in post.guide.explain()
    assert "b/mix/loc: gradient steps" in post.guide.explain()
    low, high = post.guide.quantiles(post.params, [0.1587, 0.8413])["mean"]
    assert_allclose([(low + high) / 2, (high - low) / 2], [z.mean(), 3 / 200**0.5], atol=0.1)


def test_another_guide_for_the_other_sites():
    def model(y):
        mix = DPMixture("mix", FAMILY)
        pair = numpyro.sample("pair", dist.Normal().expand([2]).to_event(1))
        numpyro.sample("total", dist.Normal(pair.sum(), 0.3), obs=1.0)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    guide = AutoStickGuide(model, other_guide=AutoMultivariateNormal)
    post, _ = fit_svi(model, BLOBS, guide=guide, rate=0.02, steps=1500)
    assert_blobs(post["mix"])
    pairs = guide.sample_posterior(KEY, post.params, sample_shape=(200,))["pair"]
    assert np.corrcoef(pairs.T)[0, 1] < -0.8


@pytest.mark.parametrize("in_logits", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mixture_written_by_hand(in_logits):
    def model(y):
        weights = numpyro.sample("weights", GEM(0.1, 10))
        with numpyro.plate("components", 10):
            means = numpyro.sample("loc", dist.Normal(0.0, 5**0.5).expand([2]).to_event(1))
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(means[z], 1.0).to_event(1), obs=y)

    if in_logits:
        model = handlers.reparam(model, config=LogitReparam.config)
    post, result = fit_svi(model, BLOBS, loss=TraceEnum_ELBO())
    assert_blobs(post["weights"])
    assert_allclose(np.mean(result.losses), post.losses[-1], atol=5)


def test_masks_and_scales_reach_the_statistics():
    family = families.Gaussian(np.zeros(2), 0.2, covariance=1.0)

    def model(y, kept=True, scale=1.0):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(y)), handlers.mask(mask=kept), handlers.scale(scale=scale):
            numpyro.sample("y", mix, obs=y)

    kept = LABELS < 3
    weighted = fit(model, np.where(kept[:, None], BLOBS, np.nan), kept=jnp.array(kept), scale=2.0)
    repeated = fit(model, np.repeat(BLOBS[kept], 2, axis=0))
    assert weighted["mix"].num_clusters == 3 and len(weighted["mix"].labels) == len(BLOBS)
    assert_allclose(weighted.losses[-1], repeated.losses[-1], rtol=1e-6)


def test_too_many_clusters_for_the_default_size():
    y = np.random.default_rng(0).normal(np.repeat(30.0 * np.arange(25), 20))
    with pytest.raises(ValueError, match="truncation=40"):
        fit_svi(models.mixture(y), y)
    assert fit(models.mixture(y, truncation=40), y)["mix"].num_clusters == 25


def test_a_fresh_guide_needs_concrete_data():
    model = models.mixture(BLOBS)
    with pytest.raises(ValueError, match="observes nothing"):
        handlers.seed(AutoStickGuide(model), 0)(None)
    svi = SVI(model, AutoStickGuide(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    with pytest.raises(ValueError, match="cannot start under `jit`"):
        jax.jit(svi.init)(KEY, BLOBS)


@pytest.mark.parametrize("in_logits", [False, True])
@pytest.mark.parametrize("temperature", [1e-6, pytest.param(0.01, marks=pytest.mark.slow)])
def test_the_elbo_of_a_cold_relaxed_site_is_a_close_bound(temperature, in_logits):
    y = np.array([-0.1, 0.9, 1.2, 0.1])

    def model(y):
        with numpyro.plate("rows", len(y)):
            on = numpyro.sample("on", RelaxedBernoulli(temperature, probs=0.3))
            numpyro.sample("y", dist.Normal(on, 0.3), obs=y)

    if in_logits:
        model = handlers.reparam(model, config=LogitReparam.config)
    guide = AutoStickGuide(model)
    svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO(5000))
    state = svi.init(KEY, y)
    evidence = np.log(stats.norm([0, 1], 0.3).pdf(y[:, None]) @ [0.7, 0.3]).sum()
    assert 0 < jax.jit(svi.evaluate)(state, y) + evidence < 8
    assert_allclose(guide.median(svi.get_params(state))["on"], y.round(), atol=0.01)
    with pytest.raises(ValueError, match="temperature under"):
        fit(model, y)


def test_the_draws_that_start_svi_follow_their_factors():
    rng, size = np.random.default_rng(0), 20_000
    sticks = LogitBeta(np.full(size, 3.0), 0.05)
    assert (
        stats.kstest(_numpy_draw(rng, sticks.to_event(1)), LogitBeta(3.0, 0.05).cdf).pvalue > 1e-3
    )
    positive = dist.TransformedDistribution(
        dist.Normal(np.ones(size), 2), dist.transforms.ExpTransform()
    )
    assert stats.kstest(_numpy_draw(rng, positive), stats.lognorm(2, scale=np.e).cdf).pvalue > 1e-3
