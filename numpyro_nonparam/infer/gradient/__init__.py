# SPDX-License-Identifier: Apache-2.0
"""The block for all that has no closed form."""
