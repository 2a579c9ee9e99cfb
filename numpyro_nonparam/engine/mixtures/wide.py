# SPDX-License-Identifier: Apache-2.0
"""
The pass over rows with many columns and full covariances, on the cores.

The log-likelihoods are one compiled product. But a row then has few likely components, so the
statistics are summed in NumPy, in float64, over each component's own rows.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.mixtures.compiled import CompiledPass, Drawn, Layout, precision
from numpyro_nonparam.engine.mixtures.steps import Totals, add_up, labels_at, uniforms
from numpyro_nonparam.ops.arrays import Array, normalize

# Smaller responsibilities go to the row's other components. The bound is still the exact one.
_NEGLIGIBLE = 1e-4


class WidePass(CompiledPass):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.layout = Layout(64, 128)
        self._last: tuple[Any, list[Any]] = None, []

    def _each(self, function: Any, shared: Any, dtype: Any, size: int) -> Iterator[Any]:
        """``function`` of each piece's start, rows, responsibilities and evidence."""

        def finish(start: int, piece: Any, result: Any) -> Any:
            shares = np.moveaxis(result[0][:, :size], 0, 1).reshape(size, -1)[:, : len(piece)]
            return function(start, piece, shares, result[1].ravel()[: len(piece)])

        return self._on_cores(_responsibilities, shared, dtype, finish)

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        (dtype, error), family = precision(natural, typical), self.rows.family

        def totals(start: int, piece: Any, shares: np.ndarray, evidence: np.ndarray) -> Any:
            if self.rows.in_memory and len(natural) <= 2 * self.rows.width:
                self._last[1].append((start, piece, shares, evidence))
            is_plain = piece.weights.min() == 1 == piece.weights.max()
            weights = shares if is_plain else shares * piece.weights
            if piece.is_linear:
                return family.sums(piece.x, weights), evidence @ piece.weights
            statistics = np.zeros_like(natural)
            for k, own in enumerate(map(np.flatnonzero, weights)):
                if len(own):
                    summarize = family.scorer(piece.x[:, own])(natural[[k]])[1]
                    statistics[k] = summarize(weights[k, own][None])[0]
            return statistics, evidence @ piece.weights

        # Moves often follow a pass, and want its responsibilities again.
        shared, self._last = self._shared(natural, log_weights, dtype), (natural, [])
        statistics, evidence = add_up(self._each(totals, shared, dtype, len(natural)))
        rounding = np.vdot(statistics, natural - shared[1][: len(natural)])
        return Totals(statistics, evidence + rounding, error)

    def draw(
        self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray, seed: Any
    ) -> Iterator[Drawn]:
        def draw(start: int, piece: Any, shares: np.ndarray, evidence: np.ndarray) -> Drawn:
            labels = labels_at(shares, uniforms(seed, start, len(piece)).astype(np.float32))
            return start, labels, evidence, evidence + piece.log_bases

        if self._last[0] is natural and self._last[1]:
            return (draw(*own) for own in sorted(self._last[1], key=lambda own: own[0]))
        dtype = precision(natural, typical)[0]
        return self._each(draw, self._shared(natural, log_weights, dtype), dtype, len(natural))


@jax.jit
def _responsibilities(shared: Any, x: Array, weights: Array, chunks: Array) -> Any:
    family, natural, log_weights = shared

    def add_chunk(i: Array, results: Any) -> Any:
        shares, evidence = normalize(family.scorer(x[i])(natural)[0] + log_weights[:, None])
        shares = jnp.where(shares > _NEGLIGIBLE, shares, 0)
        return results[0].at[i].set(shares / shares.sum(axis=0)), results[1].at[i].set(evidence)

    shares = jnp.zeros((len(x), len(natural), x.shape[-1]), x.dtype)
    return lax.fori_loop(0, chunks, add_chunk, (shares, jnp.zeros_like(weights)))
