# SPDX-License-Identifier: Apache-2.0
"""Running one function in float64 within a float32 program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """
    ``function``, computing in float64 while it takes and returns the caller's types. The arguments
    must have the same shapes in every call.

    ``jax.enable_x64`` alone will not do under ``jit``, which lowers the operations after the scope
    has closed. An exported function is lowered at once.
    """
    exported: list[Any] = []

    def convert(tree: Any, real: Any) -> Any:
        kinds = {"f": real, "i": np.int32}
        return [a.astype(kinds[k]) if (k := _kind(a)) in kinds else a for a in tree]

    def call(*arguments: Any) -> Any:
        if jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            return function(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        if not exported:

            def flat(*leaves: Any) -> Any:
                results = function(*jax.tree.unflatten(structure, convert(leaves, np.float64)))
                results, layout = jax.tree.flatten(results)
                exported[:] = [layout]
                return convert(results, np.float32)

            shapes = [jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype) for a in leaves]
            with jax.enable_x64(), jax.core.eval_context():
                exported.append(jax.export.export(jax.jit(flat))(*shapes))
        layout, program = exported
        return jax.tree.unflatten(
            layout, jax.custom_batching.sequential_vmap(program.call)(*leaves)
        )

    return call


def _kind(array: Any) -> str:
    return getattr(array.dtype, "kind", "key")
