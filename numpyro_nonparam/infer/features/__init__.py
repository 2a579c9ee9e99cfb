# SPDX-License-Identifier: Apache-2.0
"""Inference for latent features."""
