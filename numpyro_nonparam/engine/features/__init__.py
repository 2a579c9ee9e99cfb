# SPDX-License-Identifier: Apache-2.0
"""Passes, moves and the search for latent features."""
