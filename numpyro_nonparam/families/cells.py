# SPDX-License-Identifier: Apache-2.0
"""A row of independent cells, any of which may be missing."""

import jax.numpy as jnp
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.ops.arrays import Array


class Cells(Distribution):
    """
    :param cells: a distribution whose last batch dimension is the column.
    :param event_shape: ``(columns,)``, or ``()`` for one column without its axis.
    :param filler: a value in every cell's support.
    """

    pytree_data_fields = ("cells", "filler")

    def __init__(
        self, cells: Distribution, event_shape: tuple[int, ...], filler: Array = 0.0
    ) -> None:
        self.cells, self.filler = cells, filler
        super().__init__(cells.batch_shape[:-1], event_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        if not self.cells.support.is_discrete:
            return constraints.independent(self.cells.support, self.event_dim)
        return constraints.dependent(is_discrete=True, event_dim=self.event_dim)

    def _as_rows(self, table: Array) -> Array:
        return table if self.event_shape else table[..., 0]

    def _as_table(self, value: Array) -> Array:
        return jnp.asarray(value if self.event_shape else jnp.expand_dims(value, -1), float)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._as_rows(self.cells.sample(key, sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        table = self._as_table(value)
        present = ~jnp.isnan(table)
        log_probs = self.cells.log_prob(jnp.where(present, table, self.filler))
        return jnp.where(present, log_probs, 0).sum(-1)

    def cdf(self, value: Array) -> Array:
        if self.event_shape:
            raise NotImplementedError("The CDF is defined only for scalar data.")
        table = self._as_table(value)  # cells with a CDF are counts or times
        return self._as_rows(jnp.where(table < 0, 0, self.cells.cdf(jnp.maximum(table, 0))))

    @property
    def mean(self) -> Array:
        return self._as_rows(self.cells.mean)

    @property
    def variance(self) -> Array:
        return self._as_rows(self.cells.variance)


def against_atoms(covariates: Array, atoms: Array) -> Array:
    """Per-row values, for all columns or for each, shaped to lead the atoms' batch."""
    return covariates.reshape(len(covariates), *(1,) * (atoms.ndim - 1), -1)
