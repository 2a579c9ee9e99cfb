# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

from numpyro_nonparam.ops import gamma
from numpyro_nonparam.ops.gamma import log_gamma_draws

SIZE = 100_000


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("concentration", [1e-3, 0.1, 1.0, 30.0, 1e4, 1e7])
def test_draws_and_gradients_follow_the_log_gamma_law(concentration, x64):
    with jax.enable_x64(x64):
        shapes = jnp.full(SIZE, concentration)
        draws, pullback = jax.vjp(lambda a: log_gamma_draws(jax.random.key(0), a), shapes)
        (slopes,) = pullback(jnp.ones(SIZE))
        assert draws.dtype == shapes.dtype
    draws, slopes = np.float64(draws), np.float64(slopes)
    assert stats.kstest(draws, stats.loggamma(concentration).cdf).pvalue > 1e-4

    # The derivatives of the mean and the variance are the next two polygamma functions.
    spread_slopes = 2 * (draws - draws.mean()) * (slopes - slopes.mean())
    for order, terms in [(1, slopes), (2, spread_slopes)]:
        exact = special.polygamma(order, concentration)
        assert abs(terms.mean() - exact) < 5 * stats.sem(terms) + 2e-4 * abs(exact)


@pytest.mark.parametrize("concentration", [1e-3, 1.0, 3.0, 5.0, 10.0, 100.0])
def test_gradient_bias_is_under_the_documented_limit(concentration):
    boosted = concentration + gamma._BOOST
    d = boosted - 1 / 3

    def held_normal_slope(draw):
        root = np.cbrt(draw / d)
        return (1 - 1.5 * (root - 1) / root) / d * stats.gamma.pdf(draw, boosted)

    mean_slope, _ = integrate.quad(held_normal_slope, 0, 10 * boosted, epsabs=1e-13)
    bias = mean_slope - special.polygamma(1, boosted)
    assert abs(bias) < 2e-4 * special.polygamma(1, concentration)


@pytest.mark.parametrize("d", [8.0, 300.0, 1e7])
def test_acceptance_matches_marsaglia_and_tsang(d):
    normal = np.linspace(-4, 4, 41)
    v = (1 + normal / np.sqrt(9 * d)) ** 3
    expected = normal**2 / 2 + d * (1 - v + np.log(v))
    actual = gamma._log_acceptance(jnp.asarray(normal), jnp.asarray(d))
    np.testing.assert_allclose(actual, expected, atol=3e-5)
