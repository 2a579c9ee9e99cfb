# SPDX-License-Identifier: Apache-2.0
"""Bayesian nonparametrics for NumPyro."""

import importlib
from typing import Any

from numpyro_nonparam import distributions, families, models, plugin, truncation
from numpyro_nonparam.distributions import GEM, RelaxedBernoulli, StickBreaking
from numpyro_nonparam.infer import AutoIBPGuide, AutoStickGuide, CRPGibbs, StickVI
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.distributed import alone
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.processes import HDP, HDPHMM, IBP, ChangePoints, DPMixture, Gate, remember

__all__ = [
    "GEM",
    "HDP",
    "HDPHMM",
    "IBP",
    "AutoIBPGuide",
    "AutoStickGuide",
    "Batches",
    "CRPGibbs",
    "ChangePoints",
    "DPMixture",
    "Gate",
    "Posterior",
    "RelaxedBernoulli",
    "StickBreaking",
    "StickVI",
    "alone",
    "distributions",
    "families",
    "models",
    "plugin",
    "remember",
    "truncation",
]

plugin.register()


def __getattr__(name: str) -> Any:
    """The modules that need an extra are imported when first used."""
    if name in ("estimators", "plots"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
