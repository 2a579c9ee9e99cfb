# SPDX-License-Identifier: Apache-2.0
r"""
The inverse-Wishart prior on a covariance, for each structure that the covariance may have.

A prior is a count ``df`` and a scale :math:`\Psi`; each row adds one to the first and its outer
product to the second. A *scale* is a matrix or a vector of diagonal entries, as the structure
needs, and its *root* is its Cholesky factor or square root. A *whitener* :math:`W` has the shape
of a root, with precision :math:`W^T W`.
"""

import math
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.ops.arrays import Array, cholesky, digamma, gammaln, invert_lower, namespace


@dataclass(frozen=True)
class Diagonal:
    r"""Independent variances, :math:`\sigma_d^2 \sim \mathrm{InvGamma}(\nu / 2, \psi_d / 2)`."""

    columns: int

    @property
    def group(self) -> int:
        """How many columns share a variance."""
        return 1

    @property
    def variances(self) -> int:
        return self.columns // self.group

    @property
    def block(self) -> int:
        """How many columns one Wishart spans. ``df`` must exceed this less one."""
        return 1

    @property
    def free(self) -> int:
        """The number of unconstrained coordinates of a whitener."""
        return self.variances

    # Linear algebra

    def pool(self, squares: Array, axis: int = -1) -> Array:
        """Average per-column values within each group."""
        return squares if self.group == 1 else squares.mean(axis, keepdims=True)

    def products(self, x: Array, extra: Array) -> Array:
        """The second-order statistics of ``x``, with ``extra`` added to the squares."""
        return self.pool(x * x + extra, axis=0)

    def unpack(self, products: Array) -> Array:
        """Summed :meth:`products` as a scale."""
        return products

    def quadratic(self, precision: Array) -> Array:
        r"""The coefficients of :meth:`products` in :math:`x^T \Lambda x`."""
        return self.group * precision

    def outer(self, vector: Array, weight: Array) -> Array:
        return weight[..., None] * self.pool(vector * vector)

    def root(self, scale: Array) -> Array:
        return namespace(scale).sqrt(scale)

    def square(self, root: Array) -> Array:
        return root * root

    def invert(self, root: Array) -> Array:
        return 1 / root

    def transpose(self, root: Array) -> Array:
        return root

    def diagonal(self, scale: Array) -> Array:
        return scale

    def from_diagonal(self, diagonal: Array) -> Array:
        return diagonal

    def scaled(self, scale: Array, factor: Array) -> Array:
        return scale * factor[..., None]

    def times(self, scale: Array, x: Array) -> Array:
        """Multiply ``x``, of shape ``(..., D, n)``, from the left."""
        return scale[..., None] * x

    def as_matrix(self, scale: Array) -> Array:
        return scale[..., None] * np.eye(self.columns)

    # Conjugacy

    def shapes(self, df: Array) -> Array:
        """The gamma shapes of the squared diagonal in Bartlett's decomposition."""
        return df[..., None] * np.full(self.variances, self.group / 2)

    def shared_rows(self, df: Array) -> Array:
        """How many squared residuals ``df`` stands for, in the estimate of each variance."""
        return df * self.group

    def _log_rates(self, root: Array) -> Array:
        return 2 * namespace(root).log(self.diagonal(root)) + math.log(self.group / 2)

    def log_normalizer(self, df: Array, root: Array) -> Array:
        """Up to a constant, which cancels in every use."""
        log_rates = self._log_rates(root).sum(-1)
        return gammaln(self.shapes(df)).sum(-1) - df * self.group / 2 * log_rates

    def expected(self, df: Array, root: Array) -> tuple[Array, Array]:
        """The expected precision and its expected log determinant."""
        precision = self.scaled(self.square(self.transpose(self.invert(root))), df)
        return precision, self.group * (digamma(self.shapes(df)) - self._log_rates(root)).sum(-1)

    def tails(self, df: Array) -> Array:
        """The degrees of freedom of the Student-t that a row is predicted by."""
        return df * self.group - self.block + 1

    def predictive_root(self, df: Array, root: Array) -> Array:
        """The root of that Student-t's scale, were the mean known."""
        return self.spread(self.tails(df) / self.group, root)

    def spread(self, df: Array, root: Array) -> Array:
        """The root of the inverse of the expected precision, which exists at every ``df``."""
        return self.scaled(root, df**-0.5)

    # Draws

    def whitener(self, coordinates: Array) -> Array:
        return jnp.exp(coordinates)

    def log_determinant(self, coordinates: Array) -> Array:
        """Of the whitener."""
        return self.group * coordinates[..., : self.variances].sum(-1)

    def draw(self, key: Array, df: Array, root: Array, noise: Array) -> Array:
        """The coordinates of a whitener. ``noise`` is standard normal, with their shape."""
        return (
            LogGamma(self.shapes(df), validate_args=False).sample(key) - self._log_rates(root)
        ) / 2

    def log_prob(self, df: Array, root: Array, coordinates: Array) -> Array:
        log_gammas = 2 * coordinates[..., : self.variances] + self._log_rates(root)
        log_probs = LogGamma(self.shapes(df), validate_args=False).log_prob(log_gammas)
        return (log_probs + math.log(2)).sum(-1)

    def shift(self, root: Array, step: Array) -> Array:
        return root * namespace(step).exp(step)


@dataclass(frozen=True)
class Spherical(Diagonal):
    r"""One variance for all columns, :math:`\sigma^2 \sim \mathrm{InvGamma}(D\nu/2, D\psi/2)`."""

    @property
    def group(self) -> int:
        return self.columns


@dataclass(frozen=True)
class Identity(Spherical):
    """A known covariance, in units that make it the identity. The scale just sums the squares."""

    @property
    def free(self) -> int:
        return 0

    def shared_rows(self, df: Array) -> Array:
        return 0.0

    def log_normalizer(self, df: Array, root: Array) -> Array:
        return -self.columns / 2 * root[..., 0] ** 2

    def expected(self, df: Array, root: Array) -> tuple[Array, Array]:
        return self.spread(df, root), 0.0

    def tails(self, df: Array) -> Array:
        return df * np.inf

    def spread(self, df: Array, root: Array) -> Array:
        return namespace(root).ones_like(root)

    def whitener(self, coordinates: Array) -> Array:
        return jnp.ones((*coordinates.shape[:-1], 1))

    def draw(self, key: Array, df: Array, root: Array, noise: Array) -> Array:
        return noise

    def log_prob(self, df: Array, root: Array, coordinates: Array) -> Array:
        return 0.0


@dataclass(frozen=True)
class Full(Diagonal):
    r""":math:`\Sigma \sim \mathrm{InvWishart}(\nu, \Psi)`. Whiteners are lower triangular."""

    @property
    def block(self) -> int:
        return self.columns

    @property
    def free(self) -> int:
        return self.columns * (self.columns + 1) // 2

    @property
    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows and columns of the lower triangle, the diagonal first."""
        return _triangle(self.columns)[:2]

    def products(self, x: Array, extra: Array) -> Array:
        rows, columns = (index[self.columns :] for index in self.pairs)
        return namespace(x).concatenate([x * x + extra, x[rows] * x[columns]])

    def unpack(self, products: Array) -> Array:
        return namespace(products).take(products, _triangle(self.columns)[2], axis=-1)

    def quadratic(self, precision: Array) -> Array:
        rows, columns = self.pairs
        return precision[..., rows, columns] * np.where(rows == columns, 1, 2).astype(np.int8)

    def outer(self, vector: Array, weight: Array) -> Array:
        return (weight[..., None] * vector)[..., None] * vector[..., None, :]

    def root(self, scale: Array) -> Array:
        return cholesky(scale)

    def square(self, root: Array) -> Array:
        return root @ root.mT

    def invert(self, root: Array) -> Array:
        return invert_lower(root)

    def transpose(self, root: Array) -> Array:
        return root.mT

    def diagonal(self, scale: Array) -> Array:
        return scale.diagonal(axis1=-2, axis2=-1)

    def from_diagonal(self, diagonal: Array) -> Array:
        return diagonal[..., None] * np.eye(self.columns)

    def scaled(self, scale: Array, factor: Array) -> Array:
        return scale * factor[..., None, None]

    def times(self, scale: Array, x: Array) -> Array:
        return scale @ x

    def as_matrix(self, scale: Array) -> Array:
        return scale

    def shapes(self, df: Array) -> Array:
        return (df[..., None] - np.arange(self.columns)[::-1]) / 2

    def whitener(self, coordinates: Array) -> Array:
        diagonal, below = jnp.split(coordinates, [self.columns], axis=-1)
        return jnp.tril(self.unpack(jnp.concatenate([jnp.exp(diagonal), below], axis=-1)))

    def draw(self, key: Array, df: Array, root: Array, noise: Array) -> Array:
        # The whitener is B R^-1, where B has chi variables on its diagonal and normals below.
        log_diagonal = super().draw(key, df, root, noise)
        log_chi = log_diagonal + jnp.log(self.diagonal(root))
        bartlett = self.whitener(jnp.concatenate([log_chi, noise[..., self.columns :]], axis=-1))
        rows, columns = (index[self.columns :] for index in self.pairs)
        below = (bartlett @ self.invert(root))[..., rows, columns]
        return jnp.concatenate([log_diagonal, below], axis=-1)

    def log_prob(self, df: Array, root: Array, coordinates: Array) -> Array:
        rows, columns = (index[self.columns :] for index in self.pairs)
        normals = (self.whitener(coordinates) @ root)[..., rows, columns]
        below = jax.scipy.stats.norm.logpdf(normals) + jnp.log(self.diagonal(root))[..., columns]
        return super().log_prob(df, root, coordinates) + below.sum(-1)

    def shift(self, root: Array, step: Array) -> Array:
        xp = namespace(step)
        return root @ (xp.tril(step, -1) + self.from_diagonal(xp.exp(self.diagonal(step))))


@cache
def _triangle(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lower triangle's rows and columns, and each matrix entry's position among them."""
    rows, columns = (np.append(np.arange(size), index) for index in np.tril_indices(size, -1))
    positions = np.empty((size, size), np.int32)
    positions[rows, columns] = positions[columns, rows] = np.arange(len(rows))
    return rows.astype(np.int32), columns.astype(np.int32), positions
