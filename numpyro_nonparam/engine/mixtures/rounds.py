# SPDX-License-Identifier: Apache-2.0
"""Rounds of passes and moves, from a given start to a local optimum of a mixture's bound."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.mixtures.ascent import Ascent, State
from numpyro_nonparam.engine.mixtures.moves import Move, Proposer, apply
from numpyro_nonparam.engine.mixtures.steps import Totals, is_wide
from numpyro_nonparam.engine.progress import Progress, Stopping, compatible, listed_clusters

# A round of dear moves costs about so many passes, and so many rounds may gain less than those.
_ROUND, _PATIENCE = 8, 4


class _Place(NamedTuple):
    """Where a search stands: in its ``rough`` passes, ``move``, ``fine`` passes, or ``done``."""

    stage: str = "rough"
    step: int = 0
    drift: float = 0.0
    """The gain of the last pass, unless that was too small to count."""
    before: float = 0.0
    """The bound when the moves last failed."""
    stalls: int = 0
    """How many rounds of dear moves in a row have gained less than they cost."""


class Search:
    """Alternates passes and moves. Every state that it adopts has a higher bound than the last."""

    def __init__(
        self,
        rng: np.random.Generator,
        ascent: Ascent,
        limit: int,
        stopping: Stopping,
        checkpoint: Checkpoint,
    ) -> None:
        self.rng, self.ascent, self.limit, self.stopping = rng, ascent, limit, stopping
        self.progress, self.checkpoint = Progress(stopping), checkpoint

    def run(self, start: Callable[[], State]) -> State:
        """Search from the checkpoint if there is one, and otherwise from ``start()``."""
        progress = self.progress
        if saved := self.checkpoint.load():
            state, place, progress.bounds = State(*saved[0]), _Place(*saved[1]), saved[2].tolist()
            state = state._replace(totals=Totals(*state.totals))
        else:
            state, place = start(), _Place()
            progress.record(state.bound, state.size)
        while True:
            self.checkpoint.save((state, place, np.array(progress.bounds)))
            progress.converged = place.stage == "done"
            if progress.converged or progress.exhausted:
                return state
            state, place = self._advance(state, place)

    def _advance(self, state: State, place: _Place) -> tuple[State, _Place]:
        """One pass, or one round of moves."""
        rows, tolerance = self.ascent.rows, self.stopping.tolerance
        if place.stage == "move":
            moved, stalls = self._move(state, place)
            if moved:
                self.progress.record(moved.bound, moved.size)
                # While many seeds are still merging, two rough passes will do.
                is_merging = rows.on_host and moved.size < state.size - 1
                return moved, _Place(step=2 * is_merging, stalls=stalls)
            is_settled = not (place.drift or rows.on_host)
            return state, _Place("done" if is_settled else "fine", 0, 0.0, state.bound, stalls)
        is_rough = place.stage == "rough"
        slack = 100 if is_rough and rows.on_host else 1
        state, drift = self._pass(state, place, tolerance * slack)
        if drift and place.step + 1 < (4 if is_rough else 200):
            return state, place._replace(step=place.step + 1, drift=drift)
        if is_rough:
            return state, _Place("move", drift=drift, stalls=place.stalls)
        # If settling changed little, the moves that just failed would fail again.
        little = 2 + 100 * tolerance * rows.total_weight + 3 * rows.on_host * self._least(state)
        is_same = state.bound - place.before < little
        return state, _Place("done" if is_same and not drift else "rough", stalls=place.stalls)

    def clusters(self, state: State) -> np.ndarray:
        unions = Proposer(self.rng, self.ascent, state).unions
        return listed_clusters(
            state.counts, lambda k, hosts: max(m.gain for m in unions([(k, j) for j in hosts]))
        )

    def _pass(self, state: State, place: _Place, tolerance: float) -> tuple[State, float]:
        """Also returns the gain, or 0 once that is under ``tolerance`` a row."""
        rows = self.ascent.rows
        tune = place.step % 3 == 0 or not rows.on_host
        leap = self.ascent.leap(state)
        following = leap or self.ascent.step(state, tune)
        gain, error = following.bound - state.bound, state.totals.error
        if gain > -error:
            state = following
            self.progress.record(state.bound, state.size)
        # Each leap covers much of the way that is left, so two of them foretell the next.
        coming = gain * (gain / place.drift) ** 0.5 if leap and 0 < gain < place.drift else gain
        least = max(tolerance * rows.total_weight, self._least(state), error)
        return state, 0.0 if gain <= 0 or (tune and coming < least) else gain

    def _least(self, state: State) -> float:
        """
        The gain that is not worth another pass: a fiftieth of a nat for each parameter on large
        data, and far less on small data.
        """
        rows, size = self.ascent.rows, state.statistics.size
        if self.stopping.tolerance and not rows.on_host:
            return size / 50
        is_dear = self.stopping.tolerance and is_wide(state.statistics.shape[1], rows.width)
        return size / 10_000 if is_dear else 1e-4

    def _move(self, state: State, place: _Place) -> tuple[State | None, int]:
        """
        The state after a round of moves, if any helped, and the new count of stalls.

        Real data are never a finite mixture, so some move nearly always gains a little. Once rounds
        stop paying for themselves, only merges and births are tried.
        """
        proposer, drift, stalls = Proposer(self.rng, self.ascent, state), place.drift, place.stalls
        room, merges, runners_up = self.limit - state.size, proposer.merges(), []
        patience = 1 if is_wide(state.statistics.shape[1], self.ascent.rows.width) else _PATIENCE
        dear = [proposer.deletions, *[proposer.splits] * (room > 0)] * (stalls < patience)
        dear += [proposer.births] * (room > 0)
        rounds: list[list[Callable[[], list[Move]]]] = [[lambda: merges], dear]
        for is_dear, kinds in enumerate(rounds):
            moves = [move for kind in kinds for move in kind() if move.growth <= room]
            moves.sort(key=lambda move: -move.gain)
            batch = compatible([move for move in moves if move.gain > 0], room)
            while batch:
                if moved := self._try(state, drift, batch, 2):
                    if is_dear:
                        is_stalled = moved.bound - state.bound < _ROUND * self._least(state)
                        stalls = (stalls + 1) * is_stalled
                    return moved, stalls
                batch = batch[: len(batch) // 2]
            runners_up += [[m] for m in moves[:2] if m.gain > -20 - m.children[:, 0].sum() / 2]
        # Equal slices of one cluster teach the prior that clusters are that narrow, and then no
        # single merge pays. Merging all the touching pairs at once lets it unlearn that.
        touching = [m for m in merges if m.gain > -m.children[0, 0] / 2]
        if len(touching) > 1:
            runners_up.append(compatible(sorted(touching, key=lambda move: -move.gain), room))
        # Estimates hold the other components and the hyperparameters still, so near misses may
        # win after a full refit. On small data that is cheap to find out.
        for batch in runners_up if self.ascent.rows.on_host else []:
            if moved := self._try(state, drift, batch, 8):
                return moved, stalls
        return None, stalls

    def _try(self, state: State, drift: float, moves: list[Move], steps: int) -> State | None:
        """The state after the moves and a short refit, if its bound is higher."""
        statistics = apply(moves, state.totals.statistics, self.ascent.fixed)
        trial = self.ascent.evaluate(statistics, state.hyper, tune=True)
        for step in range(steps + 1):
            # Growth must also beat what the same passes would have gained without it.
            margin = 0 if trial.size < state.size else 0.5 + (step + 1) * drift
            shortfall = state.bound + margin + 3 * state.totals.error - trial.bound
            if shortfall < 0:
                return trial
            if step == steps:
                break
            previous, trial = trial, self.ascent.step(trial)
            if (steps - step) * (trial.bound - previous.bound) < shortfall:
                break
        return None
