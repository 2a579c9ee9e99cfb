# SPDX-License-Identifier: Apache-2.0
"""Linear regressions with Student-t noise."""

from typing import Any, Self

import numpy as np

from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.real import one_number
from numpyro_nonparam.families.real_sites import NormalWishart
from numpyro_nonparam.families.regression import LinearRegression
from numpyro_nonparam.families.student_t import HeavyTails
from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.arrays import Array, namespace

_TAILS = 8.0


class RobustRegression(HeavyTails, LinearRegression):
    r"""
    A :class:`LinearRegression` whose noise is Student-t with :math:`\tau` degrees of freedom, so
    that far rows count for less, as in :class:`StudentT`. The atoms are ``intercept``, ``slope``
    and ``scale_matrix``.

    :param tails: :math:`\tau`. Smaller is heavier.
    :param args: the arguments of :class:`LinearRegression`.

    >>> RobustRegression(np.zeros(2), 0.1, 3.0, 1.0, tails=4).tails
    4.0
    """

    def __init__(self, *args: Any, tails: float = _TAILS, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tails = float(one_number(tails, "tails", 0))

    @classmethod
    def from_data(cls, x: Any, y: Any, *, tails: float = _TAILS) -> Self:
        """
        A prior for data like these, as in :meth:`LinearRegression.from_data`. With ``x=None`` there
        is only the intercept, and no ``slope``.
        """
        family = cls.__new__(cls)
        none = Inputs(Units(np.zeros(0), np.ones(0)), (0,), None)
        family.inputs = none if x is None else Inputs.measure(x)
        family._learn_scale(y, "full", least_rows=2, inputs=1 + family.inputs.size)
        family.tails = float(one_number(tails, "tails", 0))
        return family

    def _factor(self, prior: NormalWishart, statistics: Array) -> Array:
        return super()._factor(prior, statistics[..., 1:])

    def natural(self, parameters: NormalWishart) -> Array:
        normal = super().natural(parameters)
        half = self.structure.expected(parameters.df, parameters.root)[1][..., None] / 2
        return namespace(normal).concatenate([half, normal[..., :1] - half, normal[..., 1:]], -1)

    def _named(self, loc: Array, root: Array) -> dict[str, Array]:
        named = super()._named(loc, root)
        named["scale_matrix"] = named.pop("covariance")
        return {key: value for key, value in named.items() if self.inputs.size or key != "slope"}
