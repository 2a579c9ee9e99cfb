# SPDX-License-Identifier: Apache-2.0
"""A site whose distribution is a mixture, under whatever censors, transforms or groups it."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution, RightCensoredDistribution

from numpyro_nonparam.distributions import StickMixture
from numpyro_nonparam.infer.tracing import Site, masks, peel, rows_of
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.processes.conditional import Grouped


class Use:
    """Its *units* are what carry a label: its groups if it has them, and otherwise its rows."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.wrappers, core = peel(site["fn"])
        self.grouped = core if isinstance(core, Grouped) else None
        self.mixture = core.mixture if self.grouped else core
        if self.grouped and self.wrappers:
            raise ValueError(
                f"{site['name']!r} wraps a grouped mixture. Wrap its components instead."
            )

    @property
    def censored(self) -> Array:
        """The flags, if the only wrapper is right censoring."""
        is_plain = [type(wrapper) for wrapper in self.wrappers] == [RightCensoredDistribution]
        return self.wrappers[0].censored if is_plain else None

    def data(self) -> Any:
        """All the arrays that describe the rows."""
        site, mixture, groups = self.site, self.mixture, self.grouped
        rest = mixture.covariates, mixture.gate_inputs, groups and (groups.groups, groups.kept)
        return site["value"], site["scale"], masks(site["fn"]), self.censored, rest

    def by_row(self) -> tuple[Array, Array, Array] | None:
        """The values, covariates and gate's inputs, if each row is scored from its own of these."""
        value, given = self.site["value"], (self.mixture.covariates, self.mixture.gate_inputs)
        if self.wrappers or self.grouped or not isinstance(value, np.ndarray | jax.Array):
            return None
        rows = value.shape[: value.ndim - self.mixture.event_dim]
        if any(own is not None and np.shape(own)[:1] != rows for own in given):
            return None
        return value.reshape(-1, *self.mixture.event_shape), *given

    def weights(self) -> np.ndarray:
        """How many times each unit counts. The data must be concrete."""
        weights = np.asarray(rows_of(self.site)[1], float)
        return weights if self.grouped is None else self.group_means(weights[:, None])[:, 0]

    def group_means(self, table: np.ndarray) -> np.ndarray:
        assert self.grouped is not None
        groups, present = np.asarray(self.grouped.groups), ~np.isnan(table)
        members = scipy.sparse.csr_array(
            (1.0 * np.asarray(self.grouped.kept), (groups, np.arange(len(groups))))
        )
        return members @ np.where(present, table, 0) / np.maximum(members @ (1.0 * present), 1)

    def values(self) -> Any:
        values = rows_of(self.site)[0]
        return values if scipy.sparse.issparse(values) else np.asarray(values, float)

    def batches(self) -> list[Batches]:
        """If the rows are streamed, their values and any covariates. Otherwise nothing."""
        if not isinstance(self.site["value"], Batches):
            return []
        tables = [self.site["value"], self.mixture.covariates]
        return [t if isinstance(t, Batches) else Batches(t) for t in tables if t is not None]

    def table(self) -> np.ndarray:
        """Numbers that place each unit: what its gate and components are given, then its values."""
        values = self.values()
        values = values.toarray() if scipy.sparse.issparse(values) else values
        given = (
            self.mixture.covariates
            if self.mixture.gate_inputs is None
            else self.mixture.gate_inputs
        )
        parts = [values] if given is None or self.grouped else [np.asarray(given, float), values]
        table = np.hstack(
            [np.where(np.isinf(part), np.nan, part).reshape(len(values), -1) for part in parts]
        )
        return table if self.grouped is None else self.group_means(table)

    def log_likelihoods(self) -> Array:
        """Of each unit under each component: ``(K, units)``."""
        size, value = self.mixture.num_components, self.site["value"]
        if not self.wrappers:
            return (self.grouped or self.mixture).component_log_probs(value).reshape(-1, size).T
        # Censoring and transforms act on a mixture as they do on each of its components.
        fn: Distribution = _EachComponent(self.mixture)
        for wrapper in reversed(self.wrappers):
            base, fn = fn, copy.copy(wrapper)
            fn.base_dist, fn._validate_args = base, False  # type: ignore[attr-defined]
        return fn.log_prob(value).reshape(size, -1)


class _EachComponent(Distribution):
    """Answers for every component at once, along a new leading axis."""

    def __init__(self, mixture: StickMixture) -> None:
        self.mixture = mixture
        super().__init__(mixture.batch_shape, mixture.event_shape)

    @property
    def support(self) -> Any:
        return self.mixture.support

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        return jnp.moveaxis(self.mixture.component_log_probs(value), -1, 0)

    def cdf(self, value: Array) -> Array:
        return jnp.moveaxis(self.mixture.component.cdf(jnp.expand_dims(value, -1)), -1, 0)


def fingerprint(process: Any) -> np.ndarray:
    """A digest of the constants that a process's fitted parameters are relative to."""
    leaves = jax.tree.leaves(process and (process.family, process.gate and process.gate.inputs))
    return np.array(
        [0.0 if isinstance(leaf, jax.Array) else np.sum(np.arcsinh(leaf)) for leaf in leaves]
    )


def refuse_changed_units(name: str, fitted: np.ndarray, process: Any) -> None:
    if not np.allclose(fitted, fingerprint(process), rtol=1e-5, atol=1e-6):
        raise ValueError(
            f"The prior of {name!r} is not the one that was fitted. Call `from_data` once, outside "
            "the model, so that new rows do not change it."
        )
