# SPDX-License-Identifier: Apache-2.0
"""A hierarchical Dirichlet process as the distribution of some rows, each of a known group."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from numpyro_nonparam.ops.arrays import Array, log_factorial
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.special import logsumexp
from numpyro_nonparam.processes.conditional import NeedsCovariates, RowMixture

_ENTRIES = 2**15


class GroupRows(RowMixture):
    r"""
    Rows whose weights are their groups' proportions. A row of word counts is
    :math:`\mathrm{Multinomial}(n, \sum_k \theta_{gk} \phi_k)`, given its own total :math:`n`.

    :ivar index: the group of each element of the batch.
    """

    def __init__(self, origin: Any, index: Array, covariates: Array) -> None:
        self.origin, self.index, self.covariates = origin, index, covariates
        self.family = family = origin.family
        if covariates is None and family.needs_covariates:
            component: Any = NeedsCovariates(origin.log_proportions.shape[-1:])
        else:
            component = family.component(origin.atoms, covariates)
        log_weights = jnp.take(origin.log_proportions, index, axis=0)
        super().__init__(log_weights, component, validate_args=False)

    def __getitem__(self, rows: Any) -> "GroupRows":
        """The distribution of some of these rows, which may repeat."""
        if self.covariates is not None:
            raise ValueError("Select the rows first, as in `hdp[rows].given(x)`.")
        if isinstance(rows, jax.core.Tracer) or isinstance(self.index, jax.core.Tracer):
            return GroupRows(self.origin, jnp.asarray(self.index)[rows], None)
        size = len(self.index)
        rows = np.arange(size)[rows] if isinstance(rows, slice) else np.asarray(rows)
        if rows.dtype != bool and not (
            rows.dtype.kind in "iu" and np.all((rows >= 0) & (rows < size))
        ):
            raise ValueError(
                f"An index into this HDP must hold whole numbers from 0 to {size - 1}. To name the "
                "rows' groups, pass the names as `groups`."
            )
        return GroupRows(self.origin, np.asarray(self.index[rows]), None)

    def given(self, x: Any) -> "GroupRows":
        """
        The distribution of these rows with covariates.

        :param x: as for ``DPMixture.given``. For words, the length of each simulated document.
        """
        return GroupRows(self.origin, self.index, self.origin.family.check_covariates(x))

    def grouped(self, index: Any) -> Any:
        raise ValueError(
            "`grouped` gives a whole group one label, which is for a `DPMixture`. Pass the rows' "
            "groups to the HDP as `groups`."
        )

    def density_inputs(self, value: Any) -> Any:
        inputs = jax.tree.leaves((self.log_weights, self.origin.atoms, self.covariates, value))
        return [leaf for leaf in inputs if isinstance(leaf, jax.core.Tracer)]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if not self.origin.has_tokens:
            return super().log_prob(value)
        log_topics = self.component.log_probs  # type: ignore[attr-defined]
        if isinstance(value, jax.core.Tracer) or np.ndim(value) != 2 or np.ndim(self.index) > 1:
            return _dense_log_prob(self.log_weights, log_topics, jnp.asarray(value, float))
        counts = self.check(value, "value").tocoo()  # type: ignore[attr-defined]
        (documents, words), size = counts.coords, counts.shape[0]
        orders = log_factorial(counts.sum(axis=1))
        orders -= np.bincount(documents, log_factorial(counts.data), size)
        log_weights = jnp.broadcast_to(self.log_weights, (size, self.num_components))
        return orders + _sparse_log_prob(log_weights, log_topics, documents, words, counts.data)

    def _word_chances(self) -> tuple[Array, Array]:
        refuse_large("The documents", self.shape(), 16, "Take fewer at a time.")
        component: Any = self.component
        lengths = component.total_count if self.covariates is None else component.total_count[:, 0]
        return lengths, jnp.matmul(self.weights, jnp.exp(component.log_probs), precision="highest")

    def sample_with_intermediates(
        self, key: Array, sample_shape: tuple[int, ...] = ()
    ) -> tuple[Array, list[Array]]:
        if not self.origin.has_tokens:
            return super().sample_with_intermediates(key, sample_shape)
        (lengths, chances), shape = self._word_chances(), self.shape(sample_shape)
        lengths, chances = jnp.asarray(lengths, float), jnp.broadcast_to(chances, shape)
        return jax.random.multinomial(key, lengths, chances, shape=shape).astype(int), []


@jax.jit
def _sparse_log_prob(
    log_weights: Array, log_topics: Array, documents: Array, words: Array, counts: Array
) -> Array:
    by_word = log_topics.T
    # Recomputed for the gradient, which would otherwise keep every entry's responsibilities.
    entry = jax.checkpoint(lambda at: logsumexp(log_weights[at[0]] + by_word[at[1]]))
    logs = jax.lax.map(entry, (documents, words), batch_size=_ENTRIES)
    return jax.ops.segment_sum(counts * logs, documents, len(log_weights))


@jax.jit
def _dense_log_prob(log_weights: Array, log_topics: Array, counts: Array) -> Array:
    peaks = jax.lax.stop_gradient(log_topics.max(axis=0))
    chances = jnp.matmul(jnp.exp(log_weights), jnp.exp(log_topics - peaks), precision="highest")
    logs = jnp.log(chances + jnp.finfo(chances.dtype).tiny ** 0.5) + peaks
    return gammaln(counts.sum(-1) + 1) + (counts * logs - gammaln(counts + 1)).sum(-1)
