# SPDX-License-Identifier: Apache-2.0
"""Families and other records as plain trees, and back, without running any code from a file."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.sparse

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.posterior.summary import Summary

_TAG = "__type__"


def encode(value: Any, foreign: dict[str, Any] | None = None) -> Any:
    """
    A tree that :func:`~numpyro_nonparam.ops.files.write_arrays` takes.

    :param foreign: collects, by their text, the objects that a file cannot hold, such as the
        intervals that name a category's levels.
    """
    foreign = {} if foreign is None else foreign
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if _is_record(type(value)):
        fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
        return {_TAG: class_name(type(value)), "fields": encode(fields, foreign)}
    if isinstance(value, dict):
        return {encode(key): encode(item, foreign) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return (list if isinstance(value, list) else tuple)(encode(v, foreign) for v in value)
    if scipy.sparse.issparse(value):
        value = scipy.sparse.csr_array(value)
        return {_TAG: "sparse", "parts": (value.data, value.indices, value.indptr, value.shape)}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return encode(array.tolist(), foreign) if array.dtype.hasobject else array
    foreign[text := getattr(value, "__qualname__", None) or str(value)] = value
    return {_TAG: "foreign", "text": text}


def decode(tree: Any, foreign: Callable[[str], Any] = str) -> Any:
    """:param foreign: gives the object that some text stands for."""
    if isinstance(tree, list | tuple):
        return type(tree)(decode(item, foreign) for item in tree)
    if not isinstance(tree, dict):
        return tree
    match tree.get(_TAG):
        case None:
            return {key: decode(item, foreign) for key, item in tree.items()}
        case "foreign":
            return foreign(tree["text"])
        case "sparse":
            return scipy.sparse.csr_array(tree["parts"][:3], tree["parts"][3])
    cls, fields = named_class(tree[_TAG]), decode(tree["fields"], foreign)
    if hasattr(cls, "_fields"):
        fields = cls._field_defaults | fields  # a file may be older than a field
        return tuple.__new__(cls, (fields[name] for name in cls._fields))
    record: Any = object.__new__(cls)
    vars(record).update(fields)
    return record


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def class_name(cls: type) -> str:
    """Families and summaries go by their own names, so that their files can move."""
    is_open = issubclass(cls, Family | Summary)
    return cls.__name__ if is_open else f"{cls.__module__}.{cls.__name__}"


def named_class(name: str) -> Any:
    """A family, a summary, or a record of this package's, among the classes already defined."""
    module, _, own = name.rpartition(".")
    if module:
        found = [cls for cls in [getattr(sys.modules.get(module), own, None)] if _is_record(cls)]
    else:
        found = [cls for base in (Family, Summary) for cls in _kin(base) if cls.__name__ == own]
    if not found:
        raise ValueError(f"The file holds a {own}. Define or import that class before loading it.")
    return found[-1]


def _kin(cls: type) -> Iterator[type]:
    child: type
    for child in cls.__subclasses__():
        yield child
        yield from _kin(child)


def _is_record(cls: Any) -> bool:
    if not isinstance(cls, type):
        return False
    has_fields = dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")
    return issubclass(cls, Family) or (
        has_fields and cls.__module__.startswith("numpyro_nonparam.")
    )
