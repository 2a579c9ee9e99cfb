# SPDX-License-Identifier: Apache-2.0
"""Inference on NumPyro models that hold nonparametric processes."""

from numpyro_nonparam.infer.features.guide import AutoIBPGuide
from numpyro_nonparam.infer.gibbs.kernel import CRPGibbs
from numpyro_nonparam.infer.guide import AutoStickGuide
from numpyro_nonparam.infer.stick_vi import StickVI

__all__ = ["AutoIBPGuide", "AutoStickGuide", "CRPGibbs", "StickVI"]
