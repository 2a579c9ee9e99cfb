# SPDX-License-Identifier: Apache-2.0
"""Distributions and transforms that depend on nothing else in the package but ``ops``."""

from numpyro_nonparam.distributions.chinese_restaurant import ChineseRestaurantProcess
from numpyro_nonparam.distributions.indian_buffet import IndianBuffetProcess
from numpyro_nonparam.distributions.logit_beta import LogitBeta
from numpyro_nonparam.distributions.measures import DiscreteMeasure, random_measure
from numpyro_nonparam.distributions.relaxed_bernoulli import (
    LogitRelaxedBernoulli,
    RelaxedBernoulli,
    RelaxedBernoulliStraightThrough,
)
from numpyro_nonparam.distributions.reparam import LogitReparam
from numpyro_nonparam.distributions.stick_mixture import StickMixture
from numpyro_nonparam.distributions.stick_weights import (
    GEM,
    GeneralizedDirichlet,
    StickWeights,
    SymmetricDirichlet,
)
from numpyro_nonparam.distributions.transforms import (
    LogitStickBreaking,
    LogRunningProduct,
    LogStickBreaking,
    RunningProduct,
    StickBreaking,
)

__all__ = [
    "GEM",
    "ChineseRestaurantProcess",
    "DiscreteMeasure",
    "GeneralizedDirichlet",
    "IndianBuffetProcess",
    "LogRunningProduct",
    "LogStickBreaking",
    "LogitBeta",
    "LogitRelaxedBernoulli",
    "LogitReparam",
    "LogitStickBreaking",
    "RelaxedBernoulli",
    "RelaxedBernoulliStraightThrough",
    "RunningProduct",
    "StickBreaking",
    "StickMixture",
    "StickWeights",
    "SymmetricDirichlet",
    "random_measure",
]
