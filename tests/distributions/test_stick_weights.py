# SPDX-License-Identifier: Apache-2.0
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import Dirichlet, kl_divergence
from scipy import integrate, stats

from numpyro_nonparam.distributions import GEM, GeneralizedDirichlet, SymmetricDirichlet


@pytest.mark.parametrize("discount", [0.0, 0.4])
def test_gem_matches_scipys_beta_sticks(discount, rtol):
    gem = GEM(3.0, 5, discount)
    weights = np.float64(gem.sample(jax.random.key(0), (5000,)))
    remaining = np.cumsum(weights[:, ::-1], axis=1)[:, :0:-1]
    fractions = weights[:, :-1] / remaining
    law = stats.beta(1 - discount, 3.0 + discount * np.arange(1, 5))
    assert stats.kstest(law.cdf(fractions).ravel(), "uniform").pvalue > 1e-4
    expected = (law.logpdf(fractions) - np.log(remaining)).sum(1)
    assert_allclose(gem.log_prob(weights), expected, rtol=rtol, atol=rtol)
    for actual, terms in [
        (gem.mean, weights),
        (gem.variance, (weights - weights.mean(0)) ** 2),
        (gem.mean_log_weights, np.log(weights)),
        (gem.entropy(), -expected),
    ]:
        assert np.all(np.abs(actual - terms.mean(0)) < 5 * stats.sem(terms))


def test_gem_integrates_to_one():
    nodes, weights = np.polynomial.legendre.leggauss(60)
    u, v = np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2)
    points = np.stack([u, (1 - u) * v, (1 - u) * (1 - v)], axis=-1)
    density = np.exp(GEM(3.0, 3).log_prob(points)) * (1 - u)
    assert_allclose(weights @ density @ weights / 4, 1, rtol=1e-5)


def test_symmetric_dirichlet_matches_scipy(rtol):
    ours, theirs = SymmetricDirichlet(3.0, 4), stats.dirichlet(np.full(4, 0.75))
    points = theirs.rvs(20, random_state=0)
    assert_allclose(ours.log_prob(points), theirs.logpdf(points.T), rtol=rtol, atol=rtol)
    draws = ours.sample(jax.random.key(0), (5000,))
    assert all(stats.kstest(w, stats.beta(0.75, 2.25).cdf).pvalue > 1e-4 for w in np.array(draws).T)
    assert_allclose(ours.mean, theirs.mean(), rtol=rtol)
    assert_allclose(ours.variance, theirs.var(), rtol=rtol)
    assert_allclose(ours.entropy(), theirs.entropy(), rtol=rtol)
    expected = kl_divergence(Dirichlet(np.full(4, 0.75)), Dirichlet(np.full(4, 2.0)))
    assert_allclose(kl_divergence(ours, SymmetricDirichlet(8.0, 4)), expected, rtol=rtol)


def test_kl_across_classes_matches_quadrature():
    p, q = stats.beta(2.0, 5.0), stats.beta(0.7, 1.8)
    expected, _ = integrate.quad(lambda v: p.pdf(v) * (p.logpdf(v) - q.logpdf(v)), 0, 1)
    posterior = GeneralizedDirichlet(np.array([2.0]), np.array([5.0]))
    assert_allclose(kl_divergence(posterior, GEM(1.5, 2, 0.3)), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="equal event shapes"):
        kl_divergence(posterior, GEM(1.5, 3))


@pytest.mark.parametrize(("cls", "truncation"), [(GEM, 1), (GEM, 1000), (SymmetricDirichlet, 20)])
def test_extreme_priors_score_their_own_draws(cls, truncation):
    def score(concentration, key):
        prior = cls(concentration, truncation)
        draw = prior.sample(key)
        return prior.log_prob(draw), (draw, prior.mean, prior.variance)

    concentrations = np.array([0.01, 0.1, 1, 100, 1e6])
    keys = jax.random.split(jax.random.key(0), 5)
    run = jax.jit(jax.vmap(jax.value_and_grad(score, has_aux=True)))
    (log_prob, (draw, mean, variance)), gradient = jax.device_get(run(concentrations, keys))
    assert draw.shape == mean.shape == variance.shape == (5, truncation)
    assert cls.support(draw).all()
    assert_allclose(mean.sum(-1), 1, rtol=1e-5)
    assert np.isfinite(log_prob).all()
    assert np.isfinite(gradient).all()
    assert np.isfinite(variance).all()


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((0.0, 5), ValueError, "concentration"),
        ((1.0, 5, 1.0), ValueError, "discount"),
        ((1.0, 0), ValueError, "truncation"),
        ((1.0, 2.5), TypeError, "truncation"),
    ],
)
def test_bad_arguments_are_named(args, error, message):
    with pytest.raises(error, match=message):
        GEM(*args)
