# SPDX-License-Identifier: Apache-2.0
"""Passes, moves and sampling steps for recurring regimes."""
