# SPDX-License-Identifier: Apache-2.0
"""A family whose rows are whole groups of another family's rows."""

from typing import Any

import numpy as np
import scipy.sparse

from numpyro_nonparam.families.base import Family, Hyper, Parameters, Scorer
from numpyro_nonparam.ops.arrays import Array, namespace


class GroupSums:
    """
    Gives the engine each group as one row, whose statistics are the sums of its members'. The first
    statistic counts groups, for the weights, and the family's own follow.

    It supplies just what the engine and the summaries call. Encoded groups hold their members' mean
    position, their log base, then their statistics.
    """

    def __init__(self, family: Family, positions: int) -> None:
        self.family, self.positions = family, positions
        self.prior, self.log_normalizer = family.prior, family.log_normalizer
        self.initial_hyper, self.log_hyperprior = family.initial_hyper, family.log_hyperprior

    def is_linear(self, x: np.ndarray) -> bool:
        return True

    def compiles(self, x: np.ndarray) -> bool:
        return False

    def has_dear_gaps(self, x: np.ndarray) -> bool:
        return False

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return x[: self.positions]

    def log_base(self, x: np.ndarray) -> np.ndarray:
        return x[self.positions]

    def scorer(self, x: np.ndarray) -> Scorer:
        features = np.vstack([np.ones(x.shape[1]), x[self.positions + 1 :]])
        return lambda natural: (natural @ features, lambda weights: weights @ features.T)

    def update(self, prior: Parameters, statistics: Array) -> Parameters:
        return self.family.update(prior, statistics[..., 1:])

    def natural(self, parameters: Parameters) -> Array:
        natural = self.family.natural(parameters)
        return namespace(natural).concatenate([0 * natural[..., :1], natural], axis=-1)

    def log_evidence(self, hyper: Hyper, statistics: Array) -> Array:
        return self.family.log_evidence(hyper, statistics[..., 1:])

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        return self.family.tune(hyper, statistics[..., 1:])

    def expand(self, hyper: Hyper, statistics: np.ndarray) -> tuple[Hyper, np.ndarray]:
        hyper, own = self.family.expand(hyper, statistics[:, 1:])
        return hyper, np.hstack([statistics[:, :1], own])

    def log_predictive(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return self.family.log_ratio(parameters, x[self.positions + 1 :]) + self.log_base(x)


class GroupMembers(GroupSums):
    """
    For rows with latent variables of their own, whose statistics cannot be summed in advance. An
    encoded group ends with its number, by which its rows are fetched for each step.
    """

    def __init__(self, family: Family, positions: int, x: Any, members: Any) -> None:
        super().__init__(family, positions)
        self.x, self.members = x, members.tocsc()

    def is_linear(self, x: np.ndarray) -> bool:
        return False

    def scorer(self, x: np.ndarray) -> Scorer:
        members = self.members[:, x[-1].astype(int)].tocsr()
        rows = np.flatnonzero(np.diff(members.indptr))
        members, score_rows = members[rows], self.family.scorer(self.x[:, rows])

        def score(natural: np.ndarray) -> Any:
            log_likelihoods, summarize = score_rows(natural[:, 1:])
            return log_likelihoods @ members, lambda weights: np.hstack(
                [weights.sum(axis=1, keepdims=True), summarize(weights @ members.T)]
            )

        return score

    def log_predictive(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        """There is no closed form, so this is a lower bound: the expected log-likelihood."""
        return self.scorer(x)(self.natural(parameters))[0] + self.log_base(x)


def encode_groups(
    family: Family, x: Any, groups: Array, kept: np.ndarray
) -> tuple[GroupSums, np.ndarray]:
    """The family and the encoded rows by which the engine sees groups of the encoded rows ``x``."""
    members = scipy.sparse.csr_array((kept, (np.arange(len(groups)), groups)))
    positions = family.coordinates(x) @ members / np.maximum(members.sum(axis=0), 1)
    head = np.vstack([positions, family.log_base(x) * np.ones((1, len(groups))) @ members])
    if family.is_linear(x):
        return GroupSums(family, len(positions)), np.vstack([head, family.features(x) @ members])
    return GroupMembers(family, len(positions), x, members), np.vstack(
        [head, np.arange(head.shape[1])]
    )
