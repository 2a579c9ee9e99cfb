# SPDX-License-Identifier: Apache-2.0
"""Finding which components of a mixture lie under one mode of its density."""

from collections.abc import Callable

import numpy as np

_NEIGHBOURS, _STEPS = 8, 24
# Components that tile one cluster leave ripples in its density. A valley must be a quarter deep.
_DIP = 0.3


def shared_modes(
    centres: np.ndarray, log_density: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """
    For each component, the one at the top of its hill.

    A component climbs to the nearest higher centre that it can reach in a straight line without the
    density dipping. Each climbs to just one, so a broad component cannot tie two hills together.

    :param centres: of shape ``(K, D)``.
    :param log_density: from points ``(n, D)`` to the mixture's log density at each.
    """
    size, standard = len(centres), centres / (centres.std(axis=0) + np.finfo(float).tiny)
    distances = ((standard[:, None] - standard) ** 2).sum(axis=-1)
    near = np.argsort(distances, axis=1, kind="stable")[:, : _NEIGHBOURS + 1]
    steps = np.linspace(0, 1, _STEPS)[:, None]
    paths = centres[:, None, None] + steps * (centres[near] - centres[:, None])[:, :, None]
    heights = log_density(paths.reshape(-1, centres.shape[1])).reshape(paths.shape[:-1])

    before = np.maximum.accumulate(heights, axis=-1)
    after = np.maximum.accumulate(heights[..., ::-1], axis=-1)[..., ::-1]
    is_valley = (np.minimum(before, after) - heights).max(axis=-1) > _DIP
    # Ranks, so that of two equally high centres only one climbs.
    ranks = np.argsort(np.argsort(heights[:, 0, 0], kind="stable"))
    climbs = ~is_valley & (ranks[near] > ranks[:, None])
    tops = np.where(
        climbs.any(axis=1), near[np.arange(size), climbs.argmax(axis=1)], np.arange(size)
    )
    for _ in range(size.bit_length()):
        tops = tops[tops]
    return tops
