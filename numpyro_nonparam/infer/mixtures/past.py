# SPDX-License-Identifier: Apache-2.0
"""What a closed-form mixture takes over from an earlier fit, and how it knows its own."""

import zlib
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_nonparam.engine.mixtures.ascent import State
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.mixtures.recent import Recent
from numpyro_nonparam.engine.mixtures.search import Earlier
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.batches import stacked


class Past(NamedTuple):
    """By default, that of a first fit."""

    earlier: Earlier | None = None
    clusters: int = 0
    """How many of the earlier components, which come first, were listed."""
    constant: float = 0.0
    """The part of the settled rows' bound that the update cannot change."""
    recent: Recent | None = None

    @classmethod
    def of(
        cls,
        statistics: np.ndarray,
        hyper: Hyper,
        constant: float,
        clusters: np.ndarray,
        recent: Recent | None,
        rows: Rows,
    ) -> "Past":
        """
        :param clusters: the listed components, in the order of their numbers.
        :param rows: the new rows. Beside many of them, the recent ones are settled too.
        """
        if recent and (len(recent.rows) + len(rows) > HOST_ROWS or not _match(recent.rows, rows)):
            recent = None
        settled = recent.settled if recent else statistics
        order = np.append(clusters, np.setdiff1d(np.flatnonzero(settled[:, 0]), clusters))
        earlier = Earlier(
            statistics[order], hyper, settled[order], len(recent.rows) if recent else 0
        )
        if recent is None:
            return cls(earlier, len(clusters), constant)
        return cls(earlier, len(clusters), recent.constant, recent.select(order))

    def reopened(self, rows: Rows) -> Rows:
        """The recent rows, and then these."""
        if self.recent is None:
            return rows
        both = self.recent.rows, rows
        x, weights = stacked([r.x for r in both], axis=1), stacked([r.weights for r in both])
        return Rows(rows.family, x if isinstance(x, np.ndarray) else x.tocsc(), weights)

    def ranks(self, state: State, listed: np.ndarray) -> np.ndarray:
        """Ranks that keep the earlier clusters' numbers. An unlisted component's is 0."""
        ranks, numbers = listed * (1.0 + self.clusters), np.arange(self.clusters)
        ranks[self.recent.successors(state, self.clusters) if self.recent else numbers] = (
            1 + numbers
        )
        return ranks

    def following(self, state: State, rows: Rows) -> Recent:
        """The rows that the next update may reopen."""
        settled = self.earlier.settled if self.earlier else state.statistics[:0]
        return Recent.after(state, rows, settled, self.constant)


def signature(family: Family) -> tuple[Any, ...]:
    """Numbers that tell a family and its prior from others."""
    name = zlib.crc32(type(family).__name__.encode())
    return name, jax.tree.leaves(family), prior_natural(family)


def prior_natural(family: Family) -> np.ndarray:
    return family.natural(family.prior(family.initial_hyper()))


def _match(first: Rows, second: Rows) -> bool:
    """Whether rows are encoded alike. Censoring, for one, adds a column."""
    return type(first.x) is type(second.x) and first.x.shape[0] == second.x.shape[0]
