# SPDX-License-Identifier: Apache-2.0
"""Linear regressions under the matrix-normal-inverse-Wishart prior."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families import moments
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.families.covariance import Diagonal, Full
from numpyro_nonparam.families.inputs import Inputs
from numpyro_nonparam.families.real import RealFamily, positive_definite
from numpyro_nonparam.families.real_sites import NormalWishart, RealAtoms, RealComponent
from numpyro_nonparam.ops.arrays import Array, cholesky, invert_lower, namespace
from numpyro_nonparam.ops.inputs import as_parameter
from numpyro_nonparam.ops.samples import from_sample


class LinearRegression(RealFamily):
    r"""
    Components :math:`y \sim N(B^T [1, x], \Sigma)`, for use with ``mix.given(x)``, under the prior

    .. math:: \Sigma \sim \mathrm{InvWishart}(\nu, \Psi), \qquad
        \mathrm{vec}(B) \mid \Sigma \sim N(\mathrm{vec}(M), \Sigma \otimes \Lambda^{-1}).

    There may be several outputs, so lagged rows as ``x`` give a vector autoregression. Outputs may
    be missing, and covariates may not. The atoms are ``intercept``, ``slope`` (covariates by
    outputs) and ``covariance``. Most users want :meth:`from_data`.

    :param loc: :math:`M`: the intercept, then a slope for each covariate; a vector for one output,
        or a matrix with a column for each.
    :param mean_precision: :math:`\Lambda`: a matrix, its diagonal, or a multiple of the identity.
    :param df: :math:`\nu`, above the number of outputs less one.
    :param scale_matrix: :math:`\Psi`, given like ``mean_precision``.
    """

    takes_covariates = needs_covariates = True
    pytree_data_fields = (*RealFamily.pytree_data_fields, "inputs")

    def __init__(self, loc: Array, mean_precision: Array, df: Array, scale_matrix: Array) -> None:
        loc = as_parameter(loc, "loc")
        if loc.ndim not in (1, 2) or len(loc) < 2:
            raise ValueError(f"`loc` must hold an intercept and slopes; its shape is {loc.shape}.")
        self.event_shape, self.inputs = loc.shape[1:], Inputs.raw(len(loc) - 1)
        df, root = self._set_scale(np.zeros(self.size), df, scale_matrix, "full")
        precision = positive_definite(mean_precision, "mean_precision", len(loc))
        loc = loc.reshape(len(loc), -1) / self.units.scale
        self.fixed = NormalWishart(loc, cholesky(precision), df, root)

    @classmethod
    @from_sample("y", "x")
    def from_data(cls, x: Any, y: Any) -> Self:
        """
        A prior for regressions of data like ``y`` on covariates like ``x``, whatever their units.
        The noise level and the coefficients' spread are learned in the fit.
        """
        family = cls.__new__(cls)
        family.inputs = Inputs.measure(x)
        # Noise that differs from one regression to the next is often what the user is after.
        family._learn_scale(y, "full", least_rows=2, inputs=1 + family.inputs.size)
        return family

    def check_covariates(self, covariates: Any) -> np.ndarray:
        return self.inputs.check(covariates)

    @property
    def width(self) -> int:
        return self.inputs.size + self.size

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        outputs = self.units.standardize(values.reshape(len(values), -1))
        return np.hstack([self.inputs.design(covariates)[:, 1:], outputs]).T

    def _moment_structure(self) -> tuple[Diagonal, Array]:
        return Full(self.width), namespace(self.noise).pad(self.noise, (self.inputs.size, 0))

    def prior(self, hyper: Hyper) -> NormalWishart:
        if self.learned is None:
            return self.fixed
        rows, (precision, df, root) = 1 + self.inputs.size, self.learned.prior(hyper)
        return NormalWishart(np.zeros((rows, self.size)), precision**0.5 * np.eye(rows), df, root)

    def _factor(self, prior: NormalWishart, statistics: Array) -> Array:
        # The prior is a scatter matrix of [1, x, y] too. One Cholesky factor of the sum holds the
        # coefficients' precision, their mean and the residual scatter.
        xp, rows = namespace(statistics, prior.root), 1 + self.inputs.size
        left = xp.concatenate([prior.mean_precision, prior.loc.mT @ prior.mean_precision], axis=-2)
        right = xp.pad(prior.root, ((0, 0),) * (prior.root.ndim - 2) + ((rows, 0), (0, 0)))
        own = left @ left.mT + right @ right.mT
        return _cholesky(moments.unpack(statistics, self.width) + own)

    def log_evidence(self, hyper: Hyper, statistics: Array) -> Array:
        # The mean takes most of an update's time, and the normaliser does not read it.
        prior, rows = self.prior(hyper), 1 + self.inputs.size
        factor, df = self._factor(prior, statistics), prior.df + statistics[..., 0]
        posterior = NormalWishart(None, factor[..., :rows, :rows], df, factor[..., rows:, rows:])
        return self.log_normalizer(posterior) - self.log_normalizer(prior)

    def update(self, prior: NormalWishart, statistics: Array) -> NormalWishart:
        factor, rows = self._factor(prior, statistics), 1 + self.inputs.size
        precision_root = factor[..., :rows, :rows]
        loc = (factor[..., rows:, :rows] @ invert_lower(precision_root)).mT
        return NormalWishart(
            loc, precision_root, prior.df + statistics[..., 0], factor[..., rows:, rows:]
        )

    def log_normalizer(self, parameters: NormalWishart) -> Array:
        _, precision_root, df, root = parameters
        log_precision = namespace(root).log(precision_root.diagonal(axis1=-2, axis2=-1)).sum(-1)
        return self.structure.log_normalizer(df, root) - self.size * log_precision

    def natural(self, parameters: NormalWishart) -> Array:
        (loc, precision_root, df, root), xp = parameters, namespace(parameters.root)
        precision, log_determinant = self.structure.expected(df, root)
        spread, cross = invert_lower(precision_root), loc @ precision
        corner = np.zeros(precision_root.shape[-2:])
        corner[0, 0] = 1
        top = (
            cross @ loc.mT
            + self.size * spread.mT @ spread
            - log_determinant[..., None, None] * corner
        )
        return moments.natural_of(xp.block([[top, -cross], [-cross.mT, precision]]))

    def squared_means(self, posterior: NormalWishart, precision: np.ndarray) -> float:
        r"""The sum over components of :math:`E\,\mathrm{tr}(B \Sigma^{-1} B^T)`."""
        doubt = np.sum(invert_lower(posterior.mean_precision) ** 2)
        return np.sum(posterior.loc @ precision * posterior.loc) + self.size * doubt

    def _location(self, parameters: NormalWishart, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        design = np.vstack([np.ones(x.shape[1]), x[: self.inputs.size]])
        leverage = ((invert_lower(parameters.mean_precision) @ design) ** 2).sum(axis=-2)
        return parameters.loc.mT @ design, 1 + leverage

    def atoms(self, parameters: NormalWishart) -> Distribution:
        return RealAtoms(self.structure, *parameters)

    def component(self, atoms: Array, covariates: Array = None) -> Distribution:
        return RealComponent(self, atoms, self.inputs.design(covariates))

    @jax.jit
    def describe(self, atoms: Array) -> dict[str, Array]:
        shape = (1 + self.inputs.size, self.size)
        loc, coordinates = jnp.split(atoms, [math.prod(shape)], axis=-1)
        root = self.structure.invert(self.structure.whitener(coordinates))
        return self._named(loc.reshape(atoms.shape[:-1] + shape), root)

    def estimate(self, parameters: NormalWishart) -> dict[str, Array]:
        return self._named(parameters.loc, self.structure.spread(parameters.df, parameters.root))

    def _named(self, loc: Array, root: Array) -> dict[str, Array]:
        centre, scale = self.inputs.units
        slope = loc[..., 1:, :] * self.units.scale / scale[:, None]
        intercept = self.units.restore(loc[..., 0, :]) - (slope * centre[:, None]).sum(-2)
        batch_shape = loc.shape[:-2]
        return {
            "intercept": intercept.reshape(batch_shape + self.event_shape),
            "slope": slope.reshape(batch_shape + self.inputs.shape + self.event_shape),
            "covariance": self._covariance(self.structure.square(root)),
        }

    def shift(self, parameters: NormalWishart, step: NormalWishart) -> NormalWishart:
        loc, precision_root, df, root = parameters
        move = invert_lower(precision_root).mT @ step.loc @ self.structure.spread(df, root).mT
        precision_root = Full(loc.shape[-2]).shift(precision_root, step.mean_precision / 4)
        return NormalWishart(loc + move, precision_root, *self._shift_scale(parameters, step))


def _cholesky(matrices: Array) -> Array:
    """Many tiny NumPy matrices are factored side by side, several times faster than by LAPACK."""
    size = matrices.shape[-1]
    if namespace(matrices) is not np or size > 6 or matrices.size < 256 * size**2:
        return cholesky(matrices)
    rest = np.moveaxis(matrices, (-2, -1), (0, 1))
    factor = np.zeros(rest.shape)
    for i in range(size):
        if not rest[0, 0].min() > 0:
            raise np.linalg.LinAlgError("Matrix is not positive definite")
        factor[i:, i] = column = rest[:, 0] / np.sqrt(rest[0, 0])
        rest = rest[1:, 1:] - column[1:, None] * column[1:]
    return np.moveaxis(factor, (0, 1), (-2, -1))
