# SPDX-License-Identifier: Apache-2.0
"""The search for a model with no closed form."""
