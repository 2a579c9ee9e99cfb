# SPDX-License-Identifier: Apache-2.0
"""Finding a season that short segments may have been made to follow."""

import numpy as np

_PADDING, _HARMONICS = 16, 2
# Of a peak over the median. Among a thousand frequencies, chance reaches about 11.
_PROMINENCE = 15


def strongest_period(residuals: np.ndarray, fewest: float, most: float) -> float | None:
    """
    The peak of the periodogram of the columns' differences, if it stands out.

    :param residuals: steps by columns, with 0 at the gaps.
    :param fewest: the least number of cycles in the series, and ``most`` the greatest.
    """
    steps = len(residuals)
    # Sums over blocks that are short beside the period keep the padded transform small.
    block = max(int(steps / most / 8), 1)
    sums = np.add.reduceat(residuals, np.arange(0, steps, block))
    size = 2 ** int(np.ceil(np.log2(_PADDING * len(sums))))
    cycles = np.fft.rfftfreq(size, block) * steps
    powers = (np.abs(np.fft.rfft(sums, size, axis=0)) ** 2).sum(axis=1) * cycles**2
    band = np.flatnonzero((fewest <= cycles) & (cycles <= most))
    peak = band[powers[band].argmax()]
    return steps / cycles[peak] if powers[peak] > _PROMINENCE * np.median(powers[band]) else None


def waves(steps: int, period: float) -> np.ndarray:
    """The covariates of a smooth season. More harmonics would pass a square wave for one."""
    angles = 2 * np.pi / period * np.outer(np.arange(steps), np.arange(1, _HARMONICS + 1))
    return np.hstack([np.sin(angles), np.cos(angles)])
