# SPDX-License-Identifier: Apache-2.0
"""The search for a conjugate mixture's structure: when to pass, when to move, when to stop."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.ascent import Ascent, State, expectations
from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.members import without_copies
from numpyro_nonparam.engine.moves import Move, Proposer, apply
from numpyro_nonparam.engine.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.progress import Progress, Stopping, compatible, listed_clusters
from numpyro_nonparam.engine.seeding import seed_labels
from numpyro_nonparam.engine.steps import Totals, is_wide
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.families.base import Hyper

MOST_COMPONENTS = 2000
"""Where growth stops if nothing else stops it."""

_USUAL_SEEDS, _MOST_SEEDS = 24, 512
# A round of dear moves costs about so many passes, and so many rounds may gain less than those.
_ROUND, _PATIENCE = 8, 4


class Result(NamedTuple):
    state: State
    progress: Progress
    listed: np.ndarray
    """Which components count as clusters."""
    needed: int
    """More than the truncation if that binds; otherwise the number of clusters."""


class Earlier(NamedTuple):
    """What a fit to earlier rows found."""

    statistics: np.ndarray
    hyper: Hyper
    settled: np.ndarray
    """The statistics of those earlier rows that are not fitted again."""
    reopened: int
    """The number that are. They come before the new rows."""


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


@serial_blas()
def fit_mixture(
    rng: np.random.Generator,
    rows: Rows,
    sticks: Sticks,
    stopping: Stopping,
    limit: int = MOST_COMPONENTS,
    earlier: Earlier | None = None,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """
    Fit a mixture, from scratch or on top of an earlier fit, whose components then come first.

    :param limit: how far past the truncation to look, to learn whether it binds.
    """
    cap = sticks.truncation or limit
    # The finite Dirichlet is defined by its size, so there is nothing past that to look at.
    open_ended = sticks if sticks.symmetric else replace(sticks, truncation=None)
    checkpoint, past = checkpoint or Checkpoint(), earlier and earlier.settled
    ascent, room = Ascent(rows, open_ended, past), cap if sticks.symmetric else limit
    search = _Search(rng, ascent, room, stopping, checkpoint.within("free"))
    state = search.run(lambda: search.seed(earlier))
    listed = search.clusters(state)
    needed = int(listed.sum())
    if sticks.symmetric or sticks.truncation is None or state.size < cap:
        return Result(state, search.progress, listed, needed)

    while state.size > cap:
        merge = max(Proposer(rng, search.ascent, state).merges(), key=lambda move: move.gain)
        state = ascent.evaluate(apply([merge], state.totals.statistics, ascent.fixed), state.hyper)
    search = _Search(rng, Ascent(rows, sticks, past), cap, stopping, checkpoint.within("capped"))
    state = search.run(lambda: search.ascent.evaluate(state.totals.statistics, state.hyper))
    return Result(state, search.progress, search.clusters(state), needed)


def _from_geometry(
    rng: np.random.Generator,
    rows: Rows,
    limit: int,
    earlier: Earlier | None,
    usual: int = _USUAL_SEEDS,
) -> tuple[np.ndarray, Hyper]:
    family = rows.family
    points = family.coordinates(rows.x)
    most = min(limit, _MOST_SEEDS, 1 + len(rows) // max(5, len(points) // 3))
    labels = seed_labels(rng, points, min(most, usual), most)
    weights = (labels == np.arange(labels.max() + 1)[:, None]) * rows.weights
    hyper = family.initial_hyper() if earlier is None else earlier.hyper
    natural = np.tile(family.natural(family.prior(hyper)), (len(weights), 1))
    statistics = rows.score(natural)[1](weights)
    evidence = -np.inf
    for _ in range(30):
        if not rows.is_linear:
            statistics = rows.score(expectations(family, hyper, statistics)[0])[1](weights)
        hyper = family.tune(hyper, statistics) if earlier is None else hyper
        previous, evidence = evidence, family.log_evidence(hyper, statistics).sum()
        if abs(evidence - previous) < 0.01 * len(rows):
            break
    return statistics, hyper


class _Search:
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

    def seed(self, earlier: Earlier | None) -> State:
        """Too many clusters, since merging is more reliable than splitting; or a sample's fit."""
        ascent, room = self.ascent, self.limit - self.ascent.fixed
        if earlier is not None and room <= 0:
            return ascent.evaluate(earlier.statistics, earlier.hyper)
        if ascent.rows.on_host:
            new = ascent.rows.take(slice(earlier.reopened, None)) if earlier else ascent.rows
            statistics, hyper = _from_geometry(self.rng, new, room, earlier)
        else:
            statistics, hyper = self._from_sample(room, earlier)
        if earlier is not None:
            statistics, hyper = np.vstack([earlier.statistics, statistics]), earlier.hyper
        return ascent.evaluate(statistics, hyper)

    def _from_sample(self, limit: int, earlier: Earlier | None) -> tuple[np.ndarray, Hyper]:
        rows, sticks, family = self.ascent.rows, self.ascent.sticks, self.ascent.rows.family
        size, length = HOST_ROWS // 2, family.natural(family.prior(family.initial_hyper())).size
        if is_wide(length, rows.width):
            # A sample can support few components of so many parameters, unless it is large too.
            size = max(size, 20 * length)
            if 4 * size > len(rows):
                sample = rows.take(self.rng.choice(len(rows), HOST_ROWS, replace=False))
                usual = int(np.clip(len(rows) // length, _USUAL_SEEDS, 2 * _USUAL_SEEDS))
                return _from_geometry(self.rng, sample, limit, earlier, usual)
        sample = without_copies(rows.take(self.rng.choice(len(rows), size, replace=False)))
        rough, place = Stopping(1e-4, self.stopping.max_steps), self.checkpoint.within("sample")
        state = fit_mixture(self.rng, sample, sticks, rough, limit, checkpoint=place).state
        if self.ascent.can_leap and len(self.ascent.sample) > size:
            larger = Ascent(self.ascent.sample, sticks)
            state = larger.evaluate(state.totals.statistics * len(rows) / len(sample), state.hyper)
            for _ in range(12):
                state = larger.step(state)
            sample = larger.rows
        return state.totals.statistics * rows.total_weight / sample.total_weight, state.hyper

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
                return moved, _Place(stalls=stalls)
            is_settled = not (place.drift or rows.on_host)
            return state, _Place("done" if is_settled else "fine", 0, 0.0, state.bound, stalls)
        is_rough = place.stage == "rough"
        slack = 100 if is_rough and rows.on_host else 1
        state, drift = self._pass(state, place.step, tolerance * slack)
        if drift and place.step + 1 < (4 if is_rough else 200):
            return state, place._replace(step=place.step + 1)
        if is_rough:
            return state, _Place("move", drift=drift, stalls=place.stalls)
        # If settling changed little, the moves that just failed would fail again.
        is_same = state.bound - place.before < 2 + 100 * tolerance * rows.total_weight
        return state, _Place("done" if is_same and not drift else "rough", stalls=place.stalls)

    def clusters(self, state: State) -> np.ndarray:
        unions = Proposer(self.rng, self.ascent, state).unions
        return listed_clusters(
            state.counts, lambda k, hosts: max(m.gain for m in unions([(k, j) for j in hosts]))
        )

    def _pass(self, state: State, step: int, tolerance: float) -> tuple[State, float]:
        """Also returns the gain, or 0 once that is under ``tolerance`` a row."""
        rows = self.ascent.rows
        tune = step % 3 == 0 or not rows.on_host
        following = self.ascent.leap(state) or self.ascent.step(state, tune)
        gain, error = following.bound - state.bound, state.totals.error
        if gain > -error:
            state = following
            self.progress.record(state.bound, state.size)
        if gain <= 0 or (
            tune and gain < max(tolerance * rows.total_weight, self._least(state), error)
        ):
            return state, 0.0
        return state, gain

    def _least(self, state: State) -> float:
        """On large data, a fiftieth of a nat for each parameter is not worth another pass."""
        is_exact = self.ascent.rows.on_host or not self.stopping.tolerance
        return 1e-4 if is_exact else state.statistics.size / 50

    def _move(self, state: State, place: _Place) -> tuple[State | None, int]:
        """
        The state after a round of moves, if any helped, and the new count of stalls.

        Real data are never a finite mixture, so some move nearly always gains a little. Once rounds
        stop paying for themselves, only merges and births are tried.
        """
        proposer, drift, stalls = Proposer(self.rng, self.ascent, state), place.drift, place.stalls
        room, merges, runners_up = self.limit - state.size, proposer.merges(), []
        patience = 1 if is_wide(state.statistics.shape[1], self.ascent.rows.width) else _PATIENCE
        dear = [proposer.deletions, proposer.splits] * (stalls < patience)
        rounds: list[list[Callable[[], list[Move]]]] = [[lambda: merges], [*dear, proposer.births]]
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
            runners_up += [[move] for move in moves[:2]]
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
