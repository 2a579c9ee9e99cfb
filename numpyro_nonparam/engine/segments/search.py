# SPDX-License-Identifier: Apache-2.0
"""
Choosing the steps at which the programme considers a change.

Pruning cannot shorten a stretch that has no change, since every start in it stays plausible. But
there the chance of a change is small and smooth, so one node can stand for many steps. Nodes are
added wherever one holds more than a tolerance of probability, down to single steps.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.chain import forward
from numpyro_nonparam.engine.segments.hazard import Hazards, typical_log_odds
from numpyro_nonparam.engine.segments.screening import screen, sharpest
from numpyro_nonparam.engine.segments.segmentations import Segmentations
from numpyro_nonparam.engine.segments.steps import Steps

TOLERANCE, ROUGH = 0.005, 0.15

# Every step is a node while the squared length times the number of statistics is under this.
_AFFORDABLE = 6e6
_GRID, _PIECES, _MOST_PIECES, _HEAVY = 96, 8, 48, 0.3
# Each round scores everything again, so it also divides the nodes that are this near the tolerance.
_FORESIGHT = 5
# A node with less probability than this is left out of later rounds. The second is for a
# search as coarse as ROUGH, which serves only to find the best segmentation.
_DEAD, _UNLIKELY = 1e-8, 1e-3
_MOST_ROUNDS = 30


class Solution(NamedTuple):
    steps: Steps
    segmentations: Segmentations
    change_probs: np.ndarray

    @property
    def log_evidence(self) -> float:
        return self.segmentations.log_evidence + self.steps.log_base

    @property
    def is_complete(self) -> bool:
        """Whether every step is a node."""
        return len(self.segmentations.chain.nodes) > len(self.steps)


def solve(
    steps: Steps, hazard: float | None, tolerance: float = TOLERANCE, is_rough: bool = False
) -> Solution:
    """
    The posterior over segmentations.

    :param hazard: the chance of a change at each step, or ``None`` to integrate it out.
    :param is_rough: whether to skip steps even in a series that is short enough not to.
    """
    length = len(steps)
    is_short = length**2 * steps.terms.shape[-1] <= _AFFORDABLE and not is_rough
    is_complete = is_short or length <= 1.5 * _GRID or not tolerance
    # 0 is a step that is no node, 1 a node that was ruled out, and 2 a node in use.
    state = np.full(length + 1, 2 * is_complete, np.int8)
    grid = np.r_[1, length - 1, np.linspace(0, length, _GRID + 1).astype(int)]
    suspects, scores = (np.zeros((3, 0), int), np.zeros(0)) if is_complete else screen(steps)
    # A change shows in a pair or two of windows of each size, which gives a first count.
    sizes = np.log2(suspects[1] - suspects[0]).astype(int)
    is_new = np.diff(suspects[0], prepend=-length) != suspects[1] - suspects[0]
    counts = np.bincount(sizes[scores > 0], np.where(is_new, 1, 0.1)[scores > 0])
    changes = counts.max(initial=1) if hazard is None else hazard * length
    is_flagged = scores + np.log(changes + 1) > 0
    wanted = sharpest(steps, suspects[:, is_flagged], scores[is_flagged])
    for _ in range(_MOST_ROUNDS):
        flagged = suspects[:, scores + np.log(changes + 1) > 0].ravel()
        state[np.r_[grid, wanted, flagged[state[flagged] == 0]]] = 2
        known, nodes = np.flatnonzero(state), np.flatnonzero(state == 2)
        widths = np.ones(length + 1)
        widths[known[1:-1]] = (known[2:] - known[:-2]) / 2
        segmentations = _given_nodes(steps, hazard, changes, nodes, np.log(widths[nodes]))
        probs = np.zeros(length + 1)
        probs[nodes] = segmentations.node_probs
        guess, changes = changes, probs.sum()
        excess = probs[known] / max(tolerance, _DEAD)
        # The pruning is safe only if it charged about the right amount for a change.
        is_settled = hazard is not None or abs(guess**0.5 - changes**0.5) < 2
        # Among many changes, some node is always a little over. It does not earn another round.
        is_open = (np.diff(known) > 1) | (state[known[1:]] < 2) | (state[known[:-1]] < 2)
        over = np.maximum(excess[:-1], excess[1:])[is_open]
        # One that may hold a whole change does, unless the search is rough and such nodes are rare.
        is_heavy = over * tolerance >= _HEAVY
        is_placed = is_heavy.sum() <= (changes / 25 if is_rough else 0)
        if is_settled and is_placed and over[(over > 1) & ~is_heavy].sum() <= changes / 5:
            break
        most = np.where(probs[known] < _HEAVY, _PIECES, _MOST_PIECES)
        wanted = _between(known, np.minimum(_FORESIGHT * excess, most))
        if not is_complete:
            state[nodes[probs[nodes] < (_DEAD if tolerance < ROUGH else _UNLIKELY)]] = 1
    change_probs = np.interp(np.arange(length), known, (probs / widths)[known])
    return Solution(steps, segmentations, change_probs)


def _given_nodes(
    steps: Steps, hazard: float | None, changes: float, nodes: np.ndarray, log_widths: np.ndarray
) -> Segmentations:
    if hazard is not None:
        hazards = Hazards.known(hazard, len(steps))
        return Segmentations(forward(steps, nodes, log_widths, hazards.log_odds[0]), hazards)
    changes = min(changes, len(steps) - 1)
    chain = forward(steps, nodes, log_widths, typical_log_odds(changes, len(steps)))
    for _ in range(_MOST_ROUNDS):
        segmentations = Segmentations(chain, Hazards.unknown(changes, len(steps)))
        if segmentations.hazard_probs[[0, -1]].max() < 1e-5:
            break
        changes = segmentations.node_probs.sum()
    return segmentations


def _between(known: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """
    The nodes that hold too much, their neighbours, and new nodes in the gaps between them.

    :param shares: into how many pieces each node should be divided.
    """
    pieces = np.ceil(np.maximum(shares[:-1], shares[1:]))
    gaps = np.flatnonzero(pieces > 1)
    cuts = np.minimum(np.arange(_MOST_PIECES + 1)[:, None] / pieces[gaps], 1)
    return (known[gaps] + cuts * np.diff(known)[gaps]).round().astype(int).ravel()


def tuned(steps: Steps, hazard: float | None) -> Steps:
    """The steps, with the family's hyperparameters fitted to their own best segmentation."""
    seen: set[bytes] = set()
    while steps.hyper and len(seen) < _MOST_ROUNDS:
        best = solve(steps, hazard, ROUGH, is_rough=True).segmentations.best
        if best.tobytes() in seen:
            break
        seen.add(best.tobytes())
        hyper, statistics = steps.hyper, steps.statistics(best)
        for _ in range(10):
            hyper = steps.family.tune(hyper, statistics)
        steps = replace(steps, hyper=hyper)
    return steps


def resample(
    rng: np.random.Generator,
    steps: Steps,
    hazard: float | None,
    changes: np.ndarray,
    offers: np.ndarray,
) -> np.ndarray:
    """
    A Gibbs step that leaves the exact posterior invariant, and costs little at any length.

    The nodes are the current changes and a random set of other steps. Given that set, a
    segmentation's weight is its posterior over the product of its changes' chances of an offer.

    :param offers: each step's chance of being in the set. It must not depend on ``changes``.
    """
    length = len(steps)
    if hazard is None:
        hazard = rng.beta(1 + len(changes), 2 * length - 1 - len(changes))
    nodes = np.unique(np.r_[0, changes, np.flatnonzero(rng.random(length) < offers), length])
    log_widths = -np.log(np.r_[1, offers[nodes[1:-1]], 1])
    starts = _given_nodes(steps, hazard, 0, nodes, log_widths).draw(rng, 1)[1]
    return starts[-2::-1] if len(starts) > 1 else starts[:0]
