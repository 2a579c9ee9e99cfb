# SPDX-License-Identifier: Apache-2.0
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import kl_divergence
from scipy import integrate, stats
from scipy.special import betaln, expit, log_expit, psi

from numpyro_nonparam.distributions import LogitBeta

A, B = np.float32(list(itertools.product([0.01, 1, 7, 300, 1e6], repeat=2))).astype(float).T


def test_log_prob_and_its_gradient_hold_at_extreme_concentrations(rtol):
    x = LogitBeta(A, B).sample(jax.random.key(0), (20,))
    exact = np.float64(x)
    expected = A * log_expit(exact) + B * log_expit(-exact) - betaln(A, B)
    assert_allclose(LogitBeta(A, B).log_prob(x), expected, atol=max(2 * rtol, 1e-7))

    gradient = jax.jit(
        jax.vmap(jax.grad(lambda a, x: LogitBeta(a, B).log_prob(x).sum()), (None, 0))
    )
    expected = log_expit(exact) - psi(A) + psi(A + B)
    assert_allclose(gradient(A, x), expected, rtol=rtol, atol=rtol)


def test_kl_holds_at_extreme_concentrations(rtol):
    a, b, c, d = A[:, None], B[:, None], A, B
    expected = betaln(c, d) - betaln(a, b) + (a - c) * psi(a) + (b - d) * psi(b)
    expected += (c + d - a - b) * psi(a + b)
    actual = kl_divergence(LogitBeta(a, b), LogitBeta(c, d))
    assert_allclose(actual, expected, rtol=max(rtol, 1e-7), atol=max(rtol, 1e-7))


def test_kl_between_close_and_sharp_sticks_keeps_its_digits():
    # Nearly normal, with variance 2e-6 and means 1e-3 apart.
    assert_allclose(kl_divergence(LogitBeta(1e6, 1e6), LogitBeta(1.001e6, 1e6)), 0.25, rtol=2e-3)


def test_moments_and_entropy_match_quadrature(rtol):
    def density(x):
        return stats.beta.pdf(expit(x), 0.7, 3.0) * expit(x) * expit(-x)

    def mean_of(function):
        return integrate.quad(lambda x: function(x) * density(x), -80, 30, limit=200)[0]

    sticks, mean = LogitBeta(0.7, 3.0), mean_of(lambda x: x)
    expected = [mean, mean_of(lambda x: (x - mean) ** 2), mean_of(lambda x: -np.log(density(x)))]
    assert_allclose([sticks.mean, sticks.variance, sticks.entropy()], expected, rtol=rtol)
    assert_allclose(jax.grad(sticks.log_prob)(sticks.mode), 0, atol=rtol)
    points = np.array([-np.inf, -3, 0, 2, np.inf])
    assert_allclose(sticks.cdf(points), stats.beta.cdf(expit(points), 0.7, 3.0), rtol=rtol)


@pytest.mark.parametrize("concentration", [0.01, 1.0, 1000.0])
def test_the_log_remainder_of_a_dirichlet_process_stick_is_exponential(concentration, rtol):
    sticks = LogitBeta(1.0, concentration)
    x = sticks.sample(jax.random.key(1), (20_000,))
    law = stats.expon(scale=1 / concentration)
    assert stats.kstest(-log_expit(-np.float64(x)), law.cdf).pvalue > 1e-4
    assert_allclose(sticks.cdf(x), law.cdf(-log_expit(-np.float64(x))), atol=20 * rtol)


def test_host_parameters_stay_on_the_host():
    sticks = LogitBeta(1, np.ones(3))
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(sticks))
    assert jnp.isfinite(sticks.log_prob(sticks.sample(jax.random.key(0)))).all()
