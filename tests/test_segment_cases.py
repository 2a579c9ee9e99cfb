"""The ready-made change-point model, on the kinds of series that users hold."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, Predictive, log_likelihood
from scipy import signal, stats

from numpyro_nonparam import CRPGibbs, Posterior, families, models
from tests.helpers import fit, fit_svi

KEY = jax.random.key(0)
SEEDS = range(3)


def segment(y, *x, **options):
    return fit(models.change_points(y, *x, **options), y, *x)["segments"]


def near(found, truth, margin=2):
    return len(found) == len(truth) and np.all(np.abs(np.subtract(found, truth)) <= margin)


def autoregressive(rng, steps, coefficient):
    noise = signal.lfilter([1], [1, -coefficient], rng.normal(size=steps + 100))[100:]
    return noise * np.sqrt(1 - coefficient**2)


def overdispersed(rng, means, size):
    return rng.negative_binomial(size, size / (size + np.asarray(means, float)))


def three_lines(rng):
    """A, B, A, C."""
    age = np.arange(60)
    lines = [0.05 * age, 6 - 0.1 * age, 0.05 * age - 3, 4 + 0 * age]
    return np.concatenate(lines) + rng.normal(0, 0.3, 240)


NO_CHANGE = {
    "white noise": lambda rng: rng.normal(size=300),
    "constant": lambda rng: np.full(100, rng.normal()),
    "line": lambda rng: 0.1 * np.arange(200) + rng.normal(size=200),
    "exact line": lambda rng: rng.normal() * np.arange(100),
    "outlier": lambda rng: rng.normal(size=200) + 1e6 * (np.arange(200) == rng.integers(200)),
    "outlier on a constant": lambda rng: 5.0 + 9 * (np.arange(80) == rng.integers(80)),
    "autocorrelation": lambda rng: autoregressive(rng, 400, 0.9),
    "autocorrelation across gaps": lambda rng: (
        autoregressive(rng, 400, 0.9) * np.tile([1, np.nan], 200)
    ),
    "outlier on a steep line": lambda rng: rng.normal(
        10 * np.arange(99) + 30 * (np.arange(99) == 40)
    ),
    "skew": lambda rng: rng.lognormal(size=300),
    "rare events": lambda rng: rng.poisson(0.2, 300),
    "season": lambda rng: 3 * np.sin(np.arange(240) * np.pi / 6) + rng.normal(size=240),
}


@pytest.mark.parametrize("case", NO_CHANGE)
def test_no_change(case):
    for seed in SEEDS:
        found = segment(NO_CHANGE[case](np.random.default_rng(seed)))
        assert found.change_points.tolist() == []
        assert found.num_segments == found.num_segments_probs.argmax() == 1


CHANGES = {
    "counts": (lambda rng: overdispersed(rng, np.repeat([120, 250, 120, 400], 50), 20), 50, 200),
    "A, B, A, C": (three_lines, 60, 240),
    "exact levels": (lambda rng: np.repeat([0, 10, 11, 30], 20), 20, 80),
    "autocorrelation": (
        lambda rng: autoregressive(rng, 400, 0.6) + 5 * (np.arange(400) // 40 % 2),
        40,
        400,
    ),
    "one column of five": (
        lambda rng: rng.normal(size=(200, 5)) + np.outer(np.arange(200) >= 100, [4, 0, 0, 0, 0]),
        100,
        200,
    ),
    "beside a constant column": (
        lambda rng: np.c_[rng.normal(size=200) + 4 * (np.arange(200) // 25 % 2), np.ones(200)],
        25,
        200,
    ),
    "beside a jump of 10,000": (lambda rng: rng.normal(np.repeat([0, 6, 1e4], 50)), 50, 150),
    "among outliers": (
        lambda rng: rng.normal(5 * (np.arange(300) // 100 % 2) + 12 * (np.arange(300) % 17 == 8)),
        100,
        300,
    ),
    "between loud stretches": (
        lambda rng: rng.normal(np.repeat([0, 0, 1, 1], 50), np.repeat([5, 0.1, 0.1, 5], 50)),
        50,
        200,
    ),
    "spread": (lambda rng: rng.normal(size=200) * np.repeat([1, 30], 100), 100, 200),
}


@pytest.mark.parametrize("case", CHANGES)
def test_changes(case):
    make, every, steps = CHANGES[case]
    for seed in SEEDS:
        found = segment(make(np.random.default_rng(seed)))
        assert near(found.change_points, range(every, steps, every))
        assert np.bincount(found.labels).sum() == steps


def test_units_do_not_matter():
    y = three_lines(np.random.default_rng(0))
    plain = segment(y)
    for scale, shift in (1e3, 5e4), (1e-6, 0), (-1, 1.7e9):
        moved = segment(scale * y + shift)
        np.testing.assert_allclose(moved.change_probs, plain.change_probs, atol=1e-4)
        np.testing.assert_allclose(moved.atoms["slope"] / scale, plain.atoms["slope"], atol=1e-6)
        np.testing.assert_allclose(
            moved.log_density + np.log(abs(scale)), plain.log_density, atol=1e-4
        )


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


RNG, HALVES = np.random.default_rng(0), np.arange(80) >= 40
FAMILIES = {
    "Gaussian": RNG.normal(size=(80, 2)) + 6 * HALVES[:, None],
    "Poisson": RNG.poisson(np.where(HALVES, 15, 2)),
    "Exponential": RNG.exponential(np.where(HALVES, 100, 1)),
    "Bernoulli": RNG.random((80, 4)) < np.where(HALVES, 0.9, 0.1)[:, None],
    "Categorical": pd.Series([*RNG.choice(["a", "b"], 40), *RNG.choice(["c", "d"], 40)]),
    "Multinomial": RNG.multinomial(20, np.where(HALVES[:, None], [0.8, 0.1, 0.1], [0.1, 0.2, 0.7])),
    "Product": pd.DataFrame({"size": RNG.normal(size=80), "kind": np.where(HALVES, "x", "y")}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_conjugate_family(name):
    y = FAMILIES[name]
    post = fit(model := models.change_points(y, family=getattr(families, name)), y)
    found = post["segments"]
    assert near(found.change_points, [40])
    assert found.fitted.shape == found.values.shape
    assert np.isfinite(found.forecast(1)).all()
    # The model's own density, at a draw, is close to the summary's.
    draw = post.guide.sample_posterior(KEY, post.params)
    site = handlers.trace(handlers.substitute(model, draw)).get_trace(y)["y"]
    assert site["fn"].log_prob(site["value"]).sum() == pytest.approx(found.log_density.sum(), abs=9)
    assert site["fn"].sample(KEY).shape == site["value"].shape


@pytest.mark.parametrize("y", [[3.0], [3, 4], [1, None, 2], [[1, 2]], [np.nan] * 9 + [1]])
def test_the_shortest_series(y):
    found = segment(y)
    assert found.num_segments == 1
    assert np.isfinite(found.fitted).all() and np.isfinite(found.forecast(1)).all()


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        ([1, np.inf, 2], {}, "`y` holds inf at row 1"),
        ([], {}, "no rows"),
        (["a", "b"], {}, "not a real number"),
        ([[1, np.nan], [2, np.nan]], {}, "Column 1 of `y` is all missing"),
        ([1, 2, 3], {"x": [1, 2]}, "`x` has 2 rows, but there are 3 steps"),
        ([1, 2, 3], {"lags": -1}, "`lags` must be"),
        ([1, 2, 3], {"hazard": 2}, "`hazard` must be"),
        ([1, 2.5, 3], {"family": families.Poisson}, "counts must be whole"),
        ([1, 2, 3], {"family": families.Poisson, "trend": True}, "need a LinearRegression"),
        ([1, 2, 3], {"family": families.StudentT}, "must be conjugate"),
        ([[1, 2], [2, np.nan], [3, 1]], {"family": families.Gaussian}, "Step 1 lacks some"),
    ],
)
def test_errors_name_the_cause(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(models.change_points(y, **options), y)


@pytest.mark.slow
def test_a_long_series_under_both_kinds_of_inference():
    rng, changes = np.random.default_rng(0), [6000, 6010, 14000]
    y = np.repeat([0, 6, 0, 0.3], np.diff([0, *changes, 20_000])) + rng.normal(size=20_000)
    found = fit(model := models.change_points(y), y)["segments"]
    assert near(found.change_points[:2], changes[:2]) and near(found.change_points, changes, 150)
    mcmc = MCMC(CRPGibbs(model), num_warmup=0, num_samples=300, progress_bar=False)
    mcmc.run(KEY, y)
    drawn = np.asarray(mcmc.get_samples()["segments/changes"]).mean(axis=0)
    np.testing.assert_allclose(drawn.cumsum(), found.change_probs.cumsum(), atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("case", NO_CHANGE)
def test_false_alarms_are_rare(case):
    series = (NO_CHANGE[case](np.random.default_rng(seed)) for seed in range(100, 120))
    assert sum(segment(y).num_segments > 1 for y in series) <= 2
