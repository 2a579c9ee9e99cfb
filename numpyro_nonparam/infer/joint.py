# SPDX-License-Identifier: Apache-2.0
"""The part of a model that has no closed form, as a function of one unconstrained vector."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.allocations.mixture import expected_log_weights, log_marginal
from numpyro_nonparam.engine.slots import FLOOR, Evaluation, Labels, Objective
from numpyro_nonparam.infer.factors import stick_parameters
from numpyro_nonparam.infer.relaxed_sites import is_relaxed, warm_value
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import (
    Run,
    Site,
    execute,
    masks,
    placeholder,
    site_log_prob,
    support_of,
)
from numpyro_nonparam.ops.arrays import Array, normalize

Rerun = Callable[[dict[str, Array]], Run]
"""Runs the model again at the same latent values, with these label sites set."""

_MOST_DRAWS = 32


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

    @cached_property
    def noise(self) -> np.ndarray:
        """
        Fixed draws, which make the bound a deterministic function. The first is zero.

        The rest are columns of a Hadamard matrix and their negatives, at Gauss-Hermite's nodes.
        With :attr:`masses` they integrate quintics in one coordinate exactly, and cubics among up
        to 16. All slots get the same ones, so swapping slots changes nothing.
        """
        columns, used = np.full(self.size, -1), 0
        for slots in map(self.slot_coordinates, self.mixtures):
            columns[slots] = used + np.arange(slots.shape[1])
            used += slots.shape[1]
        others = np.flatnonzero((columns < 0) & self.is_random)
        columns[others] = used + np.arange(len(others))
        width = min(2 ** max(int(columns.max()).bit_length(), 1), _MOST_DRAWS // 2)
        signs = np.random.default_rng(0).choice([-1, 1], (width, columns.max() + 1))
        signs[:, :width] = scipy.linalg.hadamard(width)[:, : signs.shape[1]]
        return 3**0.5 * np.concatenate([0 * signs[:1], signs, -signs])[:, columns] * self.is_random

    @property
    def masses(self) -> np.ndarray:
        others = len(self.noise) - 1
        return np.append(2 / 3, np.full(others, 1 / 3 / others))

    def objective(self, indices: list[np.ndarray | None], weights: list[np.ndarray]) -> Objective:
        """
        The bound on the given rows of each mixture. Its long sums are made in float64.

        Labels of data are summed out within each draw, as ``Trace_ELBO`` does. Latent rows share
        one set of responsibilities across the draws, or the mixture could put a narrow component on
        each of the few fixed draws and beat the true evidence. So do a chain's steps, whose labels
        are then found outside the compiled function.
        """
        is_shared = [mixture.shares_labels for mixture in self.mixtures]

        def one_draw(vector: Array, given: Any) -> tuple[Array, Any]:
            run, rerun, rest = self.run(vector)
            rest += sum(site_log_prob(run.sites[name]).sum() for name in self.densities)
            total, rows, sticks = rest, [], []
            for mixture, index, weight, (shares, counts, active, is_free) in zip(
                self.mixtures, indices, weights, given, strict=True
            ):
                log_likelihoods, log_weights = mixture.terms(run, rerun, index)
                if mixture.sticks is not None:
                    prior = stick_parameters(run.sites[mixture.sticks]["fn"])
                    total += log_marginal(*prior, counts)
                    # At the optimal counts these add nothing to the gradient, only to compile time.
                    expected = expected_log_weights(*jax.lax.stop_gradient(prior), counts)
                    log_weights = expected[:, None]
                    sticks.append((*prior, expected))
                # The floor keeps a row that no component supports from hiding all differences.
                logits = jnp.maximum(log_likelihoods + log_weights, FLOOR)
                logits = jnp.where(active[:, None], logits, 2 * FLOOR)
                free, evidence = normalize(jax.lax.stop_gradient(logits))
                shares = jnp.where(is_free, free * active[:, None], shares)
                fit = (shares * logits).sum(axis=0)
                total += fit @ weight
                rows.append((logits, shares, jnp.where(is_free, evidence, fit)))
            return total, (rows, (rest, sticks))

        @jax.jit
        @jax.default_matmul_precision("highest")
        def evaluate(point: Array, given: Any) -> Any:
            loc, scale = point[0], jnp.exp(point[1])

            def add(sums: Any, draw: Any) -> Any:
                noise, mass = draw
                differentiate = jax.grad(one_draw, has_aux=True)
                gradient, (rows, small) = differentiate(loc + scale * noise, given)
                gradient = jnp.stack([gradient, gradient * scale * noise])
                return jax.tree.map(lambda a, b: a + mass * b, sums, (gradient, rows)), small

            rows = [(jnp.zeros_like(s), jnp.zeros_like(s), jnp.zeros_like(s[0])) for s, *_ in given]
            return jax.lax.scan(add, (jnp.zeros_like(point), rows), (self.noise, self.masses))

        def objective(point: np.ndarray, labels: list[Labels], held: bool) -> Evaluation:
            counts = [ls.shares @ weight for ls, weight in zip(labels, weights, strict=True)]

            def run(labels: list[Labels]) -> Any:
                triples = zip(labels, counts, is_shared, strict=True)
                given = [(ls.shares, n, ls.active, not (held or own)) for ls, n, own in triples]
                return jax.tree.map(lambda array: np.asarray(array, float), evaluate(point, given))

            (gradient, rows), (rest, sticks) = run(labels)
            labels = [
                mixture.relabel(old, logits)
                if mixture.shares_labels and not held
                else Labels(shares, old.active, evidence)
                for mixture, old, (logits, shares, evidence) in zip(
                    self.mixtures, labels, rows, strict=True
                )
            ]
            if any(is_shared) and not held:
                gradient = run(labels)[0][0]
            entropy = (point[1] + math.log(2 * math.pi * math.e) / 2) @ self.is_random
            with np.errstate(all="ignore"):
                value = (
                    self.masses @ rest
                    + entropy
                    + sum(w @ ls.evidence for w, ls in zip(weights, labels, strict=True))
                )
                summed = [c for c, m in zip(counts, self.mixtures, strict=True) if m.sticks]
                for count, (taken, left, expected) in zip(summed, sticks, strict=True):
                    value += self.masses @ (log_marginal(taken, left, count) - expected @ count)
            if not (np.isfinite(value) and np.isfinite(gradient).all()):
                value = -np.inf
            return Evaluation(float(value), gradient + np.outer([0, 1], self.is_random), labels)

        return objective
