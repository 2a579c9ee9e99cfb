# SPDX-License-Identifier: Apache-2.0
"""The closed-form fit of a mixture, whose passes the other processes build on."""
