# SPDX-License-Identifier: Apache-2.0
"""The search for a chain's states: when to pass, when to move, when to stop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.chain import Chain
from numpyro_nonparam.engine.progress import Progress, Stopping, compatible, listed_clusters
from numpyro_nonparam.engine.regimes.ascent import Ascent, State, Steps
from numpyro_nonparam.engine.regimes.moves import Move, Proposer, agglomerate, apply, stretches
from numpyro_nonparam.engine.threads import serial_blas

MOST_REGIMES = 200
"""Where growth stops if nothing else stops it."""
QUICK = Stopping(1e-4, 200)
"""For a fit that only starts another."""

# A longer series starts from a fit to half as many of its steps, and passes over near misses.
_SHORT = 16_000
_RUNS, _SEEDS, _SEED_STEPS = 64, 16, 25
_NEAR_MISSES, _TRIAL_PASSES = 4, 6
# A rough search looks for splits this often.
_ROUGH_GROWTHS = 2
# A state with many parameters keeps whatever steps it has fitted, so past this many states and
# statistics, the search is made twice.
_FEW_STATES, _FEW_STATISTICS = 3, 50


class Result(NamedTuple):
    state: State
    progress: Progress
    listed: np.ndarray
    """Which states count as regimes."""
    needed: int
    """More than the truncation if that binds; otherwise the number of regimes."""


@serial_blas()
def fit_chain(
    rng: np.random.Generator,
    steps: Steps,
    chain: Chain,
    stopping: Stopping,
    *,
    limit: int = MOST_REGIMES,
    is_rough: bool = False,
) -> Result:
    """
    Fit a hidden Markov model from scratch.

    :param limit: how far past the truncation to look, to learn whether it binds.
    :param is_rough: whether to try only the moves that are cheap and promising.
    """

    def start() -> tuple[_Search, State]:
        search = _Search(
            rng, Ascent(steps, replace(chain, truncation=None)), limit, stopping, is_rough
        )
        return search, search.run(search.seed())

    search, state = start()
    is_large = state.size > _FEW_STATES and state.statistics.shape[1] > _FEW_STATISTICS
    if is_large and search.is_short and not is_rough:
        search, state = max((search, state), start(), key=lambda pair: pair[1].bound)
    listed = search.regimes(state)
    needed, cap = int(listed.sum()), chain.truncation
    if cap is None or state.size < cap:
        return Result(state, search.progress, listed, needed)

    while state.size > cap:
        merge = max(Proposer(rng, search.ascent, state).merges(), key=lambda move: move.gain)
        state = search.ascent.restart(*apply(search.ascent.chain, [merge], state), state.hyper)
    search = _Search(rng, Ascent(steps, chain), cap, stopping, is_rough)
    state = search.run(search.ascent.restart(*apply(chain, [], state), state.hyper))
    return Result(state, search.progress, search.regimes(state), needed)


class _Search:
    """Alternates passes and moves. Every state that it adopts has a higher bound than the last."""

    def __init__(
        self,
        rng: np.random.Generator,
        ascent: Ascent,
        limit: int,
        stopping: Stopping,
        is_rough: bool,
    ) -> None:
        self.is_rough, self.growths = is_rough, _ROUGH_GROWTHS if is_rough else np.inf
        self.rng, self.ascent, self.limit, self.stopping = rng, ascent, limit, stopping
        self.progress, self.is_short = Progress(stopping), len(ascent.steps) <= _SHORT
        self.splits: list[tuple[np.ndarray, list[Move]]] = []

    def seed(self) -> State:
        """Too many states, each made of similar runs; or the fit to a part of a long series."""
        steps, chain = self.ascent.steps, self.ascent.chain
        present = np.flatnonzero(steps.kept)
        if not self.is_short:
            part = steps.take(present[stretches(self.rng, len(present), _SHORT // 2)])
            state = fit_chain(self.rng, part, chain, QUICK, limit=self.limit).state
            return self.ascent.restart(state.statistics, state.counts, state.hyper, tune=True)
        count = int(np.clip(len(present) // _SEED_STEPS, 1, _RUNS))
        firsts = (np.arange(1, count) + self.rng.uniform(-0.5, 0.5)) * len(present) / count
        edges = np.r_[0, present[firsts.astype(int)], len(steps)]
        statistics, hyper = steps.totals(edges), steps.family.initial_hyper()
        for _ in range(5):
            hyper = steps.family.tune(hyper, statistics)
        statistics = agglomerate(steps.family, hyper, statistics, min(_SEEDS, self.limit))
        counts = chain.fit(np.diag(statistics[:, 0]), np.ones(len(statistics)))
        return self.ascent.restart(statistics, counts, hyper, tune=True)

    def run(self, state: State) -> State:
        progress, tolerance = self.progress, self.stopping.tolerance
        progress.record(state.bound, state.size)
        while not progress.exhausted:
            state, drift = self._settle(state, 4, 100 * tolerance)
            if progress.exhausted:
                break
            if moved := self._move(state, drift):
                state = moved
                progress.record(state.bound, state.size)
                continue
            before = state.bound
            state, drift = self._settle(state, 200, tolerance)
            # If settling changed little, the moves that just failed would fail again.
            if drift == 0 and state.bound - before < 2 + 100 * tolerance * len(self.ascent.steps):
                progress.converged = True
                break
        return state

    def regimes(self, state: State) -> np.ndarray:
        ascent, union = self.ascent, Proposer(self.rng, self.ascent, state).union

        def merge_gain(k: int, hosts: list[int]) -> float:
            best = max((union((k, j)) for j in hosts), key=lambda move: move.gain)
            trial = ascent.restart(*apply(ascent.chain, [best], state), state.hyper, tune=True)
            return ascent.step(ascent.step(trial, True), True).bound - state.bound

        return listed_clusters(state.statistics[:, 0], merge_gain)

    def _settle(self, state: State, passes: int, tolerance: float) -> tuple[State, float]:
        """Make passes. Also returns the last gain, or 0 once that is under ``tolerance`` a step."""
        gain, least = np.inf, max(tolerance * len(self.ascent.steps), 1e-4)
        for index in range(passes):
            if self.progress.exhausted:
                break
            following = self.ascent.step(state, tune := index % 3 == 0 or not self.is_short)
            if (gain := following.bound - state.bound) > 0:
                state = following
                self.progress.record(state.bound, state.size)
            if gain <= 0 or (tune and gain < least):
                return state, 0.0
        return state, gain

    def _move(self, state: State, drift: float) -> State | None:
        proposer, room = Proposer(self.rng, self.ascent, state), self.limit - state.size
        splits = partial(proposer.splits, self.splits)
        kinds: list[Callable[[], list[Move]]] = [proposer.merges, proposer.transfers]
        if room > 0 and self.growths > 0:
            kinds += [splits, proposer.births]
        near_misses = []
        for kind in kinds:
            self.growths -= kind is splits
            moves = sorted(kind(), key=lambda move: -move.gain)
            hopeful = [move for move in moves if move.gain > 0]
            batch = compatible(hopeful, room)
            while len(batch) > 1:
                if moved := self._try(state, drift, batch):
                    return moved
                batch = batch[: len(batch) // 2]
            for move in hopeful[:_NEAR_MISSES]:
                if moved := self._try(state, drift, [move]):
                    return moved
            near_misses += moves[len(hopeful) :][:_NEAR_MISSES]
        if self.is_rough:
            return None
        # Estimates hold the other states and the hyperparameters still, so these may yet win.
        deletions = sorted(proposer.deletions(), key=lambda move: -move.gain)
        for move in deletions[:_NEAR_MISSES] + near_misses * self.is_short:
            if (self.is_short or move.gain > 0) and (moved := self._try(state, drift, [move])):
                return moved
        return None

    def _try(self, state: State, drift: float, moves: list[Move]) -> State | None:
        """The state after the moves and a short refit, if its bound is higher."""
        ascent = self.ascent
        trial = ascent.restart(*apply(ascent.chain, moves, state), state.hyper, tune=True)
        for left in range(_TRIAL_PASSES, -1, -1):
            # Growth must also beat what the same passes would have gained without it.
            margin = 0 if trial.size < state.size else 0.5 + (_TRIAL_PASSES - left + 1) * drift
            shortfall = state.bound + margin - trial.bound
            if shortfall < 0:
                return trial
            if not left:
                break
            previous, trial = trial, ascent.step(trial, tune=left % 2 == 1)
            if left * (trial.bound - previous.bound) < shortfall:
                break
        return None
