"""Regimes that are lines in time, which continue or restart at a second visit."""

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro.infer import Predictive

from numpyro_nonparam import Posterior, models
from tests.helpers import fit
from tests.regime_helpers import assert_abac, levels

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]
LINES = np.array([[0, 0.05], [10, -0.08], [-5, 0.03]])


def lines(seed, kinds=(0, 1, 0, 2), lengths=(100,) * 4, restart=True):
    intercepts, slopes = LINES[np.repeat(kinds, lengths)].T
    time = np.concatenate(list(map(np.arange, lengths))) if restart else np.arange(sum(lengths))
    return np.random.default_rng(seed).normal(intercepts + slopes * time, 0.5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("restart", [False, True])
def test_three_lines_in_time(restart, seed):
    model = models.regimes(y := lines(seed, restart=restart))
    found = fit(model, y)["regimes"]
    assert_abac(found)
    assert model.restarts == restart
    np.testing.assert_allclose(np.sort(found.atoms["slope"][:, 0]), [-0.08, 0.03, 0.05], atol=0.006)
    np.testing.assert_allclose(
        np.sort(found.atoms["intercept"]), [-5, 0, 10], atol=2 - 1.6 * restart
    )


@pytest.mark.parametrize("restart", [False, True])
def test_later_steps_continue_the_trend(restart):
    y = lines(0, lengths=[100, 100, 100, 160], restart=restart)
    post = fit(models.regimes(y[:400]), y[:400])
    later, whole = post.on(y[400:])["regimes"], post.on(y)["regimes"]
    np.testing.assert_array_equal(later.labels, whole.labels[400:])
    np.testing.assert_allclose(later.fitted, whole.fitted[400:], atol=0.1)
    # Another run of the same process starts afresh.
    assert_abac(post.on(lines(1, restart=restart))["regimes"])


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(400),
        pd.date_range("2020-01-01", periods=400, tz="Asia/Tokyo"),
        pd.period_range("1990-01", periods=400, freq="M"),
    ],
    ids=["positions", "days", "months"],
)
def test_an_index_places_steps_in_the_trend(index):
    y = pd.Series(np.random.default_rng(0).normal(0.1 * np.arange(400)), index)
    post = fit(models.regimes(y[:200]), y[:200])
    whole, parts = post.on(y)["regimes"], post.on([y.iloc[50:90], y.iloc[300:]])["regimes"]
    np.testing.assert_allclose(np.vstack(parts.fitted), whole.fitted[np.r_[50:90, 300:400]])


@pytest.mark.slow
def test_a_loaded_trend_continues_and_forecasts(tmp_path):
    y = np.random.default_rng(0).normal(0.1 * np.arange(400))
    fit(models.regimes(y[:300]), y[:300]).save(tmp_path / "fit")
    later = Posterior.load(tmp_path / "fit", models.regimes(y[:30])).on(y[300:])
    assert later["regimes"].forecast(1).mean == pytest.approx([40], abs=0.4)


@pytest.mark.slow
def test_restarting_lines_forecast_and_serve_other_series(tmp_path):
    # The second line ends near where the first starts, so its own steps hardly place that cut.
    y, new = lines(0, lengths=[60, 130, 150, 80]), lines(1, [2, 0, 1], [50, 90, 70])
    post = fit(models.regimes(y), y)
    assert (post["regimes"].num_regimes, post["regimes"].num_segments) == (3, 4)
    draws = post["regimes"].simulate(20, paths=20_000)[..., 0]
    assert np.median(draws[:, -1]) == pytest.approx(-5 + 0.03 * 99, abs=0.4)
    # A path that switches to the second line starts at its top.
    tops = draws[np.arange(len(draws)), (draws > 5).argmax(axis=1)][(draws > 5).any(axis=1)]
    assert np.median(tops) == pytest.approx(10, abs=0.5)
    post.save(tmp_path / "fit")
    found = Posterior.load(tmp_path / "fit", models.regimes(levels()[:50])).on(new)["regimes"]
    np.testing.assert_allclose(found.change_points, [50, 140], atol=2)
    assert found.labels[[0, 100, 200]].tolist() == [2, 0, 1]


@pytest.mark.slow
def test_restarting_lines_take_traced_data():
    x = np.random.default_rng(9).normal(size=400)
    model = models.regimes(y := lines(0) + x, x, truncation=4)
    sites = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace(y, x)
    values = {name: site["value"] for name, site in sites.items() if name.startswith("regimes/")}

    def density(y, x):
        return numpyro.infer.util.log_density(model, (y, x), {}, values)[0]

    assert model.restarts
    assert float(jax.jit(density)(y, x)) == pytest.approx(float(density(y, x)), rel=1e-3)
    assert np.isfinite(Predictive(model, num_samples=2)(jax.random.key(0), x=x)["y"]).all()
