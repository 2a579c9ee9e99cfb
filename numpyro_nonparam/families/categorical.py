# SPDX-License-Identifier: Apache-2.0
"""Categorical components, for columns that take one of a few levels."""

import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.families.base import Incomplete
from numpyro_nonparam.families.cells import Cells
from numpyro_nonparam.families.proportions import ProportionFamily, log_proportions
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import (
    as_parameter,
    column_names,
    columns_of,
    factorize,
    row_number,
    select_columns,
)
from numpyro_nonparam.ops.samples import MOST_LEVELS, from_sample


class Categorical(ProportionFamily):
    r"""
    Columns :math:`y_d \sim \mathrm{Categorical}(p_d)`, with a Dirichlet prior on each :math:`p_d`.

    A level that is a number stands for itself in arrays, and any other for its position in
    ``levels``. The atom ``probs`` has a last axis over levels, padded with zeros.

    :param concentration: the prior over the levels 0, 1 ...: a vector, or one row for each column.
    :ivar levels: each column's levels.
    """

    levels: tuple[tuple[Any, ...], ...]

    def __init__(self, concentration: Array) -> None:
        concentration = as_parameter(concentration, "concentration", above=0)
        if concentration.ndim not in (1, 2):
            raise ValueError("`concentration` must have one entry for each level.")
        self.event_shape, self.concentration = concentration.shape[:-1], concentration.ravel()
        self.sizes = concentration.shape[-1:] * self.size
        self.levels = (tuple(range(self.sizes[0])),) * self.size

    @classmethod
    @from_sample("y", levels=True)
    def from_data(cls, y: Any) -> Self:
        """A prior worth a row for each level, centred on the levels' overall shares."""
        family, levels = cls.__new__(cls), []
        family.columns, shape = column_names(y), np.shape(y)
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(f"`y` must be a vector or a table with rows; its shape is {shape}.")
        family.event_shape = shape[1:]
        for index, column in enumerate(columns_of(y)):
            declared = getattr(getattr(column, "dtype", None), "categories", None)
            found = list(factorize(column)[0] if declared is None else declared)
            if not 0 < len(found) <= MOST_LEVELS or len(found) > max(20, shape[0] / 2):
                raise ValueError(
                    f"Column {(family.columns or range(family.size))[index]!r} of `y` has "
                    f"{len(found)} levels in {shape[0]} rows, so it is empty or an identifier and "
                    "not a category. Drop it."
                )
            levels.append(tuple(found))
        family.levels, family.sizes = tuple(levels), tuple(map(len, levels))
        counts = family.encode(family.check(y, "y")).sum(axis=1)
        family.concentration = family._means(counts + 1) * np.repeat(family.sizes, family.sizes)
        return family

    @property
    def codes(self) -> np.ndarray:
        """The number that stands for each level of each column, padded with NaN."""
        codes = np.full((self.size, max(self.sizes)), np.nan)
        for row, levels in zip(codes, self.levels, strict=True):
            row[: len(levels)] = levels if _are_numbers(levels) else range(len(levels))
        return codes

    def check(self, data: Any, name: str) -> np.ndarray:
        data = select_columns(data, self.columns, name)
        if np.shape(data)[1:] == self.event_shape and not all(map(_are_numbers, self.levels)):
            columns = [self._coded(i, column, name) for i, column in enumerate(columns_of(data))]
            data = np.column_stack(columns).reshape(-1, *self.event_shape)
        return super().check(data, name)

    def _coded(self, index: int, column: Any, name: str) -> np.ndarray:
        found, inverse = factorize(column)
        known = dict(zip(self.levels[index], self.codes[index], strict=False))
        unknown = [level for level in found if level not in known and not _are_numbers([level])]
        if unknown:
            label = (self.columns or range(self.size))[index]
            raise ValueError(
                f"`{name}` holds {unknown[0]!r} at row "
                f"{row_number(np.argmax(inverse == found.index(unknown[0])))}, "
                f"column {label!r}, which is not one of its levels, {list(known)}."
            )
        return np.array([known.get(level, level) for level in found] + [np.nan], float)[inverse]

    def faults(self, values: np.ndarray) -> list[tuple[np.ndarray, str]]:
        table = values.reshape(-1, self.size)
        known = np.column_stack([np.isin(*pair) for pair in zip(table.T, self.codes, strict=True)])
        return [
            (~(known | np.isnan(table)).reshape(values.shape), "which is not one of its levels")
        ]

    def present(self, values: np.ndarray) -> Any:
        if all(map(_are_numbers, self.levels)):
            return values
        positions = (values.reshape(-1, self.size, 1) == self.codes).argmax(axis=-1)
        columns = [np.array(v, object)[p] for v, p in zip(self.levels, positions.T, strict=True)]
        return np.column_stack(columns).reshape(values.shape)

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        pairs = zip(values.reshape(len(values), -1).T, self.codes, self.sizes, strict=True)
        return np.vstack(
            [codes[:size, None] == column for column, codes, size in pairs], dtype=float
        )

    def _arrange(self, proportions: Array) -> Array:
        return self._padded(proportions, 0.0).reshape(
            *proportions.shape[:-1], *self.event_shape, -1
        )

    def _padded(self, flat: Array, filler: float) -> Array:
        real = ~np.isnan(self.codes)
        places = (np.cumsum(real, dtype=np.int32) - 1).reshape(real.shape)
        return namespace(flat).where(real, flat[..., places], filler)

    def component(self, atoms: Array, covariates: Array = None) -> Distribution:
        log_probs = self._padded(log_proportions(atoms, self.sizes), -np.inf)
        return Cells(_Levels(log_probs, self.codes), self.event_shape, self.codes[:, 0])

    def impute(
        self, parameters: np.ndarray, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        """A level has no mean, so without an ``rng`` this is the most probable one."""
        scores = self._padded(np.log(rows.probs.T @ self._means(parameters)), -np.inf)
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        return self.codes[np.arange(self.size), scores.argmax(axis=-1)]


class _Levels(Distribution):
    """For each column, a choice among its ``codes``."""

    support = constraints.dependent(is_discrete=True, event_dim=0)
    pytree_data_fields = ("log_probs", "codes")

    def __init__(self, log_probs: Array, codes: Array) -> None:
        self.log_probs, self.codes = log_probs, codes
        super().__init__(log_probs.shape[:-1])

    @property
    def mean(self) -> Array:
        raise ValueError("A category has no mean. Use `sample`, or the atoms' `probs`.")

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        chosen = jax.random.categorical(key, self.log_probs, shape=self.shape(sample_shape))
        return jnp.asarray(self.codes)[jnp.arange(len(self.codes)), chosen]

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        matches = value[..., None] == self.codes
        return jnp.where(matches.any(-1), jnp.where(matches, self.log_probs, 0).sum(-1), -jnp.inf)


def _are_numbers(levels: Any) -> bool:
    return all(isinstance(level, numbers.Real | np.bool_) for level in levels)
