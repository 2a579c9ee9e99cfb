import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from numpyro_nonparam import models
from tests.helpers import fit

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(np.repeat([-5.0, 5.0], 100))


@pytest.fixture(scope="module")
def post():
    return fit(models.mixture(Y), Y)


def test_the_density_is_the_mean_over_draws_and_near_the_exact_one(post):
    forecast, grid = post["mix"].predictive(), np.linspace(-7, 7, 9)
    draws = forecast.log_density_draws(grid)
    found = forecast.log_density(grid)
    np.testing.assert_allclose(found, logsumexp(draws, axis=0) - np.log(len(draws)), atol=1e-4)
    np.testing.assert_allclose(np.exp(found), np.exp(post.on(grid)["mix"].log_density), atol=0.01)


def test_draws_that_cannot_fit_in_memory_are_refused_with_their_size(post):
    with pytest.raises(MemoryError, match=r"37\.3 GiB"):
        post["mix"].predictive().sample(KEY, 10**10)
    with pytest.raises(MemoryError, match="GiB"):
        post.guide.sample_posterior(KEY, post.params, sample_shape=(10**9,))
