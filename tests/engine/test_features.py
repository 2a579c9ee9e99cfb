"""The feature engine's formulas, against enumeration and quadrature."""

import itertools

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import gammaln, logsumexp

from benchmarks.feature_problems import five_features, matched, planted
from numpyro_nonparam.allocations.features import Energy, entropy, harmonic, log_pattern_prior
from numpyro_nonparam.distributions import IndianBuffetProcess
from numpyro_nonparam.engine.features.fit import linear_guess
from numpyro_nonparam.engine.features.linear import LinearFeatures, Priors, Statistics, Table
from numpyro_nonparam.engine.features.proposals import reductions
from numpyro_nonparam.engine.features.scales import GRID, Known, Learned
from numpyro_nonparam.engine.features.sticks import fit_sticks


def patterns(size):
    return np.array(list(itertools.product([0.0, 1.0], repeat=size)))


def random_energy(size, rows, shared):
    rng = np.random.default_rng(0)
    loadings = rng.normal(size=(size, 12))
    y = rng.normal((rng.random((rows, size)) < 0.5) @ loadings, 0.5)
    weights = 4.0 * (np.ones((1, 12)) if shared else rng.random((rows, 12)) < 0.8)
    return Energy(
        loadings @ (weights * y).T, np.einsum("id,jd,nd->ijn", loadings, loadings, weights)
    )


def log_joints(energy, z):
    return z @ energy.field - np.einsum("pi,ijn,pj->pn", z, energy.gram, z) / 2


@pytest.mark.parametrize("shared", [True, False])
def test_a_rows_bound_is_the_mean_log_joint_plus_the_entropy(shared):
    energy, z = random_energy(4, 6, shared), patterns(4)
    probs = np.random.default_rng(1).random((4, 6))
    chances = np.where(z[..., None], probs, 1 - probs).prod(axis=1)
    expected = (chances * log_joints(energy, z)).sum(axis=0) + entropy(probs).sum(axis=0)
    np.testing.assert_allclose(energy.bound(probs), expected)
    assert np.all(energy.bound(energy.sweep(probs)) >= expected)


@pytest.mark.parametrize(("size", "share"), [(6, 1.0), (10, 0.95)])
@pytest.mark.parametrize("shared", [True, False])
def test_the_search_reaches_the_enumerated_mode(size, share, shared):
    energy = random_energy(size, 200, shared)
    joints, bound = log_joints(energy, patterns(size)), energy.bound(energy.search())
    assert np.mean(bound >= joints.max(axis=0) - 1e-6) >= share
    assert np.all(bound <= logsumexp(joints, axis=0) + 1e-6)


def test_the_collapsed_prior_is_the_indian_buffets():
    z = IndianBuffetProcess.canonical(np.pad(planted(0, 12, 1, 3)[1], ((0, 0), (0, 37))))
    counts = np.asarray(z, float).sum(axis=0)[:3]
    ours = 3 * np.log(2) - 2 * harmonic(12) + log_pattern_prior(counts, 12)
    assert ours == pytest.approx(float(IndianBuffetProcess(2.0, 12, 40).log_prob(z)), abs=1e-4)


@pytest.mark.parametrize(("a", "b"), [(0.0, 0.0), (3.0, 0.01), (5e5, 1e9)])
def test_a_learned_scale_reaches_the_best_normal_under_a_gamma_prior(a, b):
    learned = Learned(GRID[:, None], (2 * GRID - np.exp(GRID) - gammaln(2))[:, None])
    belief = learned.update(a, b, learned.update(50.0, 1.0, None))

    def loss(normal):
        expected = (a + 2) * normal[0] - (b + 1) * np.exp(normal[0] + np.exp(2 * normal[1]) / 2)
        return -expected - stats.norm(0, np.exp(normal[1])).entropy()

    start = [np.log((a + 2) / (b + 1)), -np.log(a + 2) / 2]
    best = optimize.minimize(loss, start, method="Nelder-Mead", options={"fatol": 1e-6})
    assert belief.terms(a, b) == pytest.approx(-best.fun, abs=5e-3)


def test_the_sticks_bound_lies_just_below_the_simulated_prior_mass():
    counts, rng = np.array([7.0, 3.0, 0.0]), np.random.default_rng(0)
    chances = np.cumprod(rng.beta(2.0, 1.0, (400_000, 3)), axis=1)
    mass = np.log(np.mean(np.prod(chances**counts * (1 - chances) ** (10 - counts), axis=1)))
    bound = fit_sticks(counts, 10, Known(np.array([2.0])).update(0, 0, None))[1]
    assert mass - 0.5 < bound < mass


@pytest.mark.parametrize("seed", range(3))
def test_the_linear_guess_allows_for_unequal_noise(seed):
    y, z, _ = five_features(seed)
    guess = linear_guess(np.random.default_rng(seed), y, 20)
    assert len(guess) == 5 and matched(guess.T, z)[1] == 0


def test_three_features_in_a_wrong_basis_reduce_to_two():
    z, (a, b) = np.repeat(patterns(2), [8, 2, 19, 71], axis=0) > 0, np.eye(2)
    wrong = 1.0 * np.array([z.any(axis=1), z[:, 0] > z[:, 1], z[:, 0] < z[:, 1]])
    (move,) = reductions(wrong, np.array([0 * a, a + b, -b, -a]))
    assert len(move.probs) == 2 and matched(move.probs.T, z)[1] == 0


def gappy_problem():
    y, z, _ = planted(0, 60, 5, 3)
    seen = np.random.default_rng(1).random(y.shape) < 0.8
    vague = Learned(GRID[:, None] + np.zeros(5), stats.norm.logpdf(GRID[:, None], 0, 3))
    priors = Priors(vague, vague, vague, Known(np.ones(1)), np.zeros((2, 5)))
    return LinearFeatures(Table(y * seen, seen), priors), 0.3 + 0.4 * z.T


def test_steps_never_lower_the_bound():
    problem, probs = gappy_problem()
    states = [problem.start(probs)]
    for step in range(12):
        states.append(problem.step(states[-1], thorough=step % 3 == 2))
    assert len(states[-1].probs) == 3
    assert np.all(np.diff([state.bound for state in states]) > -1e-8)


def test_statistics_add_over_rows():
    problem, probs = gappy_problem()
    parts = [Statistics.of(problem.table.take(r), probs[:, r]) for r in (slice(25), slice(25, 60))]
    for whole, first, second in zip(Statistics.of(problem.table, probs), *parts, strict=True):
        np.testing.assert_allclose(whole, first + second)
