# SPDX-License-Identifier: Apache-2.0
"""Models built from the distributions alone, under stock inference in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import potential_energy
from scipy.special import expit, log_expit

from numpyro_nonparam.distributions import (
    GEM,
    LogitReparam,
    LogitStickBreaking,
    LogStickBreaking,
    RelaxedBernoulli,
    RelaxedBernoulliStraightThrough,
)

CENTRES = np.array([[-8.0, -8], [8, 8], [-5, 5], [6, -5]])


def in_logit_space(model):
    return handlers.reparam(model, config=LogitReparam.config)


def test_nuts_finds_four_blobs_with_enumerated_labels():
    y = np.repeat(CENTRES, 200, axis=0) + np.random.default_rng(0).normal(size=(800, 2))

    def model():
        weights = numpyro.sample("weights", GEM(0.1, 10))
        with numpyro.plate("components", 10):
            means = numpyro.sample("means", dist.Normal(0, 5**0.5).expand([2]).to_event(1))
        with numpyro.plate("rows", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(means[z], 1).to_event(1), obs=y)

    mcmc = MCMC(NUTS(model, max_tree_depth=7), num_warmup=200, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0))
    weights, means = (np.asarray(mcmc.get_samples()[name]) for name in ("weights", "means"))
    near = np.linalg.norm(means[:, :, None] - CENTRES, axis=-1) < 1
    assert_allclose(np.einsum("dk,dkc->c", weights, near) / 100, 0.25, atol=0.02)
    assert np.median((weights > 0.01).sum(-1)) == 4


@pytest.mark.parametrize(("concentration", "truncation"), [(0.1, 10), (0.01, 50)])
def test_samplers_see_the_exact_prior_where_weights_would_underflow(concentration, truncation):
    def energy(logits, concentration):
        def model():
            numpyro.sample("weights", GEM(concentration, truncation))

        return potential_energy(model, (), {}, {"weights": logits})

    x = np.random.default_rng(0).exponential(1 / concentration, truncation - 1)
    value, (by_logits, by_concentration) = jax.jit(jax.value_and_grad(energy, (0, 1)))(
        x, concentration
    )
    exact = -np.sum(np.log(concentration) + log_expit(x) + concentration * log_expit(-x))
    assert_allclose(value, exact, atol=2e-3)
    assert_allclose(by_logits, concentration * expit(x) - expit(-x), atol=1e-3)
    assert_allclose(by_concentration, -np.sum(1 / concentration + log_expit(-x)), rtol=1e-4)


def test_nuts_keeps_the_prior_of_a_small_concentration():
    def model():
        concentration = numpyro.sample("concentration", dist.LogNormal(np.log(0.05), 0.3))
        numpyro.sample("weights", GEM(concentration, 10))

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=1500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = np.log(mcmc.get_samples()["concentration"])
    assert abs(draws.mean() - np.log(0.05)) < 5 * 0.3 / np.sqrt(effective_sample_size(draws[None]))
    log_weights = LogStickBreaking()(LogitStickBreaking().inv(mcmc.get_samples()["weights"]))
    assert np.median(log_weights[:, -1]) < np.log(np.finfo(np.float32).tiny)


@pytest.mark.parametrize(("truncation", "wrap"), [(50, handlers.scale), (1000, in_logit_space)])
def test_svi_stays_finite_at_a_tiny_concentration(truncation, wrap):
    @wrap
    def model():
        weights = numpyro.sample("weights", GEM(0.01, truncation))
        numpyro.sample("z", dist.Categorical(weights).expand([3]).to_event(1), obs=np.arange(3))

    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())
    result = svi.run(jax.random.key(0), 2000, progress_bar=False)
    assert all(np.isfinite(leaf).all() for leaf in [result.losses, *result.params.values()])
    assert result.losses[-100:].mean() < result.losses[:100].mean()


@pytest.mark.parametrize("elbo", [Trace_ELBO(20_000), TraceMeanField_ELBO()], ids=["draws", "kl"])
def test_the_relaxed_elbo_and_its_gradient_hold_at_every_temperature(elbo):
    @in_logit_space
    def site(temperature, logits):
        numpyro.sample("z", RelaxedBernoulli(temperature, logits=logits))

    @jax.jit
    @jax.value_and_grad
    def loss(logits, temperature):
        model, guide = (lambda: site(temperature, np.log(4.0)), lambda: site(temperature, logits))
        return elbo.loss(jax.random.key(0), {}, model, guide)

    shift = np.log(3 / 7) - np.log(4)
    slope = 1 / np.tanh(shift / 2) - shift / 2 / np.sinh(shift / 2) ** 2
    for temperature in [1.0, 0.1, 0.01, 1e-6]:
        # One draw's terms have a standard deviation of about 1.1.
        tolerance = 5 * 1.1 / np.sqrt(20_000) if elbo.num_particles > 1 else 1e-4
        assert_allclose(loss(np.log(3 / 7), temperature), [0.7697, slope], atol=tolerance)


@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (GEM(1.0, 5), (3, 4)),
        (GEM(np.ones(2), 5).to_event(1), (3, 2, 4)),
        (RelaxedBernoulliStraightThrough(0.5, 0.3).expand([2]).to_event(1), (3, 2)),
    ],
)
def test_reparam_keeps_plates_and_events(fn, shape):
    def model():
        with numpyro.plate("groups", 3):
            numpyro.sample("x", fn)
        numpyro.sample("other", dist.Normal())

    trace = handlers.trace(handlers.seed(in_logit_space(model), 0)).get_trace()
    assert trace["x_logits"]["value"].shape == shape
    assert trace["x_logits"]["fn"].batch_shape == (3,)
    assert trace["x"]["value"].shape == (3, *fn.event_shape)
    assert fn.support(trace["x"]["value"]).all()
    assert trace["other"]["type"] == "sample"


def test_reparam_refuses_what_it_cannot_move():
    with pytest.raises(TypeError, match="no logit form"):
        LogitReparam()("x", dist.Normal(), None)
    with pytest.raises(ValueError, match="only latent"):
        LogitReparam()("x", GEM(1.0, 2), jnp.array([0.5, 0.5]))
    with pytest.raises(ValueError, match="LogitReparam"):
        dist.biject_to(RelaxedBernoulliStraightThrough.support)
