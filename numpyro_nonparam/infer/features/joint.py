# SPDX-License-Identifier: Apache-2.0
"""A feature model of any form, as a function of one unconstrained vector and a binary matrix."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.engine.features.relaxed import DRAWS, Evaluation
from numpyro_nonparam.infer.features.sites import FeatureSites, as_float64
from numpyro_nonparam.infer.gradient.joint import Joint
from numpyro_nonparam.infer.tracing import Run, Site, execute, placeholder, site_log_prob, unwrap
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, namespace


class FeatureJoint:
    """
    The engine's ``BlackBox``.

    :param ignored: observed sites whose densities are left out.
    :ivar layout: where each latent and ``param`` site lies in the vector.
    :ivar in_rows: the sample sites, other than the feature vectors, in the plate over rows.
    """

    def __init__(self, features: FeatureSites, ignored: Collection[str] = ()) -> None:
        self.features, self.num_rows = features, features.num_rows
        self.structure = structure = features.structure
        outside = structure.run.sites.keys() - features.connected
        self.layout = Joint(structure, outside | {features.z}, [])
        counted = features.connected - {features.z, *ignored}
        self.densities = [name for name in structure.samples if name in counted]
        self.in_rows = [name for name in self.densities if self._row_axis(name) is not None]
        self.observed = [name for name in features.observed if name in self.in_rows]
        for name in sorted(structure.readers(features.z) - set(self.in_rows)):
            raise ValueError(
                f"{name!r} depends on {features.z!r}, so it must be inside the plate "
                f"{features.plate!r}."
            )
        if not self.observed:
            raise ValueError(f"Nothing is observed inside the plate {features.plate!r}.")
        self.is_discrete = any(structure.samples[name]["fn"].is_discrete for name in self.observed)

        self.owners = np.full(self.layout.size, -1)
        slots = []
        for name, tree in self.layout.coordinates.items():
            site = structure.run.sites[name]
            for positions in jax.tree.leaves(tree):
                if name in self.in_rows:
                    self.owners[self.by_row(name, positions)] = np.arange(self.num_rows)[:, None]
                axis = features.feature_axis(site, positions.shape)
                if axis is not None and self.is_atom(name):
                    slots.append(np.moveaxis(positions, axis, 0).reshape(features.size, -1))
        self.slots = np.concatenate([np.zeros((features.size, 0), int), *slots], axis=1)
        self._shifts = np.repeat(np.resize([0, 2, 1, 3], len(slots)), [len(s.T) for s in slots])
        self.num_params = int(np.sum(~self.layout.is_random[self.slots[0]]))

    def is_atom(self, name: str) -> bool:
        """Whether a site could belong to the features, and not to a process's own workings."""
        return not name.startswith(tuple(f"{p}/" for p in self.structure.run.processes))

    def _row_axis(self, name: str) -> int | None:
        return self.features.axis(self.structure.samples[name], self.features.plate)

    def by_row(self, name: str, array: Array, event_dim: int = 0) -> Array:
        """A site's value as a table. ``event_dim`` counts trailing axes that it has lost."""
        axis = self._row_axis(name) + event_dim  # type: ignore[operator]
        return namespace(array).moveaxis(array, axis, 0).reshape(self.num_rows, -1)

    def run(self, vector: Array, z: Array) -> tuple[Run, Array]:
        """The model's run, for a matrix of shape ``(slots, rows)``, and the log Jacobian."""
        log_jacobians = []

        def choose(site: Site) -> Any:
            if site["name"] == self.features.z:
                return z.T.reshape(self.features.shape)
            if site["name"] not in self.layout.coordinates:
                return jax.tree.map(jnp.asarray, placeholder(site))
            value, log_jacobian = self.layout.constrain(site, vector)
            log_jacobians.append(log_jacobian)
            return value

        with jax.default_matmul_precision("highest"):
            return execute(self.structure.call, choose), sum(log_jacobians)

    def _row_densities(self, run: Run) -> Array:
        return sum(
            self.by_row(name, site_log_prob(run.sites[name]), run.sites[name]["fn"].event_dim).sum(
                1
            )
            for name in self.in_rows
        )

    def _row_jacobians(self, run: Run, vector: Array) -> Array:
        total = jnp.zeros(self.num_rows)
        for name in self.layout.coordinates.keys() & self.in_rows:
            fn, value = run.sites[name]["fn"], run.sites[name]["value"]
            free = vector[self.layout.coordinates[name]]
            slopes = biject_to(fn.support).log_abs_det_jacobian(free, value)
            total += self.by_row(name, slopes, value.ndim - slopes.ndim).sum(axis=1)
        return total

    def _fill(self, z: np.ndarray) -> np.ndarray:
        """A matrix for the first slots, with zeros for the rest."""
        full = np.zeros((*z.shape[:-2], self.features.size, self.num_rows), jnp.result_type(float))
        full[..., : z.shape[-2], :] = z
        return full

    @cached_property
    def _noise(self) -> np.ndarray:
        """
        Fixed signs and their negatives. Those of neighbouring slots are orthogonal, and so are
        those of one slot's sites. If a scale moved in step with its loadings, they could vanish
        together in half the draws, and the bound would have no maximum.
        """
        columns = np.zeros(self.layout.size, int)
        columns[self.slots] = 1 + np.arange(len(self.slots))[:, None] + self._shifts
        signs = scipy.linalg.hadamard(DRAWS // 2)[:, columns % (DRAWS // 2)]
        rng = np.random.default_rng(0)
        signs = np.where(
            columns, signs * rng.choice([-1, 1], len(columns)), rng.choice([-1, 1], signs.shape)
        )
        return np.concatenate([signs, -signs]) * self.layout.is_random.astype(float)

    @cached_property
    def _evaluate(self) -> Any:
        def one_draw(vector: Array, z: Array, with_prior: Array) -> tuple[Array, Any]:
            run, rest = self.run(vector, z)
            rest += with_prior * site_log_prob(run.sites[self.features.z]).sum()
            for name in self.densities:
                rest += 0 if name in self.in_rows else site_log_prob(run.sites[name]).sum()
            rows = self._row_densities(run)
            return rest + rows.sum(), (rest, rows, self._row_jacobians(run, vector))

        def evaluate(vectors: Array, draws: Array, with_prior: Array) -> Any:
            differentiate = jax.grad(one_draw, has_aux=True)
            return jax.lax.map(lambda pair: differentiate(*pair, with_prior), (vectors, draws))

        return programs.jit(evaluate)

    def evaluate(self, point: np.ndarray, draws: np.ndarray, with_prior: bool) -> Evaluation:
        steps, is_random = np.exp(point[1]) * self._noise, self.layout.is_random
        found = self._evaluate(point[0] + steps, self._fill(draws), float(with_prior))
        slopes, (rest, rows, jacobians) = as_float64(found)
        entropies = (point[1] + math.log(2 * math.pi * math.e) / 2) * is_random
        with np.errstate(all="ignore"):
            gradient = np.stack([slopes.mean(axis=0), (slopes * steps).mean(axis=0) + is_random])
            value = rest.mean() + rows.mean(axis=0).sum() + entropies.sum()
            own = np.bincount(self.owners + 1, entropies, self.num_rows + 1)[1:]
            rows = (rows + jacobians).mean(axis=0) + own
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return Evaluation(float(value) if is_finite else -np.inf, gradient, rows)

    @cached_property
    def _scores(self) -> Any:
        return programs.jit(lambda loc, z: self._row_densities(self.run(loc, z)[0]))

    def scores(self, loc: np.ndarray, z: np.ndarray) -> np.ndarray:
        return as_float64(self._scores(loc, self._fill(z)))

    @cached_property
    def _describe(self) -> Any:
        def mean(site: Site) -> Array:
            try:
                return jnp.broadcast_to(unwrap(site["fn"]).mean, np.shape(site["value"]))
            except NotImplementedError:
                return jnp.full(np.shape(site["value"]), jnp.nan)

        def describe(loc: Array, z: Array) -> Any:
            run = self.run(loc, z)[0]
            concentration = run.processes[self.features.name].concentration
            return [mean(run.sites[name]) for name in self.observed], concentration

        return programs.jit(describe, calls=1)

    def describe(self, loc: np.ndarray, z: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """The mean of each observed site, or NaN if it has none, and the concentration."""
        return as_float64(self._describe(loc, self._fill(z)))

    @cached_property
    def data(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return [self.features.data(name) for name in self.observed]

    def residuals(self, loc: np.ndarray, z: np.ndarray) -> np.ndarray:
        tables = []
        means = self.describe(loc, z)[0]
        for name, (values, seen), mean in zip(self.observed, self.data, means, strict=True):
            values, seen, mean = (self.by_row(name, array) for array in (values, seen, mean))
            if not np.isfinite(mean).all():
                design = np.column_stack([np.ones(self.num_rows), z.T])
                mean = design @ np.linalg.lstsq(design, values)[0]
            elif self.structure.samples[name]["fn"].is_discrete and values.max() > 1:
                # The spread of a count grows with its mean, and its root evens that out.
                values, mean = (np.sqrt(np.abs(array) + 0.375) for array in (values, mean))
            tables.append((values - mean) * seen)
        return np.concatenate(tables, axis=1)
