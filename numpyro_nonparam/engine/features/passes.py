# SPDX-License-Identifier: Apache-2.0
"""Passes of the linear feature model over rows that are streamed, or on devices or processes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, reduce
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.features.rows import Loadings, Statistics, Table, energies, energy_of
from numpyro_nonparam.engine.threads import in_order
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import Batches, rows_in_piece
from numpyro_nonparam.ops.samples import take_shared

T = TypeVar("T")

WORST_ROWS = 1000
"""So many of the worst-explained rows are kept from each pass, to seek rare features in."""

# The rows that a device works on at once, and the number of such steps in one call.
_CPU_STEP, _ACCELERATOR_STEP, _STEPS = 512, 2**13, 16


class Parameters(NamedTuple):
    """All that a row's features depend on."""

    loadings: Loadings
    precision: np.ndarray
    log_odds: np.ndarray

    def probs(self, table: Table) -> np.ndarray:
        return np.hstack([energy.search() for _, energy in energies(table, *self)])

    def misfit(self, table: Table, probs: Array) -> Array:
        mean = self.loadings.mean
        squares = (table.values - mean[:, 0] - probs.T @ mean[:, 1:].T) ** 2 * self.precision
        return (squares if table.observed is None else squares * table.observed).sum(axis=1)


class Swept(NamedTuple):
    statistics: Statistics
    worst: np.ndarray
    """The positions of the worst-explained rows."""
    misfit: np.ndarray

    def plus(self, other: "Swept") -> "Swept":
        worst, misfit = (np.append(a, b) for a, b in zip(self[1:], other[1:], strict=True))
        kept = np.argsort(-misfit)[:WORST_ROWS]
        return Swept(self.statistics.plus(other.statistics), worst[kept], misfit[kept])


class FeatureRows:
    """
    This process's rows. Nothing is kept for a row between passes: each finds its features afresh.

    :param values: with NaN in missing cells.
    :param centre: is taken from each row.
    """

    def __init__(self, values: Batches, centre: Array, devices: Devices | None = None) -> None:
        self.values, self.centre, self.devices = values, centre, devices or Devices.local()
        self._kept: list[Any] = []

    @cached_property
    def share(self) -> distributed.Share:
        return distributed.Share.of(len(self.values))

    def _table(self, values: np.ndarray) -> Table:
        return Table.of(values - self.centre)

    def take(self, index: np.ndarray) -> Table:
        """The rows at these increasing positions among those of all the processes."""
        return self._table(take_shared(self.values, self.share, index))

    def each(self, function: Callable[[int, Table], T], size: int = 0) -> Iterator[T]:
        """``function`` of the start and the rows of each piece, in order."""
        size = size or min(rows_in_piece(self.values), 2**13)
        pieces = enumerate(self.values.pieces(size))
        return in_order(lambda piece: function(piece[0] * size, self._table(piece[1]())), pieces)

    def sweep(self, parameters: Parameters) -> Swept:
        """One pass over the rows of all the processes."""

        def on_core(start: int, table: Table) -> Swept:
            probs = parameters.probs(table)
            positions = start + np.arange(len(table.values))
            return Swept(Statistics.of(table, probs), positions, parameters.misfit(table, probs))

        is_compiled = len(parameters.log_odds) and not self.devices.is_host
        own = reduce(
            Swept.plus, self._on_devices(parameters) if is_compiled else self.each(on_core)
        )
        parts = distributed.gather(own._replace(worst=own.worst + self.share.start))
        swept = reduce(Swept.plus, parts)
        return swept._replace(worst=np.sort(swept.worst[np.argsort(-swept.misfit)[:WORST_ROWS]]))

    @property
    def _step(self) -> int:
        return _CPU_STEP if self.devices.is_cpu else _ACCELERATOR_STEP

    def _on_devices(self, parameters: Parameters) -> Iterator[Swept]:
        results, start = self.devices.map(_sweep, parameters, self._blocks()), 0
        while group := jax.device_get(list(islice(results, 256))):
            for block in group:
                for device in range(len(self.devices)):
                    statistics, worst, misfit = jax.tree.map(lambda a: a[device], block)  # noqa: B023
                    yield Swept(statistics, start + worst[misfit >= 0], misfit[misfit >= 0])
                    start += _STEPS * self._step

    def _blocks(self) -> Iterable[Any]:
        size = 9 * int(np.prod(self.values.shape))
        keeps = self.values.in_memory if self.devices.is_cpu else self.devices.can_hold(size)
        if not self._kept and keeps:
            self._kept = list(self._read())
        return self._kept or self._read()

    def _read(self) -> Iterator[Any]:
        size = len(self.devices) * _STEPS * self._step

        def cut(array: np.ndarray) -> np.ndarray:
            padded = np.zeros((size, *array.shape[1:]), array.dtype)
            padded[: len(array)] = array
            return padded.reshape(-1, self._step, *array.shape[1:])

        for read in self.values.pieces(size):
            table = self._table(read())
            yield self.devices.split(jax.tree.map(cut, (table, np.ones(len(table.values), bool))))


def _sweep(parameters: Parameters, block: Any) -> tuple[Statistics, Array, Array]:
    def step(chunk: tuple[Table, Array]) -> tuple[Statistics, Array]:
        table, used = chunk
        probs = energy_of(table, *parameters).search() * used
        return Statistics.of(table, probs, used), jnp.where(
            used, parameters.misfit(table, probs), -1
        )

    statistics, misfit = lax.map(step, block)
    misfit, worst = lax.top_k(misfit.ravel().astype(jnp.float32), WORST_ROWS)
    return jax.tree.map(lambda part: part.sum(axis=0), statistics), worst.astype(jnp.int64), misfit
