# SPDX-License-Identifier: Apache-2.0
"""Coordinate ascent on the bound of a conjugate mixture."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.mixtures.steps import Totals
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.families.base import Family, Hyper

_EMPTY = 0.9


class State(NamedTuple):
    """A variational posterior: the prior, updated by ``statistics``. And its pass over the data."""

    statistics: np.ndarray
    hyper: Hyper
    natural: np.ndarray
    log_weights: np.ndarray
    totals: Totals
    bound: float

    @property
    def size(self) -> int:
        return len(self.statistics)

    @property
    def counts(self) -> np.ndarray:
        """The expected number of rows in each component, after the pass."""
        return self.totals.statistics[:, 0]

    @property
    def entropy(self) -> float:
        """The part of the pass's evidence that its statistics do not account for."""
        explained = np.vdot(self.totals.statistics, self.natural) + self.counts @ self.log_weights
        return float(self.totals.evidence - explained)


def expectations(
    family: Family, hyper: Hyper, statistics: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each component's expected natural parameters, and its KL divergence from the prior."""
    prior = family.prior(hyper)
    posterior = family.update(prior, statistics)
    natural = family.natural(posterior)
    log_evidence = family.log_normalizer(posterior) - family.log_normalizer(prior)
    return natural, np.einsum("kf,kf->k", natural, statistics) - log_evidence


@dataclass(frozen=True)
class Ascent:
    r"""
    The bound of one mixture on one data set, with the responsibilities at their optimum:

    .. math:: \sum_n \log \sum_k e^{E \log w_k + E \log p(x_n \mid \theta_k)}
        - \mathrm{KL}(q(w) \,\|\, p(w)) - \sum_k \mathrm{KL}(q(\theta_k) \,\|\, p(\theta_k)),

    plus the log prior density of any learned hyperparameters. Components without rows keep their
    prior and add nothing.

    Earlier rows enter through ``past``, their statistics in each of the first components. Those
    components then keep their places, and the bound leaves out a constant.
    """

    rows: Rows
    sticks: Sticks
    past: np.ndarray | None = None

    @property
    def fixed(self) -> int:
        """The number of components that earlier rows hold in place."""
        return 0 if self.past is None else len(self.past)

    def _weights(self, counts: np.ndarray) -> tuple[np.ndarray, float]:
        if not self.fixed:
            return self.sticks.expectations(counts)
        order = self.sticks.order(counts)
        log_weights, divergence = self.sticks.expectations(counts[order])
        return log_weights[np.argsort(order)], divergence

    def _sweep(self, natural: np.ndarray, log_weights: np.ndarray, typical: np.ndarray) -> Totals:
        totals = self.rows.sweep(natural, log_weights, typical)
        if self.past is None:
            return totals
        past = np.pad(self.past, ((0, len(natural) - self.fixed), (0, 0)))
        evidence = np.vdot(past, natural) + past[:, 0] @ log_weights
        return Totals(totals.statistics + past, totals.evidence + evidence, totals.error)

    @serial_blas()
    def evaluate(self, statistics: np.ndarray, hyper: Hyper, tune: bool = False) -> State:
        """Sort the components, optionally tune the hyperparameters to them, and make a pass."""
        family = self.rows.family
        if not self.fixed:
            statistics = statistics[self.sticks.order(statistics[:, 0])]
        if tune:
            hyper = family.tune(hyper, statistics)
        natural, divergences = expectations(family, hyper, statistics)
        log_weights, divergence = self._weights(statistics[:, 0])
        totals = self._sweep(natural, log_weights, statistics)
        bound = totals.evidence + self.rows.log_base + family.log_hyperprior(hyper)
        bound -= divergence + divergences.sum()
        return State(statistics, hyper, natural, log_weights, totals, float(bound))

    def new_counts(self, state: State) -> np.ndarray:
        """Each component's count, without the earlier rows."""
        if self.past is None:
            return state.counts
        return state.counts - np.pad(self.past[:, 0], (0, state.size - self.fixed))

    @cached_property
    def sample(self) -> Rows:
        size = int(np.clip(len(self.rows) // 30, HOST_ROWS, 4 * HOST_ROWS))
        chosen = np.sort(np.random.default_rng(0).choice(len(self.rows), size, replace=False))
        return self.rows.take(chosen, len(self.rows) / size)

    @property
    def can_leap(self) -> bool:
        """Whether a pass costs so much more than one over the sample that leaps pay."""
        return len(self.rows) >= (200 if self.rows.compiles else 5) * HOST_ROWS

    def leap(self, state: State) -> State | None:
        """
        Many updates for one pass, or ``None`` if that would not pay or did not raise the bound.

        The updates are made on a sample, whose statistics are corrected by how far they were from
        those of all the rows at the last pass. So their error shrinks with the distance to go.
        """
        rows, family = self.rows, self.rows.family
        if not self.can_leap:
            return None
        natural, statistics = state.natural, state.totals.statistics
        offset = statistics - self.sample.numpy_sweep(natural, state.log_weights).statistics
        previous, first = state.statistics, None
        # A component that the sample hardly sees takes plain steps, and no count may turn negative.
        rare = self.new_counts(state)[:, None] * len(self.sample) < 30 * len(rows)
        floor = np.where((statistics >= 0).all(axis=0), statistics / 10, -np.inf)
        try:
            with np.errstate(invalid="raise", divide="raise"):
                for _ in range(30):
                    following = expectations(family, state.hyper, statistics)[0]
                    # The symmetric KL divergence between one update's posterior and the next's.
                    change = np.vdot(following - natural, statistics - previous)
                    first = first or change
                    if change < max(1, 1e-4 * first):
                        break
                    natural, log_weights = following, self._weights(statistics[:, 0])[0]
                    previous = statistics
                    statistics = offset + self.sample.numpy_sweep(natural, log_weights).statistics
                    statistics = np.where(
                        rare, state.totals.statistics, np.maximum(statistics, floor)
                    )
                trial = self.evaluate(statistics, state.hyper, tune=True)
        except (np.linalg.LinAlgError, FloatingPointError):
            return None  # corrected statistics need not be those of any data
        return trial if trial.bound > state.bound - state.totals.error else None

    def step(self, state: State, tune: bool = True) -> State:
        """One round of updates, which cannot lower the bound. Emptied components are dropped."""
        held = state.counts > _EMPTY * min(1, state.counts.max())
        held[: self.fixed] = True
        hyper, statistics = state.hyper, state.totals.statistics[held]
        if expands := tune and not (self.fixed or self.rows.is_linear):
            hyper, statistics = self.rows.family.expand(hyper, statistics)
        following = self.evaluate(statistics, hyper, tune)
        is_plain = held.all() and (not expands or hyper is state.hyper)
        if is_plain or following.bound >= state.bound - state.totals.error * held.all():
            return following
        return self.evaluate(state.totals.statistics, state.hyper, tune)
