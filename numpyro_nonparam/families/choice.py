# SPDX-License-Identifier: Apache-2.0
"""Choosing a family for each column of a data frame."""

import numbers
from typing import Any

import numpy as np

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.families.binomial import Bernoulli
from numpyro_nonparam.families.categorical import Categorical
from numpyro_nonparam.families.poisson import Poisson


def kind_of(name: Any, column: Any) -> str:
    """Whether a pandas column is ``"real"``, ``"count"``, ``"binary"`` or a ``"category"``."""
    values = column.dropna()
    if values.empty:
        raise ValueError(f"Column {name!r} of `y` has no values.")
    if values.dtype == object:
        values = values.infer_objects()
        if values.dtype == object and all(isinstance(cell, numbers.Number) for cell in values):
            values = values.astype(float)
    if values.dtype.kind in "OSUT":
        return "category"
    if values.dtype.kind not in "biuf":
        raise ValueError(
            f"Column {name!r} of `y` has dtype {column.dtype}. Convert it to numbers, or drop it."
        )
    x = values.to_numpy(float)
    if values.dtype.kind == "b" or (x.min(), x.max(), (x == x.round()).all()) == (0, 1, True):
        return "binary"
    # Ages, grams and ratings are whole numbers too, but a Poisson would tie their spread to their
    # size. Only small counts need one, and no mixture of Poissons has a variance under its mean.
    is_whole = x.min() >= 0 and (x == x.round()).all()
    is_count = is_whole and np.quantile(x, 0.1) <= 3 and x.var() > 0.8 * x.mean()
    return "count" if is_count else "real"


def choose_families(frame: Any, real: Any) -> dict[str, Family]:
    """One family for all the columns of each kind."""
    if not frame.columns.is_unique:
        raise ValueError(f"The columns of `y` must have distinct names; got {list(frame.columns)}.")
    kinds = {name: kind_of(name, column) for name, column in frame.items()}
    families = {"real": real, "count": Poisson, "binary": Bernoulli, "category": Categorical}
    return {
        kind: family.from_data(frame[[name for name in kinds if kinds[name] == kind]])
        for kind, family in families.items()
        if kind in kinds.values()
    }
