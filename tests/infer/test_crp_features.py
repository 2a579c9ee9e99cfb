"""The sampler of latent features, against enumeration."""

from collections import Counter
from functools import cache
from itertools import combinations_with_replacement, product

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from jax import lax
from numpyro.infer import Predictive

from numpyro_nonparam import IBP, CRPGibbs, Posterior, models
from numpyro_nonparam.engine.gibbs.buffet import LinearBuffet
from tests.sampler_helpers import assert_mean, sample

Y = np.array([[1.5, -0.4], [1.2, 0.0], [-0.3, 1.1]])
SEEN = np.array([[True, True], [True, False], [True, True]])
NOISE, MEAN, SCALE, CONCENTRATION, CAPACITY = np.array([0.6, 0.9]), 0.3, 1.1, 0.5, 8


@cache
def enumerated():
    """Every matrix of up to ``CAPACITY`` features, padded with zeros, and its chance."""
    patterns, matrices, scores = list(product([0, 1], repeat=3))[1:], [], []
    for columns in combinations_with_replacement([(0, 0, 0), *patterns], CAPACITY):
        z, counts = np.array(columns).T, Counter(columns)
        # A pattern of m rows occurs a Poisson number of times, at the rate alpha B(m, n - m + 1).
        rates = [CONCENTRATION * scipy.special.beta(sum(p), 4 - sum(p)) for p in patterns]
        numbers = np.array([counts[p] for p in patterns])
        score = numbers @ np.log(rates) - scipy.special.gammaln(numbers + 1).sum()
        for y, seen, noise in zip(Y.T, SEEN.T, NOISE, strict=True):
            covariance = SCALE**2 * z[seen] @ z[seen].T + noise**2 * np.eye(seen.sum())
            gaps = y[seen] - MEAN * z[seen].sum(axis=1)
            score -= (
                gaps @ np.linalg.solve(covariance, gaps) + np.linalg.slogdet(covariance)[1]
            ) / 2
        matrices.append(z)
        scores.append(score)
    return np.array(matrices), scipy.special.softmax(scores)


def statistics(z):
    """The number of features, and how many each two rows share."""
    z = np.asarray(z, float)
    return np.column_stack([z.any(axis=1).sum(axis=1), (z @ z.mT).reshape(len(z), -1)])


def loading_scores(z):
    """By draw and column, the loadings' posterior mean and the Cholesky factor of its precision."""
    weighted = z.mT[:, None] * (SEEN / NOISE**2).T[:, None]
    precision = weighted @ z[:, None] + np.eye(CAPACITY) / SCALE**2
    mean = np.linalg.solve(precision, weighted @ Y.T[..., None] + MEAN / SCALE**2)
    return mean, np.linalg.cholesky(precision)


@pytest.mark.parametrize("kind", ["rows", "loadings", "basis"])
def test_each_move_alone(kind):
    rng, (matrices, chances), chains = np.random.default_rng(0), enumerated(), 20_000
    z = matrices[rng.choice(len(chances), chains, p=chances)]
    z = np.take_along_axis(z, rng.random((chains, 1, CAPACITY)).argsort(), axis=2)
    mean, root = loading_scores(z)
    loadings = (mean + np.linalg.solve(root.mT, rng.normal(size=mean.shape)))[..., 0].mT
    parts = Y * SEEN, 1.0 * SEEN, NOISE, np.full(2, MEAN), np.full(2, SCALE), CONCENTRATION
    buffet = LinearBuffet(*map(jax.numpy.asarray, parts))

    def move(state, key):
        if kind != "loadings":
            return (buffet.update_rows if kind == "rows" else buffet.change_basis)(
                key, *state
            ), None
        return (state[0], buffet.update_loadings(key, state[0])), None

    run = jax.jit(jax.vmap(lambda keys, *state: lax.scan(move, state, keys)[0]))
    ends, moved = jax.device_get(
        run(jax.random.split(jax.random.key(0), (chains, 3)), z > 0, loadings)
    )
    assert (moved != loadings.astype(np.float32)).any(axis=(1, 2)).mean() > (
        0.1 if kind == "basis" else 0.5
    )
    assert_mean(statistics(ends), chances @ statistics(matrices))
    mean, root = loading_scores(1.0 * ends)
    scores = (root.mT @ (moved.mT[..., None] - mean))[..., 0].mT[ends.any(axis=1)]
    assert scipy.stats.kstest(scores.ravel(), "norm").pvalue > 1e-4


def small_model(y, link=lambda mean: mean):
    ibp = IBP("features", concentration=CONCENTRATION)
    with ibp.plate:
        loadings = numpyro.sample("loadings", dist.Normal(np.full(2, MEAN), SCALE).to_event(1))
    with numpyro.plate("rows", 3):
        mean = link(numpyro.sample("z", ibp) @ loadings)
        numpyro.sample("y", dist.Normal(mean, NOISE).mask(SEEN).to_event(1), obs=y)


def test_the_kernel():
    mcmc, (matrices, chances) = sample(small_model, Y, draws=5000), enumerated()
    samples, expected = mcmc.get_samples(), chances @ statistics(matrices)
    assert_mean(statistics(mcmc.get_extra_fields()["labels"]["features"]), expected)
    assert_mean(samples["features/num_features"], expected[0])
    # A fourth row takes each feature with chance m / 4, and a Poisson number of new ones.
    features = (chances @ matrices.sum(axis=(1, 2)) + CONCENTRATION) / 4
    assert_mean(samples["features/chances"].sum(axis=1), features)
    assert "z" not in samples
    assert_mean(
        Predictive(small_model, samples)(jax.random.key(1), None)["z"][:, 0].sum(1), features
    )


def test_under_low_noise_a_feature_and_its_complement_get_their_shares():
    rng, is_on = np.random.default_rng(0), np.arange(40) < 15
    y = rng.normal(np.where(is_on[:, None], [3.0, -2.0], [0.5, 1.0]), 0.01)

    def model(y):
        ibp = IBP("features", concentration=0.01)
        with ibp.plate:
            loadings = numpyro.sample("loadings", dist.Normal(np.zeros(2), 3.0).to_event(1))
        intercept = numpyro.sample("intercept", dist.Normal(np.zeros(2), 3.0).to_event(1))
        with numpyro.plate("rows", len(y)):
            mean = intercept + numpyro.sample("z", ibp) @ loadings
            numpyro.sample("y", dist.Normal(mean, 0.01).to_event(1), obs=y)

    def log_mass(z):
        covariance = 9 * (1 + np.outer(z, z)) + 1e-4 * np.eye(len(z))
        evidence = scipy.stats.multivariate_normal(cov=covariance).logpdf(y.T).sum()
        return evidence + scipy.special.betaln(z.sum(), len(z) - z.sum() + 1)

    mcmc = sample(model, y, draws=1000)
    share = scipy.special.expit(log_mass(1.0 * is_on) - log_mass(1.0 * ~is_on))
    assert 0.6 < share < 0.9
    assert_mean(mcmc.get_samples()["features/counts"].max(axis=1) == 15, share)
    features = Posterior.from_mcmc(mcmc, y)["features"]
    np.testing.assert_allclose(features.loadings, [[2.5, -3.0]], atol=0.02)
    np.testing.assert_array_equal(features.probs[:, 0] > 0.5, is_on)


def test_other_likelihoods_are_refused():
    with pytest.raises(ValueError, match="must be linear-Gaussian"):
        CRPGibbs(small_model).init(jax.random.key(0), 1, None, (Y, jax.numpy.tanh), {})


@pytest.mark.slow
def test_the_ready_made_model():
    rng = np.random.default_rng(0)
    z, loadings = rng.random((100, 4)) < [0.7, 0.5, 0.35, 0.2], rng.normal(0, 3, (4, 10))
    y = rng.normal(z @ loadings, 0.2)
    mcmc = sample(models.latent_features(y), y, draws=200, warmup=200)
    post = Posterior.from_mcmc(mcmc, y)
    assert post["features"].num_features == 4
    np.testing.assert_array_equal(post["features"].probs > 0.5, z)
    np.testing.assert_allclose(post["features"].loadings, loadings, atol=0.25)
    assert mcmc.get_samples()["noise"].mean() == pytest.approx(0.2, abs=0.02)
    assert post.on(y[:7])["features"].probs.shape == (7, 4)
