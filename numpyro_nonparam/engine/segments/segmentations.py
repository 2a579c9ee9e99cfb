# SPDX-License-Identifier: Apache-2.0
"""The posterior over segmentations, read off the backward chain."""

from functools import cached_property

import numpy as np

from numpyro_nonparam.engine.segments.chain import Block, Chain
from numpyro_nonparam.engine.segments.hazard import Hazards

# Chances stop short of the denormal numbers, which are slow.
_LOG_FLOOR, _FLOOR = -200.0, 1e-280
_PENALTIES = 12


def _chances(block: Block) -> np.ndarray:
    return np.exp(np.maximum(block.log_chances, _LOG_FLOOR)) * (block.log_chances > _LOG_FLOOR)


class Segmentations:
    """
    The chain is the posterior under one hazard. Any other multiplies a segmentation's weight by a
    ratio of odds for each change, so all of them share the chain, and no segment is scored twice.

    :ivar log_evidence: of the series, less its ``log_base``.
    :ivar hazard_probs: the posterior over ``hazards``.
    """

    def __init__(self, chain: Chain, hazards: Hazards) -> None:
        self.chain, self.hazards = chain, hazards
        self._log_ratios = hazards.log_odds - chain.log_odds
        self._ratios = np.exp(self._log_ratios)
        # For each node and hazard, the expected product of the ratios of the segments before it.
        self._log_gains = np.zeros((len(chain.nodes), len(self._ratios)))
        for block in chain.blocks:
            (gains, scale), chances = self._gains(block), _chances(block)
            old = len(block.earlier)
            own, within = gains[old:], chances[:, old:]
            own[:] = chances[:, :old] @ gains[:old]
            for row, entering in zip(within, own, strict=True):
                entering += row @ own
                entering *= self._ratios
            self._log_gains[block.own] = np.log(own + _FLOOR) + scale
        joint = hazards.log_weights + self._log_gains[-1] - self._log_ratios
        total = np.logaddexp.reduce(joint)
        self.hazard_probs, self.log_evidence = np.exp(joint - total), chain.log_total + total

    def _gains(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Those of a block's starts, in units that suit it, and the log of those units."""
        scale = self._log_gains[block.earlier].max(axis=0)
        logs = np.clip(self._log_gains[block.starts] - scale, -640, 640)
        return np.exp(logs), scale

    @cached_property
    def node_probs(self) -> np.ndarray:
        """The chance of a change at each node; 0 at both ends."""
        flows = np.zeros_like(self._log_gains)
        flows[-1] = self.hazard_probs
        for block in reversed(self.chain.blocks):
            gains, chances, old = self._gains(block)[0], _chances(block), len(block.earlier)
            pulls = flows[block.own] / gains[old:]
            for column, pull in zip(chances.T[: old - 1 : -1], pulls[::-1], strict=True):
                pull += column @ pulls * self._ratios
            flows[block.own] = pulls * gains[old:]
            flows[block.earlier] += chances[:, :old].T @ pulls * self._ratios * gains[:old]
        return np.pad(np.minimum(flows[1:-1].sum(axis=1), 1), 1)

    @cached_property
    def count_probs(self) -> np.ndarray:
        """The chance of each number of segments, from 0 to the last that is not negligible."""
        table, least, starts = np.ones((1, 1)), 0, np.zeros(1, int)
        for block in self.chain.blocks:
            table = table[np.searchsorted(starts, block.earlier)]
            likely = np.flatnonzero(table.max(axis=0) > 1e-40)
            table, least = table[:, likely[0] : likely[-1] + 1], least + likely[0]
            chances, (old, width), size = _chances(block), table.shape, len(block.own)
            table, starts = np.pad(table, ((0, size), (0, size))), block.starts
            own = table[old:]
            own[:, 1 : width + 1] = chances[:, :old] @ table[:old, :width]
            for row, counts in zip(chances[:, old:], own, strict=True):
                counts[1:] += row @ own[:, :-1]
        found = np.flatnonzero(table[-1] > 0)
        changes = least + found - 1
        logs = np.log(table[-1, found]) - changes * self.chain.log_odds
        logs += self.hazards.log_prior(changes)
        probs = np.bincount(changes + 1, np.exp(logs - np.logaddexp.reduce(logs)))
        return probs[: np.flatnonzero(probs > 1e-16)[-1] + 1]

    @cached_property
    def best(self) -> np.ndarray:
        """
        The changes of the most probable segmentation. The log prior is convex in the number of
        changes, so the best is also the best under a fixed charge for each, which is a slope of
        the log prior. The plausible slopes are tried together.
        """
        chain, mean = self.chain, self.node_probs.sum()
        counts = np.unique(np.linspace(max(mean / 2 - 4, 0), mean + 4, _PENALTIES).astype(int))
        slopes = self.hazards.log_prior(counts + 1) - self.hazards.log_prior(counts)
        bonuses = np.unique(slopes.round(9)) - chain.log_odds
        values = np.zeros((len(bonuses), len(chain.nodes)))
        sources = np.zeros(values.shape, int)
        for block in chain.blocks:
            starts, old = block.starts, len(block.earlier)
            links = block.log_chances - chain.log_widths[starts]
            own = (values[:, None, block.earlier] + links[:, :old]).max(axis=-1).T + bonuses
            within = links[:, old:].T[:, :, None] + bonuses
            for row in range(len(own) - 1):
                np.maximum(own, own[row] + within[row], out=own)
            values[:, block.own] = own.T
            sources[:, block.own] = starts[(values[:, None, starts] + links).argmax(axis=-1)]
        paths = [_follow(row) for row in sources]
        changes = np.array([len(path) for path in paths])
        scores = values[:, -1] - (changes + 1) * bonuses - changes * chain.log_odds
        return chain.nodes[paths[np.argmax(scores + self.hazards.log_prior(changes))]]

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, ...]:
        """Independent draws, as a list of segments: which draw each is in, its start and end."""
        hazards = rng.choice(len(self.hazard_probs), count, p=self.hazard_probs)
        at, found = np.full(count, len(self.chain.nodes) - 1), []
        for block in reversed(self.chain.blocks):
            while len(draws := np.flatnonzero(at >= block.own[0])):
                starts, ends = block.starts, at[draws]
                logits = block.log_chances[ends - block.own[0]]
                logits += self._log_gains[starts].T[hazards[draws]]
                logits -= logits.max(axis=1, keepdims=True)
                sums = (np.exp(np.maximum(logits, -80)) * (logits > -80)).cumsum(axis=1)
                places = (sums <= rng.random((len(draws), 1)) * sums[:, -1:]).sum(axis=1)
                at[draws] = starts[places]
                found.append((draws, self.chain.nodes[at[draws]], self.chain.nodes[ends]))
        return tuple(map(np.concatenate, zip(*found, strict=True)))


def _follow(sources: np.ndarray) -> np.ndarray:
    path = [sources[-1]]
    while path[-1]:
        path.append(sources[path[-1]])
    return np.array(path[-2::-1] if len(path) > 1 else [], int)
