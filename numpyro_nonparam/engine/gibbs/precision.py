# SPDX-License-Identifier: Apache-2.0
"""Running one function in float64 within a float32 program."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from numpyro_nonparam.ops.arrays import Array

# Lowered forms of one function, for arguments of different shapes.
_KEPT = 32


class _Bits(NamedTuple):
    """A float64 array, with a last axis of two 32-bit words."""

    words: Array


def exactly(tree: Any) -> Any:
    """NumPy arrays in a form whose floats reach a function of :func:`in_float64` unrounded."""

    def pack(leaf: Any) -> Any:
        if (leaf := np.asarray(leaf)).dtype.kind != "f":
            return leaf.astype(np.int32 if leaf.dtype.kind == "i" else leaf.dtype)
        return _Bits(np.array(leaf[..., None], np.float64, order="C").view(np.uint32))

    return jax.tree.map(pack, tree)


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """
    ``function``, computing in float64 while it takes and returns the caller's types. It is traced
    once for each structure and shape of its arguments. What it closes over is compiled in, so data
    should be passed, by :func:`exactly`.

    ``jax.enable_x64`` alone will not do under ``jit``, which lowers the operations after the scope
    has closed. An exported function is lowered at once.
    """

    @lru_cache(_KEPT)
    def lowered(structure: Any, *shapes: Any) -> Any:
        layouts = []

        def flat(*leaves: Any) -> Any:
            arguments = jax.tree.unflatten(structure, _convert(leaves, np.float64))
            results, layout = jax.tree.flatten(function(*_unpack(arguments)))
            layouts.append(layout)
            return _convert(results, np.float32)

        with jax.enable_x64(), jax.core.eval_context():
            exported = jax.export.export(jax.jit(flat))(*shapes)
        return layouts[0], jax.jit(jax.custom_batching.sequential_vmap(exported.call))

    def call(*arguments: Any) -> Any:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return function(*_unpack(jax.tree.map(jax.numpy.asarray, arguments)))
        leaves, structure = jax.tree.flatten(arguments)
        shapes = (jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype) for a in leaves)
        layout, program = lowered(structure, *shapes)
        return jax.tree.unflatten(layout, program(*leaves))

    return call


def _convert(leaves: Any, real: Any) -> list[Array]:
    kinds = {"f": real, "i": np.int32}
    return [a.astype(kinds.get(getattr(a.dtype, "kind", ""), a.dtype)) for a in leaves]


def _unpack(tree: Any) -> Any:
    def unpack(node: Any) -> Any:
        return lax.bitcast_convert_type(node.words, np.float64) if type(node) is _Bits else node

    return jax.tree.map(unpack, tree, is_leaf=lambda node: type(node) is _Bits)
