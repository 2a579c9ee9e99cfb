# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from numpyro_nonparam.distributions import (
    GEM,
    LogitBeta,
    LogitStickBreaking,
    LogRunningProduct,
    LogStickBreaking,
    RunningProduct,
    StickBreaking,
)

ON_FRACTIONS = [StickBreaking(), RunningProduct()]
ON_LOGITS = [LogitStickBreaking(), LogStickBreaking(), LogRunningProduct()]


def test_halves_alone_and_in_a_batch():
    weights = [0.5, 0.25, 0.125, 0.125]
    assert_array_equal(StickBreaking()(jnp.full(3, 0.5)), weights)
    assert_array_equal(StickBreaking()(np.full((2, 3), 0.5)), [weights] * 2)
    assert_allclose(StickBreaking().log_weights(np.full(3, 0.5)), np.log(weights), rtol=1e-6)


@pytest.mark.parametrize("transform", ON_FRACTIONS + ON_LOGITS, ids=lambda t: type(t).__name__)
def test_inverse_and_jacobian_against_autodiff(transform, rtol):
    x = np.random.default_rng(0).normal(size=(2, 3, 5))
    x = expit(x) if transform in ON_FRACTIONS else x

    @jax.jit
    def evaluate(x):
        y = transform(x)
        jacobian = jax.vmap(jax.vmap(jax.jacfwd(lambda x: transform(x)[:5])))(x)
        return y, transform.inv(y), transform.log_abs_det_jacobian(x, y), jacobian

    y, back, log_det, jacobian = map(np.asarray, evaluate(x))
    assert y.shape == transform.forward_shape(x.shape)
    assert x.shape == transform.inverse_shape(y.shape)
    assert transform.codomain(y).all()
    assert_allclose(back, x, atol=rtol)
    assert_allclose(log_det, np.linalg.slogdet(jacobian)[1], rtol=rtol)


def test_jacobian_holds_where_weights_are_stored_compressed():
    x = jnp.array([70.0, 1.0, 200.0, -2.0])
    transform = LogitStickBreaking()
    # The first weight is all but 1, so the other four are the free coordinates.
    jacobian = np.float64(jax.jacfwd(lambda x: transform(x)[1:])(x))
    expected = np.linalg.slogdet(jacobian)[1]
    assert_allclose(transform.log_abs_det_jacobian(x, transform(x)), expected, rtol=1e-5)
    assert_allclose(transform.inv(transform(x)), x, atol=1e-4)


def test_fractions_of_zero_and_one():
    transform, x = StickBreaking(), jnp.array([0.0, 0.5, 1.0, 0.25])
    assert_array_equal(transform(x), [0, 0.5, 0.5, 0, 0])
    assert_allclose(transform(transform.inv(transform(x))), transform(x))
    assert_allclose(jax.jacrev(transform)(x)[:, 2], [0, 0, 0.5, -0.125, -0.375])
    assert_allclose(transform.log_abs_det_jacobian(x[:3], transform(x[:3])), np.log(0.5))


def test_a_thousand_beta_sticks_give_gem_and_finite_gradients():
    base = dist.Beta(1.0, 1.0).expand([1000]).to_event(1)
    weights = dist.TransformedDistribution(base, StickBreaking())
    draw, intermediates = jax.jit(weights.sample_with_intermediates)(jax.random.key(0))
    assert StickBreaking().codomain(np.asarray(draw))
    log_prob = jax.jit(weights.log_prob)(draw, intermediates)
    assert_allclose(log_prob, GEM(1.0, 1001).log_prob(draw), rtol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: jnp.log(StickBreaking()(x)).sum()))(jnp.full(1000, 0.9))
    assert np.isfinite(gradient).all()


def test_indian_buffet_chances_have_geometric_means():
    logits = LogitBeta(3.0, 1.0).sample(jax.random.key(0), (20_000, 8))
    chances = np.exp(LogRunningProduct()(logits))
    error = np.abs(chances.mean(0) - 0.75 ** np.arange(1, 9))
    assert np.all(error < 5 * chances.std(0) / np.sqrt(20_000))
    assert_allclose(RunningProduct()(expit(logits)), chances, rtol=1e-4)


def test_numpyros_own_simplex_bijection_is_untouched():
    assert type(dist.biject_to(dist.constraints.simplex)) is dist.transforms.StickBreakingTransform
