# SPDX-License-Identifier: Apache-2.0
"""
From counts of features to the sticks of a truncated Indian buffet.

The search integrates the chances out, and so has no sticks and no cap. A guide needs both.
"""

from collections import deque
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, ndtri

from numpyro_nonparam.engine.features.scales import Belief
from numpyro_nonparam.engine.gradient.descent import climb

_DRAWS = 512


class _Evaluation(NamedTuple):
    value: float
    gradient: np.ndarray


def rough_sticks(counts: np.ndarray, num_rows: int) -> np.ndarray:
    """Locations and log scales near the posterior of the sticks' logits, for decreasing counts."""
    chances = (counts + 0.5) / (num_rows + 1)
    margin = 0.5 / np.sqrt(counts + 1)
    fractions = np.minimum(chances / np.append(1.0, chances[:-1]), 1 / (1 + margin))
    return np.stack([logit(fractions), np.log(margin)])


def stick_log_odds(logits: np.ndarray) -> np.ndarray:
    """The features' log odds, from the logits of their sticks."""
    log_on = np.minimum(np.cumsum(log_expit(logits), axis=-1), -1e-30)
    return log_on - np.log(-np.expm1(log_on))


def fit_sticks(
    counts: np.ndarray, num_rows: int, concentration: Belief
) -> tuple[np.ndarray, float]:
    """
    Independent normals for the sticks' logits, as stacked locations and scales, and their bound on
    the log prior of the binary matrix. Its expectations are averages over fixed stratified draws.
    """
    rng, alpha = np.random.default_rng(0), concentration.mean
    quantiles = ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    noise = rng.permuted(np.tile(quantiles[:, None] / quantiles.std(), len(counts)), axis=0)
    noise = np.concatenate([noise, -noise])
    constant = len(counts) * (concentration.mean_log.sum() + np.log(2 * np.pi * np.e) / 2)

    def evaluate(point: np.ndarray, last: object = None) -> _Evaluation:
        scale = np.exp(point[1])
        logits = point[0] + scale * noise
        odds, fractions = stick_log_odds(logits), expit(logits)
        density = counts * odds + num_rows * log_expit(-odds)
        density += (alpha + 1) * log_expit(logits) - logits
        pull = counts - (num_rows - counts) * np.exp(odds)
        slope = (np.cumsum(pull[:, ::-1], axis=1)[:, ::-1] + alpha) * (1 - fractions) - fractions
        gradient = np.stack([slope.mean(axis=0), scale * (slope * noise).mean(axis=0) + 1])
        return _Evaluation(density.mean(axis=0).sum() + point[1].sum() + constant, gradient)

    point = rough_sticks(counts, num_rows)
    steps = deque([(point, evaluate(point))], maxlen=4)
    for step in islice(climb(evaluate, *steps[0]), 200):
        steps.append(step)
        if len(steps) == 4 and steps[-1][1].value - steps[0][1].value < 0.01:
            break
    point, best = steps[-1]
    return np.stack([point[0], np.exp(point[1])]), best.value - concentration.divergence
