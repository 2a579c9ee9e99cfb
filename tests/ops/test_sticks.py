# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from numpyro_nonparam.ops import tiny
from numpyro_nonparam.ops.sticks import log_stick_weights, stick_logits


@pytest.mark.parametrize("shape", [(0,), (2, 0), (1,), (2, 3, 6)])
def test_weights_match_breaking_one_stick_at_a_time(shape):
    logits = np.random.default_rng(0).normal(0, 3, shape)
    left, pieces = np.ones(shape[:-1]), []
    for fraction in np.moveaxis(expit(logits), -1, 0):
        pieces.append(left * fraction)
        left = left * (1 - fraction)
    assert_allclose(log_stick_weights(logits), np.log(np.stack([*pieces, left], -1)), atol=1e-5)


def test_extreme_logits_keep_values_gradients_and_inverse():
    logits = jnp.array([1e4, -1e4, 0.0])
    log_weights = log_stick_weights(logits)
    assert_allclose(log_weights, [0, -2e4, -1e4 - np.log(2), -1e4 - np.log(2)], rtol=1e-6)
    assert_allclose(jax.grad(lambda x: log_stick_weights(x).sum())(logits), [-3, 1, 0])
    assert_allclose(stick_logits(log_weights), logits, rtol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_packed_weights_are_close_invertible_and_have_the_stated_slope(x64):
    with jax.enable_x64(x64):
        logs = -jnp.array([0.0, 1, 50, 55, 56, 90, 670, 680, 1e4, 1e6])
        packed = tiny.pack(logs)
        assert_allclose(packed, np.exp(np.float64(logs)), rtol=1e-6, atol=tiny.threshold(logs))
        assert_allclose(tiny.unpack(packed), logs, rtol=1e-6)
        round_trip = jax.grad(lambda x: tiny.unpack(tiny.pack(x)).sum())(logs)
        assert_allclose(round_trip, 1, rtol=1e-4)
        slope = jax.grad(lambda x: tiny.pack(x).sum())(logs)
        assert_allclose(tiny.log_pack_slope(packed), np.log(slope), rtol=1e-5)
