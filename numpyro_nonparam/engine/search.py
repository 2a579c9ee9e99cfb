# SPDX-License-Identifier: Apache-2.0
"""The search for a conjugate mixture's structure: when to pass, when to move, when to stop."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.ascent import Ascent, State, expectations
from numpyro_nonparam.engine.moves import Move, Proposer, apply
from numpyro_nonparam.engine.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.progress import Progress, Stopping, are_clusters, compatible
from numpyro_nonparam.engine.seeding import seed_labels
from numpyro_nonparam.engine.threads import serial_blas

MOST_COMPONENTS = 2000
"""Where growth stops if nothing else stops it."""

_USUAL_SEEDS, _MOST_SEEDS = 24, 512


class Result(NamedTuple):
    state: State
    progress: Progress
    listed: np.ndarray
    """Which components count as clusters."""
    needed: int
    """More than the truncation if that binds; otherwise the number of clusters."""


@serial_blas()
def fit_mixture(
    rng: np.random.Generator,
    rows: Rows,
    sticks: Sticks,
    stopping: Stopping,
    *,
    limit: int = MOST_COMPONENTS,
) -> Result:
    """
    Fit a mixture from scratch.

    :param limit: how far past the truncation to look, to learn whether it binds.
    """
    cap = sticks.truncation or limit
    # The finite Dirichlet is defined by its size, so there is nothing past that to look at.
    open_ended = sticks if sticks.symmetric else replace(sticks, truncation=None)
    search = _Search(rng, Ascent(rows, open_ended), cap if sticks.symmetric else limit, stopping)
    state = search.run(search.seed())
    listed = search.clusters(state)
    needed = int(listed.sum())
    if sticks.symmetric or sticks.truncation is None or state.size < cap:
        return Result(state, search.progress, listed, needed)

    while state.size > cap:
        merge = max(Proposer(rng, search.ascent, state).merges(), key=lambda move: move.gain)
        state = search.ascent.evaluate(apply([merge], state.totals.statistics), state.hyper)
    search = _Search(rng, Ascent(rows, sticks), cap, stopping)
    state = search.run(search.ascent.evaluate(state.totals.statistics, state.hyper))
    return Result(state, search.progress, search.clusters(state), needed)


class _Search:
    """Alternates passes and moves. Every state that it adopts has a higher bound than the last."""

    def __init__(
        self, rng: np.random.Generator, ascent: Ascent, limit: int, stopping: Stopping
    ) -> None:
        self.rng, self.ascent, self.limit, self.stopping = rng, ascent, limit, stopping
        self.progress = Progress(stopping)

    def seed(self) -> State:
        """Too many clusters, since merging is more reliable than splitting; or a sample's fit."""
        rows, family = self.ascent.rows, self.ascent.rows.family
        if not rows.on_host:
            sample = rows.take(self.rng.choice(len(rows), HOST_ROWS // 2, replace=False))
            rough = Stopping(1e-4, self.stopping.max_steps)
            state = fit_mixture(self.rng, sample, self.ascent.sticks, rough, limit=self.limit).state
            if self.ascent.can_leap:
                larger = Ascent(self.ascent.sample, self.ascent.sticks)
                state = larger.evaluate(
                    state.totals.statistics * len(rows) / len(sample), state.hyper
                )
                for _ in range(12):
                    state = larger.step(state)
                sample = larger.rows
            share = sample.weights.sum() / rows.weights.sum()
            return self.ascent.evaluate(state.totals.statistics / share, state.hyper)
        points = family.coordinates(rows.x)
        most = min(self.limit, _MOST_SEEDS, 1 + len(rows) // max(5, len(points) // 3))
        labels = seed_labels(self.rng, points, min(most, _USUAL_SEEDS), most)
        weights = (labels == np.arange(labels.max() + 1)[:, None]) * rows.weights
        hyper = family.initial_hyper()
        natural = np.tile(family.natural(family.prior(hyper)), (len(weights), 1))
        statistics = rows.score(natural)[1](weights)
        evidence = -np.inf
        for _ in range(30):
            if not rows.is_linear:
                statistics = rows.score(expectations(family, hyper, statistics)[0])[1](weights)
            hyper = family.tune(hyper, statistics)
            previous, evidence = evidence, family.log_evidence(hyper, statistics).sum()
            if abs(evidence - previous) < 0.01 * len(rows):
                break
        return self.ascent.evaluate(statistics, hyper)

    def run(self, state: State) -> State:
        progress, tolerance = self.progress, self.stopping.tolerance
        on_host = self.ascent.rows.on_host
        progress.record(state.bound, state.size)
        while not progress.exhausted:
            state, drift = self._settle(state, 4, tolerance * (100 if on_host else 1))
            if progress.exhausted:
                break
            if moved := self._move(state, drift):
                state = moved
                progress.record(state.bound, state.size)
                continue
            before = state.bound
            if drift or on_host:
                state, drift = self._settle(state, 200, tolerance)
            # If settling changed little, the moves that just failed would fail again.
            if drift == 0 and state.bound - before < 2 + 100 * tolerance * state.counts.sum():
                progress.converged = True
                break
        return state

    def clusters(self, state: State) -> np.ndarray:
        proposer = Proposer(self.rng, self.ascent, state)
        return are_clusters(state.counts, lambda component: proposer.best_unions[component])

    def _settle(self, state: State, steps: int, tolerance: float) -> tuple[State, float]:
        """Make passes. Also returns the last gain, or 0 once that is under ``tolerance`` a row."""
        # On large data, a fiftieth of a nat for each parameter is not worth another pass.
        least = 1e-4 if self.ascent.rows.on_host or not tolerance else state.statistics.size / 50
        gain = np.inf
        for step in range(steps):
            if self.progress.exhausted:
                break
            tune = step % 3 == 0 or not self.ascent.rows.on_host
            following = self.ascent.leap(state) or self.ascent.step(state, tune)
            gain, error = following.bound - state.bound, state.totals.error
            if gain > -error:
                state = following
                self.progress.record(state.bound, state.size)
            if gain <= 0 or (tune and gain < max(tolerance * state.counts.sum(), least, error)):
                return state, 0.0
        return state, gain

    def _move(self, state: State, drift: float) -> State | None:
        proposer = Proposer(self.rng, self.ascent, state)
        room = self.limit - state.size
        cheap: list[Callable[[], list[Move]]] = [proposer.merges]
        runners_up = []
        for kinds in cheap, [proposer.deletions, proposer.splits, proposer.births]:
            moves = [move for kind in kinds for move in kind() if move.growth <= room]
            moves.sort(key=lambda move: -move.gain)
            batch = compatible([move for move in moves if move.gain > 0], room)
            while batch:
                if moved := self._try(state, drift, batch, 2):
                    return moved
                batch = batch[: len(batch) // 2]
            runners_up += [[move] for move in moves[:2]]
        # Equal slices of one cluster teach the prior that clusters are that narrow, and then no
        # single merge pays. Merging all the touching pairs at once lets it unlearn that.
        touching = [m for m in proposer.merges() if m.gain > -m.children[0, 0] / 2]
        if len(touching) > 1:
            runners_up.append(compatible(sorted(touching, key=lambda move: -move.gain), room))
        # Estimates hold the other components and the hyperparameters still, so near misses may
        # win after a full refit. On small data that is cheap to find out.
        for batch in runners_up if self.ascent.rows.on_host else []:
            if moved := self._try(state, drift, batch, 8):
                return moved
        return None

    def _try(self, state: State, drift: float, moves: list[Move], steps: int) -> State | None:
        """The state after the moves and a short refit, if its bound is higher."""
        trial = self.ascent.evaluate(apply(moves, state.totals.statistics), state.hyper, tune=True)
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
