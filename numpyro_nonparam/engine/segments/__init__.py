# SPDX-License-Identifier: Apache-2.0
"""Dynamic programming over the segmentations of a series, in NumPy and float64."""
