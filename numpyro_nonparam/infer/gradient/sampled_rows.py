# SPDX-License-Identifier: Apache-2.0
"""A mixture's summary where there is no closed form: averages over draws from its factors."""

from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from numpyro_nonparam.allocations.mixture import log_mean_weights
from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.engine.gradient.slots import FLOOR
from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.infer.factors import Fitted, normal_parameters, stick_parameters
from numpyro_nonparam.infer.gradient.joint import Joint
from numpyro_nonparam.infer.tracing import Run
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, normalize
from numpyro_nonparam.ops.special import logsumexp
from numpyro_nonparam.posterior.drawn_atoms import DrawnAtoms
from numpyro_nonparam.posterior.forecast import Forecast, OverDraws

_DRAWS = 64


def draw_vectors(
    joint: Joint, mixture: Any, fitted: dict[str, Fitted], params: dict[str, Any]
) -> np.ndarray:
    """Evenly spread draws of the joint's vector, enough to score a mixture's rows."""
    loc, scale = np.zeros((2, joint.size))
    structure = joint.structure
    needed = mixture.parents.union(*(structure.parents[site] for site in mixture.labels))
    joint.place_params(loc, params)
    for name in joint.latents:
        positions = joint.coordinates[name]
        if fitted[name].start.shape[1:] == positions.shape:
            loc[positions], scale[positions] = normal_parameters(fitted[name])
        elif name in needed:
            raise ValueError(
                f"{mixture.name!r} depends on {name!r}, which was fitted for other rows, so it "
                "cannot score these."
            )
    # Each coordinate visits every one of its quantiles, in pairs that cancel.
    quantiles = scipy.special.ndtri((np.arange(_DRAWS // 2) + 0.5) / _DRAWS)
    quantiles /= np.sqrt(np.mean(quantiles**2))
    rng, shape = np.random.default_rng(0), (_DRAWS // 2, joint.size)
    noise = rng.permuted(quantiles[:, None] * rng.choice([-1, 1], shape), axis=0)
    return loc + scale * np.concatenate([noise, -noise])


class SampledRows(DrawnAtoms):
    def __init__(
        self, joint: Joint, mixture: Any, counts: np.ndarray, order: np.ndarray, vectors: np.ndarray
    ) -> None:
        self.joint, self.mixture, self.counts = joint, mixture, counts
        self.order, self.vectors = order, vectors

    @cached_property
    def _atom_draws(self) -> dict[str, np.ndarray]:
        atoms = jax.vmap(lambda vector: self.mixture.atoms(self.joint.run(vector)[0]))
        draws = programs.jit(atoms, calls=1)(self.vectors)
        return {name: np.asarray(value, float)[:, self.order] for name, value in draws.items()}

    @cached_property
    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        rows = len(self.mixture.rows(self.joint.structure.data_run(self.mixture.sites))[1])
        index, width = self.mixture.padded(None, rows)
        is_listed = np.isin(np.arange(self.mixture.size), self.order)[:, None]

        def add(totals: Any, vector: Array) -> tuple[Any, None]:
            run, rerun, _ = self.joint.run(vector)
            log_likelihoods, log_weights = self.mixture.terms(run, rerun, index)
            logits = log_likelihoods + self._log_weights(run, log_weights)
            probs = normalize(jnp.where(is_listed, jnp.maximum(logits, FLOOR), 2 * FLOOR))[0]
            log_density = logsumexp(jnp.where(jnp.isnan(logits), -jnp.inf, logits).T)
            return (totals[0] + probs, jnp.logaddexp(totals[1], log_density)), None

        def total(vectors: Array) -> Any:
            start = jnp.zeros((len(is_listed), width)), jnp.full(width, -np.inf)
            return jax.lax.scan(add, start, vectors)[0]

        totals = programs.jit(total, calls=1)(self.vectors)
        probs, log_density = (np.asarray(own, float)[..., :rows] for own in totals)
        return probs[self.order].T / _DRAWS, log_density - np.log(_DRAWS)

    def probs(self) -> np.ndarray:
        return self._rows[0]

    def labels(self) -> np.ndarray:
        return self._rows[0].argmax(axis=1)

    def log_density(self) -> np.ndarray:
        return self._rows[1]

    def log_density_at(self, values: np.ndarray) -> np.ndarray:
        return Forecast(*self.mixtures(None, None), np.asarray).log_density(values)

    def impute(self, rows: Incomplete, rng: np.random.Generator | None) -> np.ndarray:
        raise ValueError(
            f"Missing cells of {self.mixture.name!r} are integrated out, but filling them in needs "
            "its closed form, and `guide.explain()` says why it has none. Use `predictive()`."
        )

    def mixtures(self, x: Any, gate_x: Any) -> tuple[OverDraws, np.ndarray]:
        if self.mixture.process is None:
            raise ValueError(
                "A mixture written by hand predicts through `numpyro.infer.Predictive`."
            )

        def make(vector: Array) -> StickMixture:
            run = self.joint.run(vector)[0]
            mixture = run.processes[self.mixture.name]
            mixture = mixture if x is None else mixture.given(x, gate_x=gate_x)
            log_weights = self._log_weights(run, mixture.log_weights.T).T
            return StickMixture(
                log_weights.reshape(mixture.log_weights.shape),
                mixture.component,
                validate_args=False,
            )

        return OverDraws(make, self.vectors), self.order

    def _log_weights(self, run: Run, drawn: Array) -> Array:
        """The weights at a draw, component first; or their posterior mean, where that is known."""
        if self.mixture.sticks is None:
            return drawn
        prior = stick_parameters(run.sites[self.mixture.sticks]["fn"])
        return log_mean_weights(*prior, jnp.asarray(self.counts))[:, None]
