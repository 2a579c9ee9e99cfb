# SPDX-License-Identifier: Apache-2.0
"""From a fit of a chain to its summary's results for steps."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.threads import serial_blas, spread
from numpyro_nonparam.families.base import Incomplete, Parameters
from numpyro_nonparam.infer.regimes.drawn import Drawn
from numpyro_nonparam.infer.regimes.sites import ChainSites
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import take
from numpyro_nonparam.ops.sequences import Design, ages_along, named_covariates
from numpyro_nonparam.ops.series import Series, fill_forward
from numpyro_nonparam.ops.smoothing import Smoothed, smooth
from numpyro_nonparam.posterior.estimates import atom_draws
from numpyro_nonparam.posterior.regimes import Fit, Regimes, RegimeSummary, SharedRegimes

_DRAWS = 200


class Scores(ABC):
    """What :class:`~numpyro_nonparam.posterior.regimes.StepScores` asks for, each computed once."""

    drawn: Drawn

    def __init__(self, sites: ChainSites) -> None:
        self.sites = sites

    def summary(self, sizes: np.ndarray, transitions: np.ndarray, counts: Any = None) -> Regimes:
        family = self.sites.process.family and self.sites.family
        fit = Fit(sizes, transitions, family, self, counts)
        return (SharedRegimes if self.sites.is_several else RegimeSummary)(fit)

    def _smooth(self, *chain: np.ndarray, differ: Any = None) -> Smoothed:
        with serial_blas():
            return smooth(
                chain[0], chain[1], chain[2], self.sites.starts, differ=differ, each=spread
            )

    @abstractmethod
    def _label(self) -> tuple[np.ndarray, np.ndarray]: ...

    @abstractmethod
    def _score(self) -> np.ndarray: ...

    @abstractmethod
    def _draw_atoms(self) -> dict[str, np.ndarray]: ...

    @cached_property
    def _smoothed(self) -> tuple[np.ndarray, np.ndarray]:
        return self._label()

    @cached_property
    def _log_density(self) -> np.ndarray:
        return np.where(self.sites.reading.scored, self._score(), 0)

    @cached_property
    def _atom_draws(self) -> dict[str, np.ndarray]:
        return self._draw_atoms()

    @cached_property
    def _fitted(self) -> np.ndarray:
        reading = self.sites.reading
        design = self.sites.chains[0].mixture.design or Design()
        known = design.has_past(reading.table, reading.positions)
        return np.where(known, self._means(), np.nan)

    def _means(self) -> np.ndarray:
        return self.drawn.fitted(self.sites.reading, self._smoothed[0])

    def smoothed(self) -> tuple[np.ndarray, np.ndarray]:
        return self._smoothed

    def log_density(self) -> np.ndarray:
        return self._log_density

    def atom_draws(self) -> dict[str, np.ndarray]:
        return self._atom_draws

    def atoms(self) -> dict[str, np.ndarray]:
        return {name: draws.mean(axis=0) for name, draws in self._atom_draws.items()}

    def fitted(self) -> np.ndarray:
        return self._fitted

    def sequences(self) -> list[Series]:
        return self.sites.sequences

    def emit(self, seed: int, steps: slice, paths: np.ndarray, x: Any) -> np.ndarray:
        draws = np.array(self._continue(seed, steps, paths, x)).reshape(*paths.shape, -1)
        counted = list(getattr(self.sites.process.family, "counted", ()))
        draws[..., counted] = np.maximum(draws[..., counted], 0).round()
        return draws

    def _continue(self, seed: int, steps: slice, paths: np.ndarray, x: Any) -> np.ndarray:
        chain, reading, count = self.sites.chains[0].mixture, self.sites.reading, paths.shape[1]
        x, past = self._future(chain, x, count), np.zeros((0, *chain.event_shape))
        if chain.design is None:
            return self.drawn.emit(seed, paths, x, past)
        before, last = np.tile(np.ravel(chain.start), (chain.design.lags, 1)), steps.stop - 1
        table = fill_forward(np.vstack([before, reading.table[steps]]))
        past = table[::-1][: len(before)].reshape(len(before), *chain.event_shape)
        age = reading.covariates[last, past.size] + 1 if chain.design.trend else 0
        x, ages = chain.design.outside(age + np.arange(count), x), None
        if chain.ages is not None:
            is_new = np.diff(paths, prepend=self._smoothed[0][last].argmax()) != 0
            ages = ages_along(is_new) + age * (is_new.cumsum(axis=1) == 0)
        return self.drawn.emit(seed, paths, x, past, ages)

    def _future(self, chain: Any, x: Any, count: int) -> Any:
        """The checked covariates of the steps to come."""
        if (x is None) != (chain.covariates is None):
            problem = "has covariates, so pass" if x is None else "has no covariates, so leave out"
            raise ValueError(f"The series {problem} `x`, their values at the steps to come.")
        if x is None:
            return None
        known, family = np.asarray(chain.covariates), chain.family
        x = named_covariates(x, chain.names)[0]
        if family is not None and chain.design is None:
            x = family.check_covariates(x)
        if len(x) != count or x[0].size != known[0].size:
            raise ValueError(f"`x` has shape {x.shape}, and must have {(count, *known.shape[1:])}.")
        return x.reshape(count, *known.shape[1:]).astype(known.dtype)


class MeanChain(Scores):
    """
    A variational fit, whose steps are labelled under the mean transitions.

    :param sizes: those of the regimes.
    :param initial: with ``transitions``, for the regimes, then any states too small to list, and
        then one state for all the others.
    """

    def __init__(
        self, sites: ChainSites, sizes: np.ndarray, initial: np.ndarray, transitions: np.ndarray
    ) -> None:
        super().__init__(sites)
        self.sizes, self.initial, self.transitions = sizes, initial, transitions
        self.listed = slice(len(sizes))

    def regimes(self) -> Regimes:
        return self.summary(self.sizes, self.transitions[self.listed, self.listed])

    @abstractmethod
    def _expected(self) -> np.ndarray:
        """Each step's expected log-likelihood in each regime."""

    @abstractmethod
    def _predictive(self) -> np.ndarray:
        """Each step's log predictive density in each state, and last in a new one."""

    def _label(self) -> tuple[np.ndarray, np.ndarray]:
        own = self.listed
        chain = self._expected(), self.initial[own], self.transitions[own, own]
        found = self._smooth(*chain, differ=1 - np.eye(len(self.sizes)))
        return found.probs.T, np.minimum(found.changes, 1)  # type: ignore[arg-type]

    def _score(self) -> np.ndarray:
        terms = np.where(self.sites.reading.scored, self._predictive(), 0)
        return self._smooth(terms, self.initial, self.transitions).log_evidence


class ConjugateScores(MeanChain):
    """:param parameters: the posteriors of the states, and last the prior."""

    def __init__(self, sites: ChainSites, parameters: Parameters, *chain: np.ndarray) -> None:
        super().__init__(sites, *chain)
        self.parameters, self.posteriors = parameters, take(parameters, self.listed)

    def _expected(self) -> np.ndarray:
        return self.sites.steps.score(self.sites.family.natural(self.posteriors))[0]

    def _predictive(self) -> np.ndarray:
        family = self.sites.family
        parts = Rows(family, self.sites.steps.x).by_chunk(
            lambda rows: family.log_predictive(self.parameters, rows.x), len(self.initial)
        )
        return np.hstack(parts)

    def _means(self) -> np.ndarray:
        """A real value's mean is what would be imputed to it, which needs no draws."""
        family, reading = self.sites.family, self.sites.reading
        if not family.is_real:
            return super()._means()

        def impute(own: slice) -> np.ndarray:
            x = None if reading.covariates is None else reading.covariates[own]
            rows = Incomplete(np.nan * reading.values[own], x, self._smoothed[0][own].T)
            return family.impute(self.posteriors, rows, None)

        return np.vstack(list(map(impute, self.sites.steps.blocks)))

    def atoms(self) -> dict[str, np.ndarray]:
        return self.sites.family.estimate(self.posteriors)

    def _draw_atoms(self) -> dict[str, np.ndarray]:
        return atom_draws(self.sites.family, self.posteriors)

    @cached_property
    def drawn(self) -> Drawn:  # type: ignore[override]
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        with jax.enable_x64():
            arrays = jax.tree.map(np.array, (self.sites.family, self.posteriors))
            atoms = programs.jit(_draw, calls=1)(*arrays)
        slots = np.tile(np.arange(atoms.shape[1]), (_DRAWS, 1))
        return Drawn.of_family(self.sites.family, atoms, slots)


def _draw(family: Any, posteriors: Parameters) -> Any:
    return family.atoms(posteriors).sample(jax.random.key(0), (_DRAWS,))
