# SPDX-License-Identifier: Apache-2.0
"""Freeing what JAX keeps of ``MCMC`` runs that have ended."""

from contextlib import suppress
from typing import Any

import jax
import numpyro.util


def release_earlier_loops() -> None:
    """
    NumPyro passes each run's step to its jitted loop as a static argument. No later run's can equal
    it, but three of JAX's caches keep it, with the kernel, the data and the compiled loop. That
    takes memory mappings, and Linux aborts a process that has 65,530.

    Neither library has a public way to empty just these, so a version that lacks one is let be.
    """
    with suppress(AttributeError):
        loop: Any = jax.jit(
            numpyro.util._fori_collect_loop, static_argnums=(0, 1), donate_argnums=3
        )
        loop.clear_cache()
    with suppress(AttributeError):
        jax._src.api_util.donation_vector.cache_clear()
        jax._src.pjit._process_in_axis_resources.cache_clear()
