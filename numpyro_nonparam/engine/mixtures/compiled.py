# SPDX-License-Identifier: Apache-2.0
"""Compiled passes: one kernel over blocks of a fixed shape, on the cores or on the devices."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.mixtures.steps import Totals, add_up, draw_labels, local_step, uniforms
from numpyro_nonparam.engine.threads import in_order
from numpyro_nonparam.ops.arrays import Array

# The rounding error in a row's log-likelihood that a float32 pass may make.
_FLOAT32_ERROR = 0.02

Drawn = tuple[int, np.ndarray, np.ndarray, np.ndarray]
"""Where a run of rows starts; its drawn labels; its evidence without and with the log base."""


class Layout(NamedTuple):
    """How rows are cut up. No shape depends on their number, so all sizes share a compilation."""

    chunk: int
    """The rows whose statistics are summed in the working precision."""
    chunks: int
    """The chunks in a piece, which is what one thread reads and encodes."""
    lanes: int | None = None
    """The chunks that a device works on at once, if more than one."""
    pieces: int = 1
    """The pieces that each device gets in a block, which is what one call covers."""

    @classmethod
    def choose(cls, devices: Devices, statistics: int) -> "Layout":
        if devices.is_cpu:
            return cls(512, 32)  # a chunk's temporaries fit in a core's cache
        # An accelerator needs much work in each step: here, up to 2**25 statistics.
        lanes = 1 << int(np.log2(np.clip(2**25 // (2048 * statistics), 1, 128)))
        return cls(2048, lanes, lanes, 4)

    @property
    def piece(self) -> int:
        return self.chunk * self.chunks

    def cut(self, array: np.ndarray, dtype: Any) -> np.ndarray:
        """A piece's ``(..., n)`` as ``(chunks, ..., chunk)``, padded with zeros."""
        padded = np.zeros((*array.shape[:-1], self.piece), dtype)
        padded[..., : array.shape[-1]] = array
        padded = padded.reshape(*array.shape[:-1], self.chunks, self.chunk)
        return np.ascontiguousarray(np.moveaxis(padded, -2, 0))


class CompiledPass:
    """
    Passes over some :class:`Rows`. Their blocks stay on the devices between passes if they fit
    there. On a CPU they are kept only if the rows themselves are in memory.
    """

    def __init__(self, rows: Any, devices: Devices, statistics: int) -> None:
        # The rows hold this object. A cycle would keep the devices' memory after a fit.
        self.rows, self.devices = weakref.proxy(rows), devices
        self.layout = Layout.choose(devices, statistics)
        self._kept: dict[Any, list[Any]] = {}
        self._compiled: set[Any] = set()
        self._compiling = threading.Lock()

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        (dtype, error), size = precision(natural, typical), len(natural)
        shared = self._shared(natural, log_weights, dtype)
        if self.devices.is_host:
            statistics, evidence = add_up(self._on_cores(_sweep_on_core, shared, dtype))
        else:
            kernel = _kernel(_sweep, self.layout.lanes)
            statistics, evidence = self.devices.sum(kernel, shared, self._blocks(dtype))
        # Rounding the parameters shifts every row of a component alike, so that error would add up.
        rounding = np.vdot(statistics[:size], natural - shared[1][:size])
        return Totals(statistics[:size], evidence + rounding, error)

    def draw(
        self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray, seed: Any
    ) -> Iterator[Drawn]:
        """A label for each row, drawn from its responsibilities."""
        if self.devices.is_host:  # one more compilation would cost more than it saves
            yield from self.rows.numpy_draw(natural, log_weights, seed)
            return
        (dtype, _), layout = precision(natural, typical), self.layout
        size = layout.piece * layout.pieces * len(self.devices)
        starts = range(0, len(self.rows), size)

        def quantiles(start: int) -> np.ndarray:
            return uniforms(seed, start, size).astype(np.float32).reshape(-1, layout.chunk)

        pairs = zip(self._blocks(dtype), starts, strict=True)
        blocks = ((*block, self.devices.split(quantiles(start))) for block, start in pairs)
        shared = self._shared(natural, log_weights, dtype)
        results = self.devices.map(_kernel(_draw, layout.lanes), shared, blocks)
        for start, result in zip(starts, results, strict=True):
            used = len(self.rows) - start
            labels, evidence, fit = (part.ravel()[:used] for part in jax.device_get(result))
            yield start, np.minimum(labels, len(natural) - 1), evidence, fit

    def _shared(self, natural: np.ndarray, log_weights: np.ndarray, dtype: Any) -> Any:
        spare = bucket(len(natural)) - len(natural)
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        return (
            jax.tree.map(lambda leaf: np.array(leaf, dtype), self.rows.family),
            np.pad(natural.astype(dtype), ((0, spare), (0, 0))),
            np.pad(log_weights.astype(dtype), (0, spare), constant_values=-np.inf),
        )

    def _keeps(self, dtype: Any) -> bool:
        if self.devices.is_cpu:
            return self.rows.in_memory
        size = len(self.rows) * (self.rows.width + 2) * np.dtype(dtype).itemsize
        return self.devices.can_hold(size)

    def _on_cores(self, kernel: Any, shared: Any, dtype: Any, finish: Any = None) -> Iterator[Any]:
        """
        XLA runs a chunk this small on one core, so the cores take a piece each.

        :param finish: a function of a piece's start, its rows and the kernel's result.
        """
        layout, shape, device = self.layout, (dtype, len(shared[1])), self.devices.members[0]

        def upload(tree: Any) -> Any:
            with jax.enable_x64():
                return jax.device_put(tree, device)

        def prepare(start: int, piece: Any) -> Any:
            arrays = (layout.cut(array, dtype) for array in (piece.x, piece.weights))
            return start, finish and piece, upload((*arrays, -(-len(piece) // layout.chunk)))

        def run(prepared: Any) -> Any:
            start, piece, block = prepared
            with jax.enable_x64(), jax.default_matmul_precision("highest"):
                # At a new size one thread goes ahead, or every one would compile the kernel.
                with self._compiling:
                    if shape not in self._compiled:
                        kernel(shared, *block[:2], upload(0))
                        self._compiled.add(shape)
                result = [np.asarray(part) for part in kernel(shared, *block)]
            return finish(start, piece, result) if finish else result

        shared = upload(shared)
        if not self._keeps(dtype):
            return self.rows.each(lambda *piece: run(prepare(*piece)), layout.piece)
        if dtype not in self._kept:
            self._kept[dtype] = list(self.rows.each(prepare, layout.piece))
        return in_order(run, self._kept[dtype])

    def _blocks(self, dtype: Any) -> Iterable[Any]:
        if dtype not in self._kept and self._keeps(dtype):
            self._kept[dtype] = list(self._read(dtype))
        return self._kept.get(dtype) or self._read(dtype)

    def _read(self, dtype: Any) -> Iterator[Any]:
        def prepare(_: int, piece: Any) -> list[np.ndarray]:
            return [self.layout.cut(a, dtype) for a in (piece.x, piece.weights, piece.log_bases)]

        pieces = self.rows.each(prepare, self.layout.piece)
        size = self.layout.pieces * len(self.devices)
        while group := list(islice(pieces, size)):
            group += [list(map(np.zeros_like, group[0]))] * (size - len(group))
            yield self.devices.split([np.concatenate(own) for own in zip(*group, strict=True)])


def precision(natural: np.ndarray, statistics: np.ndarray) -> tuple[Any, float]:
    """The float type for a pass, and the rounding error to expect in its evidence."""
    counts = np.maximum(statistics[:, 0], 1.0)
    magnitudes = np.abs(natural * statistics).sum(axis=1) / counts
    coarse = np.finfo(np.float32).eps / 2 * magnitudes.max() > _FLOAT32_ERROR
    dtype = np.float64 if coarse or jax.config.jax_enable_x64 else np.float32  # type: ignore[attr-defined]
    return dtype, float(np.finfo(dtype).eps / 2 * np.sqrt(counts @ magnitudes**2))


def bucket(size: int) -> int:
    """Round a number of components up to one of few sizes, so that moves seldom recompile."""
    step = 8 if size <= 8 else max(16, 2 ** (size.bit_length() - 2))
    return -(-size // step) * step


@cache
def _kernel(function: Callable[..., Any], lanes: int | None) -> Callable[[Any, Any], Any]:
    return partial(function, lanes=lanes)


def _chunk_totals(shared: Any, x: Array, weights: Array) -> tuple[Array, Array]:
    family, natural, log_weights = shared
    statistics, _, evidence = local_step(family.scorer(x), natural, log_weights, weights)
    return statistics.astype(jnp.float64), (evidence * weights).sum(dtype=jnp.float64)


def _accumulate(totals_at: Callable[[Array], Any], steps: Array, natural: Array) -> Any:
    zeros = jnp.zeros(natural.shape, jnp.float64), jnp.zeros((), jnp.float64)
    return lax.fori_loop(0, steps, lambda i, sums: jax.tree.map(jnp.add, sums, totals_at(i)), zeros)


@jax.jit
def _sweep_on_core(shared: Any, x: Array, weights: Array, chunks: Array) -> Any:
    return _accumulate(lambda i: _chunk_totals(shared, x[i], weights[i]), chunks, shared[1])


def _sweep(shared: Any, block: Any, lanes: int | None) -> Any:
    """The number of steps is static, or an accelerator would ask the host after each."""
    x, weights, _ = block
    if lanes is None:
        return _sweep_on_core.__wrapped__(shared, x, weights, len(x))  # type: ignore[attr-defined]
    x, weights = (array.reshape(-1, lanes, *array.shape[1:]) for array in (x, weights))

    def totals_at(i: Array) -> Any:
        parts = jax.vmap(partial(_chunk_totals, shared))(x[i], weights[i])
        return jax.tree.map(lambda part: part.sum(axis=0), parts)

    return _accumulate(totals_at, len(x), shared[1])


def _draw(shared: Any, block: Any, lanes: int | None) -> Any:
    family, natural, log_weights = shared

    def draw(chunk: Any) -> tuple[Array, Array, Array]:
        x, _, log_bases, quantiles = chunk
        labels, evidence = draw_labels(family.scorer(x), natural, log_weights, quantiles)
        return labels, evidence, evidence + log_bases

    return lax.map(draw, block, batch_size=lanes)
