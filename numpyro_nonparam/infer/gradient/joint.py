# SPDX-License-Identifier: Apache-2.0
"""The part of a model that has no closed form, as a function of one unconstrained vector."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.infer.gradient.relaxed_sites import is_relaxed, warm_value
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import (
    Run,
    Site,
    execute,
    masks,
    placeholder,
    support_of,
)
from numpyro_nonparam.ops.arrays import Array

Rerun = Callable[[dict[str, Array]], Run]
"""Runs the model again at the same latent values, with these label sites set."""


class Joint:
    """
    :param solved: sample sites that other blocks account for.
    :param mixtures: the terms of each mixture among the rest.
    """

    def __init__(self, structure: Structure, solved: set[str], mixtures: list[Any]) -> None:
        self.structure, self.mixtures = structure, mixtures
        summed = {site for mixture in mixtures for site in mixture.summed}
        in_mixtures = {site for mixture in mixtures for site in mixture.sites}
        self.densities = [n for n in structure.samples if n not in solved | summed | in_mixtures]
        self.size = 0
        self.coordinates: dict[str, Any] = {}
        """For each latent or ``param`` site, the positions in the vector of its values."""
        for name in structure.run.free:
            if name not in solved | summed:
                transform = biject_to(support_of(structure.run.sites[name]))
                self.coordinates[name] = jax.tree.map(
                    lambda value: self._allot(transform.inverse_shape(value.shape)),  # noqa: B023
                    structure.shapes[name],
                )
        self.latents = [name for name in self.coordinates if name in structure.samples]
        self.relaxed = [name for name in self.latents if is_relaxed(structure.samples[name])]
        self.densities = [name for name in self.densities if name not in self.relaxed]
        self.is_random = np.zeros(self.size, bool)
        for name in self.latents:
            self.is_random[self.coordinates[name]] = True
        self.partly_observed = [name for name in self.latents if name.endswith("_unobserved")]
        """The sites that ``obs_mask`` makes. Nothing reads their masked values, which stay put."""
        for name in self.partly_observed:
            for mask, _ in masks(structure.data_run([name]).sites[name]["fn"]):
                self.is_random[self.coordinates[name][~np.asarray(mask)]] = False

    def _allot(self, shape: tuple[int, ...]) -> np.ndarray:
        start, self.size = self.size, self.size + math.prod(shape)
        return np.arange(start, self.size).reshape(shape)

    def slot_coordinates(self, mixture: Any) -> np.ndarray:
        """For each slot, the coordinates that seem to be its component's parameters."""
        columns = [np.zeros((mixture.size, 0), int)]
        for name in self.coordinates.keys() & mixture.parents:
            for positions in jax.tree.leaves(self.coordinates[name]):
                site = self.structure.run.sites[name]
                axis = max(len(site["fn"].batch_shape) - 1, 0) if name in self.latents else 0
                if positions.shape[axis : axis + 1] == (mixture.size,):
                    columns.append(np.moveaxis(positions, axis, 0).reshape(mixture.size, -1))
        return np.sort(np.concatenate(columns, axis=1), axis=1)

    def initial_point(self, rng: np.random.Generator, rough: Any = None) -> np.ndarray:
        """
        Locations and log scales. Noise takes models such as networks off the saddle at zero.

        :param rough: what :meth:`unpack` gave after an earlier fit, perhaps at other sizes.
        """
        point = np.stack([0.1 * rng.normal(size=self.size), np.full(self.size, np.log(0.1))])
        moments, params = rough or ({}, self._param_sites("value"))
        self.place_params(point[0], params)
        for name, (loc, scale) in moments.items():
            if loc.shape == self.coordinates[name].shape:
                point[:, self.coordinates[name]] = loc, np.log(scale)
        return point

    def place_params(self, vector: np.ndarray, params: dict[str, Any]) -> None:
        """Write the values of the model's ``param`` sites into a vector."""
        for name, kwargs in self._param_sites("kwargs").items():
            inverse = biject_to(support_of({"type": "param", "kwargs": kwargs})).inv
            leaves = map(jax.tree.leaves, (self.coordinates[name], params[name]))
            for positions, leaf in zip(*leaves, strict=True):
                vector[positions] = inverse(leaf)

    def unpack(self, point: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Each latent site's locations and scales, and each ``param`` site's value."""
        moments = np.stack([point[0], np.exp(point[1])])
        params = {
            name: self.constrain({"type": "param", "name": name, "kwargs": kwargs}, point[0])[0]
            for name, kwargs in self._param_sites("kwargs").items()
        }
        return {name: moments[:, self.coordinates[name]] for name in self.latents}, params

    def _param_sites(self, field: str) -> dict[str, Any]:
        names = self.coordinates.keys() - self.latents
        return self.structure.constant(lambda run: {name: run.sites[name][field] for name in names})

    def constrain(self, site: Site, vector: Array) -> tuple[Any, Array]:
        """A site's value at a vector, and the log Jacobian if it is latent."""
        transform = biject_to(support_of(site))

        def read(positions: np.ndarray) -> Array:
            start = positions.flat[0] if positions.size else 0
            return vector[start : start + positions.size].reshape(positions.shape)

        free = jax.tree.map(read, self.coordinates[site["name"]])
        if site["name"] in self.relaxed:
            return warm_value(site, free)
        value = jax.tree.map(transform, free)
        if site["type"] == "param":
            return value, 0.0
        return value, transform.log_abs_det_jacobian(free, value).sum()

    def run(self, vector: Array) -> tuple[Run, Rerun, Array]:
        """The model's run at a vector, a way to repeat it with labels set, and the log Jacobian."""
        values, log_jacobians = {}, []

        def choose(site: Site) -> Any:
            if site["name"] not in values:
                if site["name"] in self.coordinates:
                    values[site["name"]], log_jacobian = self.constrain(site, vector)
                    log_jacobians.append(log_jacobian)
                else:
                    values[site["name"]] = jax.tree.map(jnp.asarray, placeholder(site))
            return values[site["name"]]

        def rerun(labels: dict[str, Array]) -> Run:
            return execute(self.structure.call, lambda site: (values | labels)[site["name"]])

        return execute(self.structure.call, choose), rerun, sum(log_jacobians)
