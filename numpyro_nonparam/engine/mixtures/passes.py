# SPDX-License-Identifier: Apache-2.0
"""The pass over the data: local steps, chunk by chunk, whose statistics add."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.sparse import issparse

from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.mixtures.compiled import CompiledPass, Drawn
from numpyro_nonparam.engine.mixtures.steps import (
    Totals,
    add_up,
    draw_labels,
    is_wide,
    local_step,
    uniforms,
)
from numpyro_nonparam.engine.mixtures.wide import WidePass
from numpyro_nonparam.engine.threads import in_order
from numpyro_nonparam.families.base import Hyper, Scorer
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import joined_rows

T = TypeVar("T")

HOST_ROWS = 10_000
"""Up to this many rows, a whole fit in NumPy takes less time than compiling its passes."""

_VAST = 1e13


class Survey(NamedTuple):
    """Some rows, by increasing position, and how a mixture fares on them."""

    positions: np.ndarray
    labels: np.ndarray
    """Drawn, so that each component's rows are a fair sample of it."""
    evidence: np.ndarray
    fit: np.ndarray
    """The evidence with the log base measure."""
    keys: np.ndarray
    """Uniform numbers, by which rows are sampled."""

    @classmethod
    def select(cls, parts: list["Survey"], rates: np.ndarray, worst: int) -> "Survey":
        """The rows whose keys are within their component's rate, and the worst-explained."""
        joined = cls(*map(np.concatenate, zip(*parts, strict=True)))
        kept = joined.keys <= rates[joined.labels]
        kept[np.argpartition(joined.fit, min(worst, len(kept)) - 1)[:worst]] = True
        return cls(*(array[kept] for array in joined))


class Rows:
    """
    Encoded data, and passes over it. No rows-by-components matrix is held for large data.

    :param family: the family that encoded it.
    :param x: an array, or a sparse one, of shape ``(C, N)``.
    :param weights: how many times each row counts.
    """

    devices: Devices | None = None
    """Where compiled passes run. By default, on all the local devices."""
    in_memory = True
    _compiled: CompiledPass | None = None

    def __init__(self, family: Any, x: np.ndarray, weights: np.ndarray | None = None) -> None:
        self.family, self.x = family, x
        self.weights = np.ones(x.shape[1]) if weights is None else weights

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def on_host(self) -> bool:
        return len(self) <= HOST_ROWS

    @property
    def width(self) -> int:
        """The number of values that a row holds."""
        return self.x.size // len(self)

    def take(self, index: np.ndarray | slice, weights: np.ndarray | float = 1.0) -> "Rows":
        taken = Rows(self.family, self.x[:, index], self.weights[index] * weights)
        taken.devices = self.devices
        return taken

    def filled(self, statistics: np.ndarray, hyper: Hyper, labels: np.ndarray) -> "Rows":
        """These rows, with each one's missing cells drawn from its own component."""
        family, x, rng = self.family, self.x.copy(), np.random.default_rng(0)
        for k in np.unique(labels):
            posterior = family.update(family.prior(hyper), statistics[[k]])
            x[:, labels == k] = family.filled(posterior, x[:, labels == k], rng)
        return Rows(family, x, self.weights)

    @cached_property
    def score(self) -> Scorer:
        """The family's scorer for all rows at once, in NumPy."""
        is_dense = isinstance(self.x, np.ndarray)
        return self.family.scorer(np.ascontiguousarray(self.x) if is_dense else self.x)

    @cached_property
    def is_linear(self) -> bool:
        return self.family.is_linear(self.x)

    @cached_property
    def compiles(self) -> bool:
        return not self.on_host and self.family.compiles(self.x)

    @cached_property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def log_bases(self) -> Array:
        parts = self.by_chunk(lambda rows: rows.family.log_base(rows.x) * np.ones(len(rows)), 1)
        return np.concatenate(parts)

    @cached_property
    def log_base(self) -> float:
        return float(np.sum(self.weights * self.log_bases))

    @cached_property
    def sums(self) -> np.ndarray:
        """Of each encoded column, and of a wave across them all. They tell data sets apart."""
        x = self.x if self.family.compiles(self.x) or issparse(self.x) else np.nan_to_num(self.x)
        wave = np.cos(np.cos(np.arange(x.shape[0])) @ x + 1)
        return np.append(x @ self.weights, wave @ self.weights)

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        """
        One pass.

        :param typical: statistics like those that the pass will return, to judge precision by.
        """
        if self.compiles:
            return self._pass(natural).sweep(natural, log_weights, typical)
        return self.numpy_sweep(natural, log_weights)

    def _pass(self, natural: np.ndarray) -> CompiledPass:
        if self._compiled is None:
            devices, statistics = self.devices or Devices.local(), natural.shape[1]
            kind = WidePass if devices.is_host and is_wide(statistics, self.width) else CompiledPass
            self._compiled = kind(self, devices, statistics)
        return self._compiled

    def numpy_sweep(self, natural: np.ndarray, log_weights: np.ndarray) -> Totals:
        def totals(_: int, chunk: Rows) -> tuple[np.ndarray, float]:
            statistics, _, evidence = local_step(chunk.score, natural, log_weights, chunk.weights)
            return statistics, evidence @ chunk.weights

        return Totals(*add_up(self.each(totals, self._chunk_size(len(natural)))))

    def labels(self, natural: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
        """Each row's most probable component."""

        def best(chunk: Rows) -> np.ndarray:
            return (chunk.score(natural)[0] + log_weights[:, None]).argmax(axis=0)

        return self.per_row(best, len(natural))

    def farthest(self) -> tuple[int, float]:
        """The row with the largest coordinate, and the size of that."""
        sizes = self.per_row(lambda rows: np.abs(rows.family.coordinates(rows.x)).max(axis=0), 1)
        return int(sizes.argmax()), float(sizes.max())

    def numpy_draw(
        self, natural: np.ndarray, log_weights: np.ndarray, seed: Any
    ) -> Iterator[Drawn]:
        def draw(start: int, chunk: Rows) -> Drawn:
            quantiles = uniforms(seed, start, len(chunk)).astype(np.float32)
            labels, evidence = draw_labels(chunk.score, natural, log_weights, quantiles)
            return start, labels, evidence, evidence + chunk.log_bases

        return self.each(draw, self._chunk_size(len(natural)))

    def survey(
        self, state: Any, rates: np.ndarray, worst: int, seed: int, first: int = 0
    ) -> Survey:
        """
        A sample of each component's rows at its own rate, and the ``worst``-explained rows.

        :param first: the position of row 0 among the rows of all the processes.
        """
        parts, bar = [], np.inf  # no row that fits better than the bar can be among the worst
        natural, log_weights = state.natural, state.log_weights
        if self.compiles:
            drawn = self._pass(natural).draw(natural, log_weights, state.statistics, (seed, first))
        else:
            drawn = self.numpy_draw(natural, log_weights, (seed, first))
        for start, labels, evidence, fit in drawn:
            positions = first + start + np.arange(len(fit))
            keys = uniforms((seed + 1, first), start, len(fit))
            part = Survey(positions, labels, evidence, fit, keys)
            kept = np.flatnonzero((keys <= rates[labels]) | (fit <= bar))
            parts.append(Survey(*(array[kept] for array in part)))
            if len(parts) == (256 if bar < np.inf else 4):
                parts = [Survey.select(parts, rates, worst)]
                bar = np.sort(parts[0].fit)[:worst][-1] if len(parts[0].fit) >= worst else bar
        return Survey.select(parts, rates, worst)

    def by_chunk(self, function: Callable[["Rows"], T], components: int) -> list[T]:
        """Apply a NumPy function to the rows, a bounded chunk at a time and on every core."""
        return list(self.each(lambda _, chunk: function(chunk), self._chunk_size(components)))

    def per_row(self, function: Callable[["Rows"], np.ndarray], components: int) -> np.ndarray:
        """The results of :meth:`by_chunk` end to end, which are never held twice."""
        parts = self.each(lambda _, chunk: function(chunk), self._chunk_size(components))
        return joined_rows(parts, len(self))

    def each(self, function: Callable[[int, "Rows"], T], size: int) -> Iterator[T]:
        """``function`` of the start and the rows of each run of ``size``, in order."""
        pieces = zip(range(0, len(self), size), self._pieces(size), strict=True)
        return in_order(lambda piece: function(piece[0], piece[1]()), pieces, len(self) > size)

    def _pieces(self, size: int) -> Iterator[Callable[[], "Rows"]]:
        if len(self) <= size:
            return iter([lambda: self])
        return (partial(self.take, slice(i, i + size)) for i in range(0, len(self), size))

    def _chunk_size(self, components: int) -> int:
        if self.on_host and components * self.width * len(self) < 2**22:
            return len(self)
        # Local latent variables take many small calls, during which other threads wait for Python.
        budget = 2**20 if self.is_linear else 2**22
        return int(np.clip(budget // ((self.width + 4) * components), 256, budget // 128))


@contextmanager
def blaming_outliers(rows: Rows, sums: np.ndarray, name: str) -> Iterator[None]:
    """
    Name a row that the prior was not scaled by, if it is too far out for the arithmetic.

    :param sums: of the rows that count. They spare ordinary rows a reading.
    """

    def refuse_beyond(limit: float) -> None:
        row, size = rows.farthest()
        if size > limit:
            raise ValueError(
                f"Row {row} lies {size:.0e} times the prior's scale from its centre, which is too "
                f"far for {name!r} to be fitted. If it marks a missing value, use NaN."
            )

    if np.abs(sums).max() > _VAST:
        refuse_beyond(_VAST)
    try:
        yield
    except np.linalg.LinAlgError:
        refuse_beyond(1e5)  # from there, a covariance's short axes can round away
        raise
