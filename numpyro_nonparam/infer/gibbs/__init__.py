# SPDX-License-Identifier: Apache-2.0
"""Reading a model for the exact sampler, and its kernel."""
