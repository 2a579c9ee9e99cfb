# SPDX-License-Identifier: Apache-2.0
"""Inference on NumPyro models that hold nonparametric processes."""

from numpyro_nonparam.infer.crp_gibbs import CRPGibbs
from numpyro_nonparam.infer.feature_guide import AutoIBPGuide
from numpyro_nonparam.infer.guide import AutoStickGuide
from numpyro_nonparam.infer.stick_vi import StickVI

__all__ = ["AutoIBPGuide", "AutoStickGuide", "CRPGibbs", "StickVI"]
