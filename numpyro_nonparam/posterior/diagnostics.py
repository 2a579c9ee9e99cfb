# SPDX-License-Identifier: Apache-2.0
"""Whether chains agree."""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin


class Diagnostics(NamedTuple):
    r_hat: np.ndarray
    """The split R-hat. It is 1 for a quantity that never changed, and NaN for under four draws."""
    effective_size: np.ndarray


def diagnose(draws: np.ndarray) -> Diagnostics:
    """:param draws: of shape ``(chains, draws, ...)``."""
    draws = np.asarray(draws, float)
    if draws.shape[1] < 4:
        return Diagnostics(*np.full((2, *draws.shape[2:]), np.nan))
    with np.errstate(invalid="ignore", divide="ignore"):
        is_constant = np.ptp(draws, axis=(0, 1)) == 0
        r_hat, size = split_gelman_rubin(draws), effective_sample_size(draws)
    total = draws.shape[0] * draws.shape[1]
    return Diagnostics(np.where(is_constant, 1, r_hat)[()], np.where(is_constant, total, size)[()])
