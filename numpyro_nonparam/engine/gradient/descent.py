# SPDX-License-Identifier: Apache-2.0
"""Maximising a bound over independent normals, whatever the scale of each coordinate."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_MEMORY = 12


def climb(
    evaluate: Callable[[np.ndarray, Any], Any], point: np.ndarray, current: Any
) -> Iterator[tuple[np.ndarray, Any]]:
    r"""
    L-BFGS with the normals' own variances for its first guess at the inverse Hessian.

    The gradient in a log scale is :math:`1 - \sigma^2 h`, where :math:`h` is the mean curvature
    along that coordinate. So each evaluation gives the Hessian's diagonal for free, and one step
    can change a scale by orders of magnitude.

    :param evaluate: from a point and the last accepted evaluation, to an object with a ``value``
        and a ``gradient``.
    :param point: locations and log scales, of shape ``(2, P)``.
    :param current: the evaluation at ``point``.
    :return: each accepted point with its evaluation, until no step helps.
    """
    memory: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    reach = np.zeros(point.shape[1])
    while True:
        gradient, scale = current.gradient, np.exp(point[1])
        curvature = np.clip(1 - gradient[1], 0.1, None)
        slope = np.where(np.abs(gradient[1]) > 1e-6, gradient[1], 1e-6)
        rescale = -np.log(np.clip(1 - slope, 0.1, None)) / 2 / slope
        direction = _two_loops(gradient, np.stack([scale**2 / curvature, rescale]), memory)
        # The curvature is local, so a location may only stride a few times further than before.
        limit = np.stack([np.maximum(30 * scale, 4 * reach), np.full_like(scale, 3.0)])
        direction = np.clip(direction, -limit, limit)

        for _ in range(3 if memory else 12):
            trial = evaluate(point + direction, current)
            if trial.value > current.value + 1e-4 * max(np.vdot(direction, gradient), 0):
                break
            direction = direction / 4
        else:
            if not memory:
                return
            memory.clear()
            continue

        change = gradient - trial.gradient
        if np.abs(direction[1]).max() > 0.7:
            memory.clear()  # the scales moved so far that older curvature no longer applies
        elif np.vdot(direction, change) > 1e-12:
            memory.append((direction, change))
        point, current, reach = point + direction, trial, np.abs(direction[0])
        yield point, current


def _two_loops(gradient: np.ndarray, metric: np.ndarray, memory: Any) -> np.ndarray:
    direction, weights = gradient, []
    for step, change in reversed(memory):
        weights.append(np.vdot(step, direction) / np.vdot(step, change))
        direction = direction - weights[-1] * change
    if memory:
        step, change = memory[-1]
        metric = metric * np.vdot(step, change) / np.vdot(change, metric * change)
    direction = metric * direction
    for (step, change), weight in zip(memory, reversed(weights), strict=True):
        direction = direction + step * (weight - np.vdot(change, direction) / np.vdot(step, change))
    return direction
