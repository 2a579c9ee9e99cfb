# SPDX-License-Identifier: Apache-2.0
"""The summary of a mixture after MCMC."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from numpyro_nonparam.families.base import Family
from numpyro_nonparam.posterior.mixture import MixtureSummary, Observed, RowScores
from numpyro_nonparam.posterior.partitions import Loss, PartitionDraws, memberships


class SampledScores(RowScores, Protocol):
    def partitions(self) -> np.ndarray:
        """Draws of the rows' labels: ``(draws, rows)``."""


class SampledMixture(MixtureSummary):
    """
    A :class:`MixtureSummary` whose clusters are those of the partition with the least expected
    variation of information. A draw's components count towards them by the rows that they share.

    :ivar num_clusters_probs: the posterior chances of 0, 1, 2, ... clusters. Draws often hold a few
        tiny clusters that differ from draw to draw, so its mode can be above ``num_clusters``.
    """

    stored = (*MixtureSummary.stored, "num_clusters_probs")

    def __init__(
        self,
        weights: np.ndarray,
        scores: SampledScores,
        family: Family | None,
        observed: Callable[[], Observed],
        counts: np.ndarray,
    ) -> None:
        super().__init__(weights, scores, family, observed)
        self._sampled = scores
        self.num_clusters_probs = np.bincount(counts.ravel()) / counts.size

    @cached_property
    def partitions(self) -> np.ndarray:
        """Evenly spaced draws of the rows' labels, of shape ``(draws, rows)``."""
        return self._sampled.partitions()

    def _shared(self, rows: Any) -> np.ndarray:
        partitions = self.partitions[:, rows]
        members, total = memberships(partitions).tocsc(), np.zeros(2 * partitions.shape[1:])
        for start in range(0, members.shape[1], 1024):
            block = members[:, start : start + 1024].astype(np.float32).toarray()
            total += block @ block.T
        return total / len(partitions)

    def partition(self, loss: Loss = "vi") -> np.ndarray:
        """
        Labels with the least expected loss that a search finds, numbered from the largest cluster.

        :param loss: ``"vi"``, the variation of information; or ``"binder"``, which counts the pairs
            of rows that are wrongly together or apart, and tends to leave doubtful rows alone.
        """
        return PartitionDraws(self.partitions, loss).best()
