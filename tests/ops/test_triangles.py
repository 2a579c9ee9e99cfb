import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_nonparam.ops import triangles


@pytest.mark.parametrize("shape", [(3, 3), (5, 7, 20, 20)])
def test_values_and_slopes_are_jaxs_own(shape):
    roots, weights = np.random.default_rng(0).normal(size=(2, 2, *shape))
    matrices = roots @ roots.mT + shape[-1] * np.eye(shape[-1])

    def slopes(factor, inverse):
        def total(matrices, weights):
            return jnp.sum((inverse(factor(matrices)) + factor(matrices)) * weights)

        return jax.jit(jax.vmap(jax.value_and_grad(total)))(matrices, weights)

    expected = slopes(jnp.linalg.cholesky, jnp.linalg.inv)
    for found, own in zip(slopes(triangles.factor, triangles.inverse), expected, strict=True):
        np.testing.assert_allclose(found, own, rtol=1e-3, atol=1e-4)
