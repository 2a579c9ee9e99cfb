# SPDX-License-Identifier: Apache-2.0
"""One sample of data that are streamed or shared among processes, for a prior to be scaled by."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
import scipy.sparse

from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.batches import Batches, as_rows, lazily, rows_at
from numpyro_nonparam.ops.inputs import columns_of, factorize, numbered

F = TypeVar("F", bound=Callable[..., Any])

_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 2**12, 2**15, 2**22
MOST_LEVELS = 1000


def take_shared(data: Any, share: distributed.Share, index: np.ndarray) -> Any:
    """The rows at these increasing positions among those of all the processes."""
    own = share.own(index)
    if not isinstance(data, Batches):
        return distributed.gather_rows(rows_at(as_rows(data), own))
    return distributed.gather_rows(data.take(own) if len(own) else rows_at(data.head, slice(0)))


@contextmanager
def sampled(*tables: Any, levels: bool = False) -> Iterator[tuple[Any, ...]]:
    """
    Tables with the same rows, or one sample of those that is the same on every process. Ordinary
    data on one process are left whole. Within the context, errors give rows their true numbers.

    :param levels: whether to add a row for each level of a column that the sample missed.
    """
    tables = tuple(map(lazily, tables))
    if distributed.count() == 1 and not any(isinstance(table, Batches) for table in tables):
        yield tables
        return
    if len(lengths := {np.shape(table)[:1] for table in tables}) > 1:
        raise ValueError(f"The arguments must have the same number of rows; they have {lengths}.")
    with distributed.together():
        first = tables[0] if isinstance(tables[0], Batches) else Batches(as_rows(tables[0]))
        share = distributed.Share.of(len(first))
        width = 1 if scipy.sparse.issparse(first.head) else math.prod(first.shape[1:])
        size = min(max(_MOST_CELLS // max(width, 1), _FEWEST_ROWS), _MOST_ROWS, share.total)
        index = np.sort(np.random.default_rng(0).choice(share.total, size, replace=False))
        if levels and size < share.total:
            index = np.union1d(index, distributed.gather_rows(share.start + _debuts(first)))
        samples = tuple(take_shared(table, share, index) for table in tables)
    with distributed.alone(), numbered(index):
        yield samples


def _debuts(table: Batches) -> np.ndarray:
    """The first row of each level, in the columns that have few enough to be categories."""
    firsts: dict[int, dict[Any, int]] = {i: {} for i in range(math.prod(table.shape[1:]))}
    for piece, read in enumerate(table.pieces(_MOST_ROWS)):
        columns = columns_of(read())
        for i, seen in list(firsts.items()):
            found, codes = factorize(columns[i])
            for code, row in zip(*np.unique(codes, return_index=True), strict=True):
                seen.setdefault(found[code] if code >= 0 else None, piece * _MOST_ROWS + row)
            if len(seen) > MOST_LEVELS + 1:
                del firsts[i]
        if not firsts:
            break
    return np.array([row for seen in firsts.values() for row in seen.values()], int)


def from_sample(*names: str, levels: bool = False) -> Callable[[F], F]:
    """
    Let a ``from_data`` take streamed or shared data, of which it then sees :func:`sampled` rows.

    :param names: the arguments that hold rows. Those after the first may also be single numbers.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            own = [names[0], *(n for n in names[1:] if hasattr(given.get(n), "__len__"))]
            own = [name for name in own if getattr(given[name], "ndim", 1)] or own
            with sampled(*(given[name] for name in own), levels=levels) as tables:
                given.update(zip(own, tables, strict=True))
                return function(*bound.args, **bound.kwargs)

        return cast(F, wrapper)

    return decorate
