# SPDX-License-Identifier: Apache-2.0
"""Rows that are read a piece at a time, and never held whole."""

import copy
import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import jax
import numpy as np
import scipy.sparse

from numpyro_nonparam.ops.inputs import numbered
from numpyro_nonparam.ops.memory import refuse_large

# Up to these sizes an array is simply loaded: rows if it is mapped, and cells if it is in memory.
_MAPPED_ROWS, _CELLS = 10_000, 2**23
_HEAD_ROWS = 64
_RULE = (
    "It must yield the same rows in the same order each time, so a function must make a new "
    "iterator on each call."
)
_NOT_LOADED = (
    "This needs all the rows in memory, but they are `Batches`. Only StickVI reads those, when the "
    "model observes them unchanged and its fit has a closed form. Pass an array, or a sample."
)


class Batches:
    """
    A table that is too large for memory, to pass in place of an array. It has a ``len`` and a
    ``shape``, so a model observes it as it would an array. A memory-mapped array needs no wrapper.

    :param source: an iterable that yields the same batches, in the same order, each time that it
        is iterated; or a function that returns such an iterator; or an array-like object that
        reads slices from disk, such as an HDF5 data set. Batches are arrays, data frames or sparse
        matrices, with any numbers of rows.
    :param num_rows: the number of rows in all. Without it, the source is read once to count them.

    >>> y = Batches(lambda: (np.full((rows, 2), 0.5) for rows in (300, 200)))
    >>> y.shape
    (500, 2)
    """

    def __init__(self, source: Any, num_rows: int | None = None) -> None:
        self.source, self._is_array = source, hasattr(source, "shape")
        can_read = self._is_array or callable(source) or isinstance(source, Iterable)
        if isinstance(source, Iterator) or not can_read:
            raise TypeError(
                "A fit reads its batches several times, so `source` must be a list, another object "
                "that can be iterated again, or a function that returns an iterator; got a "
                f"{type(source).__name__}."
            )
        self._steps: tuple[Callable[[Any], Any], ...] = ()
        first = source if self._is_array else next(self._batches(), None)
        if first is None or not first.shape[0]:
            raise ValueError("The source of batches has no rows.")
        self._first = rows_at(first, slice(_HEAD_ROWS)).copy()
        self.head = self._first
        """The first few rows."""
        if self._is_array:
            num_rows = source.shape[0]
        self._rows = num_rows or sum(batch.shape[0] for batch in self._batches())
        if not self._rows:
            raise ValueError(f"The source gave no rows when read again. {_RULE}")
        self._landmarks = {0: _spelled(self._first)}

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._rows, *self.head.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def in_memory(self) -> bool:
        return isinstance(self.source, np.ndarray) and not is_mapped(self.source)

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"Batches(shape={self.shape})"

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_NOT_LOADED)

    def __getitem__(self, index: Any) -> Any:
        """Read the rows at an array of positions."""
        if not (isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind in "iu"):
            raise TypeError(_NOT_LOADED)
        if not len(index) or index.min() < 0 or index.max() >= len(self):
            raise ValueError(f"Positions must lie from 0 to {len(self) - 1}; got {index}.")
        distinct, inverse = np.unique(index, return_inverse=True)
        return rows_at(self.take(distinct), inverse)

    def map(self, function: Callable[[Any], Any]) -> "Batches":
        """These rows, with a function applied to each piece as it is read. It must keep rows."""
        mapped = copy.copy(self)
        mapped._steps, mapped.head = (*self._steps, function), function(self.head)
        return mapped

    def pieces(self, size: int) -> Iterator[Callable[[], Any]]:
        """For each run of ``size`` rows, in order, a function that any thread may call for them."""
        starts = range(0, len(self), size)
        raw: Iterator[Any]
        if self._is_array:
            raw = (rows_at(self.source, slice(start, start + size)) for start in starts)
        else:
            raw = _regrouped(self._verified(), size)
        for start, rows in zip(starts, raw, strict=True):
            yield partial(self._converted, rows, range(start, len(self)))

    def take(self, index: np.ndarray) -> Any:
        """The rows at these increasing positions."""
        if isinstance(self.source, np.ndarray):
            return self._converted(rows_at(self.source, index), index)
        parts, start = [], 0
        for batch in self._verified():
            low, high = np.searchsorted(index, [start, start + batch.shape[0]])
            if low < high:
                parts.append(rows_at(batch, index[low:high] - start))
            start += batch.shape[0]
        return self._converted(stacked(parts), index)

    def _converted(self, rows: Any, numbers: Any) -> Any:
        with numbered(numbers):
            for step in self._steps:
                rows = step(rows)
        return rows

    def _batches(self) -> Iterator[Any]:
        batches: Iterable[Any]
        if self._is_array:
            size = rows_in_piece(self.source)
            batches = (rows_at(self.source, slice(i, i + size)) for i in range(0, len(self), size))
        else:
            batches = self.source if isinstance(self.source, Iterable) else self.source()
        for batch in map(as_rows, batches):
            if not batch.shape:
                raise ValueError(f"A batch must have a first axis over its rows; got {batch}.")
            if batch.shape[0]:
                yield batch

    def _verified(self) -> Iterator[Any]:
        start = 0
        for number, batch in enumerate(self._batches()):
            if batch.shape[1:] != self._first.shape[1:]:
                raise ValueError(
                    f"The batch at row {start} has shape {batch.shape}, but the first batch's rows "
                    f"have shape {self._first.shape[1:]}."
                )
            batch = _conformed(batch, self._first, start)
            is_landmark = number & (number - 1) == 0  # a few batches' first rows are remembered
            if is_landmark and self._landmarks.setdefault(start, row := _spelled(batch)) != row:
                raise ValueError(
                    f"The source gave other rows from row {start} when read again. {_RULE}"
                )
            if (start := start + batch.shape[0]) > len(self):
                raise ValueError(f"The source gave more than its {len(self)} rows. {_RULE}")
            yield batch
        if start < len(self):
            raise ValueError(f"The source gave {start} of its {len(self)} rows. {_RULE}")


def refuse_batches(*values: Any) -> None:
    if any(isinstance(value, Batches) for value in values):
        raise TypeError(_NOT_LOADED)


def _conformed(batch: Any, first: Any, start: int) -> Any:
    """A batch of the first one's kind, with a data frame's columns in the first one's order."""
    kinds = [(scipy.sparse.issparse(own), hasattr(own, "iloc")) for own in (batch, first)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"The batch at row {start} is of type {type(batch).__name__}, but the first is of type "
            f"{type(first).__name__}."
        )
    if not hasattr(first, "columns") or batch.columns.equals(first.columns):
        return batch
    if set(batch.columns) != set(first.columns):
        raise ValueError(
            f"The batch at row {start} has the columns {list(batch.columns)}, but the first has "
            f"{list(first.columns)}."
        )
    return batch[first.columns]


def _spelled(rows: Any) -> str:
    first = rows_at(rows, slice(1))
    return str((first.toarray() if scipy.sparse.issparse(first) else np.asarray(first)).tolist())


def _regrouped(batches: Iterator[Any], size: int) -> Iterator[Any]:
    held, room = [], size
    for batch in batches:
        start = 0
        while start < batch.shape[0]:
            # A copy, because a source may refill one buffer.
            held.append(rows_at(batch, slice(start, start + room)).copy())
            start, room = start + held[-1].shape[0], room - held[-1].shape[0]
            if not room:
                yield stacked(held)
                held, room = [], size
    if held:
        yield stacked(held)


def as_rows(data: Any) -> Any:
    """An array, a data frame, a series or a sparse matrix, whose rows can be selected."""
    if scipy.sparse.issparse(data):
        return data.tocsr()
    if hasattr(data, "iloc"):
        return data
    if np.ma.isMaskedArray(data):
        return np.ma.filled(data.astype(float), np.nan)
    return np.asarray(data)


def rows_at(data: Any, index: np.ndarray | slice) -> Any:
    if scipy.sparse.issparse(data):
        return data.tocsr()[index]
    return data.iloc[index] if hasattr(data, "iloc") else as_rows(data[index])


def stacked(parts: list[Any], axis: int = 0) -> Any:
    """Tables of one kind, end to end. One alone is not copied."""
    if len(parts) == 1:
        return parts[0]
    if scipy.sparse.issparse(parts[0]):
        return scipy.sparse.hstack(parts) if axis else scipy.sparse.vstack(parts, format="csr")
    if hasattr(parts[0], "iloc"):
        import pandas as pd

        return pd.concat(parts, axis=axis, ignore_index=True)
    return np.concatenate(parts, axis)


def joined_rows(parts: Iterator[np.ndarray], rows: int) -> np.ndarray:
    """Results for runs of rows, end to end. They are written in place, and so never held twice."""
    first = next(parts)
    joined, end = np.empty((rows, *first.shape[1:]), first.dtype), 0
    for part in chain([first], parts):
        joined[end : (end := end + len(part))] = part
    return joined


def empty_rows(values: Any) -> np.ndarray:
    """The positions of the rows whose cells are all missing."""
    if isinstance(values, Batches):
        pieces = enumerate(values.pieces(size := rows_in_piece(values)))
        return np.concatenate([i * size + empty_rows(read()) for i, read in pieces])
    if scipy.sparse.issparse(values):
        return np.zeros(0, int)
    table = values.reshape(len(values), -1)
    first = np.flatnonzero(np.isnan(table[:, 0]))
    return first[np.isnan(table[first]).all(axis=1)]


def loaded(values: Any) -> Any:
    """All the rows in memory, for a result that is as large as they are."""
    if not isinstance(values, Batches):
        return values
    if not values.in_memory:
        refuse_large("The table", values.shape, 8, "Use `post.on` with a slice of the rows.")
    return values.take(np.arange(len(values)))


def rows_in_piece(table: Any) -> int:
    """So many rows as take a few megabytes."""
    return max(2**18 // max(math.prod(table.shape[1:]), 1), 256)


def is_mapped(array: Any) -> bool:
    """Whether an array is a view of a memory-mapped file."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def lazily(data: Any) -> Any:
    """A mapped or very large array as :class:`Batches`. Anything else is returned as it is."""
    if not isinstance(data, np.ndarray | jax.Array) or isinstance(data, jax.core.Tracer):
        return data
    if data.ndim not in (1, 2) or len(data) <= _MAPPED_ROWS or np.ma.isMaskedArray(data):
        return data
    return Batches(np.asarray(data)) if is_mapped(data) or data.size > _CELLS else data
