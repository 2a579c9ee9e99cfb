# SPDX-License-Identifier: Apache-2.0
"""Inference for hierarchical Dirichlet processes."""

from numpyro_nonparam.infer.kind import Kind
from numpyro_nonparam.infer.topics.block import HDPBlock
from numpyro_nonparam.infer.topics.consensus import from_draws
from numpyro_nonparam.infer.topics.part import HDPPart
from numpyro_nonparam.processes.hdp import HDP

KINDS: dict[type, Kind] = {HDP: Kind(HDPBlock, HDPPart, from_draws)}
