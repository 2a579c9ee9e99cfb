# SPDX-License-Identifier: Apache-2.0
"""
Proposals that change the number of components of a conjugate mixture.

Each move replaces a few components by others, refitted to just the rows that those held. Its gain
is an estimate; the search accepts moves only on the bound of the whole data.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.engine.mixtures.ascent import Ascent, State, expectations
from numpyro_nonparam.engine.mixtures.members import BIRTH_ROWS, Members
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.mixtures.steps import is_wide, local_step
from numpyro_nonparam.engine.seeding import bisections, neighbourhoods
from numpyro_nonparam.engine.threads import in_order

_NEGLIGIBLE = 0.005
# A trial whose step gains less than this, or a little for each parameter, is not refitted further.
_SETTLED = 0.05


class Move(NamedTuple):
    """
    Replace the components ``parents`` by components with the statistics ``children``. The first
    children succeed the last parents, one for one.
    """

    parents: tuple[int, ...]
    children: np.ndarray
    gain: float

    @property
    def growth(self) -> int:
        return len(self.children) - len(self.parents)


def apply(moves: list[Move], statistics: np.ndarray, fixed: int = 0) -> np.ndarray:
    """The statistics after moves that share no parent. The first ``fixed`` keep their places."""
    statistics, gone, added = statistics.copy(), [], []
    for parents, children, _ in moves:
        places = dict(enumerate(parents[-len(children) :]))
        gone += [parent for parent in parents if parent >= fixed]
        for i, child in enumerate(children):
            if places.get(i, fixed) < fixed:
                statistics[places[i]] = child
            else:
                added.append(child)
    return np.vstack([np.delete(statistics, gone, axis=0), *added])


class _Trial(NamedTuple):
    """A small mixture on the rows of ``parents``."""

    parents: tuple[int, ...]
    rows: Rows
    statistics: np.ndarray
    kept: float
    """The share of their rows that it has."""
    value: float = -np.inf

    def moved_to(self, rows: Rows) -> "_Trial":
        return self if rows is self.rows else self._replace(rows=rows, value=-np.inf)


class Proposer:
    """Proposes moves from one state."""

    def __init__(self, rng: np.random.Generator, ascent: Ascent, state: State) -> None:
        self.rng, self.ascent, self.state, self.fixed = rng, ascent, state, ascent.fixed
        self.family, self.statistics = ascent.rows.family, state.totals.statistics
        self.sticks = ascent.sticks.pinned(state.counts)
        self._is_wide = is_wide(self.statistics.shape[1], ascent.rows.width)

    @cached_property
    def _members(self) -> Members:
        return Members(self.rng, self.ascent, self.state)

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
        pairs = {(max(k, j), min(k, j)) for k, js in enumerate(self._neighbours) for j in js}
        return self.unions(sorted(pairs))

    def unions(self, pairs: list[tuple[int, int]]) -> list[Move]:
        state, statistics = self.state, self.statistics
        if not pairs:
            return []
        merged = statistics[np.array(pairs)].sum(axis=1)
        gains = self.family.log_evidence(state.hyper, merged)
        gains -= self.family.log_evidence(state.hyper, statistics)[np.array(pairs)].sum(axis=1)
        gains += self._label_gains(pairs, merged[:, :1])
        return list(map(Move, pairs, merged[:, None], gains))

    def merges(self) -> list[Move]:
        """Pool the rows of two neighbours."""
        moves = [move for move in self._unions if move.parents[0] >= self.fixed]
        pairs = [move.parents for move in moves if move.gain > 0]
        lost = dict(zip(pairs, self._members.entropies(pairs) if pairs else [], strict=True))
        return [Move(pair, child, gain - lost.get(pair, 0)) for pair, child, gain in moves]

    @cached_property
    def _best_unions(self) -> np.ndarray:
        """For each component, an upper bound on what merging it with a neighbour would gain."""
        gains = np.full(self.state.size, -np.inf)
        for move in self._unions:
            np.maximum.at(gains, list(move.parents), move.gain)
        return gains

    def deletions(self) -> list[Move]:
        """Share a component's rows among its neighbours, and refit them."""
        trials = []
        # Where even a union that keeps its entropy loses a nat a row, no refit will make it up.
        is_hopeful = self._best_unions > -20 - self.state.counts
        for parent in (self.fixed + np.flatnonzero(is_hopeful[self.fixed :])).tolist():
            heirs = self._neighbours[parent]
            rows, kept = self._members.of((parent, *heirs))
            trials.append(_Trial((parent, *heirs), rows, self.statistics[heirs] * kept, kept))
        return self._moves(self._refit(trials, 4))

    def splits(self) -> list[Move]:
        """Cut each component in two, in the most promising of a few ways."""
        members = [(parent, *self._members.of((parent,))) for parent in range(self.state.size)]
        halved = in_order(lambda own: list(self._halves(*own)), members, self._is_wide)
        trials = list(chain.from_iterable(halved))
        first, then = (1, 6) if self._is_wide else (2, 8)
        ranked = sorted(self._refit(trials, first), key=lambda trial: trial.value)
        best = list({trial.parents: trial for trial in ranked}.values())
        # Draws for missing cells may choose the cut, but would side with the parent in its price.
        best = [trial.moved_to(members[trial.parents[0]][1]) for trial in best]
        moves = self._moves(self._refit(best, then))
        if self._members.copies == 1:
            return moves
        costs = self._surcharge(self.statistics)
        return [
            move._replace(
                gain=move.gain + costs[move.parents] - self._surcharge(move.children).sum()
            )
            for move in moves
        ]

    def _surcharge(self, statistics: np.ndarray) -> np.ndarray:
        """
        Copies of rows multiply what a component gains by fitting noise, but not what it costs. So
        it is charged once for each copy, or components would be added without end.
        """
        divergences = expectations(self.family, self.state.hyper, statistics)[1]
        return (self._members.copies - 1) * divergences

    def _halves(self, parent: int, rows: Rows, kept: float) -> Iterator[_Trial]:
        if len(rows) < 2:
            return
        if self.family.has_dear_gaps(rows.x):
            rows = rows.filled(self.state.statistics, self.state.hyper, np.full(len(rows), parent))
        log_likelihoods, summarize = rows.score(self.state.natural[[parent, parent]])
        cuts = bisections(self.family.coordinates(rows.x), rows.weights, log_likelihoods[0])
        # Earlier rows stay with the first child, so it matters which side that is.
        for cut in cuts + [~cut for cut in cuts if parent < self.fixed]:
            statistics = summarize(np.stack([cut, ~cut]) * rows.weights)
            yield _Trial((parent,), rows, statistics + kept * self._past((parent,), 2), kept)

    def births(self) -> list[Move]:
        """Give a tight group of badly explained rows a component of its own."""
        state, members = self.state, self._members
        if (count := min(BIRTH_ROWS, len(self.ascent.rows) // (1 if self.fixed else 2))) == 0:
            return []
        worst = members.worst(count)
        rows, evidence = members.rows.take(worst), members.evidence[worst]
        if self.family.has_dear_gaps(rows.x):
            rows = rows.filled(state.statistics, state.hyper, members.labels[worst])
            evidence = local_step(rows.score, state.natural, state.log_weights, 1)[2]
        groups = neighbourhoods(self.family.coordinates(rows.x), seeds=4)
        weights = np.zeros((len(groups), count))
        for weight, group in zip(weights, groups, strict=True):
            weight[group] = rows.weights[group]
        hosts = members.labels[worst[[group[0] for group in groups]]]
        born = rows.score(state.natural[hosts])[1](weights)
        if rows.is_linear:
            gains = self.family.log_evidence(state.hyper, born)
        else:
            # The local latent variables suit the hosts, and must first be fitted to the newborn.
            for _ in range(4):
                natural, divergences = expectations(self.family, state.hyper, born)
                log_likelihoods, summarize = rows.score(natural)
                gains, born = (log_likelihoods * weights).sum(1) - divergences, summarize(weights)
        sizes, gains = born[:, 0], gains - weights @ evidence
        # The rows' evidence included their share of their old components' weights.
        gains += sizes * state.log_weights[hosts]
        left = np.maximum(state.counts[hosts] - sizes, 0)
        gains += self._label_gains(hosts[:, None], np.column_stack([left, sizes]))
        if members.copies > 1:
            gains -= self._surcharge(born)
        best = gains.argmax()
        return [Move((), born[[best]], gains[best])]

    def _past(self, parents: tuple[int, ...], children: int) -> np.ndarray:
        """The statistics of earlier rows that the parents hand on to each of their children."""
        past = np.zeros((children, self.statistics.shape[1]))
        for child, parent in enumerate(parents[-children:]):
            if self.ascent.past is not None and parent < self.fixed:
                past[child] = self.ascent.past[parent]
        return past

    def _refit(self, trials: list[_Trial], steps: int) -> list[_Trial]:
        """Coordinate ascent on every trial, with one batched global step for all if it is small."""
        settled = max(_SETTLED, self.statistics.shape[1] / 10_000)

        def refit(batch: list[_Trial]) -> list[_Trial]:
            batch, active = list(batch), list(range(len(batch)))
            for _ in range(steps):
                stepped = zip(active, self._step([batch[i] for i in active]), strict=True)
                active = []
                for i, trial in stepped:
                    active += [i] * bool(trial.value - batch[i].value > settled)
                    batch[i] = trial
                if not active:
                    break
            return batch

        trials = [trial for trial in trials if len(trial.rows)]
        batches = [trials[i : i + 4] for i in range(0, len(trials), 4)]
        return (
            list(chain(*in_order(refit, batches))) if self._is_wide or not trials else refit(trials)
        )

    def _step(self, trials: list[_Trial]) -> Iterator[_Trial]:
        stacked = np.concatenate([trial.statistics for trial in trials])
        natural, divergences = expectations(self.family, self.state.hyper, stacked)
        end = 0
        for parents, rows, statistics, kept, _ in trials:
            own = slice(end, end := end + len(statistics))
            log_shares = _log_shares(statistics[:, 0])
            statistics, _, evidence = local_step(rows.score, natural[own], log_shares, rows.weights)
            value = evidence @ rows.weights - divergences[own].sum()
            if self.fixed:
                past = kept * self._past(parents, len(statistics))
                statistics = statistics + past
                value += np.vdot(past, natural[own]) + past[:, 0] @ log_shares
            yield _Trial(parents, rows, statistics, kept, value)

    def _moves(self, trials: list[_Trial]) -> list[Move]:
        """Compare each trial with its parents, refitted to the same rows."""
        counts = self.state.counts
        baselines = []
        for parents, rows, statistics, kept, _ in trials:
            share = statistics[:, 0].sum() / counts[list(parents)].sum()
            baselines.append(_Trial(parents, rows, self.statistics[list(parents)] * share, kept))
        moves = []
        for trial, baseline in zip(trials, self._refit(baselines, 2), strict=True):
            old = counts[list(trial.parents)]
            children = trial.statistics * (old.sum() / trial.statistics[:, 0].sum())
            new = children[:, 0]
            if new.min() < _NEGLIGIBLE:
                continue
            # The trials priced their labels at fitted shares. The sticks charge somewhat more.
            labels = self._label_gains([trial.parents], new[None])[0]
            labels -= new @ _log_shares(new) - old @ _log_shares(old)
            moves.append(Move(trial.parents, children, trial.value - baseline.value + labels))
        return moves

    def _label_gains(self, parents: Any, children: np.ndarray) -> np.ndarray:
        """The change in the labels' log probability when each row of parents gets these counts."""
        counts = np.zeros((1 + len(children), self.state.size + children.shape[1]))
        counts[:, : self.state.size], counts[1:, self.state.size :] = self.state.counts, children
        np.put_along_axis(counts[1:], np.asarray(parents), 0, axis=1)
        log_probabilities = self.sticks.log_marginal(np.sort(counts)[:, ::-1])
        return log_probabilities[1:] - log_probabilities[0]


def _log_shares(counts: np.ndarray) -> np.ndarray:
    counts = counts + 1e-10
    return np.log(counts / counts.sum())
