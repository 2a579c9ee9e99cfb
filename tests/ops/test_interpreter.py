# SPDX-License-Identifier: Apache-2.0
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from numpyro_nonparam.ops.interpreter import interpreted

CASES = {
    "densities": lambda x: [
        fn.log_prob(jnp.exp(x)).sum(1) for fn in (dist.Gamma(2.0, 3.0), dist.LogNormal(1.0, 2.0))
    ],
    "products": lambda x: (jnp.einsum("ibk,kbj->jbi", x, x.T), x[0].T @ x[1]),
    "shapes": lambda x: (jax.lax.reshape(x, (24,), (2, 0, 1)), jnp.broadcast_to(x, (5, 2, 3, 4))),
    "choices": lambda x: {"a": jnp.where((x > 0) & (x <= 1), jax.nn.softplus(x), jnp.hypot(x, 2))},
    "integers": lambda x: (jax.lax.div((9 * x).astype(int), 2), x**-2, jax.nn.sigmoid(x)),
    "no rule": lambda x: (
        jax.lax.scan(lambda a, b: (a + b, a), 0.0, x.ravel()),
        jnp.sin(x) + jax.random.normal(jax.random.split(jax.random.key(0))[1]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_results_are_those_of_jax(name):
    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    found, expected = interpreted(CASES[name], 0 * x)(x), jax.jit(CASES[name])(x)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)
