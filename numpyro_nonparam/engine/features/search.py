# SPDX-License-Identifier: Apache-2.0
"""The search for a set of features: deletions, changes of basis and births, judged by the bound."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Protocol

import numpy as np

from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.features import proposals
from numpyro_nonparam.engine.features.linear import State
from numpyro_nonparam.engine.features.proposals import Move
from numpyro_nonparam.engine.progress import Progress, Stopping

MOST_FEATURES = 200

# A new feature must win by odds of 100 to 1, as it is the best of many tried.
_BIRTH_MARGIN = np.log(100)
# Multiplications to spend on one step of all the moves of one kind, beyond the first few.
EFFORT = 3e7
_NOWHERE = Checkpoint()


def elbow_room(cap: int) -> int:
    """How many features a search may hold on its way to at most ``cap``."""
    return 3 * cap // 2 + 8


class Problem(Protocol):
    """
    A likelihood's steps, as in :class:`LinearFeatures`. A state has ``probs``, of shape
    ``(K, rows)``, and ``bound``.
    """

    num_rows: int
    is_discrete: bool

    def cost(self, size: int) -> float: ...

    def refit(self, state: Any, probs: np.ndarray, sources: np.ndarray) -> Any: ...

    def step(self, state: Any, thorough: bool) -> Any: ...

    def residuals(self, state: Any) -> np.ndarray: ...

    def effects(self, state: Any) -> np.ndarray: ...

    def strengths(self, state: Any) -> np.ndarray: ...


class FeatureSearch:
    """
    :param limit: the most features that a state may have.
    :param weighted: whether a feature's effect varies in size and sign from row to row.
    :param fixed: how many features earlier rows hold in place.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        problem: Problem,
        stopping: Stopping,
        limit: int,
        weighted: bool = False,
        fixed: int = 0,
    ) -> None:
        self.fixed = fixed
        self.rng, self.problem, self.limit, self.weighted = rng, problem, limit, weighted
        self.progress = Progress(stopping)
        self.fine = max(stopping.tolerance * problem.num_rows, 1e-3 * (stopping.tolerance > 0))
        self.rough = max(0.1, 2e-3 * problem.num_rows)

    def settle(self, state: Any, target: float = -np.inf) -> Any:
        """Step until the gains are small, or too small to reach ``target``."""
        for step in range(50):
            last, state = state, self.problem.step(state, thorough=step % 4 == 0)
            gain = state.bound - last.bound
            if not gain >= self.rough or state.bound + 5 * gain < target:
                return state if gain >= 0 or len(state.probs) < len(last.probs) else last
        return state

    def run(self, state: Any, changes_of_basis: bool = True, place: Checkpoint = _NOWHERE) -> Any:
        """Make moves until none helps. Only a linear problem can resume from a ``place``."""
        kinds: list[Callable[[Any], Iterator[Move]]] = [self._deletions, self._births]
        if changes_of_basis:
            kinds = [self._reorientations, self._deletions, self._merges, self._births]
            kinds += [self._regroupings, self._complements, self._exchanges]
        state, failures, turn = self._resume(place) or (self._record(self.settle(state)), 0, 0)
        while failures < len(kinds) and not self.progress.exhausted:
            better = self._first_better(state, kinds[turn % len(kinds)](state))
            if better is None:
                failures, turn = failures + 1, turn + 1
            else:
                state, failures = self._record(better), 0
            self._save(place, state, failures, turn)
        return state

    def _save(self, place: Checkpoint, state: Any, *position: int) -> None:
        place.save((state, position, np.array(self.progress.bounds)))

    def _resume(self, place: Checkpoint) -> Any:
        if saved := place.load():
            self.progress.bounds = saved[2].tolist()
            return State.restore(saved[0]), *saved[1]
        return None

    def converge(self, state: Any, place: Checkpoint = _NOWHERE) -> Any:
        """Step until the bound comes to rest."""
        state, self.progress.converged = self._resume(place) or (state, self.progress.converged)
        while not (self.progress.exhausted or self.progress.converged):
            trial = self.problem.step(state, thorough=False)
            self.progress.converged = not trial.bound - state.bound > self.fine
            if trial.bound > state.bound:
                state = self._record(trial)
            self._save(place, state, self.progress.converged)
        return state

    def wants_more(self, state: Any) -> bool:
        """
        With no room to try a birth: whether the residuals split far better than they do once each
        column is shuffled on its own.
        """

        def gain(table: np.ndarray) -> float:
            cuts, gains = proposals.splits(self.rng, table, self.problem.is_discrete)
            return gains[cuts.sum(axis=1) >= 5].max(initial=0)  # a few stray rows are no evidence

        residuals = self.problem.residuals(state)
        return gain(residuals) > 2 * gain(self.rng.permuted(residuals, axis=0)) + _BIRTH_MARGIN

    def finish(self, bound: float) -> Progress:
        """
        The record, moved by a constant so that it ends at ``bound``. The search integrates the
        chances out, so its own bound is not quite that of the guide which it leads to.
        """
        self.progress.bounds = [b + bound - self.progress.bounds[-1] for b in self.progress.bounds]
        return self.progress

    def _record(self, state: Any) -> Any:
        self.progress.record(state.bound, len(state.probs))
        return state

    def _first_better(self, state: Any, moves: Iterator[Move]) -> Any:
        size, places = len(state.probs), np.arange(self.fixed)
        moves = (move for move in moves if np.array_equal(move.sources[: self.fixed], places))
        for move in islice(moves, 3 + int(EFFORT / self.problem.cost(size + 1))):
            growth = len(move.probs) - size
            # More steps alone gain a little, which must not pass for the move's own gain.
            margin = 3 * self.rough + _BIRTH_MARGIN * max(growth, 0) if growth >= 0 else 0.0
            trial = self.settle(self.problem.refit(state, *move), state.bound + margin)
            if trial.bound > state.bound + margin:
                return trial
        return None

    def _deletions(self, state: Any) -> Iterator[Move]:
        strengths = self.problem.strengths(state)
        strengths = np.where(np.arange(len(strengths)) < self.fixed, np.inf, strengths)
        order = np.argsort(strengths)
        if np.sum(idle := strengths < _BIRTH_MARGIN) > 1:
            yield proposals.removed(state.probs, np.flatnonzero(idle))
        for k in order:
            yield proposals.removed(state.probs, k)

    def _reorientations(self, state: Any) -> Iterator[Move]:
        if not self.weighted:
            yield from proposals.reoriented(state.probs, self.problem.effects(state))

    def _merges(self, state: Any) -> Iterator[Move]:
        effects = self.problem.effects(state)
        yield from proposals.merges(state.probs, effects, self.weighted)
        if not self.weighted:
            yield from proposals.reductions(state.probs, effects)

    def _regroupings(self, state: Any) -> Iterator[Move]:
        if not self.weighted:
            effects, residuals = self.problem.effects(state), self.problem.residuals(state)
            yield from proposals.regroupings(self.rng, state.probs, effects, residuals)

    def _complements(self, state: Any) -> Iterator[Move]:
        for k in [] if self.weighted else np.argsort(-state.probs.sum(axis=1)).tolist():
            yield proposals.replaced(state.probs, k, 1 - state.probs[k])

    def _exchanges(self, state: Any) -> Iterator[Move]:
        if not self.weighted:
            yield from proposals.exchanges(state.probs)

    def _births(self, state: Any) -> Iterator[Move]:
        room = self.limit - len(state.probs)
        if room <= 0 or self.problem.num_rows < 2:
            return
        residuals = self.problem.residuals(state)
        if self.fixed:  # a feature that every new row has leaves no cut among them
            yield proposals.added(state.probs, np.ones((1, self.problem.num_rows)))
        if self.weighted:
            yield proposals.added(state.probs, proposals.sparse_sources(self.rng, residuals)[:room])
        cuts, gains = proposals.splits(self.rng, residuals, self.problem.is_discrete)
        batch = min(int(np.sum(gains > 0)), room, 1 + len(state.probs) // 2)
        if batch > 1:
            yield proposals.added(state.probs, cuts[:batch])
        # Without an intercept, or with loadings of one sign, it matters which side is on.
        for cut in [*cuts[:1], *(1 - cuts[:1]), *cuts[1:3]]:
            yield proposals.added(state.probs, cut[None])
