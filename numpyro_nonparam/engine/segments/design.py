# SPDX-License-Identifier: Apache-2.0
"""The covariates of a series' steps, some of which the process makes itself."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_covariates, select_columns
from numpyro_nonparam.ops.series import split_times


def parts_of(family: Family) -> list[tuple[Any, list[int]]]:
    """The independent parts of a family, each with the positions of its columns."""
    if not isinstance(family, Product):
        return [(family, list(range(family.size)))]
    places = [[family.columns.index(name) for name in names] for names in family.names]
    return list(zip(family.parts, places, strict=True))


class Design(NamedTuple):
    """A step's covariates: its age within its segment, then any given ones, then earlier values."""

    trend: bool
    lags: int

    def check(self, family: Family, x: Any, steps: int) -> Array:
        """The given covariates of this many steps, or ``None``, if they are what is needed."""
        x = None if x is None else split_times(x, "x")[0]
        if self.trend or self.lags:
            x = self._check_beside_own(family, x)
        elif x is not None:
            x = family.check_covariates(x)
        elif family.needs_covariates:
            raise ValueError(
                f"The {type(family).__name__} family needs covariates. Give `x`, or have the "
                "process make them, with `trend` or `lags`."
            )
        if x is not None and len(x) != steps:
            raise ValueError(f"`x` has {len(x)} rows, but there are {steps} steps.")
        return x

    def _check_beside_own(self, family: Family, x: Any) -> Array:
        takers = [part for part, _ in parts_of(family) if part.takes_covariates]
        if not takers or not all(hasattr(part, "inputs") for part in takers):
            raise ValueError(f"`trend` and `lags` need a LinearRegression family; got {family!r}.")
        inputs, lagged = takers[0].inputs, self.lags * family.size
        if x is not None:
            names = inputs.columns and inputs.columns[self.trend : inputs.size - lagged]
            x = as_covariates(select_columns(x, names or None, "x"))
        given = 0 if x is None else x.size // len(x)
        if self.trend + given + lagged != inputs.size:
            raise ValueError(
                f"The family has {inputs.size} slopes, but the steps have {self.trend:d} for the "
                f"trend, {given} for `x` and {lagged} for the lags."
            )
        return x

    def covariates(self, ages: Array, given: Array, earlier: Array) -> Array:
        """:param earlier: the lagged values. It and ``given`` may be ``None``."""
        parts = [ages] * self.trend + [part for part in (given, earlier) if part is not None]
        if len(parts) < 2:
            return parts[0] if parts else None
        return namespace(*parts).concatenate([part.reshape(len(part), -1) for part in parts], 1)

    def earlier(self, values: Array, kept: Array) -> tuple[Array, Array]:
        """Each step's lagged values, and whether they are all known. Those that are not are 0."""
        if not self.lags:
            return None, True
        xp, steps = namespace(values, kept), len(values)
        table = xp.where(kept[:, None], values.reshape(steps, -1), np.nan)
        padded = xp.pad(table, ((self.lags, 0), (0, 0)), constant_values=np.nan)
        lagged = xp.concatenate([padded[k : k + steps] for k in reversed(range(self.lags))], 1)
        return xp.nan_to_num(lagged), ~xp.isnan(lagged).any(axis=1)
