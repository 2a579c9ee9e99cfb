# SPDX-License-Identifier: Apache-2.0
"""The distributions that real-valued families put in a model: of their atoms, and of the data."""

import copy
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.families.covariance import Diagonal
from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.families.predictive import log_kernel
from numpyro_nonparam.ops.arrays import Array, cholesky, invert_lower, namespace

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2


class NormalWishart(NamedTuple):
    """
    The parameters of a normal-inverse-Wishart distribution, in working units. For a regression,
    ``loc`` has a row for each input and ``mean_precision`` is the Cholesky factor of a matrix.
    """

    loc: Array
    mean_precision: Array
    df: Array
    root: Array


class RealAtoms(Distribution):
    r"""
    A matrix-normal-inverse-Wishart, over vectors that hold ``P`` rows of coefficients and then a
    whitener's coordinates. A Gaussian's mean is one such row.

    :param loc: the mean coefficients, of shape ``(..., P, D)``.
    :param precision_root: the Cholesky factor of their precision across rows, ``(..., P, P)``.
    """

    support = constraints.real_vector
    pytree_data_fields = ("loc", "precision_root", "df", "root")
    pytree_aux_fields = ("structure",)

    def __init__(
        self, structure: Diagonal, loc: Array, precision_root: Array, df: Array, root: Array
    ) -> None:
        self.structure, self.loc, self.precision_root = structure, loc, precision_root
        self.df, self.root = df, root
        super().__init__(jnp.shape(df), (math.prod(loc.shape[-2:]) + structure.free,))

    def _split(self, value: Array) -> tuple[Array, Array]:
        shape = self.loc.shape[-2:]
        coefficients, coordinates = jnp.split(value, [math.prod(shape)], axis=-1)
        return coefficients.reshape(value.shape[:-1] + shape), coordinates

    @jax.jit(static_argnames="sample_shape")
    @jax.default_matmul_precision("highest")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        structure, shape = self.structure, self.shape(sample_shape)
        gamma_key, normal_key = jax.random.split(key)
        # Flat random arrays compile several times faster than shaped ones.
        for_loc, for_whitener = self._split(
            jax.random.normal(normal_key, (math.prod(shape),)).reshape(shape)
        )
        df = jnp.broadcast_to(self.df, shape[:-1])
        coordinates = structure.draw(gamma_key, df, self.root, for_whitener)
        spread = structure.invert(structure.whitener(coordinates))
        offsets = invert_lower(self.precision_root).mT @ structure.times(spread, for_loc.mT).mT
        return jnp.concatenate([(self.loc + offsets).reshape(*shape[:-1], -1), coordinates], -1)

    @jax.jit
    @jax.default_matmul_precision("highest")
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        structure, (coefficients, coordinates) = self.structure, self._split(value)
        inputs, columns = self.loc.shape[-2:]
        residuals = (coefficients - self.loc).mT @ self.precision_root
        white = structure.times(structure.whitener(coordinates), residuals)
        log_precision = jnp.log(self.precision_root.diagonal(axis1=-2, axis2=-1)).sum(-1)
        return (
            structure.log_prob(self.df, self.root, coordinates)
            + inputs * structure.log_determinant(coordinates)
            + columns * (log_precision - inputs * _LOG_ROOT_TAU)
            - (white * white).sum((-2, -1)) / 2
        )


class RealComponent(Distribution):
    """
    A Gaussian or a Student-t in the user's units, given its atom in working units.

    Where the family found the data to be rounded, ``log_prob`` is a lower bound on the log
    probability of the rounding cell, per unit of its volume.

    :param design: for a regression, each row's inputs, of shape ``(n, P)``.
    """

    pytree_data_fields = ("family", "atoms", "design")

    def __init__(self, family: Any, atoms: Array, design: Array | None) -> None:
        self.family, self.atoms, self.design = family, atoms, design
        rows = () if design is None else design.shape[:1]
        super().__init__(rows + atoms.shape[:-1], family.event_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.real_vector if self.event_shape else constraints.real

    def centred(self) -> "RealComponent":
        """The distribution of a row less the family's centre."""
        family = copy.copy(self.family)
        family.units = family.units._replace(centre=0 * family.units.centre)
        return RealComponent(family, self.atoms, self.design)

    def _split(self) -> tuple[Array, Array]:
        """The mean in working units, and the whitener's coordinates."""
        free = self.family.structure.free
        loc, coordinates = jnp.split(self.atoms, [self.atoms.shape[-1] - free], axis=-1)
        if self.design is not None:
            coefficients = loc.reshape(*loc.shape[:-1], -1, self.family.size)
            loc = jnp.einsum("np,...pd->n...d", self.design, coefficients, precision="highest")
        return loc, coordinates

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        structure, tails, (loc, coordinates) = (
            self.family.structure,
            self.family.tails,
            self._split(),
        )
        normal_key, gamma_key = jax.random.split(key)
        noise = jax.random.normal(normal_key, sample_shape + loc.shape)
        if tails is not None:
            noise *= jnp.exp(
                -LogGamma(tails / 2, tails / 2).sample(gamma_key, noise.shape[:-1]) / 2
            )[..., None]
        root = structure.invert(structure.whitener(coordinates))
        draws = loc + structure.times(root, noise[..., None])[..., 0]
        return self.family.units.restore(draws).reshape(self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        has_gaps = self.family.has_gaps
        if not isinstance(value, jax.core.Tracer):
            has_gaps = bool(np.isnan(np.asarray(value, float)).any())
        table = value if self.event_shape else namespace(value).asarray(value)[..., None]
        return self._log_prob(self.family.units.standardize(table), has_gaps)

    @jax.jit(static_argnums=2)
    @jax.default_matmul_precision("highest")
    def _log_prob(self, x: Array, has_gaps: bool) -> Array:
        family, structure, (loc, coordinates) = self.family, self.family.structure, self._split()
        present = ~jnp.isnan(x) if has_gaps else np.ones(family.size, bool)
        residual = jnp.where(present, jnp.where(present, x, 0) - loc, 0) if has_gaps else x - loc
        whitener = structure.whitener(coordinates)
        precision = structure.square(structure.transpose(whitener))
        log_determinant = structure.log_determinant(coordinates)
        if structure.block == 1:
            white = structure.diagonal(whitener) * residual
            log_determinant = (present * jnp.log(structure.diagonal(whitener))).sum(-1)
        else:
            if has_gaps:
                # The precision among the missing cells, padded with the identity.
                lacks = 1.0 - present
                among = precision * lacks[..., None] * lacks[..., None, :] + present[
                    ..., None
                ] * np.eye(family.size)
                factor = cholesky(among)
                slope = lacks * jnp.einsum("...ij,...j->...i", precision, residual)
                inverse = invert_lower(factor)
                residual -= (inverse.mT @ (inverse @ slope[..., None]))[..., 0]
                log_determinant -= jnp.log(factor.diagonal(axis1=-2, axis2=-1)).sum(-1)
            white = jnp.einsum("...ij,...j->...i", whitener, residual)
        distance = (white * white + present * structure.diagonal(precision) * family.noise).sum(-1)
        base = (present * (family.units.log_scales() + _LOG_ROOT_TAU)).sum(-1)
        if family.tails is None:
            return log_determinant - base - distance / 2
        return log_determinant - base + log_kernel(family.tails, present.sum(-1), distance)

    def _marginals(self) -> Distribution:
        family, structure, (loc, coordinates) = self.family, self.family.structure, self._split()
        covariance = structure.square(structure.invert(structure.whitener(coordinates)))
        matrix = family.units.restore_covariance(structure.as_matrix(covariance))
        loc, scale = family.units.restore(loc), jnp.sqrt(matrix.diagonal(axis1=-2, axis2=-1))
        if not self.event_shape:
            loc, scale = loc[..., 0], scale[..., 0]
        if family.tails is None:
            return dist.Normal(loc, scale, validate_args=False)
        return dist.StudentT(family.tails, loc, scale, validate_args=False)

    @property
    def mean(self) -> Array:
        return self._marginals().mean

    @property
    def variance(self) -> Array:
        return self._marginals().variance

    def cdf(self, value: Array) -> Array:
        if self.event_shape:
            raise NotImplementedError("The CDF is defined only for scalar data.")
        return self._marginals().cdf(value)
