"""Samplers of a chain, against the posterior of a short series over all its partitions."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

from numpyro_nonparam import CRPGibbs, Posterior, families, models
from numpyro_nonparam.infer.regimes.sampled import condense, regimes_from_draws
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.posterior.diagnostics import diagnose
from tests import regime_helpers as series
from tests.regime_helpers import assert_abac, chain_of, level

Y, STARTS = np.array([-2.0, 1.5, np.nan, -1.5, 2.0]), np.array([1, 0, 0, 0, 1], bool)
OPTIONS = {"concentration": 1.0, "row_concentration": 2.0, "stickiness": 1.0}


def sample(kernel, *args, warmup=200, draws=400, fields=()):
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, extra_fields=fields)
    return mcmc


def assert_mean(draws, expected, slack=0.0):
    """Within four Monte Carlo errors."""
    size = diagnose(np.asarray(draws, float)[None]).effective_size
    assert abs(np.mean(draws) - expected) < 4 * np.std(draws) / np.sqrt(size) + slack


def student_evidence(y):
    grid = np.linspace(-40, 40, 4001)
    return 0.02 * stats.norm(0, 5).pdf(grid) @ stats.t(3).pdf(y - grid[:, None]).prod(axis=1)


@pytest.mark.parametrize(
    ("component", "evidence"),
    [
        (families.Gaussian(0.0, 1 / 25, covariance=1.0), None),
        pytest.param(level, None, marks=pytest.mark.slow),
        pytest.param(
            families.StudentT(0.0, 1 / 25, covariance=1.0, tails=3),
            student_evidence,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["family", "callable", "student"],
)
def test_gibbs_matches_the_exact_posterior(component, evidence):
    evidence = evidence or (lambda y: series.normal_evidence(y, 5))
    partitions, chances, _ = series.exact_posterior(Y, STARTS, evidence, **OPTIONS)
    model = chain_of(component, lambda hmm: hmm.sequences([4, 1]), **OPTIONS)
    mcmc = sample(CRPGibbs(model), Y, draws=10_000, fields=("labels",))
    labels = np.asarray(mcmc.get_extra_fields()["labels"]["hmm"])
    sizes = np.array([len(set(own)) for own in partitions])
    assert_mean(mcmc.get_samples()["hmm/num_regimes"], chances @ sizes, 0.005)
    for s, t in (0, 1), (0, 3), (1, 2), (1, 4):
        assert_mean(
            labels[:, s] == labels[:, t], chances @ (partitions[:, s] == partitions[:, t]), 0.003
        )


@pytest.mark.slow
def test_concentrations_keep_their_priors_under_a_flat_likelihood():
    flat = families.Gaussian(0.0, 1e6, covariance=1.0)
    priors = dict(zip(OPTIONS, (dist.Gamma(4.0, rate) for rate in (4.0, 2.0, 1.0)), strict=True))
    draws = sample(CRPGibbs(chain_of(flat, **priors)), np.zeros(12), draws=6000).get_samples()
    for name, prior in priors.items():
        assert_mean(draws[f"hmm/{name}"], prior.mean)
    # The first weight's mean is that of 1 / (1 + concentration).
    assert_mean(
        draws["hmm/weights"][:, 0], stats.gamma(4, scale=0.25).expect(lambda c: 1 / (1 + c))
    )


@pytest.mark.parametrize(("share", "listed"), [(0.7, 2), (0.9, 3)])
def test_a_regime_is_listed_if_four_draws_in_five_have_it(share, listed):
    y, family = np.repeat([0.0, 9.0, 12.0], 20), families.Gaussian(0.0, 0.01, covariance=1.0)
    structure = Structure(chain_of(family, truncation=3), (y,), {})
    # The other draws cover the two upper levels with one state, and leave the third far off.
    has_three = np.arange(20)[None] < 20 * share
    samples = {
        "hmm/atoms": np.where(has_three[..., None], [0, 9, 12], [0, 10.5, 99])[..., None],
        "hmm/weights": np.full((1, 20, 3), 1 / 3),
        "hmm/transitions": np.tile(0.01 + 0.97 * np.eye(3), (1, 20, 1, 1)),
        "hmm/num_regimes": 2 + has_three,
    }
    found = regimes_from_draws(structure, "hmm", condense(structure, "hmm", samples))
    assert found.num_regimes == found.num_segments == listed
    np.testing.assert_allclose(found.num_regimes_probs, [0, 0, 1 - share, share])


@pytest.mark.slow
def test_the_ready_made_model_is_summarised_from_its_draws(tmp_path):
    y = series.autoregressions()
    model = models.regimes(y)
    post = Posterior.from_mcmc(sample(CRPGibbs(model), y), y)
    found = post["regimes"]
    assert_abac(found, within=3)
    np.testing.assert_allclose(np.sort(found.atoms["slope"][:, 0]), [-0.6, 0.2, 0.8], atol=0.25)
    assert found.transitions.diagonal().min() > 0.97
    assert found.num_regimes_probs.argmax() == 3
    np.testing.assert_allclose(found.forecast(1).mean, -3 + 0.2 * y[-1], atol=0.3)
    post.save(tmp_path / "fit")
    again = Posterior.load(tmp_path / "fit", model).on(y)["regimes"]
    np.testing.assert_allclose(again.log_density, found.log_density, atol=1e-9)


@pytest.mark.slow
def test_a_callable_finds_its_regimes_from_one():
    y = series.levels()
    found = Posterior.from_mcmc(
        sample(CRPGibbs(chain_of(level), start="together"), y, warmup=600), y
    )
    assert_abac(found["hmm"])


@pytest.mark.slow
def test_nuts_sums_the_labels_out():
    partitions, chances, _ = series.exact_posterior(
        Y, STARTS, lambda y: series.normal_evidence(y, 5), **OPTIONS
    )
    model = chain_of(level, lambda hmm: hmm.sequences([4, 1]), truncation=8, **OPTIONS)
    draws = sample(NUTS(model), Y, warmup=300, draws=1000).get_samples()
    # The last step is a sequence by itself, so its state's chances have a simple form.
    loc, weights = np.asarray(draws["hmm/loc"]), np.asarray(draws["hmm/weights"])
    shares = weights * stats.norm(loc).pdf(Y[4])
    together = (partitions == partitions[:, 4:]) & ~np.isnan(Y)
    expected = chances @ (together @ np.nan_to_num(Y) / (together.sum(axis=1) + 1 / 25))
    assert_mean((shares * loc).sum(axis=1) / shares.sum(axis=1), expected, 0.01)
