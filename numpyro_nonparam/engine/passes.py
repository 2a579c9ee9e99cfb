# SPDX-License-Identifier: Apache-2.0
"""The pass over the data: local steps, chunk by chunk, whose statistics add."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.threads import spread
from numpyro_nonparam.families.base import Family, Scorer
from numpyro_nonparam.ops.arrays import Array, normalize

T = TypeVar("T")

HOST_ROWS = 10_000
"""Up to this many rows, a whole fit in NumPy takes less time than compiling its passes."""

# A chunk's temporaries fit in a core's cache. A block is what one compiled call covers; its shape
# never changes, so any number of rows shares one compilation.
_CHUNK, _CHUNKS_PER_BLOCK = 512, 32
_BLOCK = _CHUNK * _CHUNKS_PER_BLOCK

# The rounding error in a row's log-likelihood that a float32 pass may make.
_FLOAT32_ERROR = 0.02


class Totals(NamedTuple):
    """What a pass returns."""

    statistics: np.ndarray
    evidence: float
    """The sum over rows of the log normaliser of their responsibilities."""
    error: float = 0.0
    """The rounding error to expect in ``evidence``."""


def local_step(
    score: Scorer, natural: Array, log_weights: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """The statistics ``(K, F)``, the responsibilities ``(K, n)`` and each row's evidence."""
    log_likelihoods, summarize = score(natural)
    responsibilities, evidence = normalize(log_likelihoods + log_weights[:, None])
    return summarize(responsibilities * weights), responsibilities, evidence


class Rows:
    """
    Encoded data, and passes over it. No rows-by-components matrix is held for large data.

    :param family: the family that encoded it.
    :param x: an array, or a sparse one, of shape ``(C, N)``.
    :param weights: how many times each row counts.
    """

    def __init__(self, family: Any, x: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.family, self.x = family, x
        self.weights = np.ones(x.shape[1]) if weights is None else weights
        self._on_device: dict[Any, Any] = {}
        self._compiled: set[Any] = set()

    def __len__(self) -> int:
        return self.x.shape[1]

    @property
    def on_host(self) -> bool:
        return len(self) <= HOST_ROWS

    def take(self, index: np.ndarray | slice, weights: np.ndarray | float = 1.0) -> "Rows":
        return Rows(self.family, self.x[:, index], self.weights[index] * weights)

    @cached_property
    def score(self) -> Scorer:
        """The family's scorer for all rows at once, in NumPy."""
        return self.family.scorer(np.ascontiguousarray(self.x) if self._is_dense else self.x)

    @property
    def _is_dense(self) -> bool:
        return isinstance(self.x, np.ndarray)

    @cached_property
    def is_linear(self) -> bool:
        return self.family.is_linear(self.x)

    @cached_property
    def log_bases(self) -> Array:
        parts = self.by_chunk(lambda rows: rows.family.log_base(rows.x) * np.ones(len(rows)), 1)
        return np.concatenate(parts)

    @cached_property
    def log_base(self) -> float:
        return float(np.sum(self.weights * self.log_bases))

    @cached_property
    def compiles(self) -> bool:
        return not self.on_host and self.family.compiles(self.x)

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        """
        One pass.

        :param typical: statistics like those that the pass will return, to judge precision by.
        """
        if self.compiles:
            return self._compiled_sweep(natural, log_weights, typical)
        return self.numpy_sweep(natural, log_weights)

    def numpy_sweep(self, natural: np.ndarray, log_weights: np.ndarray) -> Totals:
        def totals(chunk: Rows) -> tuple[np.ndarray, float]:
            statistics, _, evidence = local_step(chunk.score, natural, log_weights, chunk.weights)
            return statistics, evidence @ chunk.weights

        return Totals(*_add(self.by_chunk(totals, len(natural))))

    def labels(self, natural: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        """Each row's most probable component."""

        def best(chunk: Rows) -> np.ndarray:
            return (chunk.score(natural)[0] + log_weights[:, None]).argmax(axis=0)

        return np.concatenate(self.by_chunk(best, len(natural)))

    def by_chunk(self, function: Callable[["Rows"], T], components: int) -> list[T]:
        """Apply a NumPy function to the rows, a bounded chunk at a time and on every core."""
        if self.on_host and components * self.x.size < 2**22:
            return [function(self)]
        width = self.x.size // len(self) + 4
        # Local latent variables take many small calls, during which other threads wait for Python.
        budget = 2**20 if self.is_linear else 2**22
        size = int(np.clip(budget // (width * components), 256, budget // 128))
        return spread(
            lambda start: function(self.take(slice(start, start + size))), range(0, len(self), size)
        )

    def _compiled_sweep(
        self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray
    ) -> Totals:
        (dtype, error), size = _precision(natural, typical), len(natural)
        padded = (
            np.zeros((_bucket(size), natural.shape[1]), dtype),
            np.full(_bucket(size), -np.inf, dtype),
        )
        padded[0][:size], padded[1][:size] = natural, log_weights
        if dtype not in self._on_device:
            self._on_device[dtype] = self._upload(dtype)
        family, blocks = self._on_device[dtype]

        def run(block: Any) -> Any:
            with jax.enable_x64(), jax.default_matmul_precision("highest"):
                return [np.asarray(part) for part in _sweep_block(family, *padded, *block)]

        # XLA runs a chunk this small on one core, so the cores take a block each. At a new size one
        # block goes ahead, or every thread would compile the kernel.
        ahead = (dtype, len(padded[1])) not in self._compiled
        self._compiled.add((dtype, len(padded[1])))
        results = [*map(run, blocks[:ahead]), *spread(run, blocks[ahead:])]
        statistics, evidence = _add(results)
        # Rounding the parameters shifts every row of a component alike, so that error would add up.
        rounding = np.vdot(statistics[:size], natural - padded[0][:size])
        return Totals(statistics[:size], evidence + rounding, error)

    def _upload(self, dtype: Any) -> Any:
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        family = jax.tree.map(lambda leaf: np.array(leaf, dtype), self.family)
        used = np.minimum(
            np.arange(-(-len(self) // _CHUNK), 0, -_CHUNKS_PER_BLOCK), _CHUNKS_PER_BLOCK
        )
        blocks = zip(_blocked(self.x, dtype), _blocked(self.weights, dtype), used, strict=True)
        with jax.enable_x64():
            return jax.device_put((family, list(blocks)))


def _add(results: list[Any]) -> list[Any]:
    return [sum(parts) for parts in zip(*results, strict=True)]


def _precision(natural: np.ndarray, statistics: np.ndarray) -> tuple[Any, float]:
    """The float type for a pass, and the rounding error to expect in its evidence."""
    counts = np.maximum(statistics[:, 0], 1.0)
    magnitudes = np.abs(natural * statistics).sum(axis=1) / counts
    coarse = np.finfo(np.float32).eps / 2 * magnitudes.max() > _FLOAT32_ERROR
    dtype = np.float64 if coarse or jax.config.jax_enable_x64 else np.float32  # type: ignore[attr-defined]
    return dtype, float(np.finfo(dtype).eps / 2 * np.sqrt(counts @ magnitudes**2))


def _bucket(size: int) -> int:
    """Round a number of components up to one of few sizes, so that moves seldom recompile."""
    step = 8 if size <= 8 else max(16, 2 ** (size.bit_length() - 2))
    return -(-size // step) * step


def _blocked(array: np.ndarray, dtype: Any) -> list[np.ndarray]:
    """Cut ``(..., N)`` into blocks of shape ``(chunks, ..., chunk)``, padded with zeros."""
    blocks = []
    for start in range(0, array.shape[-1], _BLOCK):
        part = array[..., start : start + _BLOCK]
        block = np.zeros((*array.shape[:-1], _BLOCK), dtype)
        block[..., : part.shape[-1]] = part
        block = block.reshape(*array.shape[:-1], _CHUNKS_PER_BLOCK, _CHUNK)
        blocks.append(np.ascontiguousarray(np.moveaxis(block, -2, 0)))
    return blocks


@jax.jit
def _sweep_block(
    family: Family, natural: Array, log_weights: Array, x: Array, weights: Array, chunks: Array
) -> tuple[Array, Array]:
    def add_chunk(i: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        statistics, _, evidence = local_step(family.scorer(x[i]), natural, log_weights, weights[i])
        return totals[0] + statistics, totals[1] + (evidence * weights[i]).sum(dtype=jnp.float64)

    zeros = jnp.zeros(natural.shape, jnp.float64), jnp.zeros((), jnp.float64)
    return lax.fori_loop(0, chunks, add_chunk, zeros)
