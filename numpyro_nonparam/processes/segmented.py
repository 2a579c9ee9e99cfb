# SPDX-License-Identifier: Apache-2.0
"""The distribution of a series, given its changes and each segment's parameters."""

import copy
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.engine.segments.design import Design, parts_of
from numpyro_nonparam.engine.segments.seasons import Waves
from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_numbers
from numpyro_nonparam.ops.series import split_times
from numpyro_nonparam.processes.segment_sites import segment_starts


class Segmented(Distribution):
    """
    Its batch is the steps. A gap, a masked step, and a step whose lags include either have a log
    density of 0. Like a mixture, it is a pytree without leaves, so it remembers its process.
    """

    origin: Any
    family: Family
    design: Design
    changes: Array
    atoms: Array
    covariates: Array = None
    kept: Array
    season: Waves | None = None

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), self

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> "Segmented":
        return aux_data

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        if self.family.is_real:
            return constraints.independent(constraints.real, self.event_dim)
        return constraints.dependent(is_discrete=True, event_dim=self.event_dim)

    def mask(self, mask: Any) -> "Segmented":
        """Masked steps are gaps, to the steps that lag them too."""
        if np.shape(mask) not in ((), (1,), self.batch_shape):
            raise ValueError(
                f"A mask must have a flag for each of the {self.batch_shape[0]} steps; its shape "
                f"is {np.shape(mask)}."
            )
        masked = copy.copy(self)
        masked.kept = self.kept & (mask if isinstance(mask, jax.core.Tracer) else np.asarray(mask))
        return masked

    def plus(self, season: Waves | None) -> "Segmented":
        """The distribution of the series with this season added, which all its segments share."""
        series = copy.copy(self)
        series.season = season
        return series

    def _offset(self) -> Array:
        steps = np.arange(self.batch_shape[0])
        return 0 if self.season is None else self.season.at(steps).reshape(self.shape())

    def check(self, data: Any, name: str) -> np.ndarray:
        """The series as an array that the family can score, or an error that says why not."""
        data = data.toarray() if scipy.sparse.issparse(data) else split_times(data, name)[0]
        is_real = all(part.is_real for part, _ in parts_of(self.family))
        has_rows = isinstance(data, np.ndarray | jax.Array) and data.shape == self.shape()
        if has_rows and not is_real and isinstance(self.kept, np.ndarray) and not self.kept.all():
            # A masked count often holds a placeholder, such as -1.
            data = np.where(self.kept, as_numbers(data, name).T, np.nan).T
        values = self.family.check(data, name)
        self._check_shape(values, name)
        return values

    def _check_shape(self, values: Array, name: str) -> None:
        self.design.check(self.family, self.covariates, self.batch_shape[0])
        if values.shape != self.shape():
            raise ValueError(
                f"`{name}` has shape {values.shape}, but the process expects {self.shape()}: "
                f"one series of {self.batch_shape[0]} steps."
            )

    def density_inputs(self, value: Array) -> Any:
        """What :meth:`log_prob` reads, less the constants."""
        leaves = jax.tree.leaves(
            (self.family, self.changes, self.atoms, self.covariates, self.kept, self.season, value)
        )
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        if isinstance(value, jax.core.Tracer):
            self._check_shape(value, "value")
        else:
            value = self.check(value, "value")
        value = value - self._offset()
        xp, (family, centre) = namespace(value, self.kept), _centred(self.family)
        earlier, is_known = self.design.earlier(value, self.kept)
        counts = self.kept & is_known & ~xp.isnan(value).reshape(len(value), -1).all(axis=1)
        # NumPy data is centred in float64. Zeros in the gaps keep gradients finite.
        value = xp.where(counts, value.T, 0 if family.is_real else np.nan).T - centre
        given = self.covariates
        return _log_prob(
            self.design, family, self.changes, self.atoms, given, earlier, value, counts
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        self.design.check(self.family, self.covariates, self.batch_shape[0])
        draw = partial(_sample, self.design, self.family, self.changes, self.atoms, self.covariates)
        draws = jax.vmap(draw)(jax.random.split(key, math.prod(sample_shape)))
        return draws.reshape(self.shape(sample_shape)) + self._offset()


def _centred(family: Family) -> tuple[Family, Array]:
    """The family of the data less their centre, ready for gaps; and that centre."""
    parts, centre = [], np.zeros(family.size)
    for part, places in parts_of(family):
        parts.append(part := copy.copy(part))
        if part.is_real:
            centre = centre + part.units.centre @ np.eye(family.size)[places]
            part.units, part.has_gaps = part.units._replace(centre=np.zeros(len(places))), True
    if not isinstance(family, Product):
        return parts[0], centre.reshape(family.event_shape)
    product = copy.copy(family)
    product.parts = tuple(parts)
    return product, centre


def _ages(changes: Array) -> Array:
    return (jnp.arange(len(changes)) - segment_starts(changes)).astype(float)


def _component(design: Design, family: Family, atom: Array, *step: Array) -> Distribution:
    """Of one step, from its age, covariates and lags. Its batch has one element, or none."""
    row = jax.tree.map(lambda array: array[None], step)
    return family.component(atom, design.covariates(*row))


@partial(jax.jit, static_argnums=0)
def _log_prob(design: Design, family: Family, changes: Array, *by_step: Array) -> Array:
    def one(age: Array, atom: Array, given: Array, earlier: Array, y: Array, counts: Array) -> Any:
        log_prob = _component(design, family, atom, age, given, earlier).log_prob(y[None])
        return jnp.where(counts, log_prob[0], 0)

    return jax.vmap(one)(_ages(changes), *by_step)


@partial(jax.jit, static_argnums=0)
def _sample(
    design: Design, family: Family, changes: Array, atoms: Array, given: Array, key: Array
) -> Array:
    def one(earlier: Array, step: Any) -> Array:
        key, atom, age, own = step
        draw = _component(design, family, atom, age, own, earlier).sample(key)
        return draw.reshape(family.event_shape)

    steps = jax.random.split(key, len(changes)), atoms, _ages(changes), given
    if not design.lags:
        return jax.vmap(partial(one, None))(steps)

    def advance(earlier: Array, step: Any) -> tuple[Array, Array]:
        draw = one(earlier, step)
        return jnp.concatenate([draw.ravel(), earlier[: -family.size]], dtype=float), draw

    return jax.lax.scan(advance, jnp.tile(_centred(family)[1].ravel(), design.lags), steps)[1]
