# SPDX-License-Identifier: Apache-2.0
"""The grid over which a learned concentration is integrated out."""

from typing import Any

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to


def quadrature(prior: Distribution) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A grid in unconstrained space, the concentration at each point, and its log prior mass."""
    grid = np.linspace(-20, 20, 8001)
    values, log_density = (np.asarray(array, float) for array in _on_grid(prior, grid))
    if np.any(values[np.isfinite(log_density)] <= 0):
        raise ValueError("The prior of `concentration` allows values that are not positive.")
    likely = np.flatnonzero(log_density > np.nanmax(log_density) - 200)
    kept = slice(max(likely[0] - 1, 0), likely[-1] + 2, 1 + len(likely) // 300)
    # The prior's mass outside the grid is lost, which can only lower the bound.
    return grid[kept], values[kept], log_density[kept] + np.log(grid[kept][1] - grid[kept][0])


@jax.jit
def _on_grid(prior: Distribution, grid: Any) -> Any:
    transform = biject_to(prior.support)
    values = transform(grid)
    return values, prior.log_prob(values) + transform.log_abs_det_jacobian(grid, values)
