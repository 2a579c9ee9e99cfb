"""What the summary of a change-point fit says, and in what form."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import Predictive, log_likelihood
from scipy import stats

from numpyro_nonparam import Posterior, models, plots
from tests.helpers import fit, fit_svi
from tests.segment_helpers import autoregressive, near, segment

KEY = jax.random.key(0)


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
    copies = Predictive(model, guide=post.guide, params=post.params, num_samples=20)(KEY)["y"]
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
    draws = post.guide.sample_posterior(KEY, post.params, sample_shape=(50,))
    pointwise = log_likelihood(model, draws, frame)["y"]
    assert pointwise.shape == (50, 90) and not pointwise[:, [15, 41]].any()
    y = frame.to_numpy(float, na_value=np.nan)
    traced = jax.jit(lambda y: log_likelihood(model, draws, y)["y"])(y)
    np.testing.assert_allclose(traced, pointwise, atol=1e-3)
    assert Predictive(model, num_samples=2)(KEY, num_steps=7)["y"].shape == (2, 7, 2)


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
