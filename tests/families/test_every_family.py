"""The laws that every family obeys. A new family needs one row in ``CASES``."""

import itertools
from typing import NamedTuple

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from numpyro_nonparam import families
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.ops.arrays import take

RNG, ROWS = np.random.default_rng(0), 12
REALS = RNG.normal(size=(ROWS, 2)) @ [[1.0, 0.8], [0.0, 0.6]] + [1, -1]
COUNTS = RNG.poisson(2.0, (ROWS, 2)).astype(float)
BITS = RNG.integers(2, size=(ROWS, 2)).astype(float)
X = RNG.normal(size=(ROWS, 2))
LINE = (np.sinh(np.linspace(-7, 7, 401)) / 4, np.cosh(np.linspace(-7, 7, 401)) * 14 / 400 / 4)
TIMES = (np.exp(np.linspace(-14, 9, 401)), np.exp(np.linspace(-14, 9, 401)) * 23 / 400)


def whole(limit):
    return np.arange(float(limit)), np.ones(limit)


class Case(NamedTuple):
    family: families.Family
    y: np.ndarray
    grids: list
    """For each column, points that cover its support and their quadrature weights."""
    covariates: np.ndarray | None = None

    def encode(self, y, row=None):
        """``y`` with the covariates of its own rows, or all with those of one row."""
        given = self.covariates
        if given is not None:
            given = given[: len(y)] if row is None else np.repeat(given[[row]], len(y), axis=0)
        return self.family.encode(y, given)

    def posterior(self, y=None):
        family, x = self.family, self.encode(self.y if y is None else y)
        prior = family.prior(family.initial_hyper())
        return family.update(prior, family.features(x).sum(axis=1)[None])


def gaussian(family, **options):
    return Case(family(np.zeros(2), 0.5, **options), REALS, [LINE, LINE])


CASES = {
    "Gaussian": gaussian(families.Gaussian, df=4, scale_matrix=[[2, 1], [1, 3]]),
    "diagonal": gaussian(families.Gaussian, df=4, scale_matrix=2, covariance="diagonal"),
    "spherical": gaussian(families.Gaussian, df=4, scale_matrix=2, covariance="spherical"),
    "known": gaussian(families.Gaussian, covariance=[1.0, 2.0]),
    "StudentT": gaussian(families.StudentT, df=4, scale_matrix=2),
    "diagonal StudentT": gaussian(families.StudentT, df=4, scale_matrix=2, covariance="diagonal"),
    "LinearRegression": Case(
        families.LinearRegression(np.full((3, 2), 0.2), [1, 2, 3], 4, 2), REALS, [LINE, LINE], X
    ),
    "StudentT regression": Case(
        families.RobustRegression(np.full((3, 2), 0.2), [1, 2, 3], 4, 2), REALS, [LINE, LINE], X
    ),
    "Poisson": Case(families.Poisson([1, 2], 0.5), COUNTS, [whole(60)] * 2, np.exp(X[:, 0] / 3)),
    "Exponential": Case(families.Exponential([1, 2], 0.5), np.exp(REALS), [TIMES, TIMES]),
    "Bernoulli": Case(families.Bernoulli([1, 2], 0.5), BITS, [whole(2)] * 2),
    "Binomial": Case(families.Binomial([1, 2], 0.5), COUNTS, [whole(10)] * 2, np.full(ROWS, 9.0)),
    "Categorical": Case(families.Categorical([[1, 2, 3]] * 2), COUNTS % 3, [whole(3)] * 2),
    "Multinomial": Case(
        families.Multinomial([1, 2, 3], 4),
        RNG.multinomial(4, [0.2, 0.3, 0.5], ROWS) * 1.0,
        [whole(5)] * 3,
    ),
    "Words": Case(
        families.Words(3, 0.7, 4),
        RNG.multinomial(4, [0.2, 0.3, 0.5], ROWS) * 1.0,
        [whole(5)] * 3,
    ),
    "Product": Case(
        families.Product(a=(families.Poisson(1, 1), "n"), b=(families.Gaussian(0, 1, 3, 2), "x")),
        np.column_stack([COUNTS[:, 0], REALS[:, 0]]),
        [whole(40), LINE],
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
CONJUGATE = {name: case for name, case in CASES.items() if "StudentT" not in name}
conjugate_cases = pytest.mark.parametrize("case", CONJUGATE.values(), ids=CONJUGATE)


def with_gaps(y):
    y = y.copy()
    y[0, 0] = y[1, 1] = y[2, 1] = y[3] = np.nan
    return y


def test_every_exported_family_has_a_case():
    assert {type(case.family).__name__ for case in CASES.values()} == set(families.__all__) - {
        "Family"
    }


@every_case
@pytest.mark.parametrize("gaps", [False, True])
def test_statistics_add(case, gaps):
    family, x = case.family, case.encode(with_gaps(case.y) if gaps else case.y)
    natural = np.repeat(family.natural(case.posterior()), 2, axis=0)
    weights = np.random.default_rng(0).random((2, ROWS))
    parts = [
        family.scorer(x[:, rows])(natural)[1](weights[:, rows])
        for rows in (slice(5), slice(5, None))
    ]
    total = family.scorer(x)(natural)[1](weights)
    assert_allclose(sum(parts), total, atol=1e-12)
    assert_allclose(total[:, 0], weights.sum(axis=1))


@conjugate_cases
def test_the_log_normalizer_follows_the_chain_rule(case):
    family, x = case.family, case.encode(case.y)
    steps = [
        family.log_predictive(case.posterior(case.y[:n]), x[:, [n]]).item() for n in range(1, ROWS)
    ]
    evidence = [family.log_evidence({}, family.features(x[:, :n]).sum(axis=1)) for n in (1, ROWS)]
    base = np.sum(family.log_base(x[:, 1:]) * np.ones(ROWS - 1))
    assert_allclose(evidence[1] - evidence[0] + base, sum(steps))


def grid_of(case):
    points, weights = (
        np.array(list(itertools.product(*own))) for own in zip(*case.grids, strict=True)
    )
    on_support = points.sum(axis=1) == 4 if len(case.grids) == 3 else slice(None)
    return points[on_support], weights.prod(axis=1)[on_support]


@every_case
def test_the_predictive_normalises_and_a_missing_cell_is_its_marginal(case):
    family, posterior, (points, weights) = case.family, case.posterior(), grid_of(case)
    masses = np.exp(family.log_predictive(posterior, case.encode(points, row=0))[0]) * weights
    assert_allclose(masses.sum(), 1, atol=1e-4)
    if isinstance(family, families.Multinomial):
        return  # it conditions on the total of the present cells, as the next tests check
    values, widths = case.grids[0]
    at = min(1 + np.abs(values - case.y[:, 0].mean()).argmin(), len(values) - 1)
    row, line = np.array([[values[at], np.nan]]), points[:, 0] == values[at]
    marginal = np.exp(family.log_predictive(posterior, case.encode(row, row=0))).item()
    assert_allclose(masses[line].sum() / widths[at], marginal, rtol=1e-3)

    chances = masses[line] / masses[line].sum()
    mean, square = chances @ points[line, 1], chances @ points[line, 1] ** 2
    given = None if case.covariates is None else np.repeat(case.covariates[:1], 20_000, axis=0)
    rows = Incomplete(np.repeat(row, 20_000, axis=0), given, np.ones((1, 20_000)))
    expected = (
        points[line, 1][chances.argmax()] if isinstance(family, families.Categorical) else mean
    )
    assert_allclose(family.impute(posterior, rows, None)[0, 1], expected, rtol=1e-3)
    draws = family.impute(posterior, rows, np.random.default_rng(0))[:, 1]
    assert abs(draws.mean() - mean) < 4 * draws.std() / 20_000**0.5
    assert abs(np.mean(draws**2) - square) < 4 * np.std(draws**2) / 20_000**0.5


@every_case
def test_the_local_step_bounds_the_mean_log_likelihood_of_drawn_atoms(case):
    family, posterior, y, draws = case.family, case.posterior(), with_gaps(case.y), 20_000
    atoms = family.atoms(posterior).sample(jax.random.key(0), (draws,))[:, 0]
    log_probs = np.asarray(
        jax.jit(lambda a: family.component(a, case.covariates).log_prob(y[:, None]))(atoms), float
    )
    x = case.encode(y)
    bound = family.scorer(x)(family.natural(posterior))[0][0] + family.log_base(x)
    gap, error = log_probs.mean(axis=1) - bound, 5 * log_probs.std(axis=1) / draws**0.5 + 1e-4
    # The bound is tight unless the row has latent variables, and then it is close.
    is_exact = np.array([family.is_linear(x[:, [n]]) for n in range(ROWS)])
    assert np.all(gap > -error) and np.all(gap < error + np.where(is_exact, 0, 0.6))
    if family.is_linear(case.encode(case.y)):
        densities, predictive = np.exp(log_probs), np.exp(family.log_predictive(posterior, x)[0])
        assert np.all(
            np.abs(densities.mean(1) - predictive) < 5 * densities.std(1) / draws**0.5 + 1e-5
        )


@every_case
def test_the_divergence_is_that_of_the_atoms(case):
    family, x, draws = case.family, case.encode(case.y), 20_000
    statistics = family.features(x).sum(axis=1)[None]
    posterior, prior = family.atoms(case.posterior()), family.atoms(family.prior({}))
    atoms = posterior.sample(jax.random.key(0), (draws,))
    ratios = np.asarray(posterior.log_prob(atoms) - prior.log_prob(atoms))
    divergence = expectations(family, {}, statistics)[1]
    assert abs(ratios.mean() - divergence.item()) < 5 * ratios.std() / draws**0.5
    described, estimate = family.describe(atoms), family.estimate(case.posterior())
    for name, value in estimate.items():
        assert np.all(
            np.abs(np.mean(described[name], 0) - value) <= np.std(described[name], 0) + 1e-5
        )


@every_case
def test_passes_with_missing_cells_climb(case):
    family, x = case.family, case.encode(with_gaps(case.y))
    score, statistics = family.scorer(x), family.features(case.encode(case.y[:1])).T
    bounds = []
    for _ in range(60):
        natural, divergence = expectations(family, {}, statistics)
        log_likelihoods, summarize = score(natural)
        bounds.append(log_likelihoods.sum() - divergence.item())
        statistics = summarize(np.ones((1, ROWS)))
    assert np.diff(bounds).min() > -1e-9 and bounds[-1] - bounds[-2] < 1e-6


@every_case
def test_simulated_rows_follow_log_prob(case):
    family, (points, weights), draws = case.family, grid_of(case), 20_000
    atoms = family.atoms(case.posterior()).sample(jax.random.key(0))
    component = family.component(atoms, None if case.covariates is None else case.covariates[:1])
    sample = np.asarray(
        jax.jit(lambda key: component.sample(key, (draws,)))(jax.random.key(1))
    ).reshape(draws, -1)
    masses = np.exp(jax.jit(component.log_prob)(points[:, None, None]).ravel()) * weights
    assert_allclose(masses.sum(), 1, atol=2e-3)
    for function in (np.tanh, lambda y: np.tanh(y[:, :1] * y[:, 1:2])):
        error = 5 * function(sample).std(axis=0) / draws**0.5 + 2e-3
        assert np.all(np.abs(function(sample).mean(axis=0) - masses @ function(points)) < error)


@every_case
def test_the_compiled_step_matches_and_a_zero_shift_is_no_move(case):
    family, x, posterior = case.family, case.encode(case.y), case.posterior()

    def step(family, x, natural):
        log_likelihoods, summarize = family.scorer(x)(natural)
        return log_likelihoods, summarize(0 * log_likelihoods + 1)

    arguments = family, x, family.natural(posterior)
    for found, expected in zip(jax.jit(step)(*arguments), step(*arguments), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    unmoved = family.shift(posterior, jax.tree.map(np.zeros_like, posterior))
    jax.tree.map(assert_allclose, take(unmoved, 0), take(posterior, 0))


def test_sparse_counts_give_what_dense_ones_do():
    case = CASES["Multinomial"]
    family, posterior = case.family, case.posterior()
    dense, sparse = (
        family.encode(family.check(y, "y")) for y in (case.y, scipy.sparse.coo_matrix(case.y))
    )
    assert scipy.sparse.issparse(sparse)
    assert_allclose(
        family.log_predictive(posterior, sparse), family.log_predictive(posterior, dense)
    )
    steps = [family.scorer(x)(family.natural(posterior)) for x in (dense, sparse)]
    assert_allclose(steps[0][0], steps[1][0])
    assert_allclose(*(summarize(np.ones((1, ROWS))) for _, summarize in steps))
