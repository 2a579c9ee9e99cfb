"""The bound of a conjugate mixture: exact where it can be, and never falling."""

import itertools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from benchmarks.problems import four_blobs, large_mixture
from numpyro_nonparam import families, models
from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.mixtures import passes
from numpyro_nonparam.engine.mixtures.ascent import Ascent
from numpyro_nonparam.engine.mixtures.passes import Rows
from tests.helpers import fit

NEAL = np.array([-1.48, -1.40, -1.16, -1.08, -1.02, 0.14, 0.51, 0.53, 0.78])


def test_one_component_gives_the_exact_evidence():
    y = np.random.default_rng(0).normal([3.0, -1.0], [1.0, 2.0], (40, 2))
    n, kappa, df, psi = len(y), 0.5, 4.0, np.array([[2.0, 0.3], [0.3, 1.0]])
    mean = y.mean(axis=0)
    after = psi + (y - mean).T @ (y - mean) + kappa * n / (kappa + n) * np.outer(mean, mean)
    evidence = (
        special.multigammaln((df + n) / 2, 2)
        - special.multigammaln(df / 2, 2)
        + (df * np.linalg.slogdet(psi)[1] - (df + n) * np.linalg.slogdet(after)[1]) / 2
        + np.log(kappa / (kappa + n))
        - n * np.log(np.pi)
    )
    family = families.Gaussian(np.zeros(2), kappa, df, psi)
    assert_allclose(
        -fit(models.mixture(y, family, truncation=1), y).losses[-1], evidence, rtol=1e-10
    )


def test_the_bound_lies_under_the_enumerated_evidence():
    family = families.Gaussian(0.0, 0.01, covariance=0.01)
    bound = -fit(models.mixture(NEAL, family), NEAL).losses[-1]
    assert -13.196914 - 6 < bound < -13.196914


@pytest.mark.parametrize("concentration", [0.7, dist.Gamma(2.0, 3.0), dist.Uniform(0.5, 4.0)])
def test_far_clusters_give_the_joint_density_of_their_labels(concentration):
    y = np.array([-9.0, -9.1, -8.9, 7.0, 7.2])

    def labels(a):
        return special.beta(4, a + 2) * special.beta(3, a) * a**2

    if isinstance(concentration, float):
        chance = labels(concentration)
    elif isinstance(concentration, dist.Gamma):
        chance = integrate.quad(lambda a: labels(a) * stats.gamma(2, scale=1 / 3).pdf(a), 0, 50)[0]
    else:
        chance = integrate.quad(labels, 0.5, 4)[0] / 3.5
    expected = np.log(chance) + sum(
        stats.multivariate_normal(0 * part, 0.04 * (np.eye(len(part)) + 1000)).logpdf(part)
        for part in (y[:3], y[3:])
    )
    family = families.Gaussian(0.0, 0.001, covariance=0.04)
    post = fit(models.mixture(y, family, concentration=concentration), y)
    assert_allclose(-post.losses[-1], expected, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"discount": 0.4}, {"symmetric": True}], ids=["dp", "pitman-yor", "dirichlet"]
)
def test_label_probabilities_sum_to_one(options):
    sticks = Sticks(np.array([1.3]), np.zeros(1), truncation=3, **options)
    counts = [np.bincount(z, minlength=3) * 1.0 for z in itertools.product(range(3), repeat=4)]
    assert_allclose(sum(np.exp(sticks.posterior(count)[1]) for count in counts), 1)
    # One more row's chance is the mean weight.
    before = np.array([2.0, 0.0, 1.0])
    chances = [
        np.exp(sticks.posterior(before + one)[1] - sticks.posterior(before)[1]) for one in np.eye(3)
    ]
    assert_allclose(sticks.mean_weights(before), chances)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [{}, {"concentration": dist.Gamma(1.0, 1.0)}, {"discount": 0.3}, {"concentration": 10.0}],
)
@pytest.mark.parametrize("covariance", ["full", "diagonal", "spherical", 1.0])
def test_the_bound_never_falls(covariance, options, seed):
    y, _ = large_mixture(seed, rows=400, columns=2, clusters=6)
    family = families.Gaussian.from_data(y, covariance=covariance)
    losses = fit(models.mixture(y, family, **options), y, seed=seed).losses
    assert len(losses) > 5 and np.diff(losses).max() < 1e-8


def test_the_bound_never_falls_in_compiled_float64_passes():
    y, _ = large_mixture(0, rows=passes.HOST_ROWS + 500, columns=2, clusters=6)
    with jax.enable_x64():
        assert np.diff(fit(models.mixture(y), y).losses).max() < 1e-6


@pytest.mark.parametrize(("spread", "tolerance"), [(1.0, 1e-5), (1e-4, 1e-9)], ids=["f32", "f64"])
def test_compiled_passes_match_numpy(spread, tolerance, monkeypatch):
    y, labels = four_blobs(rows=20_001)
    y = spread * y + 10.0 * labels[:, None]
    family, weights = families.Gaussian.from_data(y), np.random.default_rng(0).random(len(y))
    rows = Rows(family, family.encode(y), weights)
    statistics = (np.eye(4)[labels].T * weights) @ family.features(rows.x).T
    hyper = family.initial_hyper()
    for _ in range(20):
        hyper = family.tune(hyper, statistics)
    compiled = Ascent(rows, Sticks.fixed(1.0)).evaluate(statistics, hyper)
    monkeypatch.setattr(passes, "HOST_ROWS", len(y))
    plain = Ascent(rows, Sticks.fixed(1.0)).evaluate(statistics, hyper)
    assert_allclose(compiled.totals.statistics, plain.totals.statistics, tolerance, tolerance * 1e3)
    assert abs(compiled.bound - plain.bound) < 0.05
