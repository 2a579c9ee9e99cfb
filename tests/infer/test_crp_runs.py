"""How runs go: capacity, several chains, and what they leave behind."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import numpyro
import pytest
from jax.extend.core import jaxprs_in_params

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families
from numpyro_nonparam.truncation import TruncationWarning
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


def test_a_run_that_fills_its_capacity_warns_and_is_repeated():
    with pytest.warns(TruncationWarning, match="ran out of room"):
        mcmc = sample(flat_model, FLAT, draws=1000, capacity=12)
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


def test_a_run_frees_the_earlier_ones():
    model = normal_model(False, 0.1)
    earlier = weakref.ref(sample(model, NEAL, draws=20, warmup=0).sampler)
    started = CRPGibbs(model)
    started.init(jax.random.key(0), 0, None, (NEAL,), {})
    # NumPyro itself remembers the functions of its last eight runs.
    for cached in numpyro.util.fori_collect, numpyro.infer.mcmc._collect_and_postprocess:
        cached._cache.clear()
    gc.collect()
    assert earlier() is None


@pytest.mark.parametrize("conjugate", [True, False])
def test_chains_start_apart_where_clusters_overlap(conjugate):
    y = np.random.default_rng(0).normal(np.repeat([-1.0, 1.0], 200), 0.6)
    kernel, keys = CRPGibbs(normal_model(conjugate, 0.6)), jax.random.split(jax.random.key(0), 4)
    starts = kernel.init(keys, 10, None, (y,), {}).labels["mix"]
    assert len(np.unique(together(starts), axis=0)) > 1
    singly = np.array([kernel.init(key, 10, None, (y,), {}).labels["mix"] for key in keys])
    assert len(np.unique(together(singly), axis=0)) > 1


def may_wait(jaxpr):
    """Whether any step is a LAPACK batch so large that the CPU shares it among its threads."""
    for step in jaxpr.eqns:
        if step.primitive.name in ("cholesky", "triangular_solve", "lu"):
            shape, size = step.invars[-1].aval.shape, step.invars[0].aval.shape[-1]
            if np.prod(shape[:-2]) > 1 and np.prod(shape) * size > 50_000:
                return True
        inner = list(jaxprs_in_params(step.params))
        if platforms := step.params.get("branches_platforms"):
            inner = [own for own, names in zip(inner, platforms, strict=True) if names == ("cpu",)]
        if any(map(may_wait, inner)):
            return True
    return False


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
        state = kernel.init(jax.random.key(0), 10, None, (y,), {})
        assert not may_wait(jax.make_jaxpr(lambda own: kernel.sample(own, (y,), {}))(state).jaxpr)
    batch = np.tile(np.eye(20), (24, 1, 1))
    assert may_wait(jax.make_jaxpr(jax.jit(jax.numpy.linalg.cholesky))(batch).jaxpr)
