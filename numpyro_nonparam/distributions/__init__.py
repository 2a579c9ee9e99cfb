# SPDX-License-Identifier: Apache-2.0
"""Distributions and transforms that depend on nothing else in the package but ``ops``."""

from numpyro_nonparam.distributions.logit_beta import LogitBeta
from numpyro_nonparam.distributions.stick_mixture import StickMixture

__all__ = ["LogitBeta", "StickMixture"]
