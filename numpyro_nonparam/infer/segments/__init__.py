# SPDX-License-Identifier: Apache-2.0
"""Inference for change points."""

from numpyro_nonparam.infer.kind import Kind

KINDS: dict[type, Kind] = {}
