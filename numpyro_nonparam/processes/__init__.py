# SPDX-License-Identifier: Apache-2.0
"""Nonparametric processes. Each issues ordinary sample sites and tells inference that it did."""

from numpyro_nonparam.processes.change_points import ChangePoints
from numpyro_nonparam.processes.gate import Gate
from numpyro_nonparam.processes.hdp import HDP
from numpyro_nonparam.processes.hmm import HDPHMM
from numpyro_nonparam.processes.ibp import IBP
from numpyro_nonparam.processes.messages import remember
from numpyro_nonparam.processes.mixture import DPMixture

__all__ = ["HDP", "HDPHMM", "IBP", "ChangePoints", "DPMixture", "Gate", "remember"]
