# SPDX-License-Identifier: Apache-2.0
"""Bayesian nonparametrics for NumPyro."""

from numpyro_nonparam import distributions, families, models, plugin, truncation
from numpyro_nonparam.distributions import GEM, RelaxedBernoulli, StickBreaking
from numpyro_nonparam.infer import AutoIBPGuide, AutoStickGuide, CRPGibbs, StickVI
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.processes import IBP, DPMixture, Gate, remember

__all__ = [
    "GEM",
    "IBP",
    "AutoIBPGuide",
    "AutoStickGuide",
    "CRPGibbs",
    "DPMixture",
    "Gate",
    "Posterior",
    "RelaxedBernoulli",
    "StickBreaking",
    "StickVI",
    "distributions",
    "families",
    "models",
    "plugin",
    "remember",
    "truncation",
]

plugin.register()
