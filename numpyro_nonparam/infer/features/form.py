# SPDX-License-Identifier: Apache-2.0
"""Recognising a linear-Gaussian feature model, however the user wrote it."""

import copy
import math
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import biject_to
from numpyro.ops.provenance import eval_provenance

from numpyro_nonparam.engine.features.linear import NO_INTERCEPT, Priors
from numpyro_nonparam.engine.features.scales import GRID, Known, Learned, Positive
from numpyro_nonparam.infer.features.sites import FeatureSites, as_float64, is_unscaled
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, execute, masks, placeholder, unwrap
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_numbers
from numpyro_nonparam.ops.interpreter import interpreted

# Sizes of loadings and scales at which the form must hold, and whether the rows are sparse.
# A clip or a saturation shows at the largest.
_PROBES = ((1.0, False), (1e-2, False), (1e4, False), (1.0, True))


class NotLinear(Exception):
    """Says why the closed form would fit some other model than this one."""


class LinearForm:
    """
    The parts of ``y ~ Normal(offset + intercept + z @ loadings, noise)``.

    Dependence says which site could play which part. The model is then evaluated, to confirm that
    its mean is that sum, and to tabulate each scale and its prior.

    :ivar scales: by part, the latent site behind its scale, if it has one.
    :ivar offset: the known part of the mean, by row and column.
    :raises NotLinear: if the model has any other form.
    """

    def __init__(self, sites: FeatureSites) -> None:
        self.sites, self.structure = sites, sites.structure
        self._find_parts()
        self.structure.data_run([self.y])  # refuses traced data, which `jit` could not close over
        self._evaluate()

    def _find_parts(self) -> None:
        sites, structure = self.sites, self.structure
        self.y, *others = sites.observed
        if others:
            raise NotLinear(f"both {self.y!r} and {others[0]!r} are observed")
        normals = [
            name
            for name in sites.connected & structure.samples.keys()
            if type(unwrap(structure.samples[name]["fn"])) is dist.Normal
        ]
        message = structure.samples[self.y]
        self.shape = np.shape(message["value"])
        if self.y not in normals:
            raise NotLinear(f"{self.y!r} is not normal")
        if not is_unscaled(message) or self.shape[:1] != (sites.num_rows,):
            raise NotLinear(f"{self.y!r} is scaled, or its first axis is not the rows")
        for name in sorted(sites.connected - {self.y}):
            if not sites.is_plain(name):
                raise NotLinear(f"{name!r} is a param, or is masked, scaled or reparameterised")

        def arguments(**values: Any) -> Any:
            run = execute(structure.call, lambda site: values[site["name"]])
            fns = {name: unwrap(run.sites[name]["fn"]) for name in normals}
            return {name: {"loc": fn.loc, "scale": fn.scale} for name, fn in fns.items()}

        parents = eval_provenance(arguments, **structure.shapes)
        # With one feature the loadings are no larger than the intercept, but have more axes.
        terms = sorted(
            parents[self.y]["loc"] - {sites.z},
            key=lambda name: (-self._size(name), -getattr(structure.shapes[name], "ndim", 0), name),
        )
        self.num_columns = columns = math.prod(self.shape[1:])
        if not (
            [self._size(name) for name in terms]
            in ([sites.size * columns, *rest] for rest in ([], [columns]))
            and all(name in normals and not parents[name]["loc"] for name in terms)
        ):
            raise NotLinear(f"the mean of {self.y!r} is not made of normal loadings and intercepts")
        self.normals = dict(zip(("noise", "loadings", "intercept"), [self.y, *terms], strict=False))
        self.axis = sites.feature_axis(
            structure.samples[terms[0]], structure.shapes[terms[0]].shape
        )
        if self.axis is None:
            raise NotLinear(f"{terms[0]!r} has no axis for the features")

        behind = {part: parents[name]["scale"] for part, name in self.normals.items()}
        behind["concentration"] = structure.parents[sites.sticks] - {sites.sticks}
        self.scales = {part: min(found) for part, found in behind.items() if found}
        accounted = [self.y, sites.z, sites.sticks, *terms, *self.scales.values()]
        for name in sorted(sites.connected):
            if accounted.count(name) != 1:
                raise NotLinear(f"{name!r} plays no part in a linear-Gaussian model, or several")
        for part, name in self.scales.items():
            prior = unwrap(structure.samples[name]["fn"])
            is_alone = behind[part] == structure.parents[name] == {name}
            sizes = (1,) if part == "concentration" else (1, columns)
            if (
                not is_alone
                or prior.event_dim
                or prior.is_discrete
                or self._size(name) not in sizes
            ):
                raise NotLinear(f"{name!r} is not one number, or one a column, with a fixed prior")

    @property
    def is_streamed(self) -> bool:
        return self.y in self.structure.streamed

    @cached_property
    def cells(self) -> Batches:
        """The observed table, with NaN in missing cells."""
        if self.is_streamed:
            values = self.structure.samples[self.y]["value"]
            return values.map(lambda rows: as_numbers(rows, self.y).reshape(-1, self.num_columns))
        values, seen = (self.as_table("noise", array) for array in self.sites.data(self.y))
        return Batches(values if seen.all() else np.where(seen, values, np.nan))

    def _on_first_rows(self) -> "LinearForm":
        """This form in the model of a few rows. The probe has a value for every row."""

        def shorten(value: Any) -> Any:
            return value.head if isinstance(value, Batches) else value

        (model, args, kwargs, _), short = self.structure.call, copy.copy(self)
        rule = "To read `Batches`, a feature model must take its number of rows from them, and have"
        if masks(self.structure.samples[self.y]["fn"]):
            raise ValueError(f"{rule} no mask. NaN marks their missing cells.")
        try:
            named = {key: shorten(value) for key, value in kwargs.items()}
            short.structure = Structure(model, tuple(map(shorten, args)), named)
            if short.structure.streamed or short._size(self.sites.z) > 64 * self.sites.size:
                raise ValueError(f"{self.sites.z!r} keeps its size when the rows are cut short.")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{rule} no other values for each row.") from error
        return short

    def _size(self, name: str) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.structure.shapes[name]))

    def as_table(self, part: str, array: Array) -> Array:
        """A part's value or argument, with its rows or features first and its columns flat."""
        xp = namespace(array)
        if part == "noise":
            shape = np.broadcast_shapes(np.shape(array), (1, *self.shape[1:]))
        else:
            shape = self.structure.shapes[self.normals[part]].shape
        array = xp.broadcast_to(array, shape)
        array = xp.moveaxis(array, self.axis, 0) if part == "loadings" else array
        return array.reshape(-1, self.num_columns)

    def _run(self, values: dict[str, Array]) -> Run:
        def choose(site: Any) -> Any:
            name = site["name"]
            if name not in values:
                return jax.tree.map(jnp.asarray, placeholder(site))
            value = jnp.broadcast_to(values[name], (self._size(name),))
            value = value.reshape(self.structure.shapes[name].shape)
            return biject_to(site["fn"].support)(value) if name in self.scales.values() else value

        return execute(self.structure.call, choose)

    def _fn(self, run: Run, part: str) -> Any:
        return unwrap(run.sites[self.normals[part]]["fn"])

    def _tabulate(self, points: dict[str, Array]) -> dict[str, Any]:
        """By part: the log of its precision or concentration, and the log prior behind that."""
        run = self._run(points | {self.sites.z: jnp.zeros(())})
        logs = {
            part: -2 * jnp.log(self.as_table(part, self._fn(run, part).scale)[0])
            for part in self.normals
        }
        logs["concentration"] = jnp.log(run.processes[self.sites.name].concentration).reshape(1)
        tables: dict[str, Any] = {part: (values, None) for part, values in logs.items()}
        for part, name in self.scales.items():
            fn, value = unwrap(run.sites[name]["fn"]), run.sites[name]["value"]
            slope = biject_to(fn.support).log_abs_det_jacobian(
                points[name].reshape(value.shape), value
            )
            tables[part] = (logs[part], (fn.log_prob(value) + slope).reshape(-1))
        return tables

    def _probe(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The known offset and the priors' means, once the mean has proved to be linear."""
        z, terms = self.sites.z, {p: name for p, name in self.normals.items() if p != "noise"}
        values = {name: rng.standard_normal(self._size(name), "f") for name in terms.values()}
        values[z] = rng.integers(2, size=self._size(z), dtype=np.uint8).astype("f")
        values |= {name: np.zeros((), "f") for name in self.scales.values()}

        def arguments(values: dict[str, Array]) -> dict[str, Any]:
            run = self._run(values)
            return {p: (self._fn(run, p).loc, self._fn(run, p).scale) for p in self.normals}

        evaluate = interpreted(arguments, values)

        def tables(values: dict[str, Array]) -> dict[str, list[np.ndarray]]:
            return {p: [self.as_table(p, a) for a in pair] for p, pair in evaluate(values).items()}

        offset = tables({name: 0 * value for name, value in values.items()})["noise"][0]
        offset = offset if offset.any() else np.zeros((1, self.num_columns), offset.dtype)
        for size, is_sparse in _PROBES:
            scaled = {name: size * values[name] for name in terms.values()}
            loadings, *intercept = (
                self.as_table(part, scaled[name].reshape(self.structure.shapes[name].shape))
                for part, name in terms.items()
            )
            scaled |= {name: values[name] + math.log(size) for name in self.scales.values()}
            rows = values[z].reshape(-1, self.sites.size)
            if is_sparse:  # rows with no feature, or with one, which coin flips never give
                rows = np.eye(self.sites.size + 1, self.sites.size, -1, "f")
                rows = np.resize(rows, (self._size(z) // self.sites.size, self.sites.size))
            found = tables(scaled | {z: rows.ravel()})
            error = rows @ loadings
            for term in (*intercept, offset):
                error += term
            error -= found["noise"][0]
            if not np.all(np.abs(error, out=error) <= 1e-3 * size + 1e-5 * np.abs(offset)):
                raise NotLinear(
                    f"the mean of {self.y!r} is not linear in {z!r} and {terms['loadings']!r}"
                )
            constants = [found["loadings"][0], *(scale for _, scale in found.values())]
            if any(np.any(array.max(axis=0) > array.min(axis=0)) for array in constants):
                raise NotLinear(
                    "a scale or a prior differs from row to row, or from feature to feature"
                )
        intercept = found["intercept"][0][0] if "intercept" in found else 0 * offset[0]
        return offset, np.array([intercept, found["loadings"][0][0]], float)

    def _evaluate(self) -> None:
        rng = np.random.default_rng(0)
        offset, means = (self._on_first_rows() if self.is_streamed else self)._probe(rng)
        if self.is_streamed and np.any(offset != offset[0]):
            raise ValueError("To read `Batches`, a feature model's mean cannot depend on the row.")
        self.offset = (offset[0] if self.is_streamed else offset) if offset.any() else 0.0

        # A last point, different in every column, shows whether each column has a value of its own.
        picks = {
            n: len(GRID) // 2 + rng.integers(-20, 20, self._size(n)) for n in self.scales.values()
        }
        points = {n: np.vstack([np.tile(GRID[:, None], len(p)), GRID[p]]) for n, p in picks.items()}
        tables = interpreted(jax.vmap(self._tabulate, axis_size=len(GRID) + 1), points)(points)

        def positive(part: str) -> Positive:
            if part not in tables:
                return NO_INTERCEPT
            logs, prior = as_float64(tables[part])
            if prior is None:
                return Known(np.exp(logs[0]))
            if not np.allclose(logs[-1], logs[picks[self.scales[part]], np.arange(logs.shape[1])]):
                raise NotLinear(f"the columns of {self.scales[part]!r} are mixed")
            return Learned(logs[:-1], prior[:-1])

        self.priors = Priors._make([*map(positive, Priors._fields[:4]), means])
