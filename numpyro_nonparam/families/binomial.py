# SPDX-License-Identifier: Apache-2.0
"""Binomial and Bernoulli components, for successes out of trials and for yes or no."""

from typing import Any, Self

import numpy as np
import numpyro.distributions as dist

from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.families.cells import Cells, against_atoms
from numpyro_nonparam.families.proportions import ProportionFamily
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_covariates, as_parameter, count_faults, refuse
from numpyro_nonparam.ops.samples import from_sample


class Binomial(ProportionFamily):
    r"""
    Successes :math:`y_d \sim \mathrm{Binomial}(n, p_d)`, with :math:`p_d \sim \mathrm{Beta}(a, b)`.
    The atom is named ``probs``.

    :param concentration1: :math:`a`: a number, or one for each column.
    :param concentration0: :math:`b`.
    :param total_count: :math:`n`. Leave it out to give one for each row or cell, with
        ``mix.given(total_count)``.
    """

    def __init__(
        self,
        concentration1: Array = 1.0,
        concentration0: Array = 1.0,
        total_count: int | None = None,
    ) -> None:
        a = as_parameter(concentration1, "concentration1", above=0)
        b = as_parameter(concentration0, "concentration0", above=0)
        self.event_shape = np.broadcast_shapes(a.shape, b.shape)
        self._set_trials(total_count)
        self._set_prior(a, b)

    def _set_trials(self, total_count: int | None) -> None:
        self.total_count = None if total_count is None else int(self.check_trials([total_count])[0])
        self.takes_covariates = self.needs_covariates = total_count is None

    def _set_prior(self, a: Array, b: Array) -> None:
        pairs = namespace(a, b).stack([b * np.ones(self.size), a * np.ones(self.size)], axis=-1)
        self.concentration, self.sizes = pairs.ravel(), (2,) * self.size

    @classmethod
    @from_sample("y", "total_count")
    def from_data(cls, y: Any, total_count: Any) -> Self:
        """
        A prior worth two trials, whose mean is each column's overall share of successes.

        :param total_count: one number, or the trials of each row or cell, which must then be
            passed to ``mix.given`` as well.
        """
        family = cls.__new__(cls)
        family._set_trials(None if np.ndim(total_count) else total_count)
        table = family._shape_like(y)
        trials = family.check_trials(total_count) if np.ndim(total_count) else None
        all_trials = np.sum(~np.isnan(table) * family._trials(trials), axis=0)
        share = (np.nansum(table, axis=0) + 1) / (all_trials + 2)
        family._set_prior(2 * share, 2 * (1 - share))
        return family

    @staticmethod
    def check_trials(total_count: Any) -> np.ndarray:
        trials = as_covariates(total_count)
        for bad, problem in count_faults(trials) if isinstance(trials, np.ndarray) else ():
            refuse(bad, trials, "total_count", problem)
        return trials

    def check_covariates(self, covariates: Any) -> np.ndarray:
        return (
            self.check_trials(covariates)
            if self.takes_covariates
            else super().check_covariates(covariates)
        )

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        most = np.inf if self.total_count is None else self.total_count
        return [*count_faults(values), (values > most, f"but the most that it can be is {most}")]

    def _trials(self, covariates: np.ndarray | None) -> Array:
        return self.total_count if covariates is None else covariates.reshape(len(covariates), -1)

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        successes = values.reshape(len(values), -1)
        failures = self._trials(covariates) - successes
        refuse(failures < 0, successes, "y", "which is more than its trials", self.columns)
        x = np.stack([failures, successes], axis=-1).reshape(len(values), -1)
        x[np.isnan(x)] = 0
        return x.T

    def _arrange(self, proportions: Array) -> Array:
        return proportions[..., 1::2].reshape(proportions.shape[:-1] + self.event_shape)

    def component(self, atoms: Array, covariates: Array = None) -> dist.Distribution:
        if self.total_count == 1:
            return Cells(dist.BernoulliLogits(atoms, validate_args=False), self.event_shape)
        trials = (
            self.total_count if covariates is None else against_atoms(covariates, atoms).astype(int)
        )
        return Cells(dist.BinomialLogits(atoms, trials, validate_args=False), self.event_shape)

    def impute(
        self, parameters: np.ndarray, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        trials = self._trials(rows.covariates)
        if rng is None:
            return trials * (rows.probs.T @ self._means(parameters)[:, 1::2])
        return rng.binomial(np.int64(trials), self._drawn(parameters, rows.probs, rng)[:, 1::2])


class Bernoulli(Binomial):
    """Yes-or-no columns, as booleans or as 0 and 1: a :class:`Binomial` with one trial."""

    def __init__(self, concentration1: Array = 1.0, concentration0: Array = 1.0) -> None:
        super().__init__(concentration1, concentration0, 1)

    @classmethod
    def from_data(cls, y: Any, total_count: Any = 1) -> Self:
        """A prior worth two rows, whose mean is each column's overall share of yes."""
        return super().from_data(y, total_count)
