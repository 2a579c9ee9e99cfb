# SPDX-License-Identifier: Apache-2.0
"""
Moves that leave an untruncated posterior invariant.

Clusters live in a fixed number of *slots*, the capacity. Every move is exact for the posterior
given that no more clusters than that are in use, and the caller watches that this never binds.
"""
