# SPDX-License-Identifier: Apache-2.0
"""Turning what users hold into float64 arrays, or into an error that says where it went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
import scipy.sparse

_ROW_NUMBERS: ContextVar[Any] = ContextVar("row_numbers", default=None)


@contextmanager
def numbered(numbers: Any) -> Iterator[None]:
    """Within this context, errors call the rows by these numbers: their places in all the data."""
    token = _ROW_NUMBERS.set(numbers)
    try:
        yield
    finally:
        _ROW_NUMBERS.reset(token)


def row_number(row: Any) -> int:
    numbers = _ROW_NUMBERS.get()
    return int(row if numbers is None or row >= len(numbers) else numbers[row])


def column_names(data: Any) -> tuple[Any, ...] | None:
    """The column labels of a data frame, or ``None`` for anything else."""
    return tuple(data.columns) if hasattr(data, "columns") else None


def select_columns(data: Any, columns: tuple[Any, ...] | None, name: str) -> Any:
    """Put a data frame's columns in the order of ``columns``. Arrays are matched by position."""
    present = column_names(data)
    if columns is None or present is None or present == columns:
        return data
    absent = [column for column in columns if column not in present]
    if absent:
        raise ValueError(f"`{name}` lacks the columns {absent}; it has {list(present)}.")
    return data[list(columns)]


def as_numbers(data: Any, name: str) -> np.ndarray:
    """
    A float64 array with at least one row. Missing cells of any kind become NaN.

    :param data: an array, nested lists, a sparse matrix, a series or a data frame.
    :param name: what errors call the data.
    """
    columns = column_names(data)
    if scipy.sparse.issparse(data):
        data = data.toarray()
    elif np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of `{name}` differ in length.") from error
    if not array.ndim and array.dtype.hasobject and hasattr(data, "__iter__"):
        raise ValueError(
            f"`{name}` is a {type(data).__name__}. Pass an array, or wrap a source of batches in "
            "`numpyro_nonparam.Batches`."
        )
    if array.size == 0:
        raise ValueError(f"`{name}` has no rows or no columns: its shape is {array.shape}.")
    if array.dtype.kind not in "biuf":
        if hasattr(data, "isna"):
            array = np.where(np.asarray(data.isna()), np.nan, array.astype(object))
        if array.dtype.kind in "SU" and isinstance(data, list | tuple):
            array = np.asarray(data, dtype=object)  # one string made NumPy spell out the numbers
        is_number = np.vectorize(_is_number, otypes=[bool])(array) & (array.dtype.kind == "O")
        refuse(~is_number, array, name, "which is not a real number", columns)
    array = array.astype(np.float64, copy=False)
    refuse(np.isinf(array), array, name, "but values must be finite", columns)
    return array


def _is_number(cell: Any) -> bool:
    return cell is None or (hasattr(cell, "__float__") and not isinstance(cell, str | complex))


def as_covariates(x: Any) -> Any:
    """What was passed to ``given``, as a vector or a table of finite numbers."""
    values = x if isinstance(x, jax.core.Tracer) else as_numbers(x, "x")
    if values.ndim not in (1, 2):
        raise ValueError(
            f"`x` must have a value or a vector for each row; its shape is {values.shape}."
        )
    if isinstance(values, np.ndarray):
        refuse(np.isnan(values), values, "x", "but covariates may not be missing", column_names(x))
    return values


def as_parameter(value: Any, name: str, *, above: float = -np.inf) -> Any:
    """A prior's parameter as a finite float64 array, unless it is being traced."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = as_numbers(value, name)
    if not np.all(array > above):
        bound = "finite" if above == -np.inf else f"above {above}"
        raise ValueError(f"`{name}` must be {bound}; got {array}.")
    return array


def count_faults(values: np.ndarray) -> list[tuple[np.ndarray, str]]:
    """The cells that are not counts, and what to say of them. Missing cells pass."""
    return [
        ((values < 0) | (np.floor(values) < values), "but counts must be whole and not negative")
    ]


def refuse(
    bad: np.ndarray,
    array: np.ndarray,
    name: str,
    problem: str,
    columns: tuple[Any, ...] | None = None,
) -> None:
    """Raise an error for the first cell (or row) of ``array`` that ``bad`` marks, if any."""
    if not np.any(bad):
        return
    index = tuple(int(i) for i in np.unravel_index(np.argmax(bad), np.shape(bad)))
    if len(index) == 1:
        place = f"row {row_number(index[0])}"
    elif len(index) == 2:
        column = columns[index[1]] if columns else index[1]
        place = f"row {row_number(index[0])}, column {column!r}"
    else:
        place = f"index {index}"
    value = np.asarray(array[index]).tolist()
    raise ValueError(f"`{name}` holds {value!r} at {place}, {problem}.")


def columns_of(data: Any) -> list[Any]:
    """The columns of a table, each with its own dtype if it has one."""
    if hasattr(data, "columns"):
        return [column for _, column in data.items()]
    if hasattr(data, "isna"):
        return [data]
    table = np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)
    return list(table.reshape(len(table), -1).T)


def factorize(column: Any) -> tuple[list[Any], np.ndarray]:
    """
    A column's distinct values in order, and each cell's place among them; -1 if it is missing.
    """
    if hasattr(column, "factorize"):
        inverse, found = column.factorize(sort=True)
        return found.tolist(), inverse
    column = np.asarray(column)
    present = np.asarray(column == column)
    if column.dtype == object:
        present &= [cell is not None for cell in column]
    inverse = np.full(len(column), -1)
    found, inverse[present] = np.unique(column[present], return_inverse=True)
    return found.tolist(), inverse
