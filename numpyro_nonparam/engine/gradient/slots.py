# SPDX-License-Identifier: Apache-2.0
"""
Moves for mixtures with no closed form.

The model fixes a number of *slots* for components, and is otherwise a black box. So a move only
rewrites responsibilities: the parameters are refitted to those, the labels are set free again, and
the bound decides.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.engine.gradient.descent import climb
from numpyro_nonparam.engine.progress import Progress, Stopping, compatible, listed_clusters
from numpyro_nonparam.engine.seeding import bisections

FLOOR = -1e25
"""Stands for the log of zero where an infinity would spoil a sum."""


class Labels(NamedTuple):
    """One mixture's rows, shared among its slots."""

    shares: np.ndarray
    """Responsibilities, of shape ``(slots, rows)``."""
    active: np.ndarray
    """Which slots may take rows."""
    evidence: np.ndarray
    """Each row's log density."""
    memory: Any = None
    """What else a pass found about these shares, such as a chain's transitions."""


class Evaluation(NamedTuple):
    value: float
    gradient: np.ndarray
    labels: list[Labels]


Objective = Callable[[np.ndarray, list[Labels], bool], Evaluation]
"""The bound at a point. The labels give the sticks' counts and, if held, the responsibilities."""


class Mixture(NamedTuple):
    points: np.ndarray
    """The rows' positions, of shape ``(C, rows)``, for proposing splits."""
    weights: np.ndarray
    """How many times each row counts."""
    coordinates: np.ndarray | None
    """Each slot's coordinates in the point, ``(slots, P)``, if slots may be swapped freely."""
    by_position: bool
    """Whether components take the slots in order of their first coordinate, and not of size."""


class State(NamedTuple):
    point: np.ndarray
    evaluation: Evaluation

    @property
    def bound(self) -> float:
        return self.evaluation.value


class _Move(NamedTuple):
    parents: tuple[int, ...]
    children: list[tuple[int, np.ndarray]]
    """Each new component: the slot whose parameters it starts from, and its responsibilities."""

    @property
    def growth(self) -> int:
        return len(self.children) - len(self.parents)


class SlotSearch:
    """Refits and moves, for any number of mixtures that share one objective."""

    def __init__(self, objective: Objective, mixtures: list[Mixture], stopping: Stopping) -> None:
        self.objective, self.mixtures, self.stopping = objective, mixtures, stopping
        self.progress = Progress(stopping)
        rows = sum(mixture.weights.sum() for mixture in mixtures)
        self.fine = max(stopping.tolerance * rows, 1e-3 * (stopping.tolerance > 0))
        self.rough = max(0.05, 10 * self.fine)

    def refit(self, point: np.ndarray, labels: list[Labels], target: float = -np.inf) -> State:
        """Fit the parameters to the labels, then both together, unless ``target`` is hopeless."""
        return self.settle(self.settle(point, labels, True).point, labels, False, target)

    def settle(
        self, point: np.ndarray, labels: list[Labels], held: bool, target: float = -np.inf
    ) -> State:
        start = State(point, self.objective(point, labels, held))
        tolerance = self.rough * (4 if held else 1)
        return deque(chain([start], self._steps(start, held, tolerance, target, 300)), maxlen=1)[0]

    def _steps(
        self, state: State, held: bool, tolerance: float, target: float, limit: int
    ) -> Iterator[State]:
        def evaluate(point: np.ndarray, last: Evaluation) -> Evaluation:
            return self.objective(point, last.labels, held)

        bounds = [state.bound]
        for point, evaluation in climb(evaluate, *state) if np.isfinite(state.bound) else ():
            yield State(point, evaluation)
            bounds.append(evaluation.value)
            recent = bounds[-1] - bounds[max(len(bounds) - 3, 0)]
            settled = len(bounds) > 2 and recent < tolerance
            hopeless = not held and len(bounds) > 3 and bounds[-1] + 8 * recent < target
            if settled or hopeless or len(bounds) > limit:
                return

    def run(self, state: State, births_only: bool = False) -> State:
        """Make moves until none helps, then converge."""
        self._record(state)
        moved = True
        while moved and not self.progress.exhausted:
            moved = False
            for index in range(len(self.mixtures)):
                kinds = [self._empties, self._merges, self._deletions, self._splits]
                for kind in [self._births] if births_only else [*kinds, self._births]:
                    while not self.progress.exhausted and (
                        better := self._improve(state, index, kind(state, index))
                    ):
                        state, moved = self._record(better), True
        room = self.stopping.max_steps - len(self.progress.bounds)
        for state in self._steps(state, False, self.fine, -np.inf, room) if room > 0 else ():  # noqa: B020
            self._record(state)
        self.progress.converged = not self.progress.exhausted
        return state

    def clusters(self, state: State, index: int) -> np.ndarray:
        """Which of a mixture's slots count as clusters."""
        _, shares, counts = self._clusters(state, index)

        def merge_gain(k: int, hosts: list[int]) -> float:
            j = next(j for j in self._neighbours(state, index)[k] if j in hosts)
            move = _Move((k, j), [(j, shares[k] + shares[j])])
            return self._apply(state, index, [move], -np.inf).bound - state.bound

        return listed_clusters(counts, merge_gain)

    def _record(self, state: State) -> State:
        size = sum(labels.active.sum() for labels in state.evaluation.labels)
        self.progress.record(state.bound, int(size))
        return state

    def _improve(self, state: State, index: int, moves: list[_Move]) -> State | None:
        """Try many moves in one refit. If that fails, retry the promising ones singly."""
        labels, weights = state.evaluation.labels[index], self.mixtures[index].weights
        room = int(np.sum(~labels.active))
        while batch := compatible(moves, room):
            moves = [move for move in moves if not any(move is other for other in batch)]
            trial = self._apply(state, index, batch, state.bound)
            if self._is_better(trial, state, batch):
                return trial
            if len(batch) == 1:
                continue
            # Each move's effect on the likelihood shows in its own rows.
            change = (
                np.nan_to_num(trial.evaluation.labels[index].evidence - labels.evidence) * weights
            )
            scored = []
            for move in batch:
                share = sum(shares for _, shares in move.children)
                price = 2 if move.growth > 0 else self._highest_price(index, share @ weights)
                scored.append((share @ change - move.growth * price, move))
            for gain, move in sorted(scored, key=lambda pair: -pair[0]):
                if gain > 0 and self._is_better(
                    trial := self._apply(state, index, [move], state.bound), state, [move]
                ):
                    return trial
        return None

    def _highest_price(self, index: int, rows: float) -> float:
        """A generous guess at what one more component takes from the bound."""
        coordinates = self.mixtures[index].coordinates
        return np.inf if coordinates is None else (coordinates.shape[1] + 2) * (4 + np.log1p(rows))

    def _is_better(self, trial: State, state: State, moves: list[_Move]) -> bool:
        growth = sum(move.growth for move in moves)
        return trial.bound > state.bound + (0 if growth < 0 else max(1, 4 * self.rough))

    def _apply(self, state: State, index: int, moves: list[_Move], target: float) -> State:
        labels = list(state.evaluation.labels)
        parents = {parent for move in moves for parent in move.parents}
        columns = [
            (k, labels[index].shares[k]) for k in np.flatnonzero(labels[index].active).tolist()
        ]
        columns = [column for column in columns if column[0] not in parents]
        columns += [child for move in moves for child in move.children]
        point, labels[index] = arrange(self.mixtures[index], state.point, labels[index], columns)
        return self.refit(point, labels, target)

    def _clusters(self, state: State, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The active slots, smallest first; every slot's responsibilities; and its count."""
        shares, active, *_ = state.evaluation.labels[index]
        counts = shares @ self.mixtures[index].weights
        return np.array([k for k in np.argsort(counts) if active[k]]), shares, counts

    def _empties(self, state: State, index: int) -> list[_Move]:
        slots, shares, counts = self._clusters(state, index)
        empty = [k for k in slots[:-1] if counts[k] < 0.5]
        heir = slots[-1]
        return [_Move((*empty, heir), [(heir, shares[heir])])] if empty else []

    def _neighbours(self, state: State, index: int) -> dict[int, list[int]]:
        """For each cluster, the others, by how many rows they share and then by distance."""
        slots, shares, counts = self._clusters(state, index)
        shares, counts, points = shares[slots], counts[slots] + 1e-10, self.mixtures[index].points
        centres = (shares * self.mixtures[index].weights) @ points.T / counts[:, None]
        distances = ((centres[:, None] - centres) ** 2).sum(axis=-1)
        closeness = (shares @ shares.T) / counts[:, None] + 1e-3 / (1 + distances)
        np.fill_diagonal(closeness, -np.inf)
        return dict(zip(slots, slots[np.argsort(-closeness, axis=1)[:, :-1]].tolist(), strict=True))

    def _merges(self, state: State, index: int) -> list[_Move]:
        _, shares, counts = self._clusters(state, index)
        near = self._neighbours(state, index)
        pairs = [
            tuple(sorted((k, j), key=lambda i: (counts[i], i))) for k in near for j in near[k][:1]
        ]
        return [_Move((k, j), [(j, shares[k] + shares[j])]) for k, j in dict.fromkeys(pairs)]

    def _deletions(self, state: State, index: int) -> list[_Move]:
        """Share out the rows of a cluster that overlaps several others."""
        _, shares, counts = self._clusters(state, index)
        moves = []
        for k, others in self._neighbours(state, index).items():
            heirs = [j for j in others[:3] if shares[k] @ shares[j] > 0.01 * counts[k]]
            if len(heirs) > 1:
                portions = shares[heirs] / (shares[heirs].sum(axis=0) + 1e-300)
                children = list(zip(heirs, shares[heirs] + portions * shares[k], strict=True))
                moves.append(_Move((k, *heirs), children))
        return moves

    def _splits(self, state: State, index: int) -> list[_Move]:
        slots, shares, _ = self._clusters(state, index)
        points, weights, *_ = self.mixtures[index]
        evidence, moves = state.evaluation.labels[index].evidence, []
        for k in map(int, slots[::-1]):
            rows = np.flatnonzero(shares[k] * weights > 0.01 * weights.mean())
            if len(rows) < 2:
                continue
            for cut in bisections(points[:, rows], (shares[k] * weights)[rows], evidence[rows])[
                ::-1
            ]:
                part = np.zeros_like(weights)
                part[rows[cut]] = shares[k, rows[cut]]
                moves.append(_Move((k,), [(k, part), (k, shares[k] - part)]))
        return moves

    def _births(self, state: State, index: int) -> list[_Move]:
        """Give the worst-explained row, with any as bad that lie near it, a component."""
        shares, _, evidence, _ = state.evaluation.labels[index]
        points, weights, *_ = self.mixtures[index]
        evidence = np.where(weights > 0, evidence, np.median(evidence))
        worst = evidence.argmin()
        # The worst of n ordinary rows lies about log n below the rest.
        if np.median(evidence) - evidence[worst] < np.log(len(evidence)) + 2:
            return []
        host = int(shares[:, worst].argmax())
        distances = ((points - points[:, [worst]]) ** 2).sum(axis=0)
        part = shares[host] * (distances <= np.quantile(distances[shares[host] > 0.1], 0.5) / 9)
        return [_Move((host,), [(host, part), (host, shares[host] - part)])]


def arrange(
    mixture: Mixture, point: np.ndarray, labels: Labels, columns: list[tuple[int, np.ndarray]]
) -> tuple[np.ndarray, Labels]:
    """
    Put components in the first slots: by size, as the sticks prefer, or by position, as ordered
    means and gates need.
    """
    sources = np.array([source for source, _ in columns])
    shares = np.array([shares for _, shares in columns])
    masses = shares * mixture.weights
    if mixture.by_position:
        order = np.argsort(masses @ mixture.points[0] / (masses.sum(axis=1) + 1e-300))
    else:
        order = np.argsort(-masses.sum(axis=1), kind="stable")
    if mixture.coordinates is not None:
        # Vacant slots hold a fit to the prior, which newly vacant ones can copy.
        origins = np.full(len(labels.active), np.argmin(labels.active))
        origins[: len(order)] = sources[order]
        point = point.copy()
        point[:, mixture.coordinates] = point[:, mixture.coordinates[origins]]
    shares = shares[order] / (shares.sum(axis=0) + 1e-300)
    shares = np.pad(shares, ((0, len(labels.active) - len(order)), (0, 0)))
    return point, Labels(shares, np.arange(len(shares)) < len(order), labels.evidence)
