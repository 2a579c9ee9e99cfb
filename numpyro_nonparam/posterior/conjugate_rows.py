# SPDX-License-Identifier: Apache-2.0
"""A mixture's summary in closed form, from a conjugate family's posteriors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.families.base import Family, Incomplete, Parameters
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, normalize
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.posterior.estimates import atom_draws
from numpyro_nonparam.posterior.forecast import OverDraws

_DRAWS = 200


@dataclass(frozen=True)
class ConjugateRows:
    """
    :param rows: the encoded units that carry labels.
    :param parameters: the posteriors of the clusters in use, and last the prior, which is the
        posterior of all the other components.
    :param weights: the mean weight of each of those.
    :param log_weights: the expected log weight of each cluster in use.
    """

    family: Family
    rows: Rows
    parameters: Parameters
    weights: np.ndarray
    log_weights: np.ndarray

    @cached_property
    def _posteriors(self) -> Parameters:
        return jax.tree.map(lambda leaf: leaf[:-1], self.parameters)

    @cached_property
    def _natural(self) -> np.ndarray:
        return self.rows.family.natural(self._posteriors)

    def _by_chunk(self, function: Callable[[Rows], np.ndarray]) -> np.ndarray:
        return self.rows.per_row(function, len(self.weights))

    def _logits(self, chunk: Rows) -> np.ndarray:
        return chunk.score(self._natural)[0] + self.log_weights[:, None]

    def atoms(self) -> dict[str, np.ndarray]:
        return self.family.estimate(self._posteriors)

    def atom_draws(self) -> dict[str, np.ndarray]:
        return atom_draws(self.family, self._posteriors)

    def probs(self) -> np.ndarray:
        shape = len(self.rows), len(self.log_weights)
        refuse_large("`probs`", shape, 8, "Use `post.on` with a slice of the rows.")
        return self._by_chunk(lambda chunk: normalize(self._logits(chunk))[0].T)

    def labels(self) -> np.ndarray:
        return self.rows.labels(self._natural, self.log_weights)

    def _log_density(self, chunk: Rows) -> np.ndarray:
        each = chunk.family.log_predictive(self.parameters, chunk.x)
        return normalize(each + np.log(self.weights)[:, None])[1]

    def log_density(self) -> np.ndarray:
        return self._by_chunk(self._log_density)

    def log_density_at(self, values: np.ndarray) -> np.ndarray:
        rows = Rows(self.family, self.family.encode(values))
        return rows.per_row(self._log_density, len(self.weights))

    def impute(self, rows: Incomplete, rng: np.random.Generator | None) -> np.ndarray:
        return self.family.impute(self._posteriors, rows, rng)

    @cached_property
    def _forecast_atoms(self) -> Array:
        def draw() -> Array:
            return self.family.atoms(self.parameters).sample(jax.random.key(0), (_DRAWS,))

        return programs.jit(draw, calls=1)()

    def mixtures(self, x: Any, gate_x: Any) -> tuple[OverDraws, np.ndarray]:
        family = self.family
        if x is None and family.needs_covariates:
            raise ValueError("These components depend on covariates, so pass some.")
        covariates = None if x is None else family.check_covariates(x)

        def make(atoms: Array) -> StickMixture:
            component = family.component(atoms, covariates)
            return StickMixture(np.log(self.weights), component, validate_args=False)

        return OverDraws(make, self._forecast_atoms), np.arange(len(self.log_weights))
