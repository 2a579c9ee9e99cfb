# SPDX-License-Identifier: Apache-2.0
"""
Proposals that change the number of components of a conjugate mixture.

Each move replaces a few components by others, refitted to just the rows that those held. Its gain
is an estimate; the search accepts moves only on the bound of the whole data.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.ascent import Ascent, State, expectations
from numpyro_nonparam.engine.passes import Rows, local_step
from numpyro_nonparam.engine.seeding import bisections, neighbourhoods
from numpyro_nonparam.ops.arrays import normalize

# A move is refitted to at most this many rows, which is plenty to tell one cluster from two.
_REFIT_ROWS = 4000
# Births are sought among this many of the worst-explained rows.
_BIRTH_ROWS = 256
_NEGLIGIBLE = 0.005


class Move(NamedTuple):
    """Replace the components ``parents`` by components with the statistics ``children``."""

    parents: tuple[int, ...]
    children: np.ndarray
    gain: float

    @property
    def growth(self) -> int:
        return len(self.children) - len(self.parents)


def apply(moves: list[Move], statistics: np.ndarray) -> np.ndarray:
    """The statistics after moves that share no parent."""
    parents = [parent for move in moves for parent in move.parents]
    return np.concatenate([np.delete(statistics, parents, axis=0), *(m.children for m in moves)])


class _Trial(NamedTuple):
    """A small mixture on the rows of ``parents``."""

    parents: tuple[int, ...]
    rows: Rows
    statistics: np.ndarray
    value: float = -np.inf


class _Assignment(NamedTuple):
    labels: np.ndarray
    evidence: np.ndarray
    members: list[tuple[np.ndarray, np.ndarray]]
    """For each component, its rows and its share of each."""


class Proposer:
    """Proposes moves from one state."""

    def __init__(self, rng: np.random.Generator, ascent: Ascent, state: State) -> None:
        self.rng, self.rows, self.state = rng, ascent.rows, state
        self.family, self.statistics = ascent.rows.family, state.totals.statistics
        self.sticks = ascent.sticks.pinned(state.counts)
        self._labels_before = self._log_labels(state.counts)

    @cached_property
    def _assignment(self) -> _Assignment:
        rows, state = self.rows, self.state
        if rows.on_host:
            _, shares, evidence = local_step(rows.score, state.natural, state.log_weights, 1)
            indices = [np.flatnonzero(share > _NEGLIGIBLE) for share in shares]
            members = [(i, share[i]) for i, share in zip(indices, shares, strict=True)]
            return _Assignment(shares.argmax(axis=0), evidence, members)
        # Drawn labels make each component's rows a fair sample of it, with nothing K x N held.
        seed = self.rng.integers(2**32)

        def draw(chunk: Rows) -> tuple[np.ndarray, np.ndarray]:
            logits = chunk.score(state.natural)[0] + state.log_weights[:, None]
            shares, evidence = normalize(logits.astype(np.float32))
            quantiles = 1 - np.random.default_rng(seed).random(len(chunk), np.float32)
            passed, running = np.zeros(len(chunk), np.int16), np.zeros_like(quantiles)
            for share in shares[:-1]:
                running += share
                passed += running < quantiles
            return passed, evidence

        labels, evidence = map(np.concatenate, zip(*rows.by_chunk(draw, state.size), strict=True))
        ends = np.cumsum(np.bincount(labels, minlength=state.size))[:-1]
        order = np.argsort(labels, kind="stable")
        members = [(i, np.broadcast_to(1.0, len(i))) for i in np.split(order, ends)]
        return _Assignment(labels, evidence, members)

    @cached_property
    def _neighbours(self) -> list[list[int]]:
        """For each component, the three others under which its rows fare best."""
        state = self.state
        fit = self.statistics @ state.natural.T + np.outer(state.counts, state.log_weights)
        np.fill_diagonal(fit, -np.inf)
        return np.argsort(-fit, axis=1)[:, : min(3, state.size - 1)].tolist()

    @cached_property
    def _unions(self) -> list[Move]:
        """Merges of neighbours, priced without the entropy that their labels lose."""
        state, statistics = self.state, self.statistics
        pairs = sorted(
            {(min(k, j), max(k, j)) for k, js in enumerate(self._neighbours) for j in js}
        )
        if not pairs:
            return []
        merged = statistics[np.array(pairs)].sum(axis=1)
        gains = self.family.log_evidence(state.hyper, merged)
        gains -= self.family.log_evidence(state.hyper, statistics)[np.array(pairs)].sum(axis=1)
        return [
            Move(pair, child[None], gain + self._label_gain(pair, child[:1]))
            for pair, child, gain in zip(pairs, merged, gains, strict=True)
        ]

    def merges(self) -> list[Move]:
        """Pool the rows of two neighbours."""
        state, moves = self.state, []
        for move in self._unions:
            if move.gain > 0:
                pair = list(move.parents)
                rows, kept = self._rows_of(move.parents)
                _, shares, _ = local_step(
                    rows.score, state.natural[pair], state.log_weights[pair], 1
                )
                move = move._replace(
                    gain=move.gain + (shares * np.log(shares)).sum(0) @ rows.weights / kept
                )
            moves.append(move)
        return moves

    @cached_property
    def best_unions(self) -> np.ndarray:
        """For each component, an upper bound on what merging it with a neighbour would gain."""
        gains = np.full(self.state.size, -np.inf)
        for move in self._unions:
            np.maximum.at(gains, list(move.parents), move.gain)
        return gains

    def deletions(self) -> list[Move]:
        """Share a component's rows among its neighbours, and refit them."""
        trials = []
        # Where even a union that keeps its entropy loses a nat a row, no refit will make it up.
        for parent in np.flatnonzero(self.best_unions > -20 - self.state.counts).tolist():
            heirs = self._neighbours[parent]
            rows, kept = self._rows_of((parent, *heirs))
            trials.append(_Trial((parent, *heirs), rows, self.statistics[heirs] * kept))
        return self._moves(self._refit(trials, 4))

    def splits(self) -> list[Move]:
        """Cut each component in two, in the most promising of a few ways."""
        trials = []
        for parent in range(self.state.size):
            rows, _ = self._rows_of((parent,))
            if len(rows) < 2:
                continue
            log_likelihoods, summarize = rows.score(self.state.natural[[parent, parent]])
            for cut in bisections(
                self.family.coordinates(rows.x), rows.weights, log_likelihoods[0]
            ):
                trials.append(
                    _Trial((parent,), rows, summarize(np.stack([cut, ~cut]) * rows.weights))
                )
        ranked = sorted(self._refit(trials, 2), key=lambda trial: trial.value)
        best = list({trial.parents: trial for trial in ranked}.values())
        return self._moves(self._refit(best, 8))

    def births(self) -> list[Move]:
        """Give a tight group of badly explained rows a component of its own."""
        state, count = self.state, min(_BIRTH_ROWS, len(self.rows) // 2)
        if count == 0:
            return []
        misfit = self._assignment.evidence + self.rows.log_bases
        worst = np.argpartition(misfit, count - 1)[:count]
        worst = worst[np.argsort(misfit[worst])]
        rows = self.rows.take(worst)
        groups = neighbourhoods(self.family.coordinates(rows.x), seeds=4)
        weights = np.zeros((len(groups), count))
        for weight, group in zip(weights, groups, strict=True):
            weight[group] = rows.weights[group]
        hosts = self._assignment.labels[worst[[group[0] for group in groups]]]
        born = rows.score(state.natural[hosts])[1](weights)
        if rows.is_linear:
            gains = self.family.log_evidence(state.hyper, born)
        else:
            # The local latent variables suit the hosts, and must first be fitted to the newborn.
            for _ in range(4):
                natural, divergences = expectations(self.family, state.hyper, born)
                log_likelihoods, summarize = rows.score(natural)
                gains, born = (log_likelihoods * weights).sum(1) - divergences, summarize(weights)
        sizes, gains = born[:, 0], gains - weights @ self._assignment.evidence[worst]
        # The rows' evidence included their share of their old components' weights.
        gains += sizes * state.log_weights[hosts]
        for i, (host, size) in enumerate(zip(hosts, sizes, strict=True)):
            gains[i] += self._label_gain(
                (host,), np.array([max(state.counts[host] - size, 0), size])
            )
        best = gains.argmax()
        return [Move((), born[[best]], gains[best])]

    def _rows_of(self, parents: tuple[int, ...]) -> tuple[Rows, float]:
        """The rows that the components hold, or a sample of them, and the share that was kept."""
        index, shares = (
            np.concatenate(part)
            for part in zip(*(self._assignment.members[k] for k in parents), strict=True)
        )
        if len(parents) > 1 and self.rows.on_host:
            index, inverse = np.unique(index, return_inverse=True)
            shares = np.bincount(inverse, shares)
        kept = 1.0
        if len(index) > _REFIT_ROWS:
            chosen = self.rng.choice(len(index), _REFIT_ROWS, replace=False, shuffle=False)
            index, shares, kept = index[chosen], shares[chosen], _REFIT_ROWS / len(index)
        return self.rows.take(index, shares), kept

    def _refit(self, trials: list[_Trial], steps: int) -> list[_Trial]:
        """Coordinate ascent on every trial, with one batched global step for all."""
        trials = [trial for trial in trials if len(trial.rows)]
        for _ in range(steps if trials else 0):
            trials = list(self._step(trials))
        return trials

    def _step(self, trials: list[_Trial]) -> Iterator[_Trial]:
        stacked = np.concatenate([trial.statistics for trial in trials])
        natural, divergences = expectations(self.family, self.state.hyper, stacked)
        end = 0
        for parents, rows, statistics, _ in trials:
            own = slice(end, end := end + len(statistics))
            log_shares = _log_shares(statistics[:, 0])
            statistics, _, evidence = local_step(rows.score, natural[own], log_shares, rows.weights)
            yield _Trial(
                parents, rows, statistics, evidence @ rows.weights - divergences[own].sum()
            )

    def _moves(self, trials: list[_Trial]) -> list[Move]:
        """Compare each trial with its parents, refitted to the same rows."""
        counts = self.state.counts
        baselines = []
        for parents, rows, _, _ in trials:
            share = rows.weights.sum() / counts[list(parents)].sum()
            baselines.append(_Trial(parents, rows, self.statistics[list(parents)] * share))
        moves = []
        for trial, baseline in zip(trials, self._refit(baselines, 2), strict=True):
            old = counts[list(trial.parents)]
            children = trial.statistics * (old.sum() / trial.statistics[:, 0].sum())
            new = children[:, 0]
            if new.min() < _NEGLIGIBLE:
                continue
            # The trials priced their labels at fitted shares. The sticks charge somewhat more.
            labels = self._label_gain(trial.parents, new)
            labels -= new @ _log_shares(new) - old @ _log_shares(old)
            moves.append(Move(trial.parents, children, trial.value - baseline.value + labels))
        return moves

    def _label_gain(self, parents: tuple[int, ...], children: np.ndarray) -> float:
        """The change in the labels' log probability when the parents' counts become these."""
        counts = self.state.counts.copy()
        counts[list(parents)] = -1
        return self._log_labels(np.append(counts[counts >= 0], children)) - self._labels_before

    def _log_labels(self, counts: np.ndarray) -> float:
        return float(self.sticks.log_marginal(np.sort(counts)[::-1])[0])


def _log_shares(counts: np.ndarray) -> np.ndarray:
    counts = counts + 1e-10
    return np.log(counts / counts.sum())
