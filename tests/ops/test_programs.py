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


def test_draws_are_the_same_within_another_transformation():
    def draws(key):
        return programs.repeat(lambda own: jax.random.normal(own, (2,)), key, (3, 4))

    key = jax.random.key(1)
    expected = jax.vmap(lambda own: jax.random.normal(own, (2,)))(jax.random.split(key, 12))
    for found in draws(key), jax.jit(draws)(key), jax.jit(lambda: draws(key))():
        np.testing.assert_allclose(found, expected.reshape(3, 4, 2), rtol=1e-5)


def test_buckets_hold_their_rows_and_waste_little():
    rows = np.unique(np.geomspace(1, 1e8, 2000).astype(int))
    sizes = np.array([programs.bucket(count) for count in rows])
    assert np.all((rows <= sizes) & (sizes <= np.where(rows < 20_000, 2, 1.2) * rows + 88))
    assert programs.bucket(750) == programs.bucket(1000) == programs.bucket(1400)
