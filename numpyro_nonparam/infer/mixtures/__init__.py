# SPDX-License-Identifier: Apache-2.0
"""Reading a mixture and its rows, and its closed-form block."""
