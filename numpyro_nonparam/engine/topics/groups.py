# SPDX-License-Identifier: Apache-2.0
"""Coordinate ascent and moves for rows in groups that share the components of any family."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import scipy.sparse

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.allocations.topics import Franchise, expected_log_shares, expected_tables
from numpyro_nonparam.engine.ascent import expectations
from numpyro_nonparam.engine.passes import Rows
from numpyro_nonparam.engine.progress import Progress, Stopping
from numpyro_nonparam.engine.search import MOST_COMPONENTS, fit_mixture
from numpyro_nonparam.engine.steps import add_up
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.ops.arrays import gammaln, normalize

T = TypeVar("T")

_CHUNK = 4096
# Of each kind of move, this many of the likeliest are refitted, for this many passes.
_TRIALS, _TRIAL_PASSES = 3, 12


class GroupedRows(NamedTuple):
    rows: Rows
    index: np.ndarray
    """Each row's group."""
    num_groups: int

    def each(self, function: Callable[[Rows, np.ndarray], T]) -> Iterator[T]:
        """``function`` of each chunk of rows and their groups."""
        return self.rows.each(
            lambda start, chunk: function(chunk, self.index[start : start + _CHUNK]), _CHUNK
        )

    def sweep(self, natural: np.ndarray, log_shares: np.ndarray) -> list:
        """The statistics ``(K, F)``, the counts ``(groups, K)`` and the summed evidence."""

        def totals(chunk: Rows, groups: np.ndarray) -> tuple:
            log_likelihoods, summarize = chunk.score(natural)
            shares, evidence = normalize(log_likelihoods + log_shares[groups].T)
            counts = members(groups, self.num_groups, chunk.weights) @ shares.T
            return summarize(shares * chunk.weights), counts, evidence @ chunk.weights

        return add_up(self.each(totals))

    def logits(self, natural: np.ndarray, log_shares: np.ndarray, reduce: Callable) -> np.ndarray:
        """``reduce`` of each chunk's unnormalised log responsibilities ``(K, n)``, end to end."""
        parts = self.each(lambda chunk, own: reduce(chunk.score(natural)[0] + log_shares[own].T))
        return np.concatenate(list(parts))


def members(index: np.ndarray, num_groups: int, weights: np.ndarray) -> scipy.sparse.csc_array:
    """The matrix that sums rows by group."""
    return scipy.sparse.csc_array(
        (weights, index, np.arange(len(index) + 1)), (num_groups, len(index))
    )


class GroupState(NamedTuple):
    """What a pass found, and the bound of the posterior that the pass was made with."""

    statistics: np.ndarray
    counts: np.ndarray
    tables: np.ndarray
    concentration: float
    hyper: Hyper
    bound: float = -np.inf

    @property
    def size(self) -> int:
        return len(self.tables)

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
        self.sizes = np.bincount(data.index, data.rows.weights, data.num_groups)
        self.log_seating = franchise.log_seating(self.sizes)

    @serial_blas()
    def run(self) -> GroupState:
        state = self._settle(self._pooled())
        while not (self.progress.exhausted or self.progress.converged):
            if moved := self._move(state):
                state = self._settle(moved)
            else:
                self.progress.converged = True
        while state.size > self.cap:
            state, self.binds = self._settle(next(self._merges(state))), True
        return state

    def _pooled(self) -> GroupState:
        rough = Stopping(1e-4, self.progress.stopping.max_steps)
        fit = fit_mixture(self.rng, self.data.rows, Sticks.fixed(1.0), rough).state
        log_shares = np.broadcast_to(fit.log_weights, (self.data.num_groups, fit.size))
        statistics, counts, _ = self.data.sweep(fit.natural, log_shares)
        tables = np.minimum(counts, 1).sum(axis=0) + 1e-3
        concentration = self.franchise.group_concentration(tables.sum(), self.log_seating)[0]
        return GroupState(statistics, counts, tables, concentration, fit.hyper)

    def step(self, state: GroupState) -> GroupState:
        """Update the posterior from what the last pass found, and make another."""
        family, counts, pulls = self.family, state.counts, state.pulls
        hyper = family.tune(state.hyper, state.statistics)
        natural, divergences = expectations(family, hyper, state.statistics)
        log_shares = expected_log_shares(pulls, counts)
        labels = (gammaln(pulls + counts) - gammaln(pulls)).sum()
        labels -= (gammaln(pulls.sum() + counts.sum(axis=1)) - gammaln(pulls.sum())).sum()
        bound = labels - np.vdot(counts, log_shares) + self.franchise.log_occam(state.tables)
        bound += self.data.rows.log_base + family.log_hyperprior(hyper) - divergences.sum()
        statistics, counts, evidence = self.data.sweep(natural, log_shares)
        tables = expected_tables(counts, pulls).sum(axis=0) + 1e-3
        concentration = self.franchise.group_concentration(tables.sum(), self.log_seating)[0]
        return GroupState(statistics, counts, tables, concentration, hyper, float(bound + evidence))

    def _settle(self, state: GroupState) -> GroupState:
        least = max(self.progress.stopping.tolerance * self.sizes.sum(), 1e-3)
        while True:
            sizes = state.counts.sum(axis=0)
            held = sizes >= min(0.5, sizes.max())
            before, state = state.bound, self.step(state.mapped(np.eye(state.size)[held]))
            self.progress.record(state.bound, state.size)
            if self.progress.exhausted or (held.all() and state.bound - before < least):
                return state

    def _move(self, state: GroupState) -> GroupState | None:
        """The first move that raises the bound after a short refit."""
        strays = (state.counts.sum(axis=0) < 5).sum()
        for trial in (*self._merges(state), *self._deletions(state), *self._splits(state)):
            bound = -np.inf
            for left in range(_TRIAL_PASSES, 0, -1):
                trial = self.step(trial)
                # As in a mixture, a cluster of under five rows needs odds of 100 to 1.
                price = math.log(100) * ((trial.counts.sum(axis=0) < 5).sum() - strays)
                shortfall = state.bound + price + (trial.size > state.size) - trial.bound
                if shortfall < 0:
                    return trial._replace(bound=-np.inf)
                if left * (trial.bound - bound) < shortfall:
                    break
                bound = trial.bound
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
            yield state.mapped(np.delete(matrix, k, axis=0))._replace(bound=-np.inf)

    def _deletions(self, state: GroupState) -> Iterator[GroupState]:
        for k in np.argsort(state.counts.sum(axis=0))[: min(_TRIALS, state.size - 1)]:
            # The bound holds for any posterior, so the rows of k may be left out of this one.
            yield state.mapped(np.delete(np.eye(state.size), k, axis=0))

    def _splits(self, state: GroupState) -> Iterator[GroupState]:
        """Part a cluster's groups along the main axis of their rows' means and misfits."""
        data, family, trials = self.data, self.family, []
        natural = expectations(family, state.hyper, state.statistics)[0]
        log_shares = expected_log_shares(state.pulls, state.counts)
        labels = data.logits(natural, log_shares, lambda logits: logits.argmax(axis=0))
        for k in range(state.size):
            own = np.flatnonzero(labels == k)
            groups, index = np.unique(data.index[own], return_inverse=True)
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
                trial.statistics[[k, -1]], trial.counts[:, k] = children, 0
                trial.counts[groups, k] = state.counts[groups, k]
                trial.counts[:, -1] = state.counts[:, k] - trial.counts[:, k]
                yield trial
