# SPDX-License-Identifier: Apache-2.0
"""Slice sampling, which needs no gradient and no step size."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_nonparam.engine.gibbs.restaurant import uniforms
from numpyro_nonparam.ops.arrays import Array

# An interval is far below a float's resolution by this many failures. The point then stays.
_PATIENCE = 60


def slice_step(
    key: Array,
    log_density: Callable[[Array], Array],
    points: Array,
    widths: Array,
    active: Array = True,
) -> Array:
    """
    Update each coordinate of each point in turn, by shrinking an interval placed at random on it.

    :param log_density: from points ``(B, P)`` to ``(B,)``. The points are independent, and each
        goes through its coordinates at its own pace.
    :param widths: the intervals' starting widths ``(P,)``, which must not depend on the points.
        Work goes as the log of how much too wide they are.
    :param active: which points to move.
    """
    batch, size = points.shape
    widths = jnp.asarray(widths, points.dtype)

    def shrink(state: Any) -> Any:
        step, points, height, place, failures, level, low, high = state
        drop, offset, where = uniforms(jax.random.fold_in(key, step), 3, batch)
        is_new, width = failures == 0, widths[jnp.clip(place, 0, size - 1)]
        level = jnp.where(is_new, height + jnp.log(drop), level)
        low = jnp.where(is_new, -offset * width, low)
        high = jnp.where(is_new, low + width, high)
        shift = low + where * (high - low)
        # The first round moves nothing and finds the heights, so the density compiles only once.
        trial = points + jnp.where(np.arange(size) == place[:, None], shift[:, None], 0)
        found = log_density(trial)
        found = jnp.where(jnp.isnan(found), -jnp.inf, found).astype(points.dtype)
        accepted = (found >= level) & ((found > -jnp.inf) | (place < 0))
        advances = accepted | (failures == _PATIENCE)
        return (
            step + 1,
            jnp.where(accepted[:, None], trial, points),
            jnp.where(accepted, found, height),
            place + advances,
            jnp.where(advances, 0, failures + 1),
            level,
            jnp.where(shift < 0, shift, low),
            jnp.where(shift < 0, high, shift),
        )

    zeros, counters = jnp.zeros(batch, points.dtype), jnp.zeros(batch, np.int32)
    place = jnp.where(active, counters - 1, size)
    start = (np.int32(0), points, zeros - jnp.inf, place, counters, zeros, zeros, zeros)
    return lax.while_loop(lambda state: (state[3] < size).any(), shrink, start)[1]
