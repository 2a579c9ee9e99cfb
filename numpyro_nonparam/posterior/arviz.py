# SPDX-License-Identifier: Apache-2.0
"""Handing draws to ArviZ, 0.23 or 1.x."""

from typing import Any

from numpyro_nonparam.ops.extras import require
from numpyro_nonparam.posterior.source import Draws


def to_arviz(draws: Draws) -> Any:
    arviz = require("arviz", "arviz")
    groups = {group: _renamed(arrays) for group, arrays in draws.groups.items() if arrays}
    dims = {name: [_rename(dim) for dim in own] for name, own in _renamed(draws.dims).items()}
    names = {"dims": dims, "coords": _renamed(draws.coords)}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **names)
    return arviz.from_dict(groups, **names)


def _rename(name: str) -> str:
    """In netCDF and in xarray's trees, a slash separates groups."""
    return name.replace("/", ".")


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {_rename(name): value for name, value in values.items()}
