# SPDX-License-Identifier: Apache-2.0
"""Proposals that change a chain's states. Each has an estimated gain; the bound judges them all."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.chain import Chain, Counts
from numpyro_nonparam.engine.regimes.ascent import Ascent, State, Steps
from numpyro_nonparam.engine.seeding import bisections
from numpyro_nonparam.families.base import Family, Hyper

# A split looks for its first cut among this many runs of steps, then takes this many passes.
_RUNS, _SPLIT_PASSES = 24, 5
_MOST_SPLIT_STEPS = 20_000
# A state keeps the split that was found for it until this share of its steps has changed.
_CHANGED = 0.03
_MOST_VISITS = 64
_BIRTH_RUNS, _BIRTHS = 96, 4


class Move(NamedTuple):
    parents: tuple[int, ...]
    """The states that it removes."""
    statistics: np.ndarray
    """Those of the states that it adds, and ``moves`` the transitions among them."""
    moves: np.ndarray
    gain: float

    @property
    def growth(self) -> int:
        return len(self.statistics) - len(self.parents)


def apply(chain: Chain, batch: list[Move], state: State) -> tuple[np.ndarray, Counts]:
    """The statistics and counts after moves that share no parents."""
    gone = {parent for move in batch for parent in move.parents}
    kept = [k for k in range(state.size) if k not in gone]
    statistics = np.vstack([state.statistics[kept], *(move.statistics for move in batch)])
    # Children share their parents' comings and goings in proportion to their sizes.
    heirs, end, blocks = np.zeros((state.size, len(statistics))), len(kept), []
    heirs[kept, np.arange(end)] = 1
    for move in batch:
        blocks.append(slice(end, end := end + len(move.statistics)))
        sizes = move.statistics[:, 0] + 1e-10
        heirs[list(move.parents), blocks[-1]] = sizes / sizes.sum()
    moves = heirs.T @ state.counts.moves @ heirs
    for move, block in zip(batch, blocks, strict=True):
        moves[block, block] = move.moves
    return statistics, chain.fit(moves, state.counts.firsts @ heirs, state.counts.concentrations)


class Proposer:
    def __init__(self, rng: np.random.Generator, ascent: Ascent, state: State) -> None:
        self.rng, self.ascent, self.state = rng, ascent, state
        self.steps, self.chain = ascent.steps, ascent.chain

    @cached_property
    def labels(self) -> np.ndarray:
        return self.state.smoothed.probs.argmax(axis=0)

    def _evidence(self, statistics: np.ndarray) -> np.ndarray:
        return self.steps.family.log_evidence(self.state.hyper, statistics)

    @cached_property
    def _union_gains(self) -> np.ndarray:
        """What each pair of states would add to the evidence as one."""
        statistics, evidences = self.state.statistics, self.state.evidences
        gains = np.full((len(evidences),) * 2, -np.inf)
        for k in range(1, len(gains)):
            unions = self._evidence(statistics[k] + statistics[:k])
            gains[k, :k] = gains[:k, k] = unions - evidences[k] - evidences[:k]
        return gains

    def merges(self) -> list[Move]:
        """Each state with the two that suit it best. The gain ignores the entropy that is lost."""
        gains, size = self._union_gains, self.state.size
        best = np.argsort(-gains, axis=1)[:, : min(2, size - 1)].tolist()
        pairs = sorted({(min(k, j), max(k, j)) for k in range(size) for j in best[k]})
        return [self.union(pair) for pair in pairs]

    def union(self, pair: tuple[int, int]) -> Move:
        state, both = self.state, list(pair)
        statistics = state.statistics[both].sum(axis=0, keepdims=True)
        move = Move(pair, statistics, state.counts.moves[both][:, both].sum(keepdims=True), 0.0)
        change = apply(self.chain, [move], state)[1].bound - state.counts.bound
        return move._replace(gain=self._union_gains[pair] + change)

    def deletions(self) -> list[Move]:
        """The gain is that of giving each of a state's steps to the best other, for no fee."""
        state = self.state
        if state.size < 3:
            return []
        log_likelihoods, moves = self.steps.score(state.natural)[0], []
        for k in range(state.size):
            own = np.flatnonzero(self.labels == k)
            others = np.delete(log_likelihoods[:, own], k, axis=0).max(axis=0)
            gain = others.sum() - state.evidences[k]
            moves.append(Move((k,), state.statistics[:0], np.zeros((0, 0)), gain))
        return moves

    def transfers(self) -> list[Move]:
        """Give a whole visit to another state. Passes cannot, as a state has fitted its visits."""
        state, labels = self.state, self.labels
        edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1) | np.r_[self.steps.starts, 1])
        if state.size == 1 or len(edges) > _MOST_VISITS + 1:
            return []
        visits, owners = self.steps.totals(edges), labels[edges[:-1]]
        members = 1.0 * (owners == np.arange(state.size)[:, None])
        totals = members @ visits
        rests = (members[owners] - np.eye(len(owners))) @ visits
        before = self._evidence(totals)
        gains = self._evidence(visits[:, None] + totals) - before
        gains += (self._evidence(rests) - before[owners])[:, None]
        gains[members.T > 0] = -np.inf
        moves = []
        for visit in np.flatnonzero((rests[:, 0] > 0) & (gains.max(axis=1) > 0)):
            pair = int(owners[visit]), int(gains[visit].argmax())
            statistics = np.stack([rests[visit], totals[pair[1]] + visits[visit]])
            moves.append(Move(pair, statistics, np.diag(statistics[:, 0]), gains[visit].max()))
        return moves

    def births(self) -> list[Move]:
        """New states for stretches that would gain most by one, whatever states they lie in."""
        steps, evidence = self.steps, self.state.smoothed.log_evidence * self.steps.kept
        edges = np.unique(np.linspace(0, len(steps), _BIRTH_RUNS + 1).astype(int))
        running = np.cumsum(
            np.vstack([0 * self.state.statistics[0], runs := steps.totals(edges)]), 0
        )
        places = np.array([(a, a + w) for w in (2, 4, 8) for a in range(len(runs) + 1 - w)], int)
        places, brief = places.reshape(-1, 2).T, self._surprises(evidence)
        spans = np.hstack([edges[places], brief])
        parts = [running[places[1]] - running[places[0]], *map(steps.totals, brief.T)]
        statistics, sums = np.vstack(parts), np.append(0, np.cumsum(evidence))
        gains = (
            self._evidence(statistics) - sums[spans[1]] + sums[spans[0]] - 2 * np.log(len(steps))
        )
        moves: list[Move] = []
        free = statistics[:, 0] > 0
        while free.any() and len(moves) < _BIRTHS:
            best = np.where(free, gains, -np.inf).argmax()
            moves.append(Move((), statistics[[best]], statistics[[best], :1] - 1, gains[best]))
            free &= (spans[1] <= spans[0, best]) | (spans[0] >= spans[1, best])
        return moves

    def _surprises(self, evidence: np.ndarray) -> np.ndarray:
        """The ends of the stretch of each short length whose density is least like its state's."""
        kept, labels, size = self.steps.kept, self.labels, self.state.size
        usual = np.bincount(labels, evidence, size) / np.maximum(np.bincount(labels, kept, size), 1)
        running = np.cumsum(np.append(0, (evidence - usual[labels]) * kept))
        widths = np.array([width for width in (1, 3, 8, 20, 50) if width <= len(kept)])
        firsts = np.array([np.abs(running[w:] - running[:-w]).argmax() for w in widths])
        return np.stack([firsts, firsts + widths])

    def splits(self, known: list[tuple[np.ndarray, list[Move]]]) -> list[Move]:
        """
        For each state, the best of a few two-state fits to its own steps.

        :param known: the steps and the splits of earlier states. It is brought up to date.
        """
        found, sizes = {}, np.bincount(self.labels, minlength=self.state.size)
        for own, moves in known:
            shared = np.bincount(self.labels[own])
            k = int(shared.argmax())
            if len(own) + sizes[k] - 2 * shared[k] <= _CHANGED * len(own):
                found[k] = own, [move._replace(parents=(k,)) for move in moves]
        for k in range(self.state.size):
            own = np.flatnonzero(self.labels == k)
            if k not in found and self.steps.kept[own].sum() >= 4:
                found[k] = own, self._split(k, own)
        known[:] = found.values()
        return [move for _, moves in known for move in moves]

    def _split(self, k: int, own: np.ndarray) -> list[Move]:
        state, size = self.state, len(own)
        own = own[stretches(self.rng, size, _MOST_SPLIT_STEPS)]
        steps = self.steps.take(own)
        chain = replace(self.chain, start=state.counts.concentrations, grids={}, truncation=None)
        local, sequences = Ascent(steps, chain), steps.starts.sum()

        def refit(statistics: np.ndarray, moves: np.ndarray) -> State:
            firsts = np.full(len(moves), sequences / len(moves))
            return local.restart(statistics, chain.fit(moves, firsts), state.hyper)

        whole = refit(state.statistics[[k]], np.array([[len(own) - 1.0]]))
        fits = [refit(*guess) for guess in self._cuts(steps, whole)]
        for passes_left in range(_SPLIT_PASSES - 1, 0, -1):
            # Only the more promising half goes on, once every cut has had two passes.
            following = [local.step(fit) for fit in fits]
            pairs = [(b.bound - a.bound, b) for a, b in zip(fits, following, strict=True)]
            pairs = sorted((p for p in pairs if p[1].size == 2), key=lambda p: -p[0] - p[1].bound)
            fits = [fit for _, fit in pairs[: max(passes_left - 2, 1)]]
            if all(fit.bound + 2 * passes_left * rise < whole.bound for rise, fit in pairs):
                break
        scale = size / len(own)
        return [
            Move((k,), fit.statistics * scale, fit.counts.moves * scale, fit.bound - whole.bound)
            for fit in fits[:1]
        ]

    def _cuts(self, steps: Steps, whole: State) -> list[tuple[np.ndarray, np.ndarray]]:
        """Statistics and moves for two states: cut in time, and cut by the steps' values."""
        even = np.linspace(0, len(steps), _RUNS + 1).astype(int)
        edges = np.union1d(even, np.flatnonzero(steps.starts) if steps.starts.sum() < _RUNS else 0)
        runs, cuts = steps.totals(edges), []
        places = np.arange(len(runs))
        widths = [2**power for power in range(len(runs).bit_length() - 1)]
        windows = [places <= last for last in places[:-1]]
        windows += [
            (places - first) // w == 0 for w in widths for first in places[1 : -w : 1 + w // 3]
        ]
        scores = self._parted(np.array(windows), runs)[1]
        # The best stretch; and a run at random, since a state that recurs often has no best one.
        for side in windows[scores.argmax()], places == self.rng.integers(len(runs)):
            pair = self._improved(side, runs)
            cuts.append((pair, np.diag(pair[:, 0])))

        points = steps.family.coordinates(steps.x)
        if found := bisections(points, 1.0 * steps.kept, whole.smoothed.log_evidence):
            summarize = steps.score(whole.natural[[0, 0]])[1]
            halves = [np.eye(2)[:, 1 * side] for side in found]
            pairs = np.array(list(map(summarize, halves)))
            # One at random; and the best, which parts levels that take turns too fast for any run.
            best = int(self._evidence(pairs).sum(axis=1).argmax())
            for i in {int(self.rng.integers(len(found))), best}:
                cuts.append((pairs[i], halves[i][:, :-1] @ halves[i][:, 1:].T))
        return cuts

    def _parted(self, sides: np.ndarray, runs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each way to part the runs, the two parts' statistics and their joint evidence."""
        pairs = np.stack([sides, ~sides], axis=1) @ runs
        return pairs, self._evidence(pairs).sum(axis=1)

    def _improved(self, side: np.ndarray, runs: np.ndarray) -> np.ndarray:
        """The two parts' statistics, once no run would rather change sides."""
        flips = np.eye(len(runs) + 1, len(runs), -1, dtype=bool)
        for _ in runs:
            sides = side ^ flips
            pairs, scores = self._parted(sides, runs)
            best = np.where(sides.any(axis=1) & ~sides.all(axis=1), scores, -np.inf).argmax()
            if not best:
                break
            side = sides[best]
        return pairs[best]


def agglomerate(family: Family, hyper: Hyper, runs: np.ndarray, size: int) -> np.ndarray:
    """The statistics of ``size`` groups of runs, from merging the best pair each time."""
    if len(runs) <= size:
        return runs
    runs, alive, own = runs.copy(), np.ones(len(runs), bool), family.log_evidence(hyper, runs)
    gains = np.full((len(runs), len(runs)), -np.inf)

    def rate(k: int, others: np.ndarray) -> None:
        unions = family.log_evidence(hyper, runs[k] + runs[others])
        gains[k, others] = gains[others, k] = unions - own[k] - own[others]

    for k in range(1, len(runs)):
        rate(k, np.arange(k))
    for _ in range(len(runs) - size):
        k, j = divmod(int(gains.argmax()), len(runs))
        runs[k], own[k], alive[j] = runs[k] + runs[j], own[k] + own[j] + gains[k, j], False
        gains[j] = gains[:, j] = -np.inf
        rate(k, np.flatnonzero(alive & (np.arange(len(runs)) != k)))
    return runs[alive]


def stretches(rng: np.random.Generator, steps: int, most: int) -> np.ndarray:
    """All the steps; or ``most`` of them, in stretches spread along the series."""
    if steps <= most:
        return np.arange(steps)
    count = 40
    firsts = np.arange(count) * (steps // count) + rng.integers((steps - most) // count + 1)
    return (firsts[:, None] + np.arange(most // count)).ravel()
