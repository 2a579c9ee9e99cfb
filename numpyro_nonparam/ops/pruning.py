# SPDX-License-Identifier: Apache-2.0
"""Tracing a function without the steps that its results do not need."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr_consts


def pruned(function: Callable[..., Any]) -> Callable[..., Any]:
    """
    JAX prunes nothing within a ``while_loop``. A model that is run there for one density would
    bring all its rows into the program, which other data could then not share.
    """

    def call(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        jaxpr, kept, used = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))
        constants, leaves = compress(closed.consts, kept), compress(jax.tree.leaves(args), used)
        results = jax.core.eval_jaxpr(jaxpr, list(constants), *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call
