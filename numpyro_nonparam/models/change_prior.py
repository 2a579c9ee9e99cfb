# SPDX-License-Identifier: Apache-2.0
"""The ready-made change-point model's prior, as the few numbers that trial fits choose."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.families import Family, Gaussian, LinearRegression, Product
from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.units import Units

# The variance of a segment's level, in units of its column's.
_LEVEL = 2.0
# The noise's prior counts as this many steps.
_DF = 2.0


class Column(NamedTuple):
    centre: float
    scale: float
    variance: float
    """What is expected of the noise, in standard units."""
    blur: float
    """The variance that each value carries, as if it were rounded."""


class Covariate(NamedTuple):
    name: Any
    centre: float
    scale: float
    spread: float
    """The variance of its coefficient, in standard units."""


class Prior(NamedTuple):
    """
    Other rows may give levels where these gave lines. A file therefore keeps these numbers rather
    than their family, so that it loads into a model that was made from any rows.
    """

    names: tuple[Any, ...] | None
    """Of the columns, or ``None`` for a series of plain numbers."""
    columns: tuple[Column, ...]
    covariates: tuple[Covariate, ...]

    def family(self) -> Family:
        parts = list(map(self._conjugate, self.columns))
        if self.names is None:
            return parts[0]
        if len(parts) > 1:
            pairs = zip(self.names, parts, strict=True)
            return Product(**{str(name): (part, [name]) for name, part in pairs})
        parts[0].event_shape, parts[0].columns = (1,), self.names
        return parts[0]

    def _conjugate(self, column: Column) -> Any:
        scale = _DF * column.variance
        family: Any
        if self.covariates:
            names, centres, scales, spreads = zip(*self.covariates, strict=True)
            precisions = column.variance / np.r_[_LEVEL, spreads]
            family = LinearRegression(0 * precisions, precisions, _DF, scale)
            shape = (len(names),) if len(names) > 1 else ()
            family.inputs = Inputs(Units(np.array(centres), np.array(scales)), shape, names)
        else:
            family = Gaussian(0.0, column.variance / _LEVEL, _DF, scale)
        # The prior above is for standardised data. Its working units carry it to the user's.
        family.noise = np.array([column.blur / scale])
        family.units = Units(np.array([column.centre]), column.scale * family.units.scale)
        return family
