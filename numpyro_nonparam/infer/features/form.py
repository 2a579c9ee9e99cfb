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
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_numbers

# Sizes of loadings at which the mean must be linear. A clip or a saturation shows at the largest.
_PROBES = (1.0, 1e-2, 1e4)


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
        xp = jnp if isinstance(array, jax.Array) else np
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

    def _probe(self, values: dict[str, Array]) -> tuple[Array, Array, Array]:
        """The known offset, the priors' means, and whether the model has the linear form."""

        def mean(values: dict[str, Array]) -> Array:
            return self.as_table("noise", self._fn(self._run(values), "noise").loc)

        terms = {part: name for part, name in self.normals.items() if part != "noise"}
        offset = mean({name: 0 * value for name, value in values.items()})
        z = values[self.sites.z].reshape(-1, self.sites.size)

        def is_linear(size: Array) -> Array:
            scaled = {name: size * values[name] for name in terms.values()}
            parts = [
                self.as_table(part, scaled[name].reshape(self.structure.shapes[name].shape))
                for part, name in terms.items()
            ]
            error = mean(values | scaled) - offset - z @ parts[0] - sum(parts[1:])
            return jnp.all(jnp.abs(error) <= 1e-3 * size + 1e-5 * jnp.abs(offset))

        run = self._run(values)
        means = {part: self.as_table(part, self._fn(run, part).loc) for part in terms}
        scales = [self.as_table(part, self._fn(run, part).scale) for part in self.normals]
        is_even = [jnp.all(array == array[0]) for array in (*scales, means["loadings"])]
        rows = [
            means["intercept"][0] if "intercept" in means else 0 * offset[0],
            means["loadings"][0],
        ]
        verdicts = [jax.lax.map(is_linear, jnp.array(_PROBES)).all(), jnp.array(is_even).all()]
        return offset, jnp.stack(rows), jnp.array(verdicts)

    def _evaluate(self) -> None:
        rng, z = np.random.default_rng(0), self.sites.z
        names = [name for name in self.normals.values() if name != self.y]
        values = {name: rng.normal(size=self._size(name)) for name in names}
        probed = self._on_first_rows() if self.is_streamed else self
        values[z] = rng.integers(2, size=probed._size(z), dtype=np.uint8).astype(np.float32)
        # A last point, different in every column, shows whether each column has a value of its own.
        picks = {
            n: len(GRID) // 2 + rng.integers(-20, 20, self._size(n)) for n in self.scales.values()
        }
        points = {n: np.vstack([np.tile(GRID[:, None], len(p)), GRID[p]]) for n, p in picks.items()}

        @jax.jit
        @jax.default_matmul_precision("highest")
        def evaluate(values: Any, points: Any) -> Any:
            return probed._probe(values), jax.vmap(self._tabulate, axis_size=len(GRID) + 1)(points)

        (offset, means, (is_linear, is_even)), tables = jax.device_get(evaluate(values, points))
        if not is_linear:
            raise NotLinear(f"the mean of {self.y!r} is not linear in {z!r} and {names[0]!r}")
        if not is_even:
            raise NotLinear(
                "a scale or a prior differs from row to row, or from feature to feature"
            )
        if self.is_streamed and np.any(offset != offset[0]):
            raise ValueError("To read `Batches`, a feature model's mean cannot depend on the row.")
        self.offset = (offset[0] if self.is_streamed else offset) if offset.any() else 0.0

        def positive(part: str) -> Positive:
            if part not in tables:
                return NO_INTERCEPT
            logs, prior = as_float64(tables[part])
            if prior is None:
                return Known(np.exp(logs[0]))
            if not np.allclose(logs[-1], logs[picks[self.scales[part]], np.arange(logs.shape[1])]):
                raise NotLinear(f"the columns of {self.scales[part]!r} are mixed")
            return Learned(logs[:-1], prior[:-1])

        self.priors = Priors._make([*map(positive, Priors._fields[:4]), as_float64(means)])
