# SPDX-License-Identifier: Apache-2.0
"""How rows are shared among components. An allocation sees counts, never data."""
