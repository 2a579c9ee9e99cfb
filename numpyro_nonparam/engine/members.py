# SPDX-License-Identifier: Apache-2.0
"""The rows that moves are refitted to: each component's own, or a bounded sample of them."""

from functools import cached_property
from typing import Any

import numpy as np

from numpyro_nonparam.engine.ascent import Ascent, State
from numpyro_nonparam.engine.passes import Rows
from numpyro_nonparam.engine.steps import local_step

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
        rows, self._rng, self._keys = ascent.rows, rng, None
        if rows.on_host:
            _, shares, self.evidence = local_step(rows.score, state.natural, state.log_weights, 1)
            self.rows, self.labels = rows, shares.argmax(axis=0)
            self._indices = [np.flatnonzero(share > _NEGLIGIBLE) for share in shares]
            self._shares = [share[i] for i, share in zip(self._indices, shares, strict=True)]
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
        index = np.concatenate([self._indices[k] for k in parents])
        if self._keys is not None:
            kept = _REFIT_ROWS / max(self._sizes[list(parents)].sum(), _REFIT_ROWS)
            return self.rows.take(index[self._keys[index] <= kept]), kept
        shares, kept = np.concatenate([self._shares[k] for k in parents]), 1.0
        if len(parents) > 1:
            index, inverse = np.unique(index, return_inverse=True)
            shares = np.bincount(inverse, shares)
        if len(index) > _REFIT_ROWS:
            chosen = self._rng.choice(len(index), _REFIT_ROWS, replace=False, shuffle=False)
            index, shares, kept = index[chosen], shares[chosen], _REFIT_ROWS / len(index)
        return self.rows.take(index, shares), kept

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


def without_copies(sample: Rows) -> Rows:
    """
    Each distinct row of a sample once, if all are repeated about equally often. A search would
    take each such row for a cluster. Where likely rows are repeated more, the counts are data.
    """
    _, firsts, groups, counts = _distinct(sample)
    if not 200 <= len(counts) < len(sample):
        return sample
    rate = np.mean(counts[groups] - 1)  # of Poisson counts, which give this many distinct rows
    is_even = len(counts) < 1.1 * len(sample) * -np.expm1(-rate) / rate
    return sample.take(np.sort(firsts)) if is_even else sample


def _distinct(rows: Rows) -> Any:
    points = rows.family.coordinates(rows.x)
    return np.unique_all((points * np.cos(np.arange(len(points)))[:, None]).sum(axis=0))
