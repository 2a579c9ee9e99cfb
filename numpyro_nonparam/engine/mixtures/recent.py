# SPDX-License-Identifier: Apache-2.0
"""The latest rows of a mixture's fit, which the next update may still share out afresh."""

from typing import NamedTuple

import numpy as np

from numpyro_nonparam.engine.mixtures.ascent import State
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows

RECENT_ROWS = HOST_ROWS // 2
"""So many rows stay open. With a batch of as many again, an update compiles nothing."""


class Recent(NamedTuple):
    """
    Statistics alone cannot be divided, so clusters that a small batch could not tell apart would
    stay one. Keeping some rows lets the evidence for a split add up over batches.
    """

    rows: Rows
    labels: np.ndarray
    settled: np.ndarray
    """Each component's statistics of all the rows before these."""
    constant: float
    """The part of those rows' bound that no update can change."""

    @classmethod
    def after(cls, state: State, rows: Rows, past: np.ndarray, constant: float) -> "Recent":
        """What stays open of ``rows``, which were fitted on top of ``past`` and its constant."""
        settled, cut = np.pad(past, ((0, state.size - len(past)), (0, 0))), len(rows) - RECENT_ROWS
        if cut > 0:
            oldest = rows.take(slice(cut))
            totals = oldest.numpy_sweep(state.natural, state.log_weights)
            settled = settled + totals.statistics
            constant += oldest.log_base + state._replace(totals=totals).entropy
        # An array of positions makes a copy, as the caller may refill its batch.
        rows = rows.take(np.arange(max(cut, 0), len(rows)))
        return cls(
            rows, rows.take(slice(None)).labels(state.natural, state.log_weights), settled, constant
        )

    def select(self, components: np.ndarray) -> "Recent":
        """For these components, in this order. The rows of any other get the label -1."""
        places = np.full(len(self.settled) + 1, -1)
        places[components] = np.arange(len(components))
        return self._replace(labels=places[self.labels], settled=self.settled[components])

    def successors(self, state: State, clusters: int) -> np.ndarray:
        """For each of the first ``clusters``, the component that now holds most of its rows."""
        from scipy.optimize import linear_sum_assignment

        # The extra half row keeps an emptied cluster in its place.
        shared = np.eye(clusters, state.size) * (self.settled[:clusters, :1] + 0.5)
        now = self.rows.take(slice(None)).labels(state.natural, state.log_weights)
        known = (self.labels >= 0) & (self.labels < clusters)
        np.add.at(shared, (self.labels[known], now[known]), self.rows.weights[known])
        return linear_sum_assignment(shared, maximize=True)[1]
