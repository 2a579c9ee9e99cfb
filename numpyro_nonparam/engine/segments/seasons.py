# SPDX-License-Identifier: Apache-2.0
"""
Finding a series' seasons, as sums of harmonics.

They are sought in the moves from step to step, which a trend or a change hardly touches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.ops.arrays import Array

_FEWEST_CYCLES, _PADDING, _HARMONICS = 2.7, 8, 12
# A longer season keeps only its first few harmonics, or regular changes would pass for one.
SHORT, _SMOOTH = 32, 4
# In units of the spectrum around it: what a harmonic must reach, and all of them gain over that.
_FAINT, _PROMINENT = 4.0, 6.0


class Waves(NamedTuple):
    """A sum of sinusoids in the position of a step."""

    frequencies: np.ndarray
    """In cycles a step."""
    amplitudes: Array
    """Of the cosines and then of the sines, for each column."""

    def at(self, steps: np.ndarray) -> Array:
        """Its values, as steps by columns."""
        design = sinusoids(steps, self.frequencies)
        if isinstance(self.amplitudes, np.ndarray):
            return design @ self.amplitudes
        return jnp.matmul(design, self.amplitudes, precision="highest")


class Season(NamedTuple):
    """It holds plain numbers, so that a file loads into a model that found other seasons."""

    period: float
    """In steps."""
    harmonics: tuple[int, ...]
    amplitudes: Any = ()
    """As in :class:`Waves`."""
    origin: float = 0.0
    """How far into the cycle the series that it was fitted to seems to start."""

    def waves(self, shift: float = 0.0) -> Waves:
        """The season as seen from this many steps later."""
        frequencies = np.array(self.harmonics) / self.period
        cosines, sines = np.split(np.array(self.amplitudes), 2)
        turned = (cosines + 1j * sines) * np.exp(-2j * np.pi * shift * frequencies)[:, None]
        return Waves(frequencies, np.vstack([turned.real, turned.imag]))

    def fitted(self, errors: np.ndarray, clean: Callable[[np.ndarray], np.ndarray]) -> "Season":
        """
        A least-squares step on the amplitudes.

        :param errors: what the season leaves of the series, after ``clean``.
        :param clean: the linear map that removes all but the season from steps by columns.
        """
        design = clean(sinusoids(np.arange(len(errors)), np.array(self.harmonics) / self.period))
        step = np.linalg.lstsq(design, errors, rcond=1e-6)[0]
        step += self.amplitudes or 0
        return self._replace(amplitudes=tuple(map(tuple, step.tolist())))

    def refitted(self, errors: np.ndarray, clean: Callable[[np.ndarray], np.ndarray]) -> "Season":
        """As :meth:`fitted`, and on the period too unless that is whole."""
        if self.period % 1 == 0:
            return self.fitted(errors, clean)
        values = errors + clean(self.waves().at(np.arange(len(errors))))
        frequency = _frequency(values, 1 / self.period, np.array(self.harmonics), clean)[0]
        return Season(1 / frequency, self.harmonics).fitted(values, clean)


def moves_of(values: np.ndarray) -> np.ndarray:
    """Each column's differences, less their mean, with jumps and lone outliers cut down to size."""
    moves = np.zeros((len(values) - 1, values.shape[1]))
    for own, column in zip(moves.T, values.T, strict=True):
        if len(seen := np.flatnonzero(~np.isnan(column))) > 1:
            own[:] = np.diff(np.interp(np.arange(len(column)), seen, column[seen]))
            middle = np.median(own)
            reach = 2 * np.quantile(np.abs(own - middle), 0.92)
            own[:] = own.clip(middle - reach, middle + reach)
            own -= own.mean()
    return moves


def strongest_season(values: np.ndarray) -> Season | None:
    """The season whose harmonics stand out most in the periodogram of the moves, if any does."""
    if len(values) < 4 * _FEWEST_CYCLES:
        return None
    moves = moves_of(values)
    heights = _relative_periodogram(moves)
    size, lowest = 2 * (len(heights) - 1), _FEWEST_CYCLES / len(values)
    first = int(np.ceil(lowest * size))
    # The highest peak may be any harmonic.
    orders, peak = np.arange(1, _HARMONICS + 1), (first + heights[first:].argmax()) / size
    bases = (peak + np.linspace(-0.5, 0.5, 49) / len(values)) / orders[:, None]
    places = (bases[..., None] * orders * size).round().astype(int)
    gains = np.maximum(heights.take(places, mode="clip") - _FAINT, 0)
    gains *= (places <= size / 2 + 1) & ((bases[..., None] * SHORT > 1) | (orders <= _SMOOTH))
    # A longer period offers more harmonics, of which some are high by chance.
    charges = _FAINT * (orders > 1) + 2 * np.log(orders)
    totals = (gains.sum(axis=-1) - charges[:, None]) * (bases >= lowest)
    best = np.unravel_index(totals.argmax(), totals.shape)
    if totals[best] < _PROMINENT + np.log(len(values)):
        return None
    harmonics = orders[gains[best] > 0]
    padded = np.vstack([np.zeros_like(moves[:1]), moves])
    period = _exact_period(padded, float(1 / bases[best]), harmonics)
    if period % 1 == 0 and period <= SHORT and len(harmonics) > 2:  # a profile of any shape
        harmonics = np.arange(1, period // 2 + 1).astype(int)
    return Season(period, tuple(harmonics.tolist())).fitted(padded, _differences)


def _relative_periodogram(moves: np.ndarray) -> np.ndarray:
    """Over its running median, so that noise of any colour is about 1. The largest column's."""
    padding = _PADDING if moves.size < 50_000 else 2
    size, heights = 2 ** int(np.ceil(np.log2(padding * len(moves)))), np.zeros(1)
    centres = np.unique(np.geomspace(size / len(moves), size / 2, 40).astype(int))
    reaches = np.maximum(centres // 4, 10 * size // len(moves))
    windows = [slice(max(c - r, 1), c + r) for c, r in zip(centres, reaches, strict=True)]
    for column in moves.T:
        powers = np.abs(np.fft.rfft(column, size)) ** 2
        medians = [np.median(powers[own]) for own in windows]
        noise = np.interp(np.arange(len(powers)), centres, medians) / np.log(2)
        heights = np.maximum(heights, powers / (noise + 1e-9 * powers.max() + 1e-300))
    return heights - np.log(moves.shape[1])


def _frequency(
    values: np.ndarray,
    frequency: float,
    harmonics: np.ndarray,
    clean: Callable[[np.ndarray], np.ndarray],
) -> tuple[float, float]:
    """Gauss-Newton steps on the frequency of values after ``clean``, and its standard error."""
    steps, spreads = np.arange(len(values)), values.std(axis=0)
    values, reach = values / np.where(spreads, spreads, 1), 0.2 / len(steps)
    for _ in range(3):
        waves = sinusoids(steps, harmonics * frequency)
        design = clean(waves)
        amplitudes = np.linalg.lstsq(design, values, rcond=1e-6)[0]
        cosines, sines = np.split(2 * np.pi * np.tile(harmonics, 2)[:, None] * amplitudes, 2)
        slopes = clean(waves @ np.vstack([sines, -cosines]) * (steps - steps.mean())[:, None])
        errors, curvature = values - design @ amplitudes, (slopes**2).sum() + 1e-300
        frequency += np.clip((errors * slopes).sum() / curvature, -reach, reach)
    return float(frequency), errors.std() / np.sqrt(curvature)


def _exact_period(moves: np.ndarray, period: float, harmonics: np.ndarray) -> float:
    """It is a whole number of steps unless clearly not."""
    frequency, error = _frequency(moves, 1 / period, harmonics, _differences)
    whole = max(round(1 / frequency), 2)
    is_whole = abs(frequency - 1 / whole) * len(moves) < np.clip(4 * error * len(moves), 0.1, 0.3)
    return float(whole if (is_whole and whole <= SHORT) or whole == 2 else 1 / frequency)


def _differences(values: np.ndarray) -> np.ndarray:
    moves = np.diff(values, axis=0)
    return np.vstack([np.zeros_like(values[:1]), moves - moves.mean(axis=0)])


def sinusoids(steps: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """The cosines and then the sines, with a row for each step."""
    angles = 2 * np.pi * np.outer(steps, frequencies)
    return np.hstack([np.cos(angles), np.sin(angles)])
