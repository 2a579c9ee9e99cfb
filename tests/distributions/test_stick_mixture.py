# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

from numpyro_nonparam.distributions import GEM, StickMixture, random_measure

WEIGHTS = np.array([0.0, 0.4, 0.6])
LOG_WEIGHTS = np.array([-np.inf, np.log(0.4), np.log(0.6)])
LOCS = np.array([-1.0, 0.0, 2.0])


def test_a_zero_weight_gives_the_right_density_and_gradients(rtol):
    def log_prob(log_weights, locs):
        return StickMixture(log_weights, dist.Normal(locs, 1.0)).log_prob(0.0)

    value, (by_weights, by_locs) = jax.jit(jax.value_and_grad(log_prob, (0, 1)))(LOG_WEIGHTS, LOCS)
    joint = WEIGHTS * stats.norm.pdf(0, LOCS)
    assert_allclose(value, -1.6504, atol=5e-5)
    assert_allclose(by_weights, joint / joint.sum() - WEIGHTS, rtol=rtol)
    assert_allclose(by_locs, -LOCS * joint / joint.sum(), rtol=rtol)


def test_draws_moments_and_cdf_match_scipy(rtol):
    def cdf(x):
        return stats.norm.cdf(np.asarray(x)[:, None], LOCS, 0.5) @ WEIGHTS

    mixture = StickMixture(LOG_WEIGHTS + 7, dist.Normal(LOCS, 0.5))
    draws, (labels,) = jax.jit(lambda key: mixture.sample_with_intermediates(key, (5000,)))(
        jax.random.key(0)
    )
    assert stats.kstest(draws, cdf).pvalue > 1e-4
    assert stats.kstest(draws - LOCS[labels], stats.norm(0, 0.5).cdf).pvalue > 1e-4
    assert_allclose(mixture.cdf(LOCS), cdf(LOCS), rtol=rtol)
    assert_allclose([mixture.mean, mixture.variance], [1.2, 0.25 + 0.96], rtol=rtol)


def shifted_gamma(starts):
    shift = dist.transforms.AffineTransform(starts, 1.0, domain=dist.constraints.positive)
    return dist.TransformedDistribution(dist.Gamma(2.0), shift)


@pytest.mark.parametrize(
    ("component", "reference"),
    [
        (lambda s: dist.Uniform(s, 2 * s + 3), lambda s: stats.uniform(s, s + 3)),
        (lambda s: dist.Pareto(s + 2, 3.0), lambda s: stats.pareto(3.0, scale=s + 2)),
        (shifted_gamma, lambda s: stats.gamma(2.0, loc=s)),
    ],
)
def test_supports_that_depend_on_parameters(component, reference):
    points = np.array([2.1, 2.9, 4.5])

    def log_prob(starts):
        return StickMixture(LOG_WEIGHTS, component(starts)).log_prob(points).sum()

    def expected(starts):
        return np.log(reference(starts).pdf(points[:, None]) @ WEIGHTS).sum()

    starts = LOCS + np.array([0, 0, 0.3])
    value, gradient = jax.jit(jax.value_and_grad(log_prob))(starts)
    differences = [(expected(starts + h) - expected(starts - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    assert_allclose(value, expected(starts), rtol=1e-5)
    assert_allclose(gradient, differences, rtol=1e-4, atol=1e-6)


def test_support_covers_every_component():
    mixture = StickMixture(np.zeros(2), dist.Uniform(np.array([0.0, 2.0]), np.array([1.0, 3.0])))
    assert (mixture.support.lower_bound, mixture.support.upper_bound) == (0, 3)
    value, gradient = jax.value_and_grad(mixture.log_prob)(1.5)
    assert (value, gradient) == (-np.inf, 0)


def test_a_numpy_value_reaches_the_component_uncast():
    class Centred(dist.Normal):
        def log_prob(self, value):
            return super().log_prob(value - 1.7e9)

    log_probs = StickMixture(LOG_WEIGHTS, Centred(LOCS)).component_log_probs(1.7e9 + LOCS)
    assert_allclose(log_probs, stats.norm.logpdf(LOCS[:, None], LOCS), rtol=1e-6)


@pytest.mark.parametrize(
    ("weights_batch", "component_batch", "event"), [((2, 1), (4,), ()), ((), (2,), (3,))]
)
def test_batches_broadcast(weights_batch, component_batch, event):
    rng = np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(3), weights_batch)
    locs = rng.normal(size=(*component_batch, 3, *event))
    mixture = StickMixture(np.log(weights), dist.Normal(locs).to_event(len(event)))
    draws = np.asarray(jax.jit(lambda key: mixture.sample(key, (5,)))(jax.random.key(0)))
    assert draws.shape == (5, *np.broadcast_shapes(weights_batch, component_batch), *event)
    densities = stats.norm.pdf(np.expand_dims(draws, -1 - len(event)), locs)
    densities = densities.prod(-1) if event else densities
    assert_allclose(mixture.log_prob(draws), np.log((weights * densities).sum(-1)), rtol=1e-5)


def test_sites_inside_scan_gain_a_time_dimension():
    def step(carry, shift):
        return carry, numpyro.sample("y", StickMixture(LOG_WEIGHTS, dist.Normal(LOCS + shift)))

    model = handlers.seed(lambda: scan(step, None, jnp.arange(4.0)), 0)
    site = handlers.trace(model).get_trace()["y"]
    expected = stats.norm.pdf(np.asarray(site["value"] - np.arange(4))[:, None], LOCS) @ WEIGHTS
    assert site["fn"].batch_shape == (4,)
    assert_allclose(site["fn"].log_prob(site["value"]), np.log(expected), rtol=1e-5)


def test_bad_arguments_are_explained():
    with pytest.raises(ValueError, match="to_event"):
        StickMixture(LOG_WEIGHTS, dist.Normal(np.zeros((3, 2))))
    with pytest.raises(ValueError, match="log_weights"):
        StickMixture(np.full(3, -np.inf), dist.Normal(LOCS))
    with pytest.raises(TypeError, match="Expected a distribution"):
        StickMixture(LOG_WEIGHTS, stats.norm())


def test_a_random_measure_gives_beta_mass_to_a_set():
    measures = random_measure(jax.random.key(0), GEM(2.0, 60), dist.Normal(), (3000,))
    below = stats.norm.cdf(0.5)
    assert stats.kstest(measures.cdf(0.5), stats.beta(2 * below, 2 - 2 * below).cdf).pvalue > 1e-4


def test_a_random_measure_of_vectors_draws_its_own_atoms():
    base = dist.Normal(np.zeros(2)).to_event(1)
    measure = random_measure(jax.random.key(0), GEM(2.0, 5), base)
    draw, (label,) = measure.sample_with_intermediates(jax.random.key(1))
    assert_allclose(draw, measure.atoms[label])
    assert_allclose(measure.log_prob(measure.atoms), measure.log_weights, atol=1e-5)
