# SPDX-License-Identifier: Apache-2.0
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpy.testing import assert_allclose
from numpyro.distributions import kl_divergence
from scipy import stats
from scipy.special import expit

from benchmarks.problems import three_normals
from numpyro_nonparam import DPMixture
from numpyro_nonparam import distributions as ours
from numpyro_nonparam.distributions.tfp import as_numpyro, import_tfp
from tests.helpers import fit, fit_svi, observing

WEIGHTS = np.array([0.25, 0.75])


@pytest.fixture(scope="module")
def tfp():
    if importlib.util.find_spec("tensorflow_probability") is None:
        pytest.skip("needs the tfp extra")
    return import_tfp()


def test_logit_beta_against_tfp(tfp):
    tfd, x = tfp.distributions, jnp.linspace(-5, 5, 11)
    expected = tfp.bijectors.Invert(tfp.bijectors.Sigmoid())(tfd.Beta(0.7, 3.0)).log_prob(x)
    assert_allclose(ours.LogitBeta(0.7, 3.0).log_prob(x), expected, rtol=1e-4)
    actual = kl_divergence(ours.LogitBeta(0.7, 3.0), ours.LogitBeta(4.0, 0.2))
    assert_allclose(actual, tfd.Beta(0.7, 3.0).kl_divergence(tfd.Beta(4.0, 0.2)), rtol=1e-5)


def test_relaxed_bernoulli_against_tfp(tfp):
    y = jnp.asarray(expit(np.linspace(-6, 6, 13)))
    theirs, relaxed = tfp.distributions.RelaxedBernoulli(0.4, probs=0.3), ours.RelaxedBernoulli
    assert_allclose(relaxed(0.4, 0.3).log_prob(y), theirs.log_prob(y), rtol=1e-5, atol=1e-5)
    assert_allclose(relaxed(0.4, 0.3).cdf(y), theirs.cdf(y), rtol=1e-5)


@pytest.mark.parametrize(
    ("component", "reference"),
    [
        (lambda tfd, x: tfd.Gumbel(x, 1.0), stats.gumbel_r([1.0, 4.0]).pdf),
        (lambda tfd, x: tfd.Uniform(jnp.zeros(()), x), stats.uniform(0, [1.0, 4.0]).pdf),
        (lambda tfd, x: tfd.Geometric(probs=1 / (1 + x)), stats.geom([0.5, 0.2], loc=-1).pmf),
    ],
    ids=["real", "bounded", "discrete"],
)
def test_tfp_components(tfp, component, reference):
    def mixture(parameters):
        return ours.StickMixture(np.log(WEIGHTS), component(tfp.distributions, parameters))

    parameters = jnp.array([1.0, 4.0])
    draws = np.float64(jax.jit(lambda m: m.sample(jax.random.key(0), (20,)))(mixture(parameters)))
    score = jax.jit(jax.value_and_grad(lambda x: mixture(x).log_prob(draws).sum()))
    value, gradient = score(parameters)
    assert_allclose(value, np.log(reference(draws[:, None]) @ WEIGHTS).sum(), rtol=1e-5)
    assert np.isfinite(gradient).all()


def test_tfp_base_measure(tfp):
    base = tfp.distributions.Gumbel(1.0, 2.0)
    measure = ours.random_measure(jax.random.key(0), ours.GEM(1.0, 50), base, (40,))
    assert stats.kstest(np.ravel(measure.atoms), stats.gumbel_r(1, 2).cdf).pvalue > 1e-4


def test_an_incompatible_tfp_says_what_to_install(tmp_path, monkeypatch):
    (tmp_path / "tensorflow_probability.py").write_text("import jax\njax.removed_long_ago\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in [name for name in sys.modules if name.startswith("tensorflow_probability")]:
        monkeypatch.delitem(sys.modules, name)
    theirs = type("Normal", (), {"__module__": "tensorflow_probability.python.distributions"})
    with pytest.raises(ImportError, match=r"removed_long_ago.*pip install --upgrade tfp-nightly"):
        as_numpyro(theirs())


def test_a_dp_mixture_of_tfp_components_under_svi(tfp):
    tfd = tfp.distributions

    def component():
        loc = numpyro.sample("loc", tfd.Normal(0.0, 2.0))
        return tfd.Normal(loc, numpyro.sample("scale", tfd.HalfNormal(1.0)))

    model = observing(lambda: DPMixture("mix", component, truncation=8))
    post, _ = fit_svi(model, three_normals()[0], steps=50)
    np.testing.assert_allclose(np.sort(post["mix"].atoms["loc"]), [-2, 0, 2], atol=0.05)


def test_a_dp_mixture_of_discrete_tfp_components(tfp):
    tfd = tfp.distributions

    def component():
        return tfd.Poisson(numpyro.sample("rate", tfd.Gamma(1.0, 0.1)))

    y = np.random.default_rng(0).poisson(np.repeat([2.0, 30.0], 200))
    rates = fit(observing(lambda: DPMixture("mix", component, truncation=8)), y)["mix"].atoms[
        "rate"
    ]
    np.testing.assert_allclose(np.sort(rates), [2, 30], rtol=0.1)
