"""The process as a distribution, against sums over paths and against SciPy."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Predictive, log_likelihood
from scipy import stats
from scipy.special import logsumexp

from numpyro_nonparam import HDPHMM, families
from numpyro_nonparam.distributions.transition_rows import TransitionRows, unpack_rows
from tests.regime_helpers import chain_of, level, prior_partitions

Y = np.array([0.3, -1.0, 4.0, 2.5, 0.1, -0.4])


def drawn(component=level, seed=1):
    """A process of three states, with drawn parameters."""
    with handlers.seed(rng_seed=seed), handlers.trace() as sites:
        hmm = HDPHMM("hmm", component, truncation=3, stickiness=2.0, row_concentration=6.0)
    return hmm, {name[4:]: np.asarray(site["value"], float) for name, site in sites.items()}


def enumerated(log_likelihoods, sites):
    paths = np.array(list(product(range(3), repeat=len(log_likelihoods))))
    chances = sites["weights"][paths[:, 0]] * sites["transitions"][
        paths[:, :-1], paths[:, 1:]
    ].prod(1)
    return logsumexp(log_likelihoods[np.arange(paths.shape[1]), paths].sum(axis=1), b=chances)


def test_each_step_has_its_density_given_those_before():
    hmm, sites = drawn()
    terms = stats.norm(sites["loc"]).logpdf(Y[:, None])
    expected = [enumerated(terms[: t + 1], sites) for t in range(len(Y))]
    np.testing.assert_allclose(np.cumsum(hmm.log_prob(Y)), expected, 1e-5)


def test_gaps_are_passed_through_however_they_are_marked():
    hmm, sites = drawn()
    kept = np.array([False, True, False, False, True, True])
    expected = enumerated(stats.norm(sites["loc"]).logpdf(Y[:, None]) * kept[:, None], sites)
    with_nan = np.where(kept, Y, np.nan)
    for found in (
        hmm.log_prob(with_nan),
        jax.jit(hmm.log_prob)(with_nan),
        hmm.mask(kept).log_prob(Y),
        hmm.mask(kept | (Y > 3)).expand((6,)).mask(Y < 3).log_prob(Y),
    ):
        np.testing.assert_allclose(found.sum(), expected, 1e-5)
        assert not found[~kept].any()


def test_sequences_start_afresh():
    hmm, _ = drawn()
    apart = np.hstack([hmm.log_prob(Y[:2]), hmm.log_prob(Y[2:])])
    np.testing.assert_allclose(hmm.sequences([2, 4]).log_prob(Y), apart, 1e-5)
    halves = hmm.expand((2, 3)).log_prob(Y.reshape(2, 3))
    np.testing.assert_allclose(halves.ravel(), hmm.sequences([3, 3]).log_prob(Y), 1e-5)


def test_lags_and_trend_are_covariates():
    def component():
        b = numpyro.sample("b", dist.Normal(np.zeros(4), 0.5).to_event(1))
        return lambda row: dist.Normal(b @ row, 1.0)

    (hmm, sites), x = drawn(component), np.linspace(-1, 1, 6)
    design = np.c_[np.roll(Y, 1), np.roll(Y, 2), np.arange(6), x]
    terms = stats.norm(design @ sites["b"].T).logpdf(Y[:, None])
    terms[:2] = 0
    steps = hmm.given(x, lags=2, trend=True)
    np.testing.assert_allclose(steps.log_prob(Y).sum(), enumerated(terms, sites), 1e-5)
    np.testing.assert_allclose(jax.jit(steps.log_prob)(Y), steps.log_prob(Y), 1e-5)
    after_gap = steps.log_prob(np.where(np.arange(6) == 2, np.nan, Y))
    assert (after_gap != 0).tolist() == [False] * 5 + [True]


def test_a_restarting_trend_simulates_from_each_switch():
    def component():
        top = numpyro.sample("top", dist.Uniform(1.0, 2.0))
        return lambda row: dist.Delta(top + 10 * row[0])

    hmm, ages = drawn(component)[0], np.zeros(2000)
    y, (labels,) = hmm.given(trend=True, ages=ages).sample_with_intermediates(jax.random.key(0))
    labels = np.asarray(labels)
    for t in range(1, 2000):
        ages[t] = (ages[t - 1] + 1) * (labels[t] == labels[t - 1])
    assert np.sum(ages == 0) > 2
    np.testing.assert_array_equal(np.asarray(y) // 10, ages)
    with pytest.raises(ValueError, match="`ages` needs `trend=True`"):
        hmm.given(lags=1, ages=ages)


def test_an_autoregression_simulates_from_its_own_past():
    def component():
        return lambda row: dist.Normal(np.array([1.0]) + 0.7 * row[0] - 0.2 * row[1], 0.5)

    model = chain_of(component, lambda hmm: hmm.given(lags=2), truncation=1)
    y = np.asarray(Predictive(model, num_samples=1)(jax.random.key(0), None, steps=4000)["y"][0])
    found = np.linalg.lstsq(np.c_[np.ones(3998), y[1:-1], y[:-2]], y[2:])[0]
    np.testing.assert_allclose(found, [1.0, 0.7, -0.2], atol=0.1)


def test_simulated_labels_follow_the_urns():
    options, count = {"concentration": 1.0, "row_concentration": 2.0, "stickiness": 1.0}, 8000
    labelled = dist.Delta(np.arange(12.0))
    model = chain_of(labelled, lambda hmm: hmm.sequences([3, 1]), **options)
    y = np.asarray(Predictive(model, num_samples=count)(jax.random.key(0), None, steps=4)["y"])
    partitions, chances = prior_partitions(np.array([1, 0, 0, 1], bool), **options, count=50_000)
    found = ((y[:, :, None] == y[:, None]).argmax(axis=2)[:, None] == partitions).all(2).mean(0)
    assert np.all(np.abs(found - chances) < 4.5 * np.sqrt(chances / count))


def test_log_likelihood_is_pointwise():
    model = chain_of(families.Gaussian.from_data(Y), truncation=4)
    draws = Predictive(model, num_samples=3)(jax.random.key(0), None, steps=6)
    draws.pop("y")
    terms = log_likelihood(model, draws, Y)["y"]
    assert terms.shape == (3, 6) and np.isfinite(terms).all()


@pytest.mark.parametrize("scale", [0.05, 1.0, 1e5])
def test_rows_have_the_dirichlet_density(scale):
    concentration = scale * (np.arange(1.0, 10).reshape(3, 3) + 5 * np.eye(3))
    fn = TransitionRows(concentration)
    draws = fn.sample(jax.random.key(0), (4000,))
    means = concentration / concentration.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(unpack_rows(draws).mean(axis=0), means, atol=0.025)
    with jax.enable_x64():
        value = jnp.asarray(np.array(draws[0], float))
        rows = np.asarray(unpack_rows(value))
        jacobian = jax.jacobian(lambda v: unpack_rows(v)[:, :2])(value).reshape(6, 6)
    expected = sum(
        stats.dirichlet(a).logpdf(row) for a, row in zip(concentration, rows, strict=True)
    )
    expected += np.linalg.slogdet(jacobian)[1]
    np.testing.assert_allclose(fn.log_prob(draws[0]), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda hmm: hmm.sample(jax.random.key(0)), "number of steps"),
        (lambda hmm: hmm.log_prob(Y[:, None]), r"shape \(6, 1\)"),
        (lambda hmm: hmm.sequences([2, 3]).log_prob(Y), r"expects \(5,\)"),
        (lambda hmm: hmm.sequences([2, 0]), "whole and positive"),
        (lambda hmm: hmm.given(Y), "no covariates"),
        (lambda hmm: hmm.grouped(Y), "sequences"),
        (lambda hmm: HDPHMM("other", level, stickiness=-1), "`stickiness`"),
        (lambda hmm: HDPHMM("other", families.Poisson(1, 1)).given(lags=1), "regression"),
    ],
)
def test_misuse_is_named(use, message):
    with handlers.seed(rng_seed=0), pytest.raises(ValueError, match=message):
        use(drawn()[0])
