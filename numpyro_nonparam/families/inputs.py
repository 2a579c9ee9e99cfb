# SPDX-License-Identifier: Apache-2.0
"""Real-valued covariates, and the standard units that a prior on their coefficients assumes."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_covariates, column_names, select_columns


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    units: Units
    shape: tuple[int, ...] = field(metadata={"static": True})
    """The shape of one row's covariates."""
    columns: tuple[Any, ...] | None = field(metadata={"static": True})

    @classmethod
    def raw(cls, size: int) -> "Inputs":
        """Covariates in the user's own units."""
        return cls(Units(np.zeros(size), np.ones(size)), (size,) if size > 1 else (), None)

    @classmethod
    def measure(cls, x: Any) -> "Inputs":
        values = as_covariates(x)
        units, _ = Units.measure(values.reshape(len(values), -1), lambda variances: variances)
        return cls(units, values.shape[1:], column_names(x))

    @property
    def size(self) -> int:
        return self.units.centre.shape[-1]

    def check(self, x: Any) -> Array:
        values = as_covariates(select_columns(x, self.columns, "x"))
        if values.size != len(values) * self.size:
            raise ValueError(
                f"`x` has shape {values.shape}, but each row must have {self.size} covariates."
            )
        return values

    def design(self, x: Array) -> Array:
        """A one, then the checked covariates in standard units: ``(n, 1 + size)``."""
        standard = self.units.standardize(x.reshape(len(x), self.size))
        xp = namespace(standard)
        return xp.concatenate([xp.ones((len(x), 1), standard.dtype), standard], axis=1)
