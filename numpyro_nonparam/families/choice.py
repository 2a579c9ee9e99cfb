# SPDX-License-Identifier: Apache-2.0
"""Choosing a family for each column of a data frame."""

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
    kind = values.dtype.kind
    if kind == "b" or (kind in "iuf" and set(values.unique()[:3]) == {0, 1}):
        return "binary"
    if kind in "OSUT":
        return "category"
    if kind not in "iuf":
        raise ValueError(
            f"Column {name!r} of `y` has dtype {column.dtype}. Convert it to numbers, or drop it."
        )
    # Ages, years and grams are whole numbers too, but a Poisson would tie their spread to their
    # size. Counts are told from them by reaching down to zero.
    is_count = kind != "f" and 0 <= values.min() <= 2 and np.median(values.to_numpy(float)) <= 50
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
