# SPDX-License-Identifier: Apache-2.0
"""Gaussian components under the normal-inverse-Wishart prior."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families.base import Family, Hyper, Scorer
from numpyro_nonparam.families.covariance import Diagonal, Full, Identity, Spherical
from numpyro_nonparam.families.gaussian_scale import LearnedScale
from numpyro_nonparam.families.gaussian_sites import GaussianAtoms, GaussianComponent, NormalWishart
from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_numbers, column_names, refuse, select_columns

_STRUCTURES = {"full": Full, "diagonal": Diagonal, "diag": Diagonal, "spherical": Spherical}

# Past these widths, writing out each row's outer product costs more than it saves.
_WIDE_IN_NUMPY, _WIDE_IN_JAX = 16, 64

# Squares are inflated by this share, so that rounding never leaves a scatter matrix indefinite.
_GUARD = 1e-13


class Gaussian(Family):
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

    pytree_data_fields = ("units", "noise", "fixed")

    def __init__(
        self,
        loc: Array,
        mean_precision: Array,
        df: Array = None,
        scale_matrix: Array = None,
        *,
        covariance: str | Array = "full",
    ) -> None:
        known = not isinstance(covariance, str)
        if (df is None, scale_matrix is None) != (known, known):
            raise ValueError("Give either `df` and `scale_matrix`, or a known `covariance`.")
        loc = _parameter(loc, "loc")
        if loc.ndim > 1:
            raise ValueError(f"`loc` must be a number or a vector; its shape is {loc.shape}.")
        self.event_shape = loc.shape
        self.columns: tuple[Any, ...] | None = None
        self.structure = structure = _structure(covariance, loc.size)
        self.noise = np.zeros(loc.size)
        self.learned: LearnedScale | None = None

        if known:
            scale = _covariance(covariance, "covariance", loc.size)
            self.units = Units(loc.ravel(), Full(loc.size).root(scale))
            df, root = np.ones(()), np.ones(1)
        else:
            scale = _covariance(scale_matrix, "scale_matrix", loc.size)
            spread = structure.pool(scale.diagonal()) ** 0.5 * np.ones(loc.size)
            self.units = Units(loc.ravel(), spread)
            df = _above(df, "df", structure.block - 1)
            root = np.ones(structure.variances)
            if isinstance(structure, Full):
                root = structure.root(scale / spread / spread[:, None])
            elif isinstance(scale, np.ndarray) and np.any(np.triu(scale, 1)):
                raise ValueError(
                    f"With covariance={covariance!r}, `scale_matrix` must be diagonal."
                )
        mean_precision = _above(mean_precision, "mean_precision", 0)
        self.fixed: Any = NormalWishart(np.zeros(loc.size), mean_precision, df, root)

    @classmethod
    def from_data(cls, y: Any, *, covariance: str | Array = "full") -> Self:
        r"""
        A prior for data like ``y``, whatever its units.

        The data fix only a centre, a unit and a resolution for each column. The typical cluster's
        covariance, how alike the clusters are (:math:`\nu`), and how far apart they lie
        (:math:`\kappa`) are hyperparameters, learned in the fit.

        :param y: an array of rows, or a data frame, whose columns are then matched by name.
        :param covariance: as in the constructor.
        """
        values = as_numbers(y, "y")
        if values.ndim not in (1, 2):
            raise ValueError(f"`y` must be a vector or a table; its shape is {values.shape}.")
        family = cls.__new__(cls)
        family.event_shape, family.columns = values.shape[1:], column_names(y)
        table = family.check(values, "y").reshape(len(values), -1)
        family.structure = structure = _structure(covariance, table.shape[1])
        family.units, rounding = Units.measure(table, structure.pool)
        family.noise = rounding
        if isinstance(structure, Identity):
            scale = _covariance(covariance, "covariance", table.shape[1])
            family.units = family.units._replace(scale=np.linalg.cholesky(scale))
            family.noise = np.zeros_like(rounding)
        family.learned, family.fixed = LearnedScale(structure), None
        return family

    def check(self, data: Any, name: str) -> np.ndarray:
        values = as_numbers(select_columns(data, self.columns, name), name)
        if self.event_shape and (values.ndim < 2 or values.shape[-1:] != self.event_shape):
            raise ValueError(
                f"`{name}` has shape {values.shape}, but the family expects rows of "
                f"{self.event_shape[0]} columns."
            )
        refuse(np.isnan(values), values, name, "and missing values are not supported", self.columns)
        return values

    def encode(self, values: np.ndarray) -> np.ndarray:
        return self.units.standardize(values.reshape(len(values), -1)).T

    def log_base(self, x: Array) -> Array:
        return -self.structure.columns / 2 * math.log(2 * math.pi) - self.units.log_jacobian()

    def _extra_squares(self, x: Array) -> Array:
        return self.noise[:, None] + _GUARD * x * x

    def features(self, x: Array) -> Array:
        xp = namespace(x)
        products = self.structure.products(x, self._extra_squares(x))
        return xp.concatenate([xp.ones_like(x[:1]), x, products])

    def scorer(self, x: Array) -> Scorer:
        xp, size, full = namespace(x), len(x), Full(len(x))
        if self.structure.block <= (_WIDE_IN_NUMPY if xp is np else _WIDE_IN_JAX):
            return super().scorer(x)
        first = xp.concatenate([xp.ones_like(x[:1]), x, self._extra_squares(x)])
        rows, columns = full.pairs
        halves = np.where(np.eye(size), 1, 0.5).astype(x.dtype)

        def summarize(weights: Array) -> Array:
            sums = weights @ first.T
            products = xp.stack([(row * x) @ x.T for row in weights])[:, rows, columns]
            head = sums + xp.pad(products[:, :size], ((0, 0), (1 + size, 0)))
            return xp.concatenate([head, products[:, size:]], axis=1)

        def score(natural: Array) -> Any:
            forms = full.unpack(natural[:, 1 + size :]) * halves
            quadratic = xp.stack([xp.einsum("dn,dn->n", form @ x, x) for form in forms])
            return natural[:, : len(first)] @ first + quadratic, summarize

        return score

    def prior(self, hyper: Hyper) -> NormalWishart:
        return self.learned.prior(hyper) if self.learned else self.fixed

    def update(self, prior: NormalWishart, statistics: Array) -> NormalWishart:
        structure, size = self.structure, self.structure.columns
        count, total = statistics[..., 0], statistics[..., 1 : 1 + size]
        mean_precision = prior.mean_precision + count
        loc = (prior.mean_precision[..., None] * prior.loc + total) / mean_precision[..., None]
        scale = (
            structure.unpack(statistics[..., 1 + size :])
            - structure.outer(loc, mean_precision)
            + (structure.square(prior.root) + structure.outer(prior.loc, prior.mean_precision))
        )
        return NormalWishart(loc, mean_precision, prior.df + count, structure.root(scale))

    def log_normalizer(self, parameters: NormalWishart) -> Array:
        _, mean_precision, df, root = parameters
        log_precision = namespace(mean_precision).log(mean_precision)
        return self.structure.log_normalizer(df, root) - self.structure.columns / 2 * log_precision

    def natural(self, parameters: NormalWishart) -> Array:
        structure, (loc, mean_precision, df, root) = self.structure, parameters
        precision, log_determinant = structure.expected(df, root)
        linear = structure.times(precision, loc[..., None])[..., 0]
        constant = log_determinant - (loc * linear).sum(-1) - structure.columns / mean_precision
        terms = [constant[..., None] / 2, linear, -structure.quadratic(precision) / 2]
        return namespace(linear).concatenate(terms, axis=-1)

    def log_predictive(self, parameters: NormalWishart, x: Array) -> Array:
        loc, mean_precision, df, root = parameters
        inflation = 1 + 1 / mean_precision[..., None]
        residuals = (x - loc[..., None]) * inflation[..., None] ** -0.5
        log_volume = self.structure.columns / 2 * namespace(inflation).log(inflation)
        return self.structure.log_predictive(df, root, residuals) - log_volume + self.log_base(x)

    def hyperpriors(self) -> dict[str, Distribution]:
        return self.learned.hyperpriors() if self.learned else {}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        return self.learned.log_hyperprior(hyper) if self.learned else 0.0

    def initial_hyper(self) -> Hyper:
        return self.learned.initial() if self.learned else {}

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        return self.learned.tune(self, hyper, statistics) if self.learned else hyper

    def atoms(self, parameters: NormalWishart) -> Distribution:
        return GaussianAtoms(self.structure, parameters)

    def component(self, atoms: Array) -> Distribution:
        return GaussianComponent(self, atoms)

    @jax.jit
    def describe(self, atoms: Array) -> dict[str, Array]:
        structure = self.structure
        loc, coordinates = jnp.split(atoms, [structure.columns], axis=-1)
        covariance = structure.square(structure.invert(structure.whitener(coordinates)))
        return self._in_user_units(loc, covariance)

    def estimate(self, parameters: NormalWishart) -> dict[str, Array]:
        spread = self.structure.spread(parameters.df, parameters.root)
        return self._in_user_units(parameters.loc, self.structure.square(spread))

    def _in_user_units(self, loc: Array, covariance: Array) -> dict[str, Array]:
        batch_shape = loc.shape[:-1]
        covariance = self.units.restore_covariance(self.structure.as_matrix(covariance))
        return {
            "loc": self.units.restore(loc).reshape(batch_shape + self.event_shape),
            "covariance": covariance.reshape(batch_shape + 2 * self.event_shape),
        }

    def shift(self, parameters: NormalWishart, step: NormalWishart) -> NormalWishart:
        structure, (loc, mean_precision, df, root) = self.structure, parameters
        xp = namespace(step.loc)
        spread = structure.spread(df, root)
        move = structure.times(spread, step.loc[..., None])[..., 0]
        lowest = structure.block - 1
        new_df = lowest + (df - lowest) * xp.exp(step.df / 2)
        root = structure.shift(
            root, structure.scaled(step.root, (2 * structure.group * df) ** -0.5)
        )
        return NormalWishart(
            loc + move * mean_precision[..., None] ** -0.5,
            mean_precision * xp.exp(step.mean_precision / 2),
            new_df,
            structure.scaled(root, xp.sqrt(new_df / df)),
        )


def _structure(covariance: str | Array, columns: int) -> Diagonal:
    if not isinstance(covariance, str):
        return Identity(columns)
    if covariance not in _STRUCTURES:
        raise ValueError(
            '`covariance` must be "full", "diagonal", "spherical" or the known covariance; '
            f"got {covariance!r}."
        )
    return _STRUCTURES[covariance](columns)


def _parameter(value: Array, name: str) -> Array:
    """A float64 array, unless the value is being traced."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = as_numbers(value, name)
    refuse(np.isnan(array), array, name, "but values must be finite")
    return array


def _above(value: Array, name: str, lowest: float) -> Array:
    value = _parameter(value, name)
    if value.ndim or (isinstance(value, np.ndarray) and value <= lowest):
        raise ValueError(f"`{name}` must be one number above {lowest}; got {value}.")
    return value


def _covariance(value: Array, name: str, size: int) -> Array:
    value = _parameter(value, name)
    if value.shape not in ((), (size,), (size, size)):
        raise ValueError(f"`{name}` has shape {value.shape}, but there are {size} columns.")
    matrix = value if value.ndim == 2 else value * np.eye(size)
    if isinstance(matrix, np.ndarray):
        spread = np.sqrt(np.abs(matrix.diagonal())) + np.finfo(float).tiny
        scaled = matrix / spread / spread[:, None]
        if not np.allclose(scaled, scaled.T, atol=1e-5) or np.linalg.eigvalsh(scaled)[0] <= 0:
            raise ValueError(f"`{name}` must be symmetric and positive definite; got {value}.")
    return matrix
