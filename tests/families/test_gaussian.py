"""The Gaussian family against SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from numpyro_nonparam import models
from numpyro_nonparam.families import Gaussian, StudentT
from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.ops.arrays import invert_lower
from tests.helpers import fit

LOC, KAPPA, DF = np.array([1.0, -2.0, 30.0]), 0.3, 6.5
PSI = np.array([[2.0, 0.6, 1.0], [0.6, 1.0, -0.5], [1.0, -0.5, 9.0]])
FAMILIES = {
    "full": Gaussian(LOC, KAPPA, DF, PSI),
    "diagonal": Gaussian(LOC, KAPPA, DF, PSI.diagonal(), covariance="diagonal"),
    "spherical": Gaussian(LOC, KAPPA, DF, 2.0, covariance="spherical"),
    "known": Gaussian(LOC, KAPPA, covariance=PSI),
}
Y = np.random.default_rng(0).multivariate_normal(LOC + 1, PSI / 3, size=9)
every_structure = pytest.mark.parametrize("kind", FAMILIES)


def scipy_predictive(kind, seen, y):
    """The textbook posterior predictive of ``y`` after the rows ``seen``."""
    n, size = len(seen), len(LOC)
    kappa, df = KAPPA + n, DF + n
    mean = seen.mean(axis=0) if n else LOC
    loc, inflation = (KAPPA * LOC + n * mean) / kappa, 1 + 1 / kappa
    scatter = (seen - mean).T @ (seen - mean) + KAPPA * n / kappa * np.outer(mean - LOC, mean - LOC)
    if kind == "known":
        return stats.multivariate_normal(loc, PSI * inflation).logpdf(y)
    if kind == "diagonal":
        return (
            stats.t(df, loc, np.sqrt((PSI + scatter).diagonal() / df * inflation)).logpdf(y).sum()
        )
    if kind == "spherical":
        variance = (2.0 + np.trace(scatter) / size) / df * inflation
        return stats.multivariate_t(loc, variance * np.eye(size), df * size).logpdf(y)
    df -= size - 1
    return stats.multivariate_t(loc, (PSI + scatter) / df * inflation, df).logpdf(y)


def posterior(family, y):
    statistics = family.features(family.encode(y)).sum(axis=1)
    return family.update(family.prior({}), statistics[None])


@every_structure
def test_predictive_and_evidence(kind):
    family, x = FAMILIES[kind], FAMILIES[kind].encode(Y)
    steps = [scipy_predictive(kind, Y[:n], Y[n]) for n in range(len(Y))]
    assert_allclose(family.log_predictive(posterior(family, Y[:-1]), x[:, -1:]), steps[-1])
    evidence = family.log_evidence({}, family.features(x).sum(axis=1))
    assert_allclose(evidence + len(Y) * family.log_base(x), sum(steps))


@every_structure
def test_draws_agree_with_the_closed_forms(kind):
    family, draws = FAMILIES[kind], 40_000
    parameters, x = posterior(family, Y), family.encode(Y)
    atoms = family.atoms(parameters).sample(jax.random.key(0), (draws,))
    log_probs = np.asarray(family.component(atoms).log_prob(Y), float)

    expected = family.scorer(x)(family.natural(parameters))[0][0] + family.log_base(x)
    assert np.all(np.abs(log_probs.mean(0) - expected) < 5 * log_probs.std(0) / draws**0.5)
    densities, predictive = np.exp(log_probs), np.exp(family.log_predictive(parameters, x)[0])
    assert np.all(np.abs(densities.mean(0) - predictive) < 5 * densities.std(0) / draws**0.5)


@every_structure
def test_atom_density_is_the_prior_times_a_jacobian(kind):
    family, size = FAMILIES[kind], len(LOC)
    prior = family.atoms(family.prior({}))
    atom = prior.sample(jax.random.key(1))
    free = {
        "full": np.tril_indices(size),
        "diagonal": np.diag_indices(size),
        "spherical": ([0], [0]),
        "known": ([], []),
    }[kind]

    def flat(atom):
        named = family.describe(atom)
        index = tuple(np.array(axis, np.int32) for axis in free)
        return jax.numpy.append(named["loc"], named["covariance"][index])

    loc, covariance = (np.asarray(family.describe(atom)[k], float) for k in ("loc", "covariance"))
    variances = covariance.diagonal()
    expected = (
        stats.multivariate_normal(LOC, covariance / KAPPA).logpdf(loc)
        + {
            "full": stats.invwishart(DF, PSI).logpdf(covariance),
            "diagonal": stats.invgamma(DF / 2, scale=PSI.diagonal() / 2).logpdf(variances).sum(),
            "spherical": stats.invgamma(DF * size / 2, scale=size).logpdf(variances[0]),
            "known": 0.0,
        }[kind]
    )
    log_jacobian = np.linalg.slogdet(jax.jit(jax.jacfwd(flat))(atom))[1]
    assert_allclose(prior.log_prob(atom), expected + log_jacobian, atol=2e-3)

    component, reference = family.component(atom), stats.multivariate_normal(loc, covariance)
    assert_allclose(component.log_prob(Y), reference.logpdf(Y), rtol=1e-3)
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), (component.sample(jax.random.key(2), (20_000,)) - loc).T
    )
    assert_allclose(white @ white.T / 20_000, np.eye(size), atol=0.05)


def test_wide_rows_take_the_same_step_without_outer_products():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(60, 70)).round(1)
    family = Gaussian.from_data(y)
    x, weights = family.encode(y), rng.random((3, 60))
    features = family.features(x)
    natural = family.natural(
        family.update(family.prior(family.initial_hyper()), weights @ features.T)
    )

    def step(x):
        log_likelihoods, summarize = family.scorer(x)(natural)
        return log_likelihoods, summarize(weights)

    for found, tolerance in (step(x), 1e-10), (jax.jit(step)(x), 1e-3):
        assert_allclose(found[0], natural @ features, atol=tolerance)
        assert_allclose(found[1], weights @ features.T, atol=tolerance)


@pytest.mark.parametrize("covariance", ["full", "diagonal", "spherical", 0.5, "correlated"])
def test_tuning_climbs_to_the_optimum(covariance):
    from scipy.optimize import minimize

    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(0, 20, (6, 1, 2)), rng.uniform(0.5, 2, (6, 1, 2)), (6, 50, 2))
    if is_correlated := covariance == "correlated":
        y, covariance = rng.normal(y @ rng.normal(size=(2, 8)), 0.3), "full"
    family = Gaussian.from_data(np.vstack(y), covariance=covariance)
    assert family.learned.is_correlated == is_correlated
    statistics = np.array([family.features(family.encode(rows)).sum(axis=1) for rows in y])

    def value(hyper):
        return family.log_evidence(hyper, statistics).sum() + family.log_hyperprior(hyper)

    path = [family.initial_hyper()]
    for _ in range(40):
        path.append(family.tune(path[-1], statistics))
    assert np.all(np.diff([value(hyper) for hyper in path]) >= 0)
    best = minimize(lambda h: -value({"log_hyper": h}), path[-1]["log_hyper"])
    assert value(path[-1]) > -best.fun - 0.02


def test_rescaling_a_student_t_reaches_the_optimum_sooner(monkeypatch):
    y = np.random.default_rng(0).normal(size=(200, 60))
    model = models.mixture(y, StudentT, truncation=1, prior="dirichlet")
    quick = fit(model, y).losses
    monkeypatch.setattr(StudentT, "expand", Gaussian.expand)
    plain = fit(model, y).losses
    assert len(quick) < len(plain) / 2 and quick[-1] < plain[-1] + 0.01
    assert np.diff(quick).max() < 1e-8


def test_a_covariance_too_large_to_work_on_is_refused():
    with pytest.raises(MemoryError, match=r"\(5000, 5000\).*diagonal"):
        Gaussian.from_data(np.zeros((3, 5000)))


def test_log_gamma_matches_scipy_in_both_libraries():
    shapes, values = np.array([0.1, 3.0, 1e6]), np.log([0.01, 2.0, 5.004e5])
    expected = stats.loggamma(shapes, loc=-np.log(2)).logpdf(values)
    assert_allclose(LogGamma(shapes, 2.0).log_prob(values), expected)
    assert_allclose(jax.jit(LogGamma(shapes, 2.0).log_prob)(values), expected, atol=2e-3)


@pytest.mark.parametrize("size", [1, 5, 37])
def test_invert_lower(size):
    lower = np.tril(np.random.default_rng(0).normal(size=(2, size, size))) + 5 * np.eye(size)
    assert_allclose(invert_lower(lower), np.linalg.inv(lower), atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"df": 1.5}, "`df` must be above 2"),
        ({"mean_precision": 0}, "`mean_precision`"),
        ({"scale_matrix": -PSI}, "positive definite"),
        ({"scale_matrix": np.eye(2)}, "there are 3 columns"),
        ({"covariance": "tied"}, "`covariance` must be"),
        ({"covariance": "diagonal"}, "must be diagonal"),
        ({"covariance": PSI}, "either `df`"),
    ],
)
def test_bad_priors(arguments, message):
    with pytest.raises(ValueError, match=message):
        Gaussian(**{"loc": LOC, "mean_precision": 1, "df": 5, "scale_matrix": PSI} | arguments)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([[1.0, 2.0], [3.0, np.inf]], "`y` holds inf at row 1, column 1"),
        (np.zeros((0, 2)), "`y` has no rows"),
        ([[1.0, 2.0], [3.0, "x"]], "`y` holds 'x' at row 1, column 1"),
        (np.array(["1", "2"]), "`y` holds '1' at row 0"),
        (np.array([1j, 2]), "not a real number"),
        ([[1.0], [1.0, 2.0]], "differ in length"),
        (pd.DataFrame({"a": [1.0, -np.inf]}), "`y` holds -inf at row 1, column 'a'"),
        (np.zeros((2, 2, 2)), "a vector or a table"),
    ],
)
def test_bad_data(y, message):
    with pytest.raises(ValueError, match=message):
        Gaussian.from_data(y)
