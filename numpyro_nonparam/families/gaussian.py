# SPDX-License-Identifier: Apache-2.0
"""Gaussian components under the normal-inverse-Wishart prior."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.families.real import RealFamily, one_number
from numpyro_nonparam.families.real_sites import NormalWishart, RealAtoms, RealComponent
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_parameter
from numpyro_nonparam.ops.samples import from_sample


class Gaussian(RealFamily):
    r"""
    Gaussian components, :math:`y \sim N(\mu, \Sigma)`, under the conjugate prior

    .. math:: \Sigma \sim \mathrm{InvWishart}(\nu, \Psi), \qquad
        \mu \mid \Sigma \sim N(m, \Sigma / \kappa).

    Most users want :meth:`from_data`. The atoms are named ``loc`` and ``covariance``.

    :param loc: :math:`m`: a number for scalar data, or a vector with one entry per column.
    :param mean_precision: :math:`\kappa > 0`.
    :param df: :math:`\nu`, above the number of columns less one if the covariance is full.
    :param scale_matrix: :math:`\Psi`: a matrix, its diagonal, or a multiple of the identity.
    :param covariance: ``"full"``; ``"diagonal"``, with
        :math:`\sigma_d^2 \sim \mathrm{InvGamma}(\nu/2, \Psi_{dd}/2)`; ``"spherical"``, with
        :math:`\sigma^2 \sim \mathrm{InvGamma}(D\nu/2, \mathrm{tr}\,\Psi/2)`; or the known
        covariance itself, given like ``scale_matrix``, in which case leave out ``df`` and
        ``scale_matrix``.

    >>> Gaussian(np.zeros(2), 0.2, covariance=1.0).event_shape
    (2,)
    """

    scale_name = "covariance"

    def __init__(
        self,
        loc: Array,
        mean_precision: Array,
        df: Array = None,
        scale_matrix: Array = None,
        *,
        covariance: str | Array = "full",
    ) -> None:
        loc = as_parameter(loc, "loc")
        if loc.ndim > 1:
            raise ValueError(f"`loc` must be a number or a vector; its shape is {loc.shape}.")
        self.event_shape = loc.shape
        df, root = self._set_scale(loc.ravel(), df, scale_matrix, covariance)
        mean_precision = one_number(mean_precision, "mean_precision", 0)
        self.fixed = NormalWishart(np.zeros(loc.size), mean_precision, df, root)

    @classmethod
    @from_sample("y")
    def from_data(cls, y: Any, *, covariance: str | Array = "full") -> Self:
        r"""
        A prior for data like ``y``, whatever its units.

        The data fix only a centre, a unit and a resolution for each column. The typical cluster's
        covariance, how alike the clusters are (:math:`\nu`), and how far apart they lie
        (:math:`\kappa`) are hyperparameters, learned in the fit.

        :param y: an array of rows, or a data frame, whose columns are then matched by name.
        :param covariance: as in the constructor.
        """
        family = cls.__new__(cls)
        family._learn_scale(y, covariance, least_rows=20)
        return family

    @property
    def width(self) -> int:
        return self.size

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        return self.units.standardize(values.reshape(len(values), -1)).T

    def prior(self, hyper: Hyper) -> NormalWishart:
        if self.learned is None:
            return self.fixed
        return NormalWishart(np.zeros(self.size), *self.learned.prior(hyper, self.within))

    def update(self, prior: NormalWishart, statistics: Array) -> NormalWishart:
        return self._update(prior, statistics[..., 0], statistics)

    def _update(self, prior: NormalWishart, count: Array, moments: Array) -> NormalWishart:
        structure, total = self.structure, moments[..., 1 : 1 + self.size]
        mean_precision = prior.mean_precision + moments[..., 0]
        loc = (prior.mean_precision[..., None] * prior.loc + total) / mean_precision[..., None]
        scale = (
            structure.unpack(moments[..., 1 + self.size :])
            - structure.outer(loc, mean_precision)
            + (structure.square(prior.root) + structure.outer(prior.loc, prior.mean_precision))
        )
        return NormalWishart(loc, mean_precision, prior.df + count, structure.root(scale))

    def log_normalizer(self, parameters: NormalWishart) -> Array:
        _, mean_precision, df, root = parameters
        log_precision = namespace(mean_precision).log(mean_precision)
        return self.structure.log_normalizer(df, root) - self.size / 2 * log_precision

    def natural(self, parameters: NormalWishart) -> Array:
        log_determinant, constant, *rest = self._natural(parameters)
        return namespace(constant).concatenate([log_determinant + constant, *rest], axis=-1)

    def _natural(self, parameters: NormalWishart) -> list[Array]:
        """Half the log determinant, then the coefficients of ``[1, x, products]``."""
        structure, (loc, mean_precision, df, root) = self.structure, parameters
        precision, log_determinant = structure.expected(df, root)
        linear = structure.times(precision, loc[..., None])[..., 0]
        constant = ((loc * linear).sum(-1) + self.size / mean_precision)[..., None]
        log_determinant = (log_determinant + 0 * df)[..., None]
        return [log_determinant / 2, -constant / 2, linear, -structure.quadratic(precision) / 2]

    def squared_means(self, posterior: NormalWishart, precision: np.ndarray) -> float:
        r"""The sum over components of :math:`E[\mu^T \Sigma^{-1} \mu]`."""
        linear = self.structure.times(precision, posterior.loc[..., None])[..., 0]
        return np.sum(posterior.loc * linear) + np.sum(self.size / posterior.mean_precision)

    def _location(self, parameters: NormalWishart, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return parameters.loc[..., None], 1 + 1 / parameters.mean_precision[..., None]

    def atoms(self, parameters: NormalWishart) -> Distribution:
        loc, mean_precision, df, root = parameters
        return RealAtoms(
            self.structure, loc[..., None, :], mean_precision[..., None, None] ** 0.5, df, root
        )

    def component(self, atoms: Array, covariates: Array = None) -> Distribution:
        return RealComponent(self, atoms, None)

    @jax.jit
    def describe(self, atoms: Array) -> dict[str, Array]:
        loc, coordinates = jnp.split(atoms, [self.size], axis=-1)
        return self._named(loc, self.structure.invert(self.structure.whitener(coordinates)))

    def estimate(self, parameters: NormalWishart) -> dict[str, Array]:
        return self._named(parameters.loc, self.structure.spread(parameters.df, parameters.root))

    def _named(self, loc: Array, root: Array) -> dict[str, Array]:
        return {
            "loc": self.units.restore(loc).reshape(loc.shape[:-1] + self.event_shape),
            self.scale_name: self._covariance(self.structure.square(root)),
        }

    def shift(self, parameters: NormalWishart, step: NormalWishart) -> NormalWishart:
        structure, (loc, mean_precision, df, root) = self.structure, parameters
        move = structure.times(structure.spread(df, root), step.loc[..., None])[..., 0]
        return NormalWishart(
            loc + move * mean_precision[..., None] ** -0.5,
            mean_precision * namespace(step.loc).exp(step.mean_precision / 2),
            *self._shift_scale(parameters, step),
        )
