# SPDX-License-Identifier: Apache-2.0
"""Conjugate families: a likelihood together with its prior, to use as a process's component."""

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.families.binomial import Bernoulli, Binomial
from numpyro_nonparam.families.categorical import Categorical
from numpyro_nonparam.families.exponential import Exponential
from numpyro_nonparam.families.gaussian import Gaussian
from numpyro_nonparam.families.multinomial import Multinomial
from numpyro_nonparam.families.poisson import Poisson
from numpyro_nonparam.families.product import Product
from numpyro_nonparam.families.regression import LinearRegression
from numpyro_nonparam.families.robust_regression import RobustRegression
from numpyro_nonparam.families.student_t import StudentT
from numpyro_nonparam.families.words import Words

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Exponential",
    "Family",
    "Gaussian",
    "LinearRegression",
    "Multinomial",
    "Poisson",
    "Product",
    "RobustRegression",
    "StudentT",
    "Words",
]
