"""
Geweke's test of the hyperparameter updates. Alternating a sweep with fresh data from the model
leaves the joint prior invariant, so chains that start from the prior must stay at it.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from jax import lax

from numpyro_nonparam import CRPGibbs, DPMixture, families
from numpyro_nonparam.distributions import ChineseRestaurantProcess
from numpyro_nonparam.engine.gibbs.collapsed import Collapsed
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant
from tests.sampler_helpers import assert_mean

ROWS, CAPACITY = 5, 6


@pytest.mark.slow
def test_a_familys_learned_prior():
    rng, chains = np.random.default_rng(0), 1000
    with jax.enable_x64():
        family = families.Gaussian.from_data(rng.normal(size=(50, 2)))
        restaurant = Restaurant(jnp.asarray(1.0), jnp.asarray(0.0))

        def alternate(state, key):
            (hyper, labels), keys = state, jax.random.split(key, 5)
            atoms = family.atoms(family.prior(hyper)).sample(keys[0], (CAPACITY,))
            x = family.encode(family.component(atoms[labels]).sample(keys[1]))
            moves = Collapsed(family, x, family.features, CAPACITY)
            labels, statistics = moves.split_merge(keys[2], restaurant, hyper, labels)
            hyper = moves.update_hyper(keys[3], hyper, statistics)
            return (hyper, moves.seat(keys[4], restaurant, hyper, labels, statistics)[0]), None

        start = np.log(rng.exponential(size=(chains, 4)))
        labels = ChineseRestaurantProcess(1.0, ROWS).sample(jax.random.key(1), (chains,))
        run = jax.jit(jax.vmap(lambda keys, *state: lax.scan(alternate, state, keys)[0]))
        keys = jax.random.split(jax.random.key(0), (chains, 10))
        hyper, labels = jax.device_get(run(keys, {"log_hyper": start}, labels.astype(np.int32)))
    for first, last in zip(start.T, hyper["log_hyper"].T, strict=True):
        assert np.corrcoef(first, last)[0, 1] < 0.5
        assert scipy.stats.kstest(np.exp(last), "expon").pvalue > 1e-4
    assert_mean([len(set(own)) for own in labels], np.sum(1 / np.arange(1, ROWS + 1)))


def test_concentration_discount_and_base_measure():
    def model():
        discount = numpyro.sample("discount", dist.Beta(2.0, 4.0))
        spread = numpyro.sample("spread", dist.LogNormal(0.0, 0.5))

        def component():
            return dist.Normal(numpyro.sample("loc", dist.Normal(0.0, spread)), 1.0)

        mix = DPMixture("mix", component, concentration=dist.Gamma(2.0, 1.0), discount=discount)
        with numpyro.plate("rows", ROWS):
            numpyro.sample("y", mix, obs=numpyro.sample("data", dist.Normal()))

    # The data are another block's site, as under `Gibbs`, so that they can change between sweeps.
    def with_data(y):
        return {"_gibbs_sites": {"data": y}}

    kernel = CRPGibbs(model)
    start = kernel.init(jax.random.key(0), 0, None, (), with_data(np.zeros(ROWS)))

    def alternate(state, key):
        atoms, labels = state.parameters["mix"].slots, state.labels["mix"]
        y = atoms[labels, 0] + jax.random.normal(key, (ROWS,))
        state = kernel.sample(state, (), with_data(y))
        return state, [state.z[name] for name in ("mix/concentration", "discount", "spread")]

    keys = jax.random.split(jax.random.key(1), 8000)
    draws = jax.jit(lambda state: lax.scan(alternate, state, keys)[1])(start)
    priors = scipy.stats.gamma(2), scipy.stats.beta(2, 4), scipy.stats.lognorm(0.5)
    for values, prior in zip(draws, priors, strict=True):
        quantiles = np.array([0.1, 0.5, 0.9])
        assert_mean(prior.cdf(values[100:, None]) < quantiles, quantiles)
