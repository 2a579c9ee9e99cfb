# SPDX-License-Identifier: Apache-2.0
"""A mixture as the distribution of some rows: given their covariates, or in groups."""

import copy
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.distributions.stick_mixture import from_tfp
from numpyro_nonparam.distributions.tfp import as_numpyro
from numpyro_nonparam.families import Family
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import refuse_batches
from numpyro_nonparam.ops.inputs import as_numbers, factorize, refuse
from numpyro_nonparam.ops.special import logsumexp


class RowMixture(StickMixture):
    """
    A mixture that knows which process it came from.

    It is a pytree without leaves. NumPyro's censored distributions broadcast every leaf of what
    they wrap against the rows, which would fail on arrays over components.
    """

    origin: Any
    family: Family | None = None
    covariates: Array = None
    gate_inputs: Array = None

    def tree_flatten(self) -> tuple[Any, Any]:
        return (), self

    @classmethod
    def tree_unflatten(cls, aux_data: Any, params: Any) -> "RowMixture":
        return aux_data

    def check(self, data: Any, name: str) -> np.ndarray:
        """Observations as an array that the components can score, or an error that says why not."""
        if self.family is not None:
            return self.family.check(data, name)
        return check_support(self.component, data, name)

    def sample_with_intermediates(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        refuse_batches(self.covariates)
        return super().sample_with_intermediates(key, sample_shape)

    def _against_components(self, value: Any) -> Array:
        refuse_batches(self.covariates)
        if not isinstance(value, jax.Array | np.ndarray):
            value = np.asarray(value) if self.family is None else self.family.check(value, "value")
        return super()._against_components(
            value.toarray() if scipy.sparse.issparse(value) else value
        )

    def grouped(self, index: Any) -> "Grouped":
        """
        The distribution of rows in groups, each of which has one label.

        :param index: each row's group: any numbers or names, in any order. Summaries then have a
            row for each group, in sorted order.
        """
        return Grouped(self, index)


class Grouped(Distribution):
    r"""
    Rows whose group shares a label:
    :math:`\prod_g \sum_k w_k \prod_{i \in g} p(y_i \mid \theta_k)`.

    ``log_prob`` gives each row an equal share of its group's log density, so only its sums over
    whole groups have meaning.
    """

    pytree_data_fields = ("mixture", "groups", "kept")
    pytree_aux_fields = ("num_groups",)

    def __init__(self, mixture: RowMixture, index: Any) -> None:
        if np.ndim(index) != 1 or mixture.batch_shape not in ((), np.shape(index)):
            raise ValueError(
                f"`index` must name a group for each row; its shape is {np.shape(index)}."
            )
        if np.ndim(mixture.log_weights) > 1:
            raise ValueError(
                "A group has one label, so its rows cannot each have weights from a gate."
            )
        if isinstance(index, jax.core.Tracer):
            self.num_groups = len(index)
            self.groups = jnp.unique(index, return_inverse=True, size=len(index))[1]
        else:
            names, groups = factorize(index)
            if groups.min() < 0:
                raise ValueError(f"`index` is missing at row {groups.argmin()}.")
            self.num_groups, self.groups = len(names), groups.astype(np.int32)
        self.mixture, self.kept = mixture, np.ones(len(index), bool)
        super().__init__((len(index),), mixture.event_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.mixture.support

    def mask(self, mask: Any) -> Distribution:
        """Masked rows leave their groups, whose other rows still count in full."""
        if isinstance(mask, bool):
            return super().mask(mask)
        masked = copy.copy(self)
        masked.kept = self.kept & mask
        return masked

    def sum_by_group(self, per_row: Array) -> Array:
        kept = self.kept.reshape(-1, *(1,) * (per_row.ndim - 1))
        return jax.ops.segment_sum(jnp.where(kept, per_row, 0), self.groups, self.num_groups)

    def component_log_probs(self, value: Array) -> Array:
        """Each group's log-likelihood under each component, of shape ``(groups, K)``."""
        return self.sum_by_group(self.mixture.component_log_probs(value))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        if np.shape(value) != self.shape():
            raise ValueError(f"Grouped rows must have shape {self.shape()}; got {np.shape(value)}.")
        log_weights = jax.nn.log_softmax(self.mixture.log_weights)
        sizes = jnp.maximum(self.sum_by_group(jnp.ones(self.batch_shape)), 1)
        shares = logsumexp(self.component_log_probs(value) + log_weights) / sizes
        return jnp.where(self.kept, shares[self.groups], 0)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        label_key, value_key = jax.random.split(key)
        shape, mixture = (*sample_shape, self.num_groups), self.mixture
        labels = jax.random.categorical(label_key, mixture.log_weights, shape=shape)[
            ..., self.groups
        ]
        log_weights = jnp.log(jax.nn.one_hot(labels, mixture.num_components))
        return StickMixture(log_weights, mixture.component, validate_args=False).sample(value_key)


class PerRow(Distribution):
    """The components for each row, from a function of one row's covariates."""

    pytree_data_fields = ("covariates",)
    pytree_aux_fields = ("function",)

    def __init__(self, function: Callable[[Array], Any], covariates: Array) -> None:
        self.function, self.covariates = function, covariates
        self.first = self._at(covariates[0])
        super().__init__((len(covariates), *self.first.batch_shape), self.first.event_shape)

    def _at(self, row: Array) -> Distribution:
        return as_numpyro(self.function(row))

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support = self.first.support
        if support is None or from_tfp(support) or not _has_fixed_bounds(support):
            return constraints.dependent(
                is_discrete=support is None or support.is_discrete, event_dim=self.event_dim
            )
        return support

    def _map(self, method: str, value: Array) -> Array:
        axis = -2 - self.event_dim
        value = jnp.broadcast_to(
            value,
            np.broadcast_shapes(jnp.shape(value), (self.batch_shape[0], 1, *self.event_shape)),
        )
        apply = jax.vmap(lambda row, own: getattr(self._at(row), method)(own), (0, axis), -2)
        return apply(self.covariates, value)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return self._map("log_prob", value)

    def cdf(self, value: Array) -> Array:
        return self._map("cdf", value)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        draw = jax.vmap(
            lambda row, key: self._at(row).sample(key, sample_shape), out_axes=len(sample_shape)
        )
        return draw(self.covariates, jax.random.split(key, self.batch_shape[0]))

    @property
    def mean(self) -> Array:
        return jax.vmap(lambda row: self._at(row).mean)(self.covariates)


class NeedsCovariates(Distribution):
    """Stands for components that do not exist until ``given`` supplies covariates."""

    support = constraints.real
    MESSAGE = "This mixture depends on covariates, so use `mix.given(x)` in place of `mix`."

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        raise ValueError(self.MESSAGE)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        raise ValueError(self.MESSAGE)


def _has_fixed_bounds(support: constraints.Constraint) -> bool:
    return all(isinstance(bound, numbers.Real) for bound in jax.tree.leaves(support))


def check_support(fn: Distribution, data: Any, name: str) -> np.ndarray:
    """Observations for ``fn`` as an array. Only bounds that all components share are checked."""
    values = as_numbers(data, name)
    refuse(np.isnan(values), values, name, "and missing values are not supported")
    if values.shape[max(values.ndim - fn.event_dim, 0) :] != fn.event_shape:
        raise ValueError(
            f"`{name}` has shape {values.shape}, but each row must have shape {fn.event_shape}."
        )
    support = getattr(fn.support, "base_constraint", fn.support)
    if support is None or (constraints.is_dependent(support) and not support.is_discrete):
        return values
    problem = f"which is outside the components' support, {type(support).__name__.strip('_')}"
    if support.is_discrete:
        refuse(values % 1 != 0, values, name, "but the components are discrete")
        values = values.astype(int)
    is_shared = not from_tfp(support) and _has_fixed_bounds(support)
    if is_shared and support is not constraints.real and not constraints.is_dependent(support):
        with jax.core.eval_context():
            refuse(~np.asarray(support(values)), values, name, problem)
    return values
