# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special as reference

from numpyro_nonparam.ops import special


def test_remainders_match_scipy_on_both_sides_of_the_switch():
    x = np.array([1e-3, 0.5, 9.99, 10.0, 10.01, 200.0])
    y = np.array([-30.0, -0.11, -0.09, 1e-3, 0.09, 0.11, 5.0])
    with jax.enable_x64():
        expected = reference.gammaln(x) - x * np.log(x) + x
        assert_allclose(special.gammaln_remainder(x), expected, atol=1e-12)
        assert_allclose(special.digamma_remainder(x), reference.psi(x) - np.log(x), atol=1e-12)
        assert_allclose(special.exp_remainder(y), np.expm1(y) - y, rtol=1e-12)


@pytest.mark.parametrize("x", [0.01, 3.0, 1e6])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_rising_factorial_matches_the_product_in_float32(x, count):
    expected = np.log(x + np.arange(count)).sum()
    assert_allclose(special.log_rising_factorial(x, count), expected, rtol=1e-6, atol=1e-5)


def test_logsumexp_of_nothing_has_a_zero_gradient():
    value, gradient = jax.value_and_grad(special.logsumexp)(jnp.full(3, -jnp.inf))
    assert value == -np.inf
    assert not gradient.any()
