# SPDX-License-Identifier: Apache-2.0
"""Passes over data, moves and optimisers. Arrays in, arrays out: no NumPyro models here."""
