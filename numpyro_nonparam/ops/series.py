# SPDX-License-Identifier: Apache-2.0
"""Reading a time series as users hold it, and handing results back on its own index."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.ops.arrays import namespace
from numpyro_nonparam.ops.inputs import as_numbers, column_names, select_columns


class Series(NamedTuple):
    """One series. Its steps count as equally spaced, whatever its index holds."""

    values: np.ndarray
    """Steps by columns, in float64. Gaps are NaN."""
    columns: tuple[Any, ...] | None
    """A data frame's column labels."""
    times: Any
    """The pandas index, or ``None`` if there was none or it only counted from 0."""
    flat: bool
    """Whether the data had no axis for columns."""
    name: Any = None
    """That of a pandas series."""

    def at(self, steps: Any) -> Any:
        """The index's entries at these positions, or the positions if there is no index."""
        steps = np.asarray(steps, dtype=np.intp)
        return steps if self.times is None else self.times[steps]

    def after(self, count: int) -> Any:
        """
        The next ``count`` entries of the index: by its frequency if it has one, otherwise by its
        median step. An index of anything but times or numbers gives positions.
        """
        ahead, times = np.arange(1, count + 1), self.times
        if times is None:
            return len(self.values) - 1 + ahead
        import pandas as pd

        if isinstance(times, pd.PeriodIndex):
            return pd.period_range(times[-1] + 1, periods=count, name=times.name)
        if len(times) < 2 or times.dtype.kind not in "Mmiuf":
            return len(times) - 1 + ahead
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            # pandas warns that this will become an offset, which serves as well as a string.
            freq = isinstance(times, pd.DatetimeIndex) and (times.freq or times.inferred_freq)
        if freq:
            return pd.date_range(times[-1], periods=count + 1, freq=freq, name=times.name)[1:]
        step = (times[1:] - times[:-1]).sort_values()[(len(times) - 2) // 2]
        return pd.Index([times[-1] + step * int(k) for k in ahead], name=times.name)


class Dates(NamedTuple):
    """A pandas index of periods or zoned times, in a form that a file can hold."""

    ticks: np.ndarray
    dtype: str
    zone: str | None

    @classmethod
    def of(cls, index: Any) -> "Dates | None":
        if (zone := getattr(index, "tz", None)) is not None:
            # A zone that has no name, such as one of dateutil's, gives the same instants in UTC.
            return cls(
                index.asi8, f"datetime64[{index.unit}]", "UTC" if "(" in str(zone) else str(zone)
            )
        return cls(index.asi8, str(index.dtype), None) if hasattr(index, "to_timestamp") else None

    def as_index(self) -> Any:
        import pandas as pd

        if self.zone is None:
            return pd.Index(pd.arrays.PeriodArray(np.array(self.ticks), dtype=self.dtype))
        return pd.DatetimeIndex(self.ticks.view(self.dtype), tz="UTC").tz_convert(self.zone)


def split_times(data: Any, name: str = "y") -> tuple[Any, Any]:
    """
    A pandas object without its column of dates, and its times: that column or else its index.

    Anything else comes back as it is, with ``None``. Dates that are out of order are refused.
    """
    if not hasattr(data, "iloc"):
        return data, None
    import pandas as pd

    if data.ndim == 2:
        dated = [
            column
            for column, own in data.items()
            if pd.api.types.infer_dtype(own) in ("datetime64", "datetime", "date", "period")
        ]
        if len(dated) == 1:
            data = data.set_index(dated[0])
    times = pd.DatetimeIndex(data.index) if data.index.inferred_type == "date" else data.index
    if isinstance(times, pd.DatetimeIndex | pd.PeriodIndex) and not times.is_monotonic_increasing:
        step = int(np.argmin(times[1:] >= times[:-1])) + 1
        raise ValueError(
            f"The dates of `{name}` must be in order, but row {step} has {times[step]} after "
            f"{times[step - 1]}. Sort the rows by date."
        )
    return data, None if times.equals(pd.RangeIndex(len(times))) else times


def name_among(arguments: list[Any], values: np.ndarray) -> Any:
    """The name of the first pandas series among a model's arguments that holds these values."""
    named = (
        own.name
        for own in arguments
        if hasattr(own, "iloc") and own.shape == values.shape and own.dtype.kind in "biuf"
        if np.allclose(own.to_numpy(float, na_value=np.nan), values, 1e-6, 0, equal_nan=True)
    )
    return next(named, None)


def read_series(data: Any, name: str = "y", columns: tuple[Any, ...] | None = None) -> Series:
    """
    Read one series of numbers.

    :param data: a list, an array, a pandas series or a data frame, with a row for each step.
    :param name: what errors call the data.
    :param columns: the labels to take from a data frame, in this order.

    >>> series = read_series([3, None, 5])
    >>> series.values.T, series.after(2)
    (array([[ 3., nan,  5.]]), array([3, 4]))
    """
    data, times = split_times(data, name)
    data = select_columns(data, columns, name)
    values = as_numbers(data, name)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"`{name}` must have a value or a vector for each step; its shape is {values.shape}."
        )
    return Series(values.reshape(len(values), -1), column_names(data), times, values.ndim == 1)


def fill_forward(values: np.ndarray) -> np.ndarray:
    """
    Fill each gap of a steps-by-columns array with the last value before it. A gap at the start
    takes the column's first value, and an empty column becomes 0.
    """
    xp = namespace(values)
    seen, steps = ~xp.isnan(values), np.arange(len(values))[:, None]
    source = xp.maximum.accumulate(xp.where(seen, steps, seen.argmax(axis=0)), axis=0)
    return xp.nan_to_num(xp.take_along_axis(values, source, axis=0))


def lagged(values: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
    """
    The covariates of an autoregression: every column one step back, then two, and so on.

    Covariates may not be missing, so gaps are filled by :func:`fill_forward`, and the steps before
    the first repeat it.

    :param values: steps by columns.
    :return: an array of shape ``(steps, order * columns)``, and a mask of the cells that were
        observed rather than filled.

    >>> design, observed = lagged(np.array([[1.0], [np.nan], [3.0], [4.0]]), 1)
    >>> design.T, observed.T
    (array([[1., 1., 1., 3.]]), array([[False,  True, False,  True]]))
    """
    (steps, columns), xp = values.shape, namespace(values)
    padded = xp.concatenate([np.full((order, columns), np.nan), values])
    back = np.arange(steps)[:, None] + np.arange(order - 1, -1, -1)
    shape = (steps, order * columns)
    return fill_forward(padded)[back].reshape(shape), ~xp.isnan(padded)[back].reshape(shape)
