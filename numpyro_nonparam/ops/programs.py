# SPDX-License-Identifier: Apache-2.0
"""
Compiling closures once.

:func:`jax.jit` knows a function by its identity, so a closure over a model and its data compiles
afresh for every fit. Here a function is known by what it computes.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, get_opaque_trace_state, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr_consts

from numpyro_nonparam.ops.memory import refuse_large

# Each program takes hundreds of the 65,530 memory mappings that Linux allows a process.
_KEPT = 32
# Optimising takes half of the time to compile, and makes a program four times faster. That pays
# once it has computed about this many numbers.
_WORTH_OPTIMISING = 2e8


def jit(function: Callable[..., Any], calls: float = math.inf) -> Callable[..., Any]:
    """
    Like :func:`jax.jit`, for a function that is called and never differentiated. The arrays that it
    closes over become arguments, and what it does not use is dropped. Functions that are then left
    with the same steps share one program. A scalar that it closes over is part of those steps.

    :param calls: about how often it will be called. If that is little work, it is not optimised.
    """
    traced: dict[Hashable, Any] = {}

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        signature = tree, *map(jax.typeof, leaves)
        if signature not in traced:
            closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
            for result in jax.tree.leaves(shapes):
                refuse_large("A result", result.shape, 4, "Take fewer draws or rows.")
            own, kept, used = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))
            inputs, info = [*own.constvars, *own.invars], own.debug_info.with_unknown_names()
            jaxpr = Jaxpr([], inputs, own.outvars, own.eqns, own.effects, info)  # holds no data
            constants = jax.device_put(list(compress(closed.consts, kept)))
            # Within another transformation, that one's options apply.
            is_light = _is_outermost() and calls * _work(jaxpr) < _WORTH_OPTIMISING
            program = partial(_compiled(_Steps(_describe(jaxpr, {}), jaxpr), is_light), *constants)
            traced[signature] = program, used, jax.tree.structure(shapes)
        program, used, results = traced[signature]
        return jax.tree.unflatten(results, program(*compress(leaves, used)))

    return call


def repeat(draw: Callable[[jax.Array], Any], rng_key: jax.Array, shape: tuple[int, ...]) -> Any:
    """Independent results of a function of a key, along new leading axes."""

    def draws(key: jax.Array) -> Any:
        flat = jax.vmap(draw)(jax.random.split(key, math.prod(shape)))
        return jax.tree.map(lambda value: value.reshape(*shape, *value.shape[1:]), flat)

    return jit(draws, calls=1)(rng_key)


def bucket(rows: int) -> int:
    """
    A number of rows to pad to, so that similar numbers share a program. Round numbers lie well
    inside their buckets, and large buckets are narrow.
    """
    steps = 1 if rows < 20_000 else 4
    return math.ceil(88 * 2 ** (math.ceil(steps * math.log2(max(rows / 88, 1))) / steps))


def _is_outermost() -> bool:
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


@dataclass(frozen=True)
class _Steps:
    description: Hashable
    jaxpr: Jaxpr = field(compare=False)


@lru_cache(_KEPT)
def _compiled(steps: _Steps, is_light: bool) -> Callable[..., Any]:
    options = {"xla_backend_optimization_level": 0} if is_light else None
    return jax.jit(partial(jax.core.eval_jaxpr, steps.jaxpr, ()), compiler_options=options)


def _work(jaxpr: Jaxpr) -> int:
    """Roughly how many numbers a program computes."""
    return sum(
        sum(math.prod(getattr(var.aval, "shape", ())) for var in step.outvars)
        + step.params.get("length", 1) * sum(map(_work, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


def _describe(value: Any, seen: dict[int, Hashable]) -> Hashable:
    """
    A value that is equal only for jaxprs, or parameters of their steps, that compute the same.

    :param seen: the jaxprs described so far, by ``id``, as many steps call the same ones.
    """
    if isinstance(value, ClosedJaxpr | Jaxpr):
        if id(value) not in seen:
            jaxpr: Any = getattr(value, "jaxpr", value)
            constants = _describe(getattr(value, "consts", ()), seen)
            seen[id(value)] = constants, _describe_steps(jaxpr, seen)
        return seen[id(value)]
    if isinstance(value, list | tuple):
        return tuple(_describe(item, seen) for item in value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _describe(jax.random.key_data(value), seen)
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value


def _describe_steps(jaxpr: Jaxpr, seen: dict[int, Hashable]) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _describe(atom.val, seen)
        return numbers.setdefault(atom, len(numbers))

    inputs = [(name(var), var.aval) for var in [*jaxpr.constvars, *jaxpr.invars]]
    steps = []
    for step in jaxpr.eqns:
        # A custom derivative's rules are new closures each time, and have no bearing on values.
        is_custom = step.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        params = [step.params["call_jaxpr"]] if is_custom else sorted(step.params.items())
        steps.append((step.primitive, _describe(params, seen), *map(name, step.invars)))
        steps.append(tuple(map(name, step.outvars)))
    return len(jaxpr.constvars), *inputs, *steps, *map(name, jaxpr.outvars)
