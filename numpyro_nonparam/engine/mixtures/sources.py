# SPDX-License-Identifier: Apache-2.0
"""Rows that are not all in this process's memory: on a disk, or with other processes."""

import zlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from numpyro_nonparam.engine.mixtures.passes import Rows, Survey
from numpyro_nonparam.engine.mixtures.steps import Totals, add_up
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.batches import Batches


class StreamedRows(Rows):
    """
    Rows that each pass reads, checks and encodes afresh.

    :param tables: the arguments of the family's ``encode``: the values, and any covariates.
    """

    on_host = False

    def __init__(self, family: Any, tables: list[Batches], weights: np.ndarray) -> None:
        self.family, self.tables, self.weights = family, tables, weights
        self.in_memory = all(table.in_memory for table in tables)
        heads = [table.head[:1] for table in tables]
        self._head = self._encoded(heads, np.ones(1))

    def _encoded(self, tables: list[Any], weights: np.ndarray) -> Rows:
        rows = Rows(self.family, self.family.encode(*tables), weights)
        rows.devices = self.devices
        return rows

    @property
    def width(self) -> int:
        return self._head.width

    def take(self, index: Any, weights: np.ndarray | float = 1.0) -> Rows:
        tables = [table[index] for table in self.tables]
        return self._encoded(tables, self.weights[index] * weights)

    def _pieces(self, size: int) -> Iterator[Callable[[], Rows]]:
        def read(start: int, readers: Any) -> Rows:
            weights = np.array(self.weights[start : start + size])
            return self._encoded([reader() for reader in readers], weights)

        pieces = zip(*(table.pieces(size) for table in self.tables), strict=True)
        return (partial(read, i * size, readers) for i, readers in enumerate(pieces))

    def _chunk_size(self, components: int) -> int:
        return int(np.clip(2**21 // ((self.width + 4) * components), 256, 2**13))

    @cached_property
    def _scan(self) -> list[Any]:
        """All that is known in advance of the rows, from one reading."""

        def scan(_: int, rows: Rows) -> Any:
            faults = not rows.is_linear, not self.family.compiles(rows.x)
            return rows.total_weight, rows.log_base, rows.sums, *map(int, faults)

        return add_up(self.each(scan, self._chunk_size(1)))

    total_weight = property(lambda self: self._scan[0])  # type: ignore[assignment]
    log_base = property(lambda self: self._scan[1])  # type: ignore[assignment]
    sums = property(lambda self: self._scan[2])  # type: ignore[assignment]
    is_linear = property(lambda self: not self._scan[3])  # type: ignore[assignment]
    compiles = property(lambda self: not self._scan[4])  # type: ignore[assignment]


class PooledRows(Rows):
    """
    The rows of all the processes, for the search. Each process passes over its own, and they
    exchange sums and samples. Every method must be called by all of them together.
    """

    def __init__(self, own: Rows) -> None:
        self.own, self.family, self.devices = own, own.family, own.devices
        self.share = distributed.Share.of(len(own))
        own_facts = own.total_weight, own.log_base, own.sums, int(not own.is_linear)
        self.total_weight, self.log_base, self.sums, nonlinear = distributed.total(own_facts)
        self.is_linear = not nonlinear
        self.compiles = all(distributed.gather(own.compiles or (own.on_host and own.is_linear)))
        refuse_copies(len(own), own.sums, own.take(np.arange(min(len(own), 256))).x.T)

        self._width = int(max(distributed.gather(own.width)))

    def __len__(self) -> int:
        return self.share.total

    @property
    def width(self) -> int:
        return self._width

    def take(self, index: Any, weights: np.ndarray | float = 1.0) -> Rows:
        order = np.argsort(index)
        own = self.share.own(index[order])
        rows = self.own.take(own if len(own) else np.zeros(1, int)).take(slice(len(own)))
        x, own_weights = map(distributed.gather_rows, (rows.x.T, rows.weights))
        rows = Rows(self.family, x.T, own_weights)
        rows.devices = self.devices
        return rows.take(np.argsort(order), weights)

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        parts = distributed.gather(self.own.sweep(natural, log_weights, typical))
        return Totals(*add_up(parts))._replace(error=max(part.error for part in parts))

    def survey(
        self, state: Any, rates: np.ndarray, worst: int, seed: int, first: int = 0
    ) -> Survey:
        own = self.own.survey(state, rates, worst, seed, self.share.start)
        return Survey.select(distributed.gather(own), rates, worst)


def refuse_copies(rows: int, sums: np.ndarray, head: Any) -> None:
    """Refuse shares that are all one data set, which would count once for each process."""
    mark = zlib.crc32((head if isinstance(head, np.ndarray) else head.data).tobytes())
    marks = distributed.gather(np.append(sums, [rows, mark]))
    if len(marks) > 1 and rows >= 50 and all(np.array_equal(marks[0], other) for other in marks):
        raise ValueError(
            "Every process passed the same rows, which would then count several times. Give each "
            "its own share, such as `y[jax.process_index() :: jax.process_count()]`."
        )
