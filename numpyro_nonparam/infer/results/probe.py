# SPDX-License-Identifier: Apache-2.0
"""
Made-up arguments and latent values, on which two models can be compared without any real rows.

The numbers are unequal and not round, since at 0, 1 or a half many different models agree.
"""

import importlib.util
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.infer.tracing import Site, placeholder, support_of
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import column_names

_ROWS, _INSPECTED = 8, 50


def outline(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The form of each array among the arguments. A setting, such as a count, stays as it is."""
    rows = max([shape_of(a)[0] for a in [*args, *kwargs.values()] if shape_of(a)], default=0)
    return tuple(_form(a, rows) for a in args), {k: _form(a, rows) for k, a in kwargs.items()}


def made_up(outlined: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments of the forms that :func:`outline` gave."""
    return tuple(map(_fill, outlined[0])), {key: _fill(a) for key, a in outlined[1].items()}


def latent_value(site: Site) -> Any:
    support = support_of(site)
    if site["type"] == "param" or constraints.is_dependent(support) or support.is_discrete:
        return placeholder(site)
    transform = biject_to(support)
    shape = transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"]))
    return transform(jnp.asarray(_uneven(shape)))


def shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _uneven(shape: tuple[int, ...]) -> np.ndarray:
    """Numbers between 0.2 and 0.8."""
    return 0.2 + 0.6 * (np.arange(1, math.prod(shape) + 1) * 0.6180339887 % 1).reshape(shape)


def _form(value: Any, rows: int) -> Any:
    if not (shape := shape_of(value)):
        return value if isinstance(value, bool | int | float | str) else None
    if isinstance(value, list | tuple) and value and hasattr(value[0], "shape") and len(shape) > 1:
        return [_form(value[0], shape[1])] * min(shape[0], 2)
    head = value.head if isinstance(value, Batches) else value
    is_pandas, names = hasattr(head, "iloc"), column_names(head)
    if is_pandas:
        table = head.iloc[:_INSPECTED] if names else head.iloc[:_INSPECTED].to_frame()
        is_real = np.array([_is_real(own.dropna()) for _, own in table.items()]).reshape(shape[1:])
    else:
        is_real = _is_real(head[:_INSPECTED] if not hasattr(head, "nnz") else 0)
    return {
        "shape": (min(rows, _ROWS) if shape[0] == rows else shape[0], *shape[1:]),
        "is_real": is_real,
        "is_pandas": is_pandas,
        "columns": names and [name if type(name) is int else str(name) for name in names],
    }


def _is_real(values: Any) -> Any:
    """For each column, whether it holds fractions. The others get ones, which suit any count."""
    values = np.asarray(values)
    return values.dtype.kind == "f" and (np.abs(values - values.round()) > 0).any(axis=0)


def _fill(form: Any) -> Any:
    if not isinstance(form, dict):
        return list(map(_fill, form)) if isinstance(form, list) else form
    shape, is_real = form["shape"], form["is_real"]
    values = np.where(is_real, _uneven(shape), 1) if np.any(is_real) else np.ones(shape, int)
    if not (form["is_pandas"] and importlib.util.find_spec("pandas")):
        return values
    import pandas as pd

    return pd.DataFrame(values, columns=form["columns"]) if form["columns"] else pd.Series(values)
