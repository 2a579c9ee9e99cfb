# SPDX-License-Identifier: Apache-2.0
"""
Exchanges among the processes of ``jax.distributed``, each of which holds a share of the rows.

Every process must make the same exchanges in the same order, from its main thread. With one
process they all return at once.
"""

import io
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from numpyro_nonparam.ops.batches import stacked
from numpyro_nonparam.ops.inputs import factorize

_ALONE = ContextVar("alone", default=False)
_FAILED = -1
# Messages are padded to a power of two from here up, so that few exchanges are compiled.
_SHORTEST = 2**14


class ProcessError(RuntimeError):
    """Another process has failed, or can no longer be reached."""


@contextmanager
def alone() -> Iterator[None]:
    """
    Within this context, priors and fits ignore the other processes of ``jax.distributed``, and take
    this process's rows to be all the data.
    """
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def count() -> int:
    """The number of processes that share the rows."""
    return jax.process_count() if jax.distributed.is_initialized() and not _ALONE.get() else 1


def rank() -> int:
    return jax.process_index() if count() > 1 else 0


def refuse_shares(what: str) -> None:
    if count() > 1:
        raise ValueError(
            f"{what} cannot be spread over the {count()} processes of `jax.distributed`, and would "
            "see only this one's rows. If that is what you want, call it within "
            "`numpyro_nonparam.alone()`."
        )


@contextmanager
def together() -> Iterator[None]:
    """If one process raises an error within this context, the others do at their next exchange."""
    if count() == 1:
        yield
        return
    try:
        yield
    except BaseException as error:
        if not isinstance(error, ProcessError):
            _all_gather(np.array(_FAILED, np.int32))
        raise
    _lengths(0)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, since half an exchange would leave the other processes out of step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        signal.raise_signal(signal.SIGINT)


def _all_gather(array: np.ndarray) -> np.ndarray:
    from jax.experimental.multihost_utils import process_allgather

    try:
        with jax.enable_x64(False):
            return process_allgather(array)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ProcessError(
            "Another process has died or cannot be reached. Start them all again; with a "
            "`checkpoint`, the fit then resumes."
        ) from error


def _lengths(own: int) -> np.ndarray:
    lengths = _all_gather(np.array(own, np.int32))
    if _FAILED in lengths:
        raise ProcessError(
            f"Process {lengths.argmin()} was interrupted or raised an error; see its output."
        )
    return lengths


def gather(tree: Any) -> list[Any]:
    """Each process's pytree of NumPy arrays, in order. Shapes may differ; no bit is lost."""
    if count() == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    message = io.BytesIO()
    for leaf in leaves:
        np.save(message, leaf, allow_pickle=False)
    with _uninterrupted():
        longest = int(_lengths(message.tell()).max())
        padded = message.getvalue().ljust(max(_SHORTEST, 1 << (longest - 1).bit_length()), b"\0")
        messages = map(io.BytesIO, _all_gather(np.frombuffer(padded, np.uint8)))
    return [jax.tree.unflatten(structure, [np.load(m)[()] for _ in leaves]) for m in messages]


def total(tree: Any) -> Any:
    """The sum over the processes. All add in the same order, and so take the same decisions."""
    return jax.tree.map(lambda first, *rest: sum(rest, first), *gather(tree))


def gather_rows(rows: Any) -> Any:
    """All the processes' rows, end to end: of an array, a sparse matrix or a data frame."""
    if count() == 1:
        return rows
    if scipy.sparse.issparse(rows):
        rows = rows.tocsr()
        parts = gather((rows.data, rows.indices, rows.indptr, rows.shape))
        return stacked([scipy.sparse.csr_array(part[:3], part[3]) for part in parts])
    if hasattr(rows, "columns"):
        agree(np.array(sorted(map(str, rows.columns))), "columns")
        order = [rows.columns[i] for i in np.argsort(list(map(str, rows.columns)))]
        frame = type(rows)({name: gather_rows(rows[name]) for name in order})
        names = gather(np.array(list(map(str, rows.columns))))[0].tolist()
        return frame[sorted(order, key=lambda name: names.index(str(name)))]
    if hasattr(rows, "iloc"):
        return _gather_series(rows)
    if rows.dtype.hasobject:
        columns = [_gather_levels(*factorize(column)) for column in rows.reshape(len(rows), -1).T]
        return np.column_stack(columns).reshape(-1, *rows.shape[1:])
    return stacked(gather(rows))


def _gather_levels(levels: list[Any], codes: np.ndarray) -> np.ndarray:
    parts = gather((np.array(levels), codes))
    return np.concatenate([np.array([*own.tolist(), None], object)[at] for own, at in parts])


def _gather_series(column: Any) -> Any:
    import pandas as pd

    joined = pd.Series(_gather_levels(*factorize(column)), name=column.name).infer_objects()
    declared = gather(np.array(list(getattr(column.dtype, "categories", []))))
    if not any(map(len, declared)):
        return joined
    levels = [level for own in declared for level in own.tolist()] + list(joined.dropna().unique())
    return joined.astype(pd.CategoricalDtype(list(dict.fromkeys(levels))))


def agree(values: np.ndarray, what: str) -> None:
    """Refuse values that are not the same on every process."""
    first, *others = gather(values)
    for process, own in enumerate(others, 1):
        if not np.array_equal(own, first):
            raise ValueError(f"Processes 0 and {process} must have the same {what}, but differ.")


class Share(NamedTuple):
    """Where this process's rows lie among all the rows, which follow the order of the processes."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, rows: int) -> "Share":
        ends = np.cumsum(gather(rows)).tolist()
        return cls(ends[rank()] - rows, ends[rank()], ends[-1])

    def own(self, index: np.ndarray) -> np.ndarray:
        """Of these positions among all the rows, the ones held here, counted from here."""
        return index[(index >= self.start) & (index < self.stop)] - self.start
