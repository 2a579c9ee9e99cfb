import numpy as np
import pandas as pd
import pytest

from numpyro_nonparam.ops.series import fill_forward, lagged, read_series

VALUES = [1.0, None, 3.0, 4.0]


@pytest.mark.parametrize(
    "data",
    [VALUES, pd.Series(VALUES, dtype="Int64"), pd.DataFrame({"a": VALUES}, dtype="Float64")],
)
def test_every_form_gives_the_same_values(data):
    series = read_series(data)
    np.testing.assert_array_equal(series.values, [[1], [np.nan], [3], [4]])
    assert series.times is None
    assert series.at([2]).tolist() == [2]


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-31", periods=6, freq="ME"),
        pd.DatetimeIndex(list(pd.date_range("2020-01-01", periods=6, freq="YS", tz="UTC"))),
        pd.period_range("2020Q1", periods=6, freq="Q"),
        pd.timedelta_range("1s", periods=6, freq="2s"),
        pd.Index([1871, 1872, 1873, 1874, 1875, 1876]),
    ],
)
def test_an_index_comes_back_and_continues(times):
    series = read_series(pd.Series(VALUES, index=times[:4]))
    assert list(series.at([1, 3])) == list(times[[1, 3]])
    assert list(series.after(2)) == list(times[4:])


def test_a_column_of_dates_is_the_index():
    dates = pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05", "2020-01-06"])
    series = read_series(pd.DataFrame({"b": 0, "day": dates, "a": VALUES}), columns=("a", "b"))
    assert series.columns == ("a", "b")
    assert series.values[2].tolist() == [3, 0]
    assert series.after(1)[0] == pd.Timestamp("2020-01-07")


def test_errors_name_the_cause():
    dates = pd.to_datetime(["2020-01-01", "2020-01-03", "2020-01-02", "2020-01-06"])
    with pytest.raises(ValueError, match="`y` must be in order, but row 2"):
        read_series(pd.Series(VALUES, index=dates))
    with pytest.raises(ValueError, match=r"shape is \(2, 2, 2\)"):
        read_series(np.zeros((2, 2, 2)))


def test_lags_match_pandas():
    values = np.random.default_rng(0).normal(size=(9, 2))
    values[[0, 4, 5], [0, 1, 1]] = np.nan
    frame = pd.DataFrame(values)
    design, observed = lagged(values, 2)
    shifted = pd.concat([frame.shift(1), frame.shift(2)], axis=1)
    np.testing.assert_array_equal(observed, shifted.notna())
    np.testing.assert_array_equal(design, shifted.ffill().bfill())
    assert lagged(values, 0)[0].shape == (9, 0)
    assert fill_forward(np.full((2, 1), np.nan)).tolist() == [[0], [0]]
