# SPDX-License-Identifier: Apache-2.0
"""Inference for change points."""

from numpyro_nonparam.infer.kind import Kind
from numpyro_nonparam.infer.segments.block import SegmentBlock
from numpyro_nonparam.infer.segments.part import SegmentPart, segments_from_draws
from numpyro_nonparam.processes.change_points import ChangePoints

KINDS: dict[type, Kind] = {ChangePoints: Kind(SegmentBlock, SegmentPart, segments_from_draws)}
