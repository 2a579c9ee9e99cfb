"""What the summary of a change-point fit says, and in what form."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import Predictive, log_likelihood
from scipy import stats

from numpyro_nonparam import Posterior, models, plots
from numpyro_nonparam.ops import programs
from tests.helpers import fit, fit_svi
from tests.segment_helpers import autoregressive, near, segment

KEY = jax.random.key(0)


def once(function, *args):
    """One quick compilation, in place of one for each operation."""
    return programs.jit(function, calls=1)(*args)


def test_coefficients_fitted_line_and_forecast_match_least_squares():
    rng, age = np.random.default_rng(0), np.arange(200)
    y = np.r_[0.05 * age, 20 - 0.1 * age] + rng.normal(size=400)
    found, line = segment(y), stats.linregress(age, y[200:])
    mean, low, high = (array[1] for array in found.coefficients["slope"])
    assert mean == pytest.approx(line.slope, rel=1e-3)
    assert high - low == pytest.approx(3.29 * line.stderr, rel=0.12)
    np.testing.assert_allclose(found.fitted[200:, 0], line.intercept + line.slope * age, atol=0.02)
    residuals = y[200:] - found.fitted[200:, 0]
    expected = stats.norm.logpdf(residuals, 0, residuals.std())
    assert np.abs(found.log_density[200:] - expected).mean() < 0.03
    mean, low, high = found.forecast(3)
    np.testing.assert_allclose(mean, line.intercept + line.slope * np.arange(200, 203), atol=0.02)
    np.testing.assert_allclose(high - low, 3.29 * residuals.std(), rtol=0.07)


def test_the_forecast_of_wandering_noise_starts_from_its_last_value():
    y = autoregressive(np.random.default_rng(0), 2000, 0.9)
    mean, low, high = segment(y).forecast(5)
    shares = 0.9 ** np.arange(1, 6)
    np.testing.assert_allclose(mean, shares * y[-1], atol=0.15)
    np.testing.assert_allclose(high - low, 3.29 * np.sqrt(1 - shares**2), rtol=0.12)


def test_covariates_by_name():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"price": rng.normal(10, 2, 240), "rain": rng.integers(0, 2, 240)})
    slopes = np.repeat([2.0, -1.0, 2.0, 0.5], 60)
    y = slopes * x.price + x.rain + rng.normal(0, 0.5, 240)
    post = fit(models.change_points(y, x), y, x)
    found = post["segments"]
    assert found.change_points.tolist() == [60, 120, 180]
    np.testing.assert_allclose(found.table()["slope[price]"].mean, slopes[::60], atol=0.1)
    np.testing.assert_array_equal(post.on(y, x[["rain", "price"]])["segments"].fitted, found.fitted)
    ahead = found.forecast(1, pd.DataFrame({"rain": [1], "price": [12.0]}))
    assert ahead.mean[0] == pytest.approx(7, abs=0.3)
    with pytest.raises(ValueError, match="give `x` for the steps to forecast"):
        found.forecast(1)
    with pytest.raises(ValueError, match="needs covariates"):
        post.on(y)


def test_an_autoregression_that_changes_sign():
    rng = np.random.default_rng(0)
    y = np.r_[autoregressive(rng, 300, 0.8), autoregressive(rng, 300, -0.8)]
    post = fit(model := models.change_points(y), y)
    assert model.setting.lags == 1
    found = post["segments"]
    assert near(found.change_points, [300], 5)
    np.testing.assert_allclose(found.atoms["slope"], [0.8, -0.8], atol=0.1)
    slope, intercept = found.atoms["slope"][1], found.atoms["intercept"][1]
    mean, low, high = found.forecast(12)
    np.testing.assert_allclose(mean, intercept + slope * np.r_[y[-1], mean[:-1]])
    assert (high - low)[-1] / (high - low)[0] == pytest.approx((1 - slope**2) ** -0.5, rel=0.1)
    predict = Predictive(model, guide=post.guide, params=post.params, num_samples=20)
    copies = np.asarray(once(lambda: predict(KEY)["y"]))
    products = np.mean(copies[:, 1:] * copies[:, :-1], axis=0) / copies.var()
    assert (products[:290].mean(), products[310:].mean()) == pytest.approx((0.8, -0.8), abs=0.2)


def dated_frame():
    rng, dates = np.random.default_rng(0), pd.date_range("2020-01-01", periods=90, freq="MS")
    levels = np.repeat([[20, 100], [35, 100], [35, 60]], 30, axis=0)
    frame = pd.DataFrame(rng.normal(levels, 2).round(), dates, ["a", "b"]).astype("Int64")
    frame.iloc[[3, 40, 41], 0] = frame.iloc[[41, 70], 1] = pd.NA
    frame.iloc[15, 1] = 5000
    return frame


def test_a_dated_frame_with_gaps_and_an_outlier():
    frame = dated_frame()
    post = fit(models.change_points(frame), frame)
    found = post["segments"]
    assert list(found.change_points) == list(frame.index[[30, 60]])
    assert list(found.outliers) == [frame.index[15]]
    assert found.log_density[41] == 0 and found.log_density.argmin() == 15
    np.testing.assert_allclose(found.fitted[[41, 70]], [[35, 100], [35, 60]], atol=1.5)
    np.testing.assert_array_equal(
        found.change_probs, segment(frame.to_numpy(float, na_value=np.nan)).change_probs
    )
    reordered = frame[["b", "a"]].rename_axis("month").reset_index()
    assert list(post.on(reordered)["segments"].change_points) == list(found.change_points)
    ahead = found.forecast(2).mean
    assert ahead.loc["2027-08-01", "b"] == pytest.approx(60, abs=1.5)
    assert "2022-07-01" in str(post)


@pytest.mark.slow
def test_the_ready_made_model_under_stock_numpyro():
    frame = dated_frame() + 10**6
    post, result = fit_svi(model := models.change_points(frame), frame, steps=20)
    assert post["segments"].change_steps.tolist() == [30, 60]
    assert -result.losses.mean() == pytest.approx(post["segments"].log_evidence, abs=0.2)
    draws = once(lambda: post.guide.sample_posterior(KEY, post.params, sample_shape=(50,)))
    pointwise = np.asarray(once(lambda: log_likelihood(model, draws, frame)["y"]))
    assert pointwise.shape == (50, 90) and not pointwise[:, [15, 41]].any()
    y = frame.to_numpy(float, na_value=np.nan)
    traced = once(lambda y: log_likelihood(model, draws, y)["y"], y)
    np.testing.assert_allclose(traced, pointwise, atol=1e-3)
    assert once(lambda: Predictive(model, num_samples=2)(KEY, num_steps=7))["y"].shape == (2, 7, 2)


def test_saving_and_loading(tmp_path):
    frame, other = dated_frame(), dated_frame()[::-1].reset_index(drop=True) * 2
    post = fit(models.change_points(frame), frame)
    post.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", models.change_points(other[:20]))
    assert list(loaded["segments"].change_points) == list(post["segments"].change_points)
    assert str(loaded) == str(post)
    np.testing.assert_array_equal(
        loaded.on(other)["segments"].change_probs, post.on(other)["segments"].change_probs
    )


@pytest.mark.parametrize(
    "index",
    [
        pd.period_range("2020-01-06", periods=40, freq="W"),
        pd.date_range("2020-03-20", periods=40, tz="Europe/Paris"),
    ],
)
def test_loaded_change_points_keep_the_kind_of_their_index(index, tmp_path):
    y = pd.Series(np.random.default_rng(0).normal(np.repeat([0, 8], 20)), index)
    fit(model := models.change_points(y), y).save(tmp_path / "fit")
    found = Posterior.load(tmp_path / "fit", model)["segments"].change_points
    pd.testing.assert_index_equal(found, index[[20]])


def test_a_season_is_in_the_fit_the_forecast_the_model_and_the_file(tmp_path):
    steps, week = np.arange(154), np.array([2, 3, 1, 2, 15, -8, -6])
    mean = (week[steps % 7] + 4 * (steps >= 60))[:, None] * [1, -2]
    y = np.random.default_rng(0).normal(mean[:140], 0.5)
    y[[9, 80], 0], y[30, 1] = np.nan, 40
    post = fit(model := models.change_points(y), y)
    found = post["segments"]
    assert [season.period for season in model.setting.seasons] == [7]
    assert found.change_points.tolist() == [60]
    assert 30 in found.outliers and len(found.outliers) < 3  # the peaks of the week are none
    np.testing.assert_allclose(found.fitted, mean[:140], atol=0.4)
    np.testing.assert_allclose(found.forecast(14).mean, mean[140:], atol=0.4)

    def traced_means(y):
        draws = post.guide.sample_posterior(KEY, post.params, sample_shape=(30,))
        copies = Predictive(model, draws)(KEY)["y"]
        return copies.mean(axis=0), log_likelihood(model, draws, y)["y"].mean(axis=0)

    copies, traced = map(np.asarray, once(traced_means, y))
    np.testing.assert_allclose(copies, mean[:140], atol=0.8)
    expected = np.nansum(stats.norm.logpdf(y, mean[:140], 0.5), axis=1)
    expected[found.outliers] = 0
    assert np.abs(traced / model.setting.weight - expected).mean() < 0.3
    post.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", models.change_points(y, seasons=False))
    later = loaded.on(y[45:])["segments"]  # it starts on another day of the week
    assert later.change_points.tolist() == [15]
    np.testing.assert_allclose(later.fitted, mean[45:140], atol=0.6)


def test_a_fit_of_levels_loads_into_a_model_whose_rows_gave_lines(tmp_path):
    rng = np.random.default_rng(0)
    y, other = rng.normal(np.repeat([0, 5], 40)), models.change_points(rng.normal(np.arange(40)))
    post = fit(model := models.change_points(y), y)
    assert other.setting.trend and not model.setting.trend
    post.save(tmp_path / "fit")
    found = Posterior.load(tmp_path / "fit", other).on(y)["segments"]
    np.testing.assert_array_equal(found.change_probs, post["segments"].change_probs)


def test_a_series_keeps_its_name_and_its_python_dates():
    days = pd.date_range("2020-01-01", periods=62)
    y = pd.Series(np.random.default_rng(0).normal(np.repeat([0, 8], 30)), days.date[:60], name="a")
    found, ax = segment(y), pytest.importorskip("matplotlib.figure").Figure().subplots()
    ahead = found.forecast(2).mean
    assert ahead.name == plots.segments(found, "a", ax=ax).get_ylabel() == "a"
    assert list(ahead.index) == list(days[60:])
    assert list(segment(y.reset_index()).change_points) == [days[30]]


def test_the_plot_of_several_series_asks_for_one():
    several = list(np.random.default_rng(0).normal(size=(2, 30)))
    with pytest.raises(ValueError, match=r"each\[i\]"):
        plots.segments(fit(models.regimes(several), several))


def test_a_rare_covariate_is_not_taken_for_outliers():
    rng, sale = np.random.default_rng(0), np.arange(240) % 12 == 5
    y = rng.normal(np.repeat([0, 5], 120) + np.repeat([30, -20], 120) * sale)
    y[29] = 1e4  # on a day of sale
    found = segment(y, sale)
    assert (found.change_points.tolist(), found.outliers.tolist()) == ([120], [29])
    np.testing.assert_allclose(found.atoms["slope"], [30, -20], atol=1)
