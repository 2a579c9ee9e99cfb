# SPDX-License-Identifier: Apache-2.0
"""Inference for hierarchical Dirichlet processes."""

from numpyro_nonparam.infer.kind import Kind

KINDS: dict[type, Kind] = {}
