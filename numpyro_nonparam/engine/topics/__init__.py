# SPDX-License-Identifier: Apache-2.0
"""Fitting and sampling hierarchical Dirichlet processes."""
