# SPDX-License-Identifier: Apache-2.0
"""The summary of a mixture whose clusters are shared by groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from numpyro_nonparam.allocations.topics import log_shares
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.topics.groups import GroupedRows
from numpyro_nonparam.ops.arrays import normalize
from numpyro_nonparam.posterior.conjugate_rows import ConjugateRows
from numpyro_nonparam.posterior.mixture import MixtureSummary, Observed

_MOST_STEPS = 200


@dataclass(frozen=True)
class GroupScores(ConjugateRows):
    """
    :param fitted: each group's count of each cluster in the fit, or zeros if it is a new group.
    """

    data: GroupedRows
    concentration: float
    fitted: np.ndarray

    @cached_property
    def pulls(self) -> np.ndarray:
        return self.concentration * self.weights[:-1] / self.weights[:-1].sum()

    @cached_property
    def counts(self) -> np.ndarray:
        """The fitted counts, and for each new group those that its own rows give."""
        is_new = ~self.fitted.any(axis=1, keepdims=True)
        counts = self.fitted
        for _ in range(_MOST_STEPS * is_new.any()):
            found = self.data.sweep(self._natural, log_shares(self.pulls, counts))[1]
            before, counts = counts, np.where(is_new, found, counts)
            if np.abs(counts - before).max() < 1e-3:
                break
        return counts

    def _reduced(self, reduce: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return self.data.logits(self._natural, log_shares(self.pulls, self.counts), reduce)

    def probs(self) -> np.ndarray:
        return self._reduced(lambda logits: normalize(logits)[0].T)

    def labels(self) -> np.ndarray:
        return self._reduced(lambda logits: logits.argmax(axis=0))

    def log_density(self) -> np.ndarray:
        pulls = self.concentration * self.weights / self.weights.sum()
        logs = log_shares(pulls, np.pad(self.fitted, ((0, 0), (0, 1))))

        def density(chunk: Rows, groups: np.ndarray) -> np.ndarray:
            logits = self.family.log_predictive(self.parameters, chunk.x) + logs[groups].T
            return normalize(logits)[1]

        return np.concatenate(list(self.data.each(density)))


class GroupSummary(MixtureSummary):
    r"""
    A mixture's summary, in which each row is weighed by its own group's proportions. Groups are
    matched to those of the fit by name. ``log_density`` treats a row of any other group as the
    first of a new group, and so does ``predictive``.

    :ivar weights: each cluster's share of a new group.
    :ivar groups: the groups' names, in the order of the rows of ``proportions``.
    :ivar group_concentration: :math:`\alpha`. The higher it is, the more alike the groups are.
    """

    stored = (*MixtureSummary.stored, "group_concentration")
    _empty = np.zeros(0, int)  # type: ignore[assignment]

    def __init__(
        self, scores: GroupScores, observed: Callable[[], Observed], tables: np.ndarray, groups: Any
    ) -> None:
        super().__init__(scores.weights[:-1], scores, scores.family, observed, None, tables)
        self.groups, self.group_concentration = list(groups), scores.concentration
        self._own = scores

    @cached_property
    def proportions(self) -> np.ndarray:
        """Each group's share of each cluster, of shape ``(groups, num_clusters)``."""
        return np.exp(log_shares(self._own.pulls, self._own.counts))

    def __repr__(self) -> str:
        return super().__repr__().replace("MixtureSummary", "GroupSummary")
