"""Each plot draws the summary's own numbers, on the axes that it is given."""

import io
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpyro.infer import MCMC
from scipy.stats import norm

from numpyro_nonparam import CRPGibbs, Posterior, families, models, plots
from tests.helpers import fit

RNG = np.random.default_rng(0)
NAMES = [r"$\cost$", "_b"]
FRAME = pd.DataFrame(RNG.normal(size=(600, 2)) @ [[1, 0.8], [0, 0.6]], columns=NAMES)
FRAME[400:] += 15


def drawn(plot, *args, **kwargs):
    ax = Figure(figsize=(3, 2)).subplots()
    assert plot(*args, **kwargs, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), dpi=30)  # mathematics in a name would fail here
    return ax


@pytest.fixture(scope="module")
def post():
    return fit(models.mixture(FRAME), FRAME)


def test_weights_and_the_bound(post):
    assert [bar.get_height() for bar in drawn(plots.weights, post).patches] == list(
        post["mix"].weights
    )
    np.testing.assert_array_equal(drawn(plots.bound, post).lines[0].get_ydata(), -post.losses)


def test_a_columns_density_integrates_to_one(post):
    ax = drawn(plots.density, post["mix"], NAMES[0])
    x, y = ax.lines[0].get_data()
    assert np.trapezoid(y, x) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(y[x < 8], x[x < 8]) == pytest.approx(2 / 3, abs=0.01)
    assert ax.get_xlabel() == NAMES[0]


def test_a_column_of_a_wide_table():
    y = RNG.normal(np.repeat([[0.0], [10.0]], [600, 300], axis=0), np.arange(1, 7) / 4)
    x, found = drawn(plots.density, fit(models.mixture(y), y), 3).lines[0].get_data()
    np.testing.assert_allclose(found, norm.pdf(x) * 2 / 3 + norm.pdf(x, 10) / 3, atol=0.03)


def test_an_ellipse_holds_its_share_of_the_rows(post):
    ax = drawn(plots.clusters, post, NAMES[::-1], prob=0.8)
    inside = ax.lines[0].get_path().contains_points(FRAME[NAMES[::-1]][:400].to_numpy())
    assert inside.mean() == pytest.approx(0.8, abs=0.06)


def test_coclustering_is_in_blocks(post):
    labels = np.arange(600) >= 400
    image = drawn(plots.coclustering, post).images[0].get_array()
    np.testing.assert_allclose(image, labels[:, None] == labels, atol=1e-6)


def test_a_sampled_mixture_of_counts():
    y = RNG.poisson(np.repeat([2, 30], 40))
    kernel = CRPGibbs(models.mixture(y, families.Poisson))
    mcmc = MCMC(kernel, num_warmup=20, num_samples=50, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    post = Posterior.from_mcmc(mcmc, y)
    assert sum(bar.get_height() for bar in drawn(plots.count, post).patches) == pytest.approx(1)
    assert set(drawn(plots.density, post).lines[0].get_xdata()) == set(y)
    with pytest.raises(ValueError, match="variational"):
        plots.bound(post)


@pytest.mark.parametrize("count", [0, 2])
def test_features_and_loadings(count):
    z = RNG.random((100, count)) < 0.4
    frame = pd.DataFrame(RNG.normal(z @ RNG.normal(0, 3, (count, 4)), 0.2), columns=[*NAMES, 2, 3])
    post = fit(models.latent_features(frame), frame)
    matrix, loadings = drawn(plots.features, post), drawn(plots.loadings, post)
    assert [tick.get_text() for tick in loadings.get_xticklabels()] == [*NAMES, "2", "3"]
    assert len(drawn(plots.weights, post).patches) == count
    if count:
        np.testing.assert_allclose(np.sort(matrix.images[0].get_array().sum(0)), np.sort(z.sum(0)))
        np.testing.assert_array_equal(loadings.images[0].get_array(), post["features"].loadings)


@pytest.mark.parametrize(
    "plot, options, message",
    [
        (plots.count, {}, "use CRPGibbs"),
        (plots.loadings, {}, "IBP"),
        (plots.density, {"column": "c"}, "no column 'c'"),
        (plots.clusters, {"columns": "ab"}, "two names"),
    ],
)
def test_the_wrong_request_is_refused(post, plot, options, message):
    with pytest.raises(ValueError, match=message):
        drawn(plot, post, **options)


def test_a_missing_extra_is_named():
    script = """
import sys
sys.modules.update(matplotlib=None, sklearn=None, arviz=None)
import numpyro_nonparam as package
arviz = lambda: package.Posterior.to_arviz(None)
for use in (lambda: package.plots, lambda: package.estimators, arviz):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(f"numpyro-nonparam[{extra}]" in output for extra in ("plots", "sklearn", "arviz"))


def test_top_words():
    counts = RNG.multinomial(30, np.repeat([[0.6, 0.4, 0, 0], [0, 0, 0.3, 0.7]], [40, 20], axis=0))
    post = fit(models.topics(counts), counts)
    ax = drawn(plots.top_words, post, [*NAMES, "c", "d"], 2)
    assert [text.get_text() for text in ax.texts] == [r" $\cost$, _b", " d, c"]
    assert [text.get_text() for text in drawn(plots.top_words, post, n=1, topics=[1]).texts] == [
        " 3"
    ]


@pytest.mark.parametrize("factory", [models.change_points, models.regimes])
def test_a_series_is_drawn_on_its_dates(factory):
    dates = pd.period_range("2020-01", periods=120, freq="M")
    y = pd.Series(RNG.normal(np.repeat([0.0, 9.0], 60)), dates, name=NAMES[0])
    ax = drawn(plots.segments, fit(factory(y), y))
    _, before, after = ax.lines
    assert after.get_xdata()[0] == pd.Timestamp("2025-01-01") and ax.get_ylabel() == NAMES[0]
    assert np.mean(after.get_ydata()) - np.mean(before.get_ydata()) == pytest.approx(9, abs=0.6)
