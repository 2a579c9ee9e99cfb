# SPDX-License-Identifier: Apache-2.0
"""The prior over segmentations, as a finite mixture of constant hazards."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

# The root of a gamma variable has a spread near 1/2 whatever its shape, so one spacing serves any
# number of changes. The trapezoid rule's relative error is then under 1e-5.
_SPACING, _REACH, _LOWEST = 0.4, 9.0, -8.0


class Hazards(NamedTuple):
    """A segmentation with ``k`` changes has the prior ``sum(exp(log_weights + k * log_odds))``."""

    log_odds: np.ndarray
    log_weights: np.ndarray

    @classmethod
    def known(cls, hazard: float, steps: int) -> "Hazards":
        log_stay = np.log1p(-np.array([hazard], float))
        return cls(np.log(hazard) - log_stay, (steps - 1) * log_stay)

    @classmethod
    def unknown(cls, changes: float, steps: int) -> "Hazards":
        r"""
        Quadrature for :math:`h \sim \mathrm{Beta}(1, steps)`, good near this number of changes.

        Under that prior :math:`-\log(1 - h)` is exponential, with the rate ``steps``.
        """
        middle = np.sqrt(changes)
        grid = np.arange(
            middle - _REACH if middle > _REACH + 2 else _LOWEST, middle + _REACH, _SPACING
        )
        root = np.logaddexp(0, grid)
        rate = root**2 / (2 * steps)
        log_weights = np.log(_SPACING * root * expit(grid)) - (2 * steps - 1) * rate
        return cls(np.log(np.expm1(rate)), log_weights)

    def log_prior(self, changes: np.ndarray) -> np.ndarray:
        """Of one segmentation with each of these numbers of changes."""
        return logsumexp(self.log_weights + changes[:, None] * self.log_odds, axis=1)


def typical_log_odds(changes: float, steps: int) -> float:
    """What the unknown hazard's prior charges for one change more than this many."""
    return np.log((changes + 1) / (2 * steps - 1 - changes))
