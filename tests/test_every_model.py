"""
Every process and family under every method, and then everything that a user does with a fit.

The table in the manual is the expectation: a cell says "yes", or what to use in its place.
"""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood

from numpyro_nonparam import (
    HDP,
    HDPHMM,
    IBP,
    ChangePoints,
    CRPGibbs,
    DPMixture,
    Posterior,
    families,
    models,
    plots,
)
from tests.helpers import fit, fit_svi, normal_component, observing

pytestmark = pytest.mark.slow

KEY, RNG, ROWS = jax.random.key(0), np.random.default_rng(0), 80
SIDE = np.arange(ROWS) >= ROWS // 2
REALS, X = RNG.normal(4.0 * SIDE - 2, 0.3), RNG.uniform(1, 2, ROWS)
COUNTS, CHANCES = RNG.poisson(2 + 30 * SIDE), np.outer(0.05 + 0.9 * SIDE, np.ones(8))
BITS, TRIALS = RNG.binomial(1, CHANCES), np.full(ROWS, 30)
WORDS = RNG.multinomial(40, np.repeat(np.eye(2), 5, axis=1)[1 * SIDE] / 5)
SIGNAL = (RNG.random((ROWS, 2)) < 0.4) @ np.repeat(5 * np.eye(2), 6, axis=1)


class Case(NamedTuple):
    """Each has two components. The last of its arguments is the data."""

    model: object
    args: tuple
    plot: object = plots.weights
    count: str = "num_clusters"
    rows: str = "labels"


def mixture(family, y, plot=plots.density):
    return Case(models.mixture(y, family), (y,), plot)


def given(family, x, y):
    def model(x, y):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", mix.given(x), obs=y)

    return Case(model, (x, y), plots.clusters)


def logistic_features(y):
    ibp = IBP("features")
    with ibp.plate:
        loadings = numpyro.sample("loadings", dist.Normal(0.0, 5.0).expand([12]).to_event(1))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", ibp)
        numpyro.sample("y", dist.Bernoulli(logits=z @ loadings - 3).to_event(1), obs=y)


def sites(family, y):
    def model(site, y):
        mix = HDP("mix", family, site)
        with numpyro.plate("rows", len(site)):
            numpyro.sample("y", mix, obs=y)

    return Case(model, (np.arange(ROWS) % 3, y), plots.weights)


def segments(family, y):
    def model(y):
        changes = ChangePoints("segments", family, len(y))
        with numpyro.plate("steps", len(y)):
            numpyro.sample("y", changes, obs=y)

    return Case(model, (y,), plots.segments, "num_segments")


def regimes(component, y):
    model = observing(lambda: HDPHMM("regimes", component))
    return Case(model, (y,), plots.segments, "num_regimes")


def ready(factory, y, *rest):
    return Case(factory(y), (y,), *rest)


LINES, TIMES = REALS * X * 3, RNG.exponential(1 + 999.0 * np.outer(SIDE, np.ones(3)))
FRAME = pd.DataFrame({"size": REALS, "visits": COUNTS, "kind": np.where(SIDE, "a", "b")})
FAMILIES = {
    "Gaussian": (families.Gaussian, REALS),
    "StudentT": (families.StudentT, REALS),
    "Poisson": (families.Poisson, COUNTS),
    "Exponential": (families.Exponential, TIMES),
    "Bernoulli": (families.Bernoulli, BITS),
    "Categorical": (families.Categorical, BITS),
    "Multinomial": (families.Multinomial, WORDS),
    "Product": (families.Product, FRAME),
}
CASES = {f"`DPMixture`, `{k}`": lambda own=own: mixture(*own) for k, own in FAMILIES.items()} | {
    "`DPMixture`, `Multinomial`": lambda: mixture(families.Multinomial, WORDS, plots.weights),
    "`DPMixture`, `LinearRegression`": lambda: given(
        families.LinearRegression.from_data(X, LINES), X, LINES
    ),
    "`DPMixture`, `RobustRegression`": lambda: given(
        families.RobustRegression.from_data(X, LINES), X, LINES
    ),
    "`DPMixture`, `Binomial`": lambda: given(
        families.Binomial(1.0, 1.0), TRIALS, np.random.default_rng(0).binomial(30, CHANCES[:, 0])
    ),
    "`DPMixture`, a function": lambda: Case(
        observing(lambda: DPMixture("mix", normal_component)), (REALS,), plots.density
    ),
    "`IBP`, linear-Gaussian": lambda: ready(
        models.latent_features,
        np.random.default_rng(0).normal(SIGNAL, 0.3),
        *(plots.features, "num_features", "probs"),
    ),
    "`IBP`, another likelihood": lambda: Case(
        logistic_features,
        (1 * (np.random.default_rng(0).logistic(SIGNAL - 3) > 0),),
        *(plots.loadings, "num_features", "probs"),
    ),
    "`HDP`, `Words`": lambda: ready(
        models.topics, WORDS, plots.top_words, "num_topics", "proportions"
    ),
    "`HDP`, another family": lambda: sites(families.Gaussian.from_data(REALS), REALS),
    "`models.change_points`": lambda: ready(
        models.change_points, REALS, plots.segments, "num_segments"
    ),
    "`ChangePoints`, a family": lambda: segments(families.Poisson.from_data(COUNTS), COUNTS),
    "`models.regimes`": lambda: ready(models.regimes, REALS, plots.segments, "num_regimes"),
    "`HDPHMM`, a family": lambda: regimes(families.Poisson.from_data(COUNTS), COUNTS),
    "`HDPHMM`, a function": lambda: regimes(normal_component, REALS),
}
METHODS = "StickVI", "SVI", "CRPGibbs", "NUTS"


def manual():
    text = (Path(__file__).parents[1] / "docs" / "inference.md").read_text()
    section = text.partition("## What runs where")[2].partition("\n## ")[0]
    rows = [re.split(r" ?\| ?", line)[1:-1] for line in section.splitlines() if line[:3] == "| `"]
    return {name: dict(zip(METHODS, cells, strict=True)) for name, *cells in rows}


def sample(kernel, args, count):
    mcmc = MCMC(kernel, num_warmup=count, num_samples=count, progress_bar=False)
    mcmc.run(KEY, *args)
    return mcmc


def infer(method, case):
    """The posterior, and draws of its latent sites."""
    if method == "NUTS":
        return None, sample(NUTS(case.model, max_tree_depth=3), case.args, 5).get_samples()
    if method == "CRPGibbs":
        mcmc = sample(CRPGibbs(case.model), case.args, 100)
        post = Posterior.from_mcmc(mcmc, *case.args)
        return post, jax.tree.map(lambda draws: draws[-4:], mcmc.get_samples())
    post = (
        fit(case.model, *case.args)
        if method == "StickVI"
        else fit_svi(case.model, *case.args, rate=0.01, steps=20)[0]
    )
    return post, post.guide.sample_posterior(KEY, post.params, sample_shape=(4,))


def test_the_manual_lists_every_case_and_family():
    assert manual().keys() == CASES.keys()
    assert all(f"`{name}`" in " ".join(CASES) for name in set(families.__all__) - {"Family"})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", CASES)
def test_cell(name, method, tmp_path):
    case, cell = CASES[name](), manual()[name][method]
    if cell != "yes":
        with pytest.raises(ValueError, match=re.search(r"`(\w+)`", cell)[1]):
            infer(method, case)
        return
    post, draws = infer(method, case)
    if post is None:
        assert all(np.isfinite(own).all() for own in draws.values())
        return
    (process,) = post
    assert getattr(post[process], case.count) == 2 and f"{process}: 2 " in str(post)
    assert case.plot(post, ax=Figure().subplots()).has_data()

    terms = post.to_arviz(num_samples=4).log_likelihood
    (site,) = terms.data_vars
    assert terms[site].shape[2:] == (ROWS,) and np.isfinite(terms[site]).all()
    unobserved = numpyro.handlers.uncondition(post.model)
    simulated = Predictive(unobserved, draws, return_sites=[site])(KEY, *case.args)[site]
    assert simulated.shape == (4, *np.shape(case.args[-1]))
    if method != "CRPGibbs" or case.count != "num_features":  # its draws leave out the rows' own
        pointwise = log_likelihood(post.model, draws, *case.args)[site]
        assert np.mean(pointwise) == pytest.approx(float(terms[site].mean()), abs=1.5)

    post.save(tmp_path / "post")
    loaded, new = Posterior.load(tmp_path / "post", case.model), [a[25:55] for a in case.args]
    found, expected = (getattr(own.on(*new)[process], case.rows) for own in (loaded, post))
    assert len(found) == 30 and str(loaded) == str(post)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("process", [sites, segments, regimes])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_process_takes_every_family(process, name):
    family, y = FAMILIES[name]
    case = process(family.from_data(y), y)
    if (process, name) == (segments, "StudentT"):
        with pytest.raises(TypeError, match="Gaussian"):
            fit(case.model, *case.args)
    else:
        (summary,) = fit(case.model, *case.args).values()
        assert np.mean((summary.labels != summary.labels[0]) == SIDE) > 0.97
