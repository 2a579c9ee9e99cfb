# SPDX-License-Identifier: Apache-2.0
"""Telling whether a model's arguments are those that it had before."""

import hashlib
import pickle
from typing import Any

import jax
import numpy as np


def digests(args: Any, kwargs: Any) -> dict[Any, Any]:
    return {key: _digest(value) for key, value in [*enumerate(args), *kwargs.items()]}


def _digest(argument: Any) -> Any:
    """Equal only for arguments that hold the same values, even if one was changed in place."""
    if isinstance(argument, np.ndarray | jax.Array) and argument.dtype.kind in "biuf":
        argument = argument.shape, np.asarray(argument, float).tobytes()
    try:
        return hashlib.sha1(pickle.dumps(argument), usedforsecurity=False).digest()
    except (pickle.PicklingError, AttributeError, TypeError):
        return object()
