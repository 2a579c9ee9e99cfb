# SPDX-License-Identifier: Apache-2.0
"""The pass over the data: local steps, chunk by chunk, whose statistics add."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.families.base import Family, Scorer
from numpyro_nonparam.ops.arrays import Array, normalize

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
    :param x: an array of shape ``(C, N)``.
    :param weights: how many times each row counts.
    """

    def __init__(self, family: Family, x: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.family, self.x = family, x
        self.weights = np.ones(x.shape[1]) if weights is None else weights
        self._device_blocks: dict[Any, list[Any]] = {}

    def __len__(self) -> int:
        return self.x.shape[1]

    @property
    def on_host(self) -> bool:
        return len(self) <= HOST_ROWS

    def take(self, index: np.ndarray, weights: np.ndarray | float = 1.0) -> "Rows":
        return Rows(self.family, self.x[:, index], self.weights[index] * weights)

    @cached_property
    def score(self) -> Scorer:
        """The family's scorer for all rows at once, in NumPy."""
        return self.family.scorer(np.ascontiguousarray(self.x))

    @cached_property
    def log_base(self) -> float:
        return float(np.sum(self.weights * self.family.log_base(self.x)))

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        """
        One pass.

        :param typical: statistics like those that the pass will return, to judge precision by.
        """
        if self.on_host:
            statistics, _, evidence = local_step(self.score, natural, log_weights, self.weights)
            return Totals(statistics, evidence @ self.weights)
        dtype, error = _precision(natural, typical)
        results = self._map(_sweep_block, natural, log_weights, dtype)
        statistics = np.sum([result[0] for result in results], axis=0)[: len(natural)]
        # Rounding the parameters shifts every row of a component alike, so that error would add up.
        rounding = np.sum(statistics * (natural - natural.astype(dtype)))
        return Totals(statistics, sum(result[1] for result in results) + rounding, error)

    def assign(
        self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray, quantiles: Array
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's label, drawn at the given uniform ``quantiles``, and its evidence."""
        dtype, _ = _precision(natural, typical)
        results = self._map(_assign_block, natural, log_weights, dtype, _blocked(quantiles, dtype))
        labels, evidence = (np.concatenate(part, None) for part in zip(*results, strict=True))
        return np.minimum(labels[: len(self)], len(natural) - 1), evidence[: len(self)]

    def labels(self, natural: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        """Each row's most probable component."""
        return self.by_chunk(
            lambda x: (self.family.scorer(x)(natural)[0] + log_weights[:, None]).argmax(axis=0),
            len(natural),
        )

    def by_chunk(self, function: Callable[[np.ndarray], np.ndarray], components: int) -> np.ndarray:
        """Apply a NumPy function from encoded rows to per-row results, a cacheful at a time."""
        chunk = max(256, 2**17 // (len(self.x) * components))
        parts = (self.x[:, start : start + chunk] for start in range(0, len(self), chunk))
        return np.concatenate([function(np.ascontiguousarray(part)) for part in parts])

    def _map(
        self,
        kernel: Callable[..., Any],
        natural: np.ndarray,
        log_weights: np.ndarray,
        dtype: Any,
        *per_block: list[np.ndarray],
    ) -> list[Any]:
        padding = _bucket(len(natural)) - len(natural)
        natural = np.pad(natural, ((0, padding), (0, 0)))
        log_weights = np.pad(log_weights, (0, padding), constant_values=-np.inf)
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        shared = jax.tree.map(lambda a: np.array(a, dtype), (self.family, natural, log_weights))
        with jax.enable_x64():
            shared = jax.device_put(shared)
            if dtype not in self._device_blocks:
                chunks = -(-len(self) // _CHUNK)
                used = np.minimum(np.arange(chunks, 0, -_CHUNKS_PER_BLOCK), _CHUNKS_PER_BLOCK)
                blocks = zip(
                    _blocked(self.x, dtype), _blocked(self.weights, dtype), used, strict=True
                )
                self._device_blocks[dtype] = jax.device_put(list(blocks))
        first, *rest = zip(self._device_blocks[dtype], *per_block, strict=True)

        def run(arguments: Any) -> Any:
            with jax.enable_x64(), jax.default_matmul_precision("highest"):
                return jax.device_get(kernel(*shared, *arguments[0], *arguments[1:]))

        # XLA runs a chunk this small on one core, so the cores take a block each. The first block
        # goes alone, or every thread would compile the kernel.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return [run(first), *pool.map(run, rest)]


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


@jax.jit
def _assign_block(
    family: Family,
    natural: Array,
    log_weights: Array,
    x: Array,
    weights: Array,
    chunks: Array,
    quantiles: Array,
) -> tuple[Array, Array]:
    running_sum = np.tri(len(natural), dtype=natural.dtype)

    def assign_chunk(chunk: tuple[Array, Array]) -> tuple[Array, Array]:
        _, responsibilities, evidence = local_step(family.scorer(chunk[0]), natural, log_weights, 1)
        return (running_sum @ responsibilities < chunk[1]).sum(0, dtype=jnp.int32), evidence

    return lax.map(assign_chunk, (x, quantiles))
