# SPDX-License-Identifier: Apache-2.0
"""The distributions that a Gaussian family puts in a model: of its atoms, and of the data."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.families.covariance import Diagonal
from numpyro_nonparam.ops.arrays import Array


class NormalWishart(NamedTuple):
    """The parameters of a normal-inverse-Wishart distribution, in working units."""

    loc: Array
    mean_precision: Array
    df: Array
    root: Array


def _log_normal(structure: Diagonal, coordinates: Array, residual: Array) -> Array:
    """The log density of a centred Gaussian whose whitener has these coordinates."""
    whitener = structure.whitener(coordinates)
    if structure.block == 1:
        white = whitener * residual
    else:
        white = jnp.einsum("...ij,...j->...i", whitener, residual, precision="highest")
    constant = structure.columns / 2 * math.log(2 * math.pi)
    return structure.log_determinant(coordinates) - (white * white).sum(-1) / 2 - constant


class GaussianAtoms(Distribution):
    """A normal-inverse-Wishart over vectors that hold a mean, then a whitener's coordinates."""

    support = constraints.real_vector
    pytree_data_fields = ("parameters",)
    pytree_aux_fields = ("structure",)

    def __init__(self, structure: Diagonal, parameters: NormalWishart) -> None:
        self.structure, self.parameters = structure, parameters
        super().__init__(jnp.shape(parameters.df), (structure.columns + structure.free,))

    @jax.jit(static_argnames="sample_shape")
    @jax.default_matmul_precision("highest")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        structure, (loc, mean_precision, df, root) = self.structure, self.parameters
        gamma_key, normal_key = jax.random.split(key)
        shape = self.shape(sample_shape)
        noise = jax.random.normal(normal_key, (math.prod(shape),)).reshape(
            shape
        )  # flat compiles faster
        for_loc, for_whitener = jnp.split(noise, [structure.columns], axis=-1)
        df = jnp.broadcast_to(df, noise.shape[:-1])
        coordinates = structure.draw(gamma_key, df, root, for_whitener)
        offset = structure.solve(structure.whitener(coordinates), for_loc)
        return jnp.concatenate(
            [loc + offset * lax.rsqrt(mean_precision)[..., None], coordinates], -1
        )

    @jax.jit
    @jax.default_matmul_precision("highest")
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        structure, (loc, mean_precision, df, root) = self.structure, self.parameters
        mean, coordinates = jnp.split(value, [structure.columns], axis=-1)
        residual = (mean - loc) * jnp.sqrt(mean_precision)[..., None]
        return (
            structure.log_prob(df, root, coordinates)
            + _log_normal(structure, coordinates, residual)
            + structure.columns / 2 * jnp.log(mean_precision)
        )


class GaussianComponent(Distribution):
    """
    A Gaussian in the user's units, given its atom in working units.

    Where the family found the data to be rounded, ``log_prob`` is the mean log density over the
    rounding cell, a lower bound on the cell's log probability per unit volume.
    """

    pytree_data_fields = ("family", "atoms")

    def __init__(self, family: Any, atoms: Array) -> None:
        self.family, self.atoms = family, atoms
        super().__init__(atoms.shape[:-1], family.event_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.real_vector if self.event_shape else constraints.real

    def _split(self) -> list[Array]:
        return jnp.split(self.atoms, [self.family.structure.columns], axis=-1)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        structure, (loc, coordinates) = self.family.structure, self._split()
        noise = jax.random.normal(key, sample_shape + loc.shape)
        root = structure.invert(structure.whitener(coordinates))
        draws = loc + structure.times(root, noise[..., None])[..., 0]
        return self.family.units.restore(draws).reshape(self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return self._log_prob(
            self.family.units.standardize(value if self.event_shape else value[..., None])
        )

    @jax.jit
    def _log_prob(self, x: Array) -> Array:
        family, structure, (loc, coordinates) = self.family, self.family.structure, self._split()
        precision = structure.square(structure.transpose(structure.whitener(coordinates)))
        rounding = (structure.diagonal(precision) * family.noise).sum(-1) / 2
        return _log_normal(structure, coordinates, x - loc) - rounding - family.units.log_jacobian()

    @property
    def mean(self) -> Array:
        return self.family.describe(self.atoms)["loc"]

    @property
    def variance(self) -> Array:
        covariance = self.family.describe(self.atoms)["covariance"]
        return covariance.diagonal(axis1=-2, axis2=-1) if self.event_shape else covariance

    def cdf(self, value: Array) -> Array:
        if self.event_shape:
            raise NotImplementedError("The CDF is defined only for scalar data.")
        return jax.scipy.stats.norm.cdf(value, self.mean, jnp.sqrt(self.variance))
