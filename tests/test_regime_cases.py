"""What users bring to ``models.regimes``."""

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO

from numpyro_nonparam import AutoStickGuide, Posterior, models
from tests import regime_helpers as series
from tests.helpers import compilations, fit
from tests.regime_helpers import assert_abac, autoregressions, levels

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))]


def regimes(y, *x, **options):
    return fit(models.regimes(y, *x, **options), y, *x)["regimes"]


@pytest.mark.parametrize("seed", SEEDS)
def test_three_regressions_on_the_past(seed):
    assert_abac(regimes(autoregressions(seed)), within=3)


@pytest.mark.parametrize("seed", SEEDS)
def test_three_regressions_on_covariates(seed):
    x, y = series.regressions(seed)
    assert_abac(regimes(y, x))


@pytest.mark.parametrize("seed", SEEDS)
def test_overdispersed_counts(seed):
    means = np.repeat([120, 250, 120, 400], 50)
    found = regimes(np.random.default_rng(seed).negative_binomial(30, 30 / (30 + means)))
    assert (found.num_segments, found.num_regimes) == (4, 3)
    np.testing.assert_allclose(found.change_points, [50, 100, 150], atol=2)


def test_a_rare_covariate_keeps_its_whole_effect():
    x = 1.0 * (np.arange(400) % 20 == 7)
    found = regimes(levels() + 20 * x, x)
    assert_abac(found)
    np.testing.assert_allclose(found.atoms["slope"], 20, atol=1.5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("chance", [0.4, 0.7])
def test_distinct_levels_that_switch_fast(chance, seed):
    rng = np.random.default_rng(seed)
    states = np.cumsum(rng.random(600) < chance) % 2
    found = regimes(rng.normal(6.0 * states))
    assert found.num_regimes == 2 and abs(np.mean(found.labels == states) - 0.5) > 0.48


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("chance", "rates"), [(1, (1, 8)), (1, (20, 60)), (0.5, (1, 14))])
def test_counts_that_switch_fast(chance, rates, seed):
    rng = np.random.default_rng(seed)
    states = np.cumsum(rng.random(600) < chance) % 2
    found = regimes(rng.poisson(np.array(rates)[states]))
    assert found.num_regimes == 2 and abs(np.mean(found.labels == states) - 0.5) > 0.47
    np.testing.assert_allclose(found.transitions.diagonal(), 1 - chance, atol=0.1)


def autoregression(rng, coefficients):
    """:param coefficients: those of each step, latest lag first."""
    y = [0.0] * len(coefficients[0])
    for own in coefficients:
        y.insert(0, rng.normal(np.dot(own, y[: len(own)])))
    return np.array(y[len(coefficients) - 1 :: -1])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lags", [1, 2, 3, 7])
def test_the_lags_reach_as_far_as_the_dependence(lags, seed):
    y = autoregression(np.random.default_rng(seed), [0.85 * np.eye(lags)[-1]] * 600)
    model = models.regimes(y)
    assert (model.lags, fit(model, y)["regimes"].num_regimes) == (lags, 1)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lags", [1, 2])
def test_dependences_that_cancel_over_the_series(lags, seed):
    slopes = np.repeat([0.7, -0.7, 0.7, -0.7], 150)
    y = autoregression(np.random.default_rng(seed), np.outer(slopes, np.eye(lags)[-1]))
    found = regimes(y)
    assert found.num_regimes == 2
    assert abs(np.mean(found.labels == (slopes > 0)) - 0.5) > 0.45


@pytest.mark.parametrize("seed", SEEDS)
def test_long_lags_do_not_swallow_levels(seed):
    assert_abac(regimes(1.2 * levels(seed) + 2 * np.sin(np.arange(400) / 2)), within=3)
    turns = np.arange(600) // 10 % 2
    assert regimes(np.random.default_rng(seed).normal(4.0 * turns)).num_regimes == 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("jump", "period"), [(8, 7), pytest.param(6, 12, marks=pytest.mark.slow)])
def test_levels_under_a_season_stay_apart(jump, period, seed):
    states = np.repeat([0, 1, 0, 2, 1, 0], 100)
    means = jump * states + 2 * np.sin(np.arange(600) * 2 * np.pi / period)
    found = regimes(np.random.default_rng(seed).normal(means))
    assert found.num_regimes == 3 and np.mean(found.labels == states) > 0.97


def test_forecasts_of_counts_are_counts(tmp_path):
    rng = np.random.default_rng(0)
    y, x = np.c_[rng.poisson(0.7, 300), rng.normal(size=300)], rng.normal(size=(300, 1))
    (post := fit(model := models.regimes(y, x), y, x)).save(tmp_path / "fit")
    found = Posterior.load(tmp_path / "fit", model).on(y, x)["regimes"]
    # Covariates that were fitted without names are taken in order.
    ahead = pd.DataFrame({"rain": [0.0, 0.0]})
    np.testing.assert_allclose(
        draws := found.simulate(2, ahead), post["regimes"].simulate(2, [0, 0])
    )
    assert set(draws[..., 0].flat) <= set(range(100)) and draws[..., 1].min() < -1
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), y.mean(axis=0), atol=0.1)


def test_lags_do_not_stand_in_for_a_trend():
    y = autoregression(np.random.default_rng(0), [[0.7]] * 800) + 0.02 * np.arange(800)
    model = models.regimes(y)
    assert (model.lags, model.trend) == (1, True)


def test_an_outlier_in_every_column_is_no_regime():
    y = np.transpose([levels(seed) for seed in range(10)])
    y[50] += 50
    y[250:252] -= 40
    assert_abac(regimes(y))


@pytest.mark.slow
def test_a_state_too_small_to_list_still_predicts():
    frame = pytest.importorskip("statsmodels.api").datasets.macrodata.load_pandas().data
    pytest.importorskip("arviz")
    post = fit(models.regimes(y := frame[["infl", "unemp"]].to_numpy()), y)
    # The last four quarters have a state of their own.
    terms = post.to_arviz(num_samples=500).log_likelihood["y"].values[0, :, -4:]
    expected = np.logaddexp.reduce(terms) - np.log(500)
    np.testing.assert_allclose(post["regimes"].log_density[-4:], expected, atol=1)


def with_outlier(y, size):
    return y + size * (np.arange(len(y)) == 100)


STEADY = {
    "white noise": lambda rng: rng.normal(size=300),
    "a constant": lambda rng: np.full(200, 3.0),
    "a line": lambda rng: rng.normal(np.linspace(0, 10, 300)),
    "a gentle line": lambda rng: rng.normal(np.linspace(0, 2, 1000)),
    "an exact line": lambda rng: np.arange(100.0),
    "an outlier": lambda rng: with_outlier(rng.normal(size=300), 50),
    "a vast outlier": lambda rng: with_outlier(rng.normal(size=300).cumsum(), 1e9),
    "an outlier in a constant": lambda rng: with_outlier(np.ones(300), 50),
    "heavy tails": lambda rng: rng.standard_t(3, 1000),
    "skewed counts": lambda rng: rng.negative_binomial(1, 0.25, 1000),
    "rare events": lambda rng: rng.poisson(0.1, 500),
    "seasons": lambda rng: rng.normal(3 * np.sin(np.arange(360) * np.pi / 6)),
    "slow seasons": lambda rng: rng.normal(3 * np.sin(np.arange(600) / 8)),
    "a noisy walk": lambda rng: rng.normal(0.3 * rng.normal(size=600).cumsum()),
    "coin flips": lambda rng: 1 * (rng.random(500) < 0.4),
}


@pytest.mark.parametrize("seed", SEEDS[:2])
@pytest.mark.parametrize("name", STEADY)
def test_nothing_changes_in(name, seed):
    found = regimes(STEADY[name](np.random.default_rng(seed)))
    assert (found.num_regimes, found.change_points.tolist()) == (1, [])


@pytest.mark.parametrize("steps", [1, 2, 3, 7])
def test_a_very_short_series(steps):
    found = regimes(levels()[:steps])
    assert found.labels.tolist() == [0] * steps and np.isfinite(found.log_density).all()


def test_units_change_nothing():
    y = autoregressions()
    plain, moved = regimes(y), regimes(1e-3 * y + 1.7e9)
    np.testing.assert_array_equal(moved.labels, plain.labels)
    np.testing.assert_allclose(moved.atoms["slope"], plain.atoms["slope"], atol=1e-3)
    np.testing.assert_allclose(
        moved.log_density[2:], plain.log_density[2:] + np.log(1e3), atol=0.02
    )
    ahead = plain.forecast(3)
    with compilations() as compiled:
        moved_ahead = moved.forecast(3)
    assert not compiled
    for ours, theirs in zip(moved_ahead, ahead, strict=True):
        np.testing.assert_allclose(1e3 * (ours - 1.7e9), theirs, atol=0.02)


def test_gaps():
    y = np.c_[autoregressions(0), levels(1)]
    y[np.random.default_rng(5).random(y.shape) < 0.1] = y[30:70] = np.nan
    found = regimes(y)
    assert_abac(found, within=3)
    assert not found.log_density[30:70].any() and found.probs[30:70, 0].min() > 0.8


def test_a_list_of_series_shares_its_regimes():
    y = autoregressions()
    found = regimes([y[:150], y[150:330].tolist(), pd.Series(y[330:])])
    assert found.num_regimes == 3 and list(map(len, found.labels)) == [150, 180, 70]
    for own, expected in zip(found.change_points, ([100], [50, 150], []), strict=True):
        np.testing.assert_allclose(own, expected, atol=3)
    assert found.labels[0][-1] == found.labels[1][0] and found.labels[1][-1] == found.labels[2][0]


def test_rows_in_lists_are_one_series():
    y = np.c_[levels(), levels(1)]
    post = fit(models.regimes(y.tolist()), y.tolist())
    assert_abac(post["regimes"])
    assert post.on(y[:2].tolist())["regimes"].labels.tolist() == [0, 0]


def test_many_short_arrays_are_several_series():
    found = regimes(list(levels().reshape(40, 10)))
    assert found.num_regimes == 3 and found.num_segments == [1] * 40


@pytest.mark.slow
def test_dates_and_names_come_back():
    x, y = series.regressions()
    dates = pd.date_range("2020-01-01", periods=400)
    frame = pd.DataFrame({"flow": y, "level": levels(3)}, dates).astype("Float64")
    x = pd.DataFrame({"rain": x, "wind": np.cos(np.arange(400))}, dates)
    post = fit(models.regimes(frame, x), frame, x)
    found = post["regimes"]
    assert found.change_points.equals(dates[series.BREAKS])
    assert {"intercept[flow]", "slope[rain, flow]", "scale[level]"} < found.table().keys()
    ahead = found.forecast(2, x.iloc[:2, ::-1])
    assert ahead.mean.index.equals(pd.date_range(dates[-1], periods=3)[1:])
    np.testing.assert_allclose(ahead.mean["level"], -5, atol=0.5)
    reordered = post.on(frame.iloc[:, ::-1], x.iloc[:, ::-1])["regimes"]
    np.testing.assert_array_equal(reordered.log_density, found.log_density)


@pytest.mark.slow
def test_forecasts_follow_the_autoregression_and_the_trend():
    rng, y = np.random.default_rng(0), [0.0]
    for _ in range(2000):
        y.append(rng.normal(0.9 * y[-1]))
    y[-3:], ahead = [6.0, 7.0, 8.0], np.arange(1, 11)
    mean, low, high = regimes(y).forecast(10)
    np.testing.assert_allclose(mean, 8 * 0.9**ahead, atol=0.6)
    spread = np.sqrt((1 - 0.81**ahead) / 0.19)
    np.testing.assert_allclose(high - low, 2 * 1.645 * spread, rtol=0.12)
    line = regimes(rng.normal(0.1 * np.arange(300)))
    assert line.forecast(100).mean[-1] == pytest.approx(39.9, abs=0.6)


def test_a_loaded_posterior_needs_no_training_data(tmp_path):
    y, new = autoregressions(), autoregressions(1)[150:]
    post = fit(models.regimes(y), y)
    post.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", models.regimes(levels()[:50]))
    assert loaded["regimes"].num_regimes == 3 and "3 regimes" in str(loaded)
    np.testing.assert_array_equal(loaded.on(new)["regimes"].probs, post.on(new)["regimes"].probs)


@pytest.mark.slow
def test_it_simulates_and_takes_traced_data():
    y = with_outlier(autoregressions(), 100)
    y[50] = np.nan
    model = models.regimes(y, truncation=6)
    assert np.isfinite(Predictive(model, num_samples=5)(jax.random.key(0))["y"]).sum() == 2000
    svi = SVI(model, AutoStickGuide(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    state = svi.init(jax.random.key(0), y)
    closed = jax.jit(lambda state: svi.evaluate(state, y))(state)
    assert float(jax.jit(svi.update)(state, y)[1]) == pytest.approx(float(closed), rel=1e-4)


@pytest.mark.slow
def test_a_brief_regime_in_a_long_series():
    rng = np.random.default_rng(0)
    means = 4.0 * (np.arange(40_000) // 2000 % 2)
    means[21_000:21_030] = -6
    found = regimes(rng.normal(means))
    assert (found.num_regimes, found.num_segments) == (3, 22)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1.0, np.inf, 2.0], {}, "`y` holds inf at row 1"),
        ([[1.0, 2, 3], [1.0, "a"]], {}, r"`y\[1\]` holds 'a' at row 1"),
        ([], {}, "no rows"),
        ([np.nan] * 5, {}, "all missing"),
        ([np.ones((9, 2)), np.ones((9, 3))], {}, r"`y\[1\]` has 3 columns"),
        (np.arange(5.0), {"x": np.ones(4)}, r"`x` has \[4\] steps"),
        (np.arange(5.0), {"lags": 7}, "Lower `lags`"),
        (np.arange(5.0), {"lags": 1.5}, "`lags`"),
    ],
)
def test_bad_input_is_named(y, options, message):
    with pytest.raises(ValueError, match=message):
        models.regimes(y, **options)
