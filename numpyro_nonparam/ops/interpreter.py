# SPDX-License-Identifier: Apache-2.0
"""Evaluating a traced function in NumPy, where a few calls would not repay compiling it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jax.extend.core import ClosedJaxpr, Literal

# The primitives that only call a jaxpr, with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **_: function(*arrays)


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(
        np.expand_dims(x.transpose(np.argsort(broadcast_dimensions)), new), shape
    )


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _contract(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    shared = dict(zip((*summed_b, *batch_b), (*summed_a, *batch_a), strict=True))
    axes_a, axes_b = list(range(a.ndim)), [shared.get(i, a.ndim + i) for i in range(b.ndim)]
    free = [axis for axis in axes_a + axes_b if axis not in shared.values()]
    return np.einsum(a, axes_a, b, axes_b, [*batch_a, *free], optimize=True)


_RULES: dict[str, Callable[..., Any]] = {
    name: _plain(getattr(module, name))
    for module, names in [
        (operator, "add sub mul neg abs pow eq ne lt le gt ge"),
        (np, "exp expm1 log log1p sqrt square sign"),
    ]
    for name in names.split()
} | {
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "div": _plain(np.divide),  # the cast to an integer result rounds towards zero, as JAX does
    "lgamma": _plain(scipy.special.gammaln),
    "logistic": _plain(scipy.special.expit),
    "convert_element_type": _plain(np.asarray),
    "broadcast_in_dim": _broadcast,
    "dot_general": _contract,
    "integer_pow": lambda x, y, **_: x**y,
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "select_n": lambda which, *cases, **_: (
        np.where(which, *cases[::-1]) if len(cases) == 2 else np.choose(which, cases)
    ),
    "slice": _slice,
    "squeeze": lambda x, dimensions, **_: x.squeeze(dimensions),
    "transpose": lambda x, permutation, **_: x.transpose(permutation),
}


def interpreted(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """
    ``function``, traced once, for arguments with the shapes of ``examples``. It computes only what
    its result needs, in JAX's types. JAX runs any operation that has no NumPy rule here.

    >>> interpreted(lambda x: jax.numpy.exp(x).sum(), np.ones(3))(np.zeros(3))
    array(3., dtype=float32)
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    tree = jax.tree.structure(shapes)

    def call(*args: Any) -> Any:
        with np.errstate(all="ignore"):
            return jax.tree.unflatten(tree, _run(traced, jax.tree.leaves(args)))

    return call


def _run(traced: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(var: Any) -> Any:
        value = var.val if isinstance(var, Literal) else values[var]
        return np.asarray(value, var.aval.dtype) if isinstance(var.aval.dtype, np.dtype) else value

    needed, steps = set(map(id, jaxpr.outvars)), []
    for step in reversed(jaxpr.eqns):
        if not needed.isdisjoint(map(id, step.outvars)):
            needed.update(map(id, step.invars))
            steps.append(step)
    for step in reversed(steps):
        primitive, inputs = step.primitive, list(map(read, step.invars))
        is_numeric = all(isinstance(array, np.ndarray) for array in inputs)  # keys are not
        if primitive.name in _CALLS:
            results = _run(step.params[_CALLS[primitive.name]], inputs)
        elif primitive.name in _RULES and is_numeric:
            results = [_RULES[primitive.name](*inputs, **step.params)]
        else:
            results = primitive.bind(*inputs, **step.params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
