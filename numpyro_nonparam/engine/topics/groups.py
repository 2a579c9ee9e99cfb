# SPDX-License-Identifier: Apache-2.0
"""
Passes and moves for rows in groups that share the components of any family.

The components have their usual conjugate updates. As for topics, the proportions are integrated
out, and each row is weighed by the counts of its group's other folds.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.allocations.topics import Franchise, cell_sums, log_shares, optimism
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.mixtures.search import MOST_COMPONENTS, fit_mixture
from numpyro_nonparam.engine.mixtures.steps import add_up
from numpyro_nonparam.engine.progress import LISTING_ODDS, Progress, Stopping
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.engine.topics.corpus import FOLDS
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.ops.arrays import normalize

T = TypeVar("T")

_CHUNK = 4096
# Of each kind of move, this many of the likeliest are refitted, for this many passes.
_TRIALS, _TRIAL_PASSES = 3, 12


class GroupedRows(NamedTuple):
    rows: Rows
    groups: np.ndarray
    """Each row's group."""
    num_groups: int

    def each(self, function: Callable[[Rows, np.ndarray], T]) -> Iterator[T]:
        """``function`` of each chunk of rows and their groups."""
        return self.rows.each(
            lambda start, chunk: function(chunk, self.groups[start : start + _CHUNK]), _CHUNK
        )

    def sweep(self, natural: np.ndarray, log_weights: np.ndarray) -> list:
        """The statistics ``(K, F)``, the counts ``(groups, K)`` and the summed evidence."""

        def totals(chunk: Rows, groups: np.ndarray) -> tuple:
            log_likelihoods, summarize = chunk.score(natural)
            shares, evidence = normalize(log_likelihoods + log_weights[groups].T)
            counts = members(groups, self.num_groups, chunk.weights) @ shares.T
            return summarize(shares * chunk.weights), counts, evidence @ chunk.weights

        return add_up(self.each(totals))

    def logits(self, natural: np.ndarray, log_weights: np.ndarray, reduce: Callable) -> np.ndarray:
        """``reduce`` of each chunk's unnormalised log responsibilities ``(K, n)``, end to end."""
        parts = self.each(lambda chunk, own: reduce(chunk.score(natural)[0] + log_weights[own].T))
        return np.concatenate(list(parts))


def members(index: np.ndarray, num_groups: int, weights: np.ndarray) -> scipy.sparse.csc_array:
    """The matrix that sums rows by group."""
    return scipy.sparse.csc_array(
        (weights, index, np.arange(len(index) + 1)), (num_groups, len(index))
    )


class GroupState(NamedTuple):
    """What a pass found, and its estimate of the log evidence."""

    statistics: np.ndarray
    counts: np.ndarray
    """Of shape ``(folds, groups, K)``."""
    tables: np.ndarray
    concentration: float
    hyper: Hyper
    score: float = -np.inf

    @property
    def size(self) -> int:
        return len(self.tables)

    @property
    def sizes(self) -> np.ndarray:
        return self.counts.sum(axis=(0, 1))

    @property
    def pulls(self) -> np.ndarray:
        return self.concentration * self.tables / self.tables.sum()

    def mapped(self, matrix: np.ndarray) -> "GroupState":
        """The state whose components are these sums of the present ones: ``(new, K)``."""
        return self._replace(
            statistics=matrix @ self.statistics,
            counts=self.counts @ matrix.T,
            tables=matrix @ self.tables,
        )


class GroupSearch:
    """
    Starts from the mixture of the pooled rows, whose search sees all that does not need the groups.
    Then it merges and deletes clusters, and splits those that differ between groups.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        data: GroupedRows,
        franchise: Franchise,
        stopping: Stopping,
        cap: int = MOST_COMPONENTS,
    ) -> None:
        self.rng, self.data, self.franchise, self.cap = rng, data, franchise, cap
        self.family, self.progress, self.binds = data.rows.family, Progress(stopping), False
        self.sizes = np.bincount(data.groups, data.rows.weights, data.num_groups)
        self.log_seating = franchise.log_seating(self.sizes)
        cells = rng.integers(FOLDS, size=len(data.groups)) * data.num_groups + data.groups
        self.folded = GroupedRows(data.rows, cells, FOLDS * data.num_groups)

    @serial_blas()
    def run(self) -> GroupState:
        state = self.step(self._pooled())
        self.progress.record(state.score, state.size)
        state = self._settle(state)
        while not (self.progress.exhausted or self.progress.converged):
            if moved := self._move(state):
                self.progress.record(moved.score, moved.size)
                state = self._settle(moved)
            else:
                self.progress.converged = True
        while state.size > self.cap:
            state, self.binds = self._settle(self.step(next(self._merges(state)))), True
        return state

    def _pooled(self) -> GroupState:
        rough = Stopping(1e-4, self.progress.stopping.max_steps)
        fit = fit_mixture(self.rng, self.data.rows, Sticks.fixed(1.0), rough).state
        logs = np.broadcast_to(fit.log_weights, (self.folded.num_groups, fit.size))
        statistics, counts, _ = self.folded.sweep(fit.natural, logs)
        counts = counts.reshape(FOLDS, -1, fit.size)
        tables = np.minimum(counts.sum(axis=0), 1).sum(axis=0) + 1e-3
        concentration = self.franchise.group_concentration(tables.sum(), self.log_seating)[0]
        return GroupState(statistics, counts, tables, concentration, fit.hyper)

    def step(self, state: GroupState) -> GroupState:
        """Update the posterior from what the last pass found, and make another."""
        family, pulls = self.family, state.pulls
        hyper = family.tune(state.hyper, state.statistics)
        natural, divergences = expectations(family, hyper, state.statistics)
        logs = log_shares(pulls, np.maximum(state.counts.sum(axis=0) - state.counts, 0))
        statistics, counts, score = self.folded.sweep(natural, logs.reshape(-1, state.size))
        counts = counts.reshape(state.counts.shape)
        joined, excess = cell_sums(counts, pulls)
        tables = np.maximum(counts.sum(axis=(0, 1)) - joined, 1e-3)
        score += optimism(self.sizes, state.concentration).sum() - excess.sum()
        score += self.data.rows.log_base + family.log_hyperprior(hyper) - divergences.sum()
        score += self.franchise.log_occam(tables)
        concentration = self.franchise.group_concentration(tables.sum(), self.log_seating)[0]
        return GroupState(statistics, counts, tables, concentration, hyper, float(score))

    def _settle(self, state: GroupState) -> GroupState:
        least = max(self.progress.stopping.tolerance * self.sizes.sum(), 1e-3)
        while not self.progress.exhausted:
            held = state.sizes >= min(0.5, state.sizes.max())
            following = self.step(state.mapped(np.eye(state.size)[held]))
            gain = following.score - state.score if held.all() else np.inf
            if gain > 0:
                state = following
                self.progress.record(state.score, state.size)
            if not gain > least:
                break
        return state

    def _move(self, state: GroupState) -> GroupState | None:
        """The first move that raises the score after a short refit."""
        strays = (state.sizes < 5).sum()
        for trial in (*self._merges(state), *self._deletions(state), *self._splits(state)):
            score = -np.inf
            for left in range(_TRIAL_PASSES, 0, -1):
                trial = self.step(trial)
                # As in a mixture, a cluster of under five rows needs odds of 100 to 1.
                price = LISTING_ODDS * ((trial.sizes < 5).sum() - strays)
                shortfall = state.score + price + (trial.size > state.size) - trial.score
                if shortfall < 0:
                    return trial
                if left * (trial.score - score) < shortfall:
                    break
                score = trial.score
        return None

    def _merges(self, state: GroupState) -> Iterator[GroupState]:
        own, best = self.family.log_evidence(state.hyper, state.statistics), []
        for k in range(1, state.size):
            pooled = self.family.log_evidence(
                state.hyper, state.statistics[:k] + state.statistics[k]
            )
            gains = pooled - own[:k] - own[k]
            best.append((gains.max(), gains.argmax(), k))
        for _, j, k in sorted(best, reverse=True)[:_TRIALS]:
            matrix = np.eye(state.size)
            matrix[j, k] = 1
            yield state.mapped(np.delete(matrix, k, axis=0))

    def _deletions(self, state: GroupState) -> Iterator[GroupState]:
        for k in np.argsort(state.sizes)[: min(_TRIALS, state.size - 1)]:
            yield state.mapped(np.delete(np.eye(state.size), k, axis=0))

    def _splits(self, state: GroupState) -> Iterator[GroupState]:
        """Part a cluster's groups along the main axis of their rows' means and misfits."""
        data, family, trials = self.data, self.family, []
        natural = expectations(family, state.hyper, state.statistics)[0]
        logs = log_shares(state.pulls, state.counts.sum(axis=0))
        labels = data.logits(natural, logs, lambda logits: logits.argmax(axis=0))
        for k in range(state.size):
            own = np.flatnonzero(labels == k)
            groups, index = np.unique(data.groups[own], return_inverse=True)
            if len(groups) < 2:
                continue
            rows = data.rows.take(own)
            log_likelihoods, summarize = rows.score(natural[[k, k]])
            points = np.vstack([family.coordinates(rows.x), log_likelihoods[:1]]).T
            points = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-12)
            sums = members(index, len(groups), np.ones(len(own))) @ points
            scaled = sums / np.sqrt(np.bincount(index))[:, None]
            side = sums @ np.linalg.eigh(scaled.T @ scaled)[1][:, -1] > 0
            children = summarize(np.stack([side[index], ~side[index]]) * rows.weights)
            evidence = family.log_evidence(state.hyper, np.vstack([children, children.sum(axis=0)]))
            trials.append((evidence @ [1, 1, -1], k, children, groups[side]))
        for gain, k, children, groups in sorted(trials, key=lambda trial: -trial[0])[:_TRIALS]:
            if gain > 0:
                matrix = np.eye(state.size)[[*range(state.size), k]]
                matrix[[k, -1]] /= 2
                trial = state.mapped(matrix)
                trial.statistics[[k, -1]], trial.counts[..., k] = children, 0
                trial.counts[:, groups, k] = state.counts[:, groups, k]
                trial.counts[..., -1] = state.counts[..., k] - trial.counts[..., k]
                yield trial
