# SPDX-License-Identifier: Apache-2.0
"""Coordinate ascent on the bound of a hidden Markov model with a conjugate family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.allocations.chain import Chain, Counts
from numpyro_nonparam.engine.threads import spread
from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.markov import LEAST_CHANCE
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.smoothing import Smoothed, smooth

_BLOCK = 8192
_EMPTY = 0.9


class Steps:
    """
    Encoded sequences, end to end.

    :param x: of shape ``(C, T)``. What it holds in the gaps is ignored.
    :param kept: flags the steps that are not gaps, and ``starts`` the first of each sequence.
    """

    def __init__(self, family: Family, x: np.ndarray, kept: np.ndarray, starts: np.ndarray) -> None:
        self.family, self.kept, self.starts = family, kept, starts
        self.gaps = np.flatnonzero(~kept)
        self.x = np.ascontiguousarray(np.where(kept, x, x[:, [kept.argmax()]]))
        self.blocks = [slice(first, first + _BLOCK) for first in range(0, len(kept), _BLOCK)]

    def __len__(self) -> int:
        return len(self.kept)

    def take(self, index: np.ndarray) -> "Steps":
        """These steps, with a new sequence wherever they skip any."""
        starts = self.starts[index] | (np.diff(index, prepend=-2) > 1)
        return Steps(self.family, self.x[:, index], self.kept[index], starts)

    def _each(self, function: Callable[[Any], Any], items: Any) -> list[Any]:
        return spread(function, items) if len(self.blocks) > 1 else list(map(function, items))

    @cached_property
    def _scorers(self) -> list[Any]:
        return [self.family.scorer(self.x[:, block]) for block in self.blocks]

    @cached_property
    def log_bases(self) -> np.ndarray:
        return self.family.log_base(self.x) * self.kept

    @cached_property
    def _filled(self) -> np.ndarray:
        missing = np.isnan(self.x)
        means = np.where(missing, 0, self.x).sum(axis=1) / np.maximum((~missing).sum(axis=1), 1)
        return np.where(missing, means[:, None], self.x)

    def totals(self, edges: np.ndarray) -> np.ndarray:
        """Rough statistics of the steps between each edge and the next, with no local latents."""
        totals = 0.0
        for first in range(edges[0], edges[-1], _BLOCK):
            own = slice(first, min(first + _BLOCK, edges[-1]))
            runs = np.searchsorted(edges, np.arange(own.start, own.stop), "right") - 1
            weights = (runs == np.arange(len(edges) - 1)[:, None]) * self.kept[own]
            totals = totals + weights @ self.family.features(self._filled[:, own]).T
        return np.asarray(totals)

    def score(self, natural: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The log-likelihoods ``(K, T)``, and a function from responsibilities to statistics."""
        shape = len(natural), len(self)
        refuse_large("A pass over the steps", shape, 48, "Fit a part of the series.")
        log_likelihoods = np.empty(shape)

        def score(pair: Any) -> Any:
            log_likelihoods[:, pair[0]], summarize = pair[1](natural)
            return pair[0], summarize

        parts = self._each(score, zip(self.blocks, self._scorers, strict=True))
        log_likelihoods[:, self.gaps] = 0

        def summarize(probs: np.ndarray) -> np.ndarray:
            def own(part: Any) -> np.ndarray:
                kept, weights = self.kept[part[0]], probs[:, part[0]]
                return part[1](weights if kept.all() else weights * kept)

            return np.sum(self._each(own, parts), axis=0)

        return log_likelihoods, summarize


def label(
    chain: Chain, log_likelihoods: np.ndarray, starts: np.ndarray, counts: Counts, is_new: bool
) -> tuple[Smoothed, Counts, float]:
    """
    The labels' posterior, their counts, and the bound on the log evidence that these give.

    :param is_new: whether ``counts`` are only a guess. A variational pass all but forbids the moves
        that they lack, so then the mean chances are used, for which the bound holds as well.
    """
    own = counts.concentrations
    weights = chain.means(counts.moves, counts.draws, own) if is_new else counts.potentials()
    initial, transitions = (np.maximum(array, LEAST_CHANCE) for array in weights)
    found = smooth(log_likelihoods, initial, transitions, starts, each=spread)
    counts = chain.fit(found.moves, found.probs[:, starts].sum(axis=1), own)
    assumed = np.vdot(found.moves, np.log(transitions)) + counts.firsts @ np.log(initial)
    return found, counts, found.log_evidence.sum() - assumed + counts.bound


class State(NamedTuple):
    """The labels' posterior, and the prior updated by their statistics."""

    statistics: np.ndarray
    counts: Counts
    hyper: Hyper
    natural: np.ndarray
    evidences: np.ndarray
    """Each state's log marginal likelihood."""
    smoothed: Smoothed
    bound: float

    @property
    def size(self) -> int:
        return len(self.statistics)


@dataclass(frozen=True)
class Ascent:
    """
    The bound is the entropy of the labels, plus each state's log marginal likelihood at its
    expected statistics, plus the bound of :class:`~numpyro_nonparam.allocations.chain.Chain`, plus
    the log prior density of any learned hyperparameters.
    """

    steps: Steps
    chain: Chain

    def posterior(self, hyper: Hyper, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each state's expected natural parameters, and its log marginal likelihood."""
        family = self.steps.family
        posterior = family.update(prior := family.prior(hyper), statistics)
        evidences = family.log_normalizer(posterior) - family.log_normalizer(prior)
        return family.natural(posterior), evidences

    def restart(
        self, statistics: np.ndarray, counts: Counts, hyper: Hyper, tune: bool = False
    ) -> State:
        """A pass from a guess."""
        return self._sweep(self.posterior(hyper, statistics)[0], counts, hyper, tune, True)

    def step(self, state: State, tune: bool = False) -> State:
        """One round of updates. States that have emptied are dropped."""
        sizes, counts = state.statistics[:, 0], state.counts
        held = sizes > _EMPTY * min(1, sizes.max())
        if not held.all():
            fewer = self.chain.fit(
                counts.moves[held][:, held], counts.firsts[held], counts.concentrations
            )
            following = self._sweep(state.natural[held], fewer, state.hyper, tune, False)
            if following.bound >= state.bound:
                return following
        return self._sweep(state.natural, counts, state.hyper, tune, False)

    def _sweep(
        self, natural: np.ndarray, counts: Counts, hyper: Hyper, tune: bool, is_new: bool
    ) -> State:
        steps, family = self.steps, self.steps.family
        log_likelihoods, summarize = steps.score(natural)
        smoothed, counts, bound = label(self.chain, log_likelihoods, steps.starts, counts, is_new)
        statistics = summarize(smoothed.probs)
        bound += steps.log_bases.sum() - np.vdot(natural, statistics)
        hyper = family.tune(hyper, statistics) if tune else hyper
        natural, evidences = self.posterior(hyper, statistics)
        bound += evidences.sum() + family.log_hyperprior(hyper)
        return State(statistics, counts, hyper, natural, evidences, smoothed, float(bound))
