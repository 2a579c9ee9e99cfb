# SPDX-License-Identifier: Apache-2.0
"""The rows that moves are refitted to: each component's own, or a bounded sample of them."""

import numpy as np

from numpyro_nonparam.engine.ascent import Ascent, State
from numpyro_nonparam.engine.passes import Rows
from numpyro_nonparam.engine.steps import local_step

BIRTH_ROWS = 256
"""Births are sought among this many of the worst-explained rows."""

# A move is refitted to about this many rows at most: plenty to tell one cluster from two.
_REFIT_ROWS = 4000
_NEGLIGIBLE = 0.005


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
        survey = rows.survey(state, rates, BIRTH_ROWS, int(rng.integers(2**32)))
        self.rows, self._keys = rows.take(survey.positions), survey.keys
        self.labels, self.evidence = survey.labels, survey.evidence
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

    def worst(self, count: int) -> np.ndarray:
        """The places in ``rows`` of the worst-explained rows, the worst first."""
        fit = self.evidence + self.rows.log_bases
        worst = np.argpartition(fit, count - 1)[:count]
        return worst[np.argsort(fit[worst])]
