"""How runs go: growing, several chains, and sharing compiled sweeps."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import numpyro
import pytest
from numpyro.infer import MCMC

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families
from numpyro_nonparam.infer.gibbs import kernel as kernel_module
from numpyro_nonparam.infer.gibbs.part import Part
from numpyro_nonparam.ops.triangles import may_wait
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import compilations
from tests.sampler_helpers import (
    NEAL,
    assert_mean,
    normal_model,
    sample,
    together,
)

slow = pytest.mark.slow
FLAT, FLAT_MEAN = np.zeros(30), np.sum(4 / (4 + np.arange(30)))
flat_model = normal_model(True, 100.0, concentration=4.0, truncation=12)


def test_the_capacity_grows_within_a_run():
    mcmc = sample(flat_model, FLAT, draws=1000, capacity=12, parallel=True)
    counts = mcmc.get_samples()["mix/num_clusters"]
    assert counts.max() > 12
    assert not mcmc.get_extra_fields()["overflowed"].any()
    assert_mean(counts, FLAT_MEAN)


@slow
def test_a_run_that_cannot_grow_warns_and_is_repeated(monkeypatch):
    monkeypatch.setattr(Part, "most_growth", 1)
    with pytest.warns(TruncationWarning, match="ran out of room"):
        mcmc = sample(flat_model, FLAT, draws=1000, capacity=12, parallel=True)
        jax.block_until_ready(mcmc.last_state)
    post = Posterior.from_mcmc(mcmc, FLAT)
    assert not mcmc.get_extra_fields()["overflowed"].any()
    assert len(post["mix"].num_clusters_probs) > 13
    assert_mean(mcmc.get_samples()["mix/num_clusters"], FLAT_MEAN)


@slow
@pytest.mark.parametrize("method", ["sequential", "vectorized"])
def test_several_chains(method):
    mcmc = sample(normal_model(True, 0.1), NEAL, draws=1000, chains=3, method=method)
    counts = mcmc.get_samples(group_by_chain=True)["mix/num_clusters"]
    assert (counts[0] != counts[1]).any()
    assert_mean(counts.T, 4.471451)


@slow
def test_chains_on_several_devices():
    script = """if True:
        from tests.sampler_helpers import *
        model = normal_model(True, 0.1, concentration=dist.Gamma(1e4, 1e4))
        mcmc = sample(model, NEAL, draws=1000, chains=2, method="parallel")
        assert_mean(mcmc.get_samples(group_by_chain=True)["mix/num_clusters"].T, 4.471451)
    """
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script], env=env, check=True)


@pytest.mark.parametrize("conjugate", [True, False])
def test_later_runs_share_the_sweep_and_free_the_earlier_ones(conjugate):
    model = normal_model(conjugate, 0.1)
    earlier = weakref.ref(sample(model, NEAL, draws=20, warmup=0).sampler)
    with compilations() as names:
        sample(model, NEAL[1:] + 0.1, draws=20, warmup=0)
    assert "jit(eval_jaxpr)" not in names
    # NumPyro itself remembers the functions of its last eight runs.
    for cached in numpyro.util.fori_collect, numpyro.infer.mcmc._collect_and_postprocess:
        cached._cache.clear()
    gc.collect()
    assert earlier() is None


def test_blocks_of_sweeps_are_the_chain_of_single_steps(monkeypatch):
    mcmc = MCMC(CRPGibbs(normal_model(False, 0.1)), num_warmup=100, num_samples=50)
    mcmc.warmup(jax.random.key(0), NEAL)
    # The new key must void the states that were computed ahead.
    mcmc.run(jax.random.key(1), NEAL)
    monkeypatch.setattr(kernel_module, "can_call_back", lambda: False)
    kernel = CRPGibbs(normal_model(False, 0.1))
    state = kernel.init(jax.random.key(0), 100, None, (NEAL,), {})
    step = jax.jit(lambda state: kernel.sample(state, (NEAL,), {}))
    for index in range(150):
        state = step(state._replace(rng_key=jax.random.key(1)) if index == 100 else state)
    np.testing.assert_array_equal(mcmc.last_state.labels["mix"], state.labels["mix"])


@pytest.mark.parametrize("conjugate", [True, False])
def test_chains_start_apart_where_clusters_overlap(conjugate):
    y = np.random.default_rng(0).normal(np.repeat([-1.0, 1.0], 200), 0.6)
    kernel, keys = CRPGibbs(normal_model(conjugate, 0.6)), jax.random.split(jax.random.key(0), 4)
    starts = kernel.init(keys, 10, None, (y,), {}).labels["mix"]
    assert len(np.unique(together(starts), axis=0)) > 1
    traced = jax.vmap(lambda key: kernel.init(key, 10, None, (y,), {}).labels["mix"])(keys)
    np.testing.assert_array_equal(traced, starts)


def test_no_sweep_of_a_wide_regression_waits_for_threads():
    x, y = np.split(np.random.default_rng(0).normal(size=(60, 24)), [20], axis=1)
    family = families.LinearRegression.from_data(x, y)

    def model(y):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix.given(x), obs=y)

    # In float64 the sweep is not exported, so its steps can be seen.
    with jax.enable_x64():
        kernel = CRPGibbs(model)
        kernel.init(jax.random.key(0), 10, None, (y,), {})
        assert kernel._ahead.sweeps is not None
    batch = np.tile(np.eye(20), (24, 1, 1))
    assert may_wait(jax.make_jaxpr(jax.jit(jax.numpy.linalg.cholesky))(batch).jaxpr)
