# SPDX-License-Identifier: Apache-2.0
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import kl_divergence
from scipy import integrate, stats
from scipy.special import expit, logit

from numpyro_nonparam.distributions import (
    LogitRelaxedBernoulli,
    RelaxedBernoulli,
    RelaxedBernoulliStraightThrough,
)

TEMPERATURES = np.array([10.0, 1.0, 0.1, 0.01, 1e-6])
FORMS = [RelaxedBernoulli, LogitRelaxedBernoulli, RelaxedBernoulliStraightThrough]


@pytest.mark.parametrize("cls", FORMS[:2])
def test_kl_is_the_same_at_every_temperature(cls):
    def kl(temperature):
        return kl_divergence(cls(temperature, 0.3), cls(temperature, 0.8))

    assert kl(TEMPERATURES).shape == (5,)
    assert_allclose(kl(TEMPERATURES), 0.7697, atol=5e-5)
    assert_allclose(jax.jit(kl)(TEMPERATURES), 0.7697, atol=5e-5)


@pytest.mark.parametrize("temperature", [0.01, 0.5, 0.7, 40.0])
@pytest.mark.parametrize("logits", [-0.95, 3.0])
def test_kl_matches_quadrature(temperature, logits, rtol):
    p, q = stats.logistic(-1 / 0.5, 1 / 0.5), stats.logistic(logits / temperature, 1 / temperature)
    x = np.linspace(-90, 90, 40_001)
    expected = integrate.trapezoid(p.pdf(x) * (p.logpdf(x) - q.logpdf(x)), x)
    actual = kl_divergence(
        RelaxedBernoulli(0.5, logits=-1.0), RelaxedBernoulli(temperature, logits=logits)
    )
    assert_allclose(actual, expected, rtol=rtol)


def test_kl_is_flat_at_equal_parameters():
    def kl(temperature, logits):
        p = RelaxedBernoulli(temperature, logits=logits)
        return kl_divergence(p, RelaxedBernoulli(0.5, logits=1.0))

    assert_allclose(jax.grad(kl, (0, 1))(0.5, 1.0), 0, atol=1e-5)
    assert jax.grad(kl, 1)(0.5, 1.0) == 0


def test_logit_form_is_logistic(rtol):
    relaxed = LogitRelaxedBernoulli(TEMPERATURES, 0.3)
    law = stats.logistic(logit(0.3) / TEMPERATURES, 1 / TEMPERATURES)
    draws = np.asarray(relaxed.sample(jax.random.key(0), (2000,)))
    assert stats.kstest(law.cdf(draws).ravel(), "uniform").pvalue > 1e-4
    assert_allclose(relaxed.log_prob(draws), law.logpdf(draws), rtol=rtol, atol=rtol)
    actual = [relaxed.mean, relaxed.variance, relaxed.entropy(), relaxed.icdf(0.2)]
    assert_allclose(actual, [law.mean(), law.var(), law.entropy(), law.ppf(0.2)], rtol=rtol)


@pytest.mark.parametrize("cls", FORMS)
def test_own_draws_have_finite_scores_and_gradients(cls, rtol):
    def score(logits):
        relaxed = cls(TEMPERATURES[:, None], logits=logits)
        return relaxed.log_prob(relaxed.sample(jax.random.key(0), (2000,))).mean()

    value, gradient = jax.jit(jax.value_and_grad(score))(np.array([-50.0, 0.0, 50.0]))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


def test_clipped_draws_are_scored_as_masses(rtol):
    p, q = (RelaxedBernoulli(TEMPERATURES, probs) for probs in (0.3, 0.8))
    draws = p.sample(jax.random.key(0), (20_000,))
    log_ratios = np.float64(p.log_prob(draws) - q.log_prob(draws))
    # Importance weights average to 1 only if both densities are normalised, ends included.
    assert np.all(np.abs(np.exp(-log_ratios).mean(0) - 1) < 5 * stats.sem(np.exp(-log_ratios)))
    rounded = stats.entropy([0.3, 0.7], [0.8, 0.2])
    estimate, error = log_ratios.mean(0), 5 * stats.sem(log_ratios)
    assert np.all((rounded - error < estimate) & (estimate < 0.7697 + error))


def test_straight_through_is_bernoulli_with_the_relaxed_gradient():
    def draw(cls):
        def sample(logits):
            return cls(0.5, logits=logits).sample(jax.random.key(0), (5000,))

        return map(np.asarray, jax.jvp(sample, (-1.0,), (1.0,)))

    (hard, hard_slope), (soft, soft_slope) = draw(FORMS[2]), draw(FORMS[0])
    assert np.array_equal(hard, soft > 0.5)
    assert_allclose(hard_slope, soft_slope, atol=1e-6)
    assert stats.binomtest(int(hard.sum()), 5000, expit(-1)).pvalue > 1e-4
    p, q = (RelaxedBernoulliStraightThrough(0.5, probs) for probs in (0.3, 0.8))
    assert_allclose(p.log_prob(np.array([0.0, 1.0])), np.log([0.7, 0.3]), rtol=1e-5)
    assert_allclose(kl_divergence(p, q), stats.entropy([0.3, 0.7], [0.8, 0.2]), rtol=1e-5)


@pytest.mark.parametrize("cls", FORMS)
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0.0, 0.3), "temperature"),
        ((1.0, 1.5), "probs"),
        ((1.0,), "one of"),
        ((1, 0.3, 0), "one of"),
    ],
)
def test_bad_arguments_are_refused(cls, args, message):
    with pytest.raises(ValueError, match=message):
        cls(*args)
