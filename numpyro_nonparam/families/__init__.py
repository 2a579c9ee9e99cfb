# SPDX-License-Identifier: Apache-2.0
"""Conjugate families: a likelihood together with its prior, to use as a process's component."""

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.families.gaussian import Gaussian

__all__ = ["Family", "Gaussian"]
