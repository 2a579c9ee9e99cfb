"""The ready-made change-point model, on the kinds of series that users hold."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.infer import MCMC

from numpyro_nonparam import CRPGibbs, families, models
from numpyro_nonparam.ops import programs
from tests.helpers import fit
from tests.segment_helpers import autoregressive, near, segment

KEY = jax.random.key(0)
SEEDS = range(3)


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
    "random walk": lambda rng: rng.normal(size=200).cumsum(),
    "day and night": lambda rng: rng.normal(6 * (np.arange(336) % 24 < 12)),
    "exact season": lambda rng: np.sin(np.arange(120) * np.pi / 6 + rng.normal()),
    "three slow cycles": lambda rng: rng.normal(3 * np.sin(np.arange(300) / 16)),
    "intermittent": lambda rng: rng.exponential(size=300) * (rng.random(300) < 0.3),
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
    "four times on and off": (lambda rng: rng.normal(6 * (np.arange(120) // 15 % 2)), 15, 120),
    "staircase": (lambda rng: rng.normal(4 * (np.arange(200) // 20)), 20, 200),
    "under a larger season": (
        lambda rng: rng.normal(9 * np.sin(np.arange(144) * np.pi / 6) + 4 * (np.arange(144) >= 75)),
        75,
        144,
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


@pytest.mark.parametrize("shift", [0, 8])
def test_a_slow_season_is_not_cut_into_lines(shift):
    steps = np.arange(1200)
    mean = 3 * np.sin(steps * 2 * np.pi / 100.7) + shift * (steps >= 530)
    found = segment(np.random.default_rng(0).normal(mean))
    assert near(found.change_points, [530] if shift else [])


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_slow_season_is_put_in_step_with_a_series_that_has_a_change(gaps):
    rng, steps = np.random.default_rng(0), np.arange(1000)

    def series(start, change):
        angles = 2 * np.pi * (start + steps)
        y = rng.normal(5 * np.sin(angles / 24) + 3 * np.sin(angles / 168) + 4 * (steps >= change))
        return np.where(rng.random(len(y)) < gaps, np.nan, y)

    y = series(0, 500)
    post = fit(models.change_points(y), y)
    for start in (5, 60, 137):
        assert near(post.on(series(start, 166)[:500])["segments"].change_points, [166])


def test_a_change_does_not_bend_the_period_of_a_slow_season():
    steps = np.arange(1200)
    mean = 5 * np.sin(2 * np.pi * steps / 365.25) + 4 * (steps >= 600)
    for seed in SEEDS:
        (season,) = models.change_points(np.random.default_rng(seed).normal(mean)).setting.seasons
        assert abs(season.period - 365.25) < 1.6  # three standard errors


def test_a_jump_in_the_size_of_a_season_is_a_change():
    steps = np.arange(240)
    mean = (4 + 4 * (steps >= 120)) * np.sin(steps * np.pi / 6)
    assert near(segment(np.random.default_rng(0).normal(mean)).change_points, [120])


def test_a_season_that_grows_smoothly_is_still_taken_off():
    steps = np.arange(240)
    mean = (4 + steps / 60) * np.sin(steps * np.pi / 6)
    assert (segment(np.random.default_rng(0).normal(mean)).fitted[:, 0] - mean).std() < 0.7


def test_the_weekly_co2_keeps_its_year_though_lines_could_follow_it():
    co2 = pytest.importorskip("statsmodels.datasets.co2").load_pandas().data
    assert abs(models.change_points(co2).setting.seasons[0].period - 365.25 / 7) < 0.1


def test_pay_days_that_slip_make_no_changes():
    for rng in map(np.random.default_rng, SEEDS):
        pay, days = np.zeros(600), np.arange(8, 600, 14)
        pay[days + rng.uniform(-1, 1, len(days)).round().astype(int)] = rng.normal(
            1, 0.2, len(days)
        )
        balance = np.convolve(pay, 0.88 ** np.arange(100))[:600]
        assert segment(rng.normal(balance, 0.05)).num_segments == 1


def test_many_changes_under_a_season_are_found_among_outliers():
    rng, steps = np.random.default_rng(0), np.arange(600)
    y = rng.normal(8 * np.sin(steps * np.pi / 6) + 4 * (steps // 85 % 2) * (steps < 590))
    y[rng.choice(600, 12)] += 15
    assert near(segment(y).change_points, range(85, 590, 85))


def test_a_period_is_refused_rather_than_ignored():
    with pytest.raises(ValueError, match="`seasons` must be True or False"):
        models.change_points(np.arange(50.0), seasons=12)


def test_a_staircase_of_small_steps_is_no_line():
    for seed in SEEDS:
        found = segment(np.random.default_rng(seed).normal(2 * (np.arange(400) // 50)))
        assert near(found.change_points, range(50, 400, 50), 10)


def test_regular_small_jumps_are_not_taken_for_a_season():
    y = np.random.default_rng(0).normal(2.5 * (np.arange(480) // 40 % 2))
    assert near(segment(y).change_points, range(40, 480, 40), 10)


def test_many_levels_in_a_long_series_stay_levels():
    rng = np.random.default_rng(0)
    levels = rng.normal(0, 8, 100)
    found = segment(rng.normal(np.repeat(levels, 50)))
    assert "slope" not in found.atoms
    clear = 50 * (1 + np.flatnonzero(np.abs(np.diff(levels)) > 1.4))
    assert np.abs(clear[:, None] - found.change_points).min(axis=1).max() <= 5


def test_outliers_that_crowd_together_make_no_segment():
    y = np.random.default_rng(0).normal(size=200)
    y[[100, 101, 103, 104, 106]] += 10
    found = segment(y)
    assert found.num_segments == 1
    assert found.outliers.tolist() == [100, 101, 103, 104, 106]


def test_a_machine_that_is_often_off_keeps_its_small_changes():
    levels = np.repeat([0, 100, 0, 100, 106, 0], 40)
    y = np.random.default_rng(0).normal(levels, levels > 0)
    assert near(segment(y).change_points, range(40, 240, 40))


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

    def log_likelihood():
        draw = post.guide.sample_posterior(KEY, post.params)
        site = handlers.trace(handlers.substitute(model, draw)).get_trace(y)["y"]
        assert site["fn"].sample(KEY).shape == site["value"].shape
        return site["fn"].log_prob(site["value"]).sum()

    assert programs.jit(log_likelihood, calls=1)() == pytest.approx(found.log_density.sum(), abs=9)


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
        ([1, 2, 3], {"trend": "no"}, "`trend` must be"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "must have different names"),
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
