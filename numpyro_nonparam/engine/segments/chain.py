# SPDX-License-Identifier: Apache-2.0
r"""
The forward recursion, which is the only part of the programme that reads the family.

With :math:`m(s, e)` the evidence of the steps from :math:`s` to :math:`e`, and :math:`o` the prior
odds of a change, :math:`f(e) = \sum_{s < e} f(s) \, o \, m(s, e)`. Each term's share of that sum is
the chance that a segment which ends at :math:`e` starts at :math:`s`. So the posterior is a Markov
chain that runs backwards from the end of the series.
"""

from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.segments.steps import Steps

_BLOCK = 32
# A start is dropped once it trails a fresh one by this many nats, even with its parameters known.
_SLACK = 25.0
# A bound on the work for each node. It binds only where thousands of starts are about as likely.
_MOST_STARTS = 2048


class Block(NamedTuple):
    """The segments that end at some consecutive nodes."""

    earlier: np.ndarray
    """The nodes before the block at which they may start."""
    own: np.ndarray
    log_chances: np.ndarray
    """For each of its own nodes, of starting at each earlier node and then at each of its own."""

    @property
    def starts(self) -> np.ndarray:
        return np.concatenate([self.earlier, self.own])


class Chain(NamedTuple):
    nodes: np.ndarray
    """The steps at which a segment may start, from 0, and then the length of the series."""
    log_widths: np.ndarray
    """The log of the number of steps that each node stands for."""
    log_odds: float
    blocks: list[Block]
    log_total: float
    """The sum over segmentations of their evidence times the odds of each change."""


def forward(steps: Steps, nodes: np.ndarray, log_widths: np.ndarray, log_odds: float) -> Chain:
    """Score the segments between these nodes, a block of ends at a time."""
    cells, blocks = steps.cells(nodes), []
    opening = log_odds + log_widths
    opened = np.zeros(len(nodes))
    earlier, carried = np.zeros(1, int), np.zeros((1, cells.shape[-1]))
    for first in range(1, len(nodes), _BLOCK):
        own = np.arange(first, min(first + _BLOCK, len(nodes)))
        starts, old = np.concatenate([earlier, own]), len(earlier)
        # Sums run forwards from each start. Differences of running totals would lose a short
        # segment's moments in a long series.
        ages = 1.0 * (nodes[own - 1, None] - nodes[starts])
        is_open = ages >= 0
        powers = [1.0 * is_open]
        while len(powers) < cells.shape[1]:
            powers.append(powers[-1] * ages)
        statistics = np.stack(powers, axis=-1) @ cells[own - 1]
        statistics[0, :old] += carried
        for row in range(1, len(own)):
            statistics[row] += statistics[row - 1]
        scores = np.full(is_open.shape, -np.inf)
        # The open segments are scored twice over too, for the pruning.
        scored = steps.score(np.concatenate([statistics[is_open], 2 * statistics[-1]]))
        scores[is_open], repeated = np.split(scored, [-len(starts)])

        entering = opened[earlier] + scores[:, :old]
        peak = entering.max(axis=1)
        totals = peak + np.log(np.exp(np.maximum(entering - peak[:, None], -80)).sum(axis=1))
        within = scores[:, old:].T + opening[own, None]
        for row in range(len(own) - 1):
            np.logaddexp(totals, totals[row] + within[row], out=totals)
        opened[own] = totals + opening[own]
        blocks.append(Block(earlier, own, scores + opened[starts] - totals[:, None]))

        leads = opened[starts] - totals[-1] - log_odds
        kept = _still_possible(leads + repeated - scores[-1], statistics.shape[-1])
        earlier, carried = starts[kept], statistics[-1, kept]
    return Chain(nodes, log_widths, log_odds, blocks, totals[-1])


def _still_possible(bounds: np.ndarray, size: int) -> np.ndarray:
    """
    The starts that may yet matter. Later steps can favour an open segment over a fresh one only
    by what it has learned about its parameters, so it is credited with that.

    :param bounds: each start's log weight, less that of a fresh start, if its segment's steps are
        predicted by their own posterior. That is within a nat per parameter of their best fit.
    :param size: the number of statistics.
    """
    bounds[-1] = np.inf
    kept = np.flatnonzero(bounds > -_SLACK - size / 2)
    if len(kept) > _MOST_STARTS:
        kept = np.sort(np.argsort(-bounds)[:_MOST_STARTS])
    return kept
