# SPDX-License-Identifier: Apache-2.0
"""The rows that moves are refitted to: each component's own, or a bounded sample of them."""

from functools import cached_property
from typing import Any

import numpy as np

from numpyro_nonparam.engine.mixtures.ascent import Ascent, State
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.mixtures.screening import distinct
from numpyro_nonparam.engine.mixtures.steps import local_step
from numpyro_nonparam.ops.arrays import normalize

BIRTH_ROWS = 256
"""Births are sought among this many of the worst-explained rows."""

# A move is refitted to about this many rows at most: plenty to tell one cluster from two.
_REFIT_ROWS = 4000
_NEGLIGIBLE = 0.005
# Repeats are counted among this many of the worst-explained rows.
_COUNTED_ROWS = 1024


class Members:
    """
    Small data are shared out by their responsibilities. Large data are surveyed in one pass, and
    the result depends neither on where the rows are held nor on how they are cut up.

    :ivar rows: rows in memory, which include the worst-explained of all.
    :ivar labels: a component for each of those.
    :ivar evidence: each one's log normaliser.
    """

    def __init__(self, rng: np.random.Generator, ascent: Ascent, state: State) -> None:
        rows, self._rng, self._state, self._keys = ascent.rows, rng, state, None
        if rows.on_host:
            _, shares, self.evidence = local_step(rows.score, state.natural, state.log_weights, 1)
            self.rows, self.labels = rows, shares.argmax(axis=0)
            self._shares = shares
            return
        self._sizes = ascent.new_counts(state) * len(rows) / rows.total_weight
        rates = _REFIT_ROWS / np.maximum(self._sizes, _REFIT_ROWS)
        survey = rows.survey(state, rates, _COUNTED_ROWS, int(rng.integers(2**32)))
        self.rows, self._keys = rows.take(survey.positions), survey.keys
        self.labels, self.evidence, self._rates = survey.labels, survey.evidence, rates
        ends = np.cumsum(np.bincount(self.labels, minlength=state.size))[:-1]
        self._indices = np.split(np.argsort(self.labels, kind="stable"), ends)

    def of(self, parents: tuple[int, ...]) -> tuple[Rows, float]:
        """The rows that the components hold, or a sample of them, and the share that was kept."""
        if self._keys is not None:
            index = np.concatenate([self._indices[k] for k in parents])
            kept = _REFIT_ROWS / max(self._sizes[list(parents)].sum(), _REFIT_ROWS)
            return self.rows.take(index[self._keys[index] <= kept]), kept
        shares = self._shares[list(parents)].sum(axis=0)
        index = np.flatnonzero(shares > _NEGLIGIBLE)
        shares, kept = shares[index], 1.0
        if len(index) > _REFIT_ROWS:
            chosen = self._rng.choice(len(index), _REFIT_ROWS, replace=False, shuffle=False)
            index, shares, kept = index[chosen], shares[chosen], _REFIT_ROWS / len(index)
        return self.rows.take(index, shares), kept

    def entropies(self, pairs: list[tuple[int, ...]]) -> np.ndarray:
        """For each pair of components, the entropy of the labels that tell the two apart."""
        if self._keys is None:
            batches = np.array_split(pairs, 1 + len(pairs) * len(self.rows) // 2**16)
            return np.hstack([_entropy(*self._shares[b.T]) @ self.rows.weights for b in batches])
        entropies, state = [], self._state
        for pair in pairs:
            (rows, kept), own = self.of(pair), list(pair)
            shares = normalize(rows.score(state.natural[own])[0] + state.log_weights[own, None])[0]
            entropies.append(_entropy(*shares) @ rows.weights / kept)
        return np.array(entropies)

    @cached_property
    def copies(self) -> float:
        """
        How many times a typical row of large data is repeated, other than by chance.

        Equal rows are explained equally badly, so the worst rows come with all their copies. If
        they are equal by chance, as discrete rows are, likely rows are repeated far more often.
        """
        if self._keys is None:
            return 1.0
        counts = _distinct(self.rows.take(self.worst(_COUNTED_ROWS))).counts
        if len(counts) < 3 or (copies := float(np.median(counts))) == 1:
            return 1.0
        rates = self._rates[self.labels]
        sampled = np.flatnonzero(self._keys <= rates)
        _, _, groups, counts = _distinct(self.rows.take(sampled))
        return copies if np.mean((counts[groups] - 1) / rates[sampled]) < 3 * copies else 1.0

    def worst(self, count: int) -> np.ndarray:
        """The places in ``rows`` of the worst-explained rows, the worst first."""
        fit = self.evidence + self.rows.log_bases
        worst = np.argpartition(fit, count - 1)[:count]
        return worst[np.argsort(fit[worst])]


def _entropy(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first * np.log1p(second / first) + second * np.log1p(first / second)


def _distinct(rows: Rows) -> Any:
    return distinct(rows.family.coordinates(rows.x))
