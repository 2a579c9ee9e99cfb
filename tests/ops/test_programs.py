import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import xlogy

from numpyro_nonparam.ops import programs
from tests.helpers import compilations

X = np.arange(1.0, 4, dtype=np.float32)


def looped(data, factor=2.0, op=jnp.add, unused=3):
    def function(x):
        jnp.cumsum(np.ones(unused) * x[0])
        total = jax.lax.scan(lambda c, row: (op(c, factor * xlogy(row, x)), None), x, data)[0]
        return {"total": total, "draw": jax.random.normal(jax.random.key(0), (2,))}

    return function


def test_a_closure_over_other_data_compiles_nothing():
    first, second = np.random.default_rng(0).random((2, 5, 3), np.float32)
    programs.jit(looped(first))(X)
    with compilations() as compiled:
        found = programs.jit(looped(second, unused=7))(X)
    assert not compiled
    np.testing.assert_allclose(found["total"], X + 2 * second.sum(0) * np.log(X), rtol=1e-5)


def inner_constant(values):
    return lambda x: jax.jit(lambda y: y * np.array(values, np.float32))(x)


def called_back(shift):
    return lambda x: jax.pure_callback(lambda y: np.asarray(y) + np.float32(shift), x, x)


def keyed(seed):
    key = jax.random.key(seed)
    return lambda x: jax.jit(lambda y: y + jax.random.normal(key, (3,)))(x)


@pytest.mark.parametrize(
    "pair",
    [
        (looped(np.ones((2, 3))), looped(np.ones((2, 3)), factor=2.0000005)),
        (looped(np.ones((2, 3))), looped(np.ones((2, 3)), op=jnp.subtract)),
        (lambda x: x - x**2, lambda x: x**2 - x),
        (lambda x: x**2, lambda x: x**3),
        (lambda x: x / 0.0, lambda x: x / -0.0),
        (lambda x: (x, 2 * x), lambda x: (2 * x, x)),
        (inner_constant([1, 2, 3]), inner_constant([1, 2, 4])),
        (called_back(1), called_back(2)),
        (keyed(0), keyed(1)),
    ],
)
def test_functions_that_differ_never_share_a_program(pair):
    for function in pair:
        found, expected = programs.jit(function)(X), jax.jit(function)(X)
        jax.tree.map(np.testing.assert_array_equal, found, expected)
