# SPDX-License-Identifier: Apache-2.0
"""What the families with Dirichlet priors on proportions share."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.families.base import Family, Hyper
from numpyro_nonparam.ops.arrays import Array, digamma, gammaln, log_factorial, namespace
from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.special import exp_remainder, gammaln_remainder


def _owners(sizes: tuple[int, ...]) -> np.ndarray:
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def group_sums(array: Array, sizes: tuple[int, ...]) -> Array:
    """Sum consecutive runs of these sizes along the last axis."""
    if namespace(array) is np:
        return np.add.reduceat(array, np.cumsum((0, *sizes[:-1])), axis=-1)
    return (
        jnp.zeros((*array.shape[:-1], len(sizes)), array.dtype).at[..., _owners(sizes)].add(array)
    )


def log_proportions(atoms: Array, sizes: tuple[int, ...]) -> Array:
    """From each group's log ratios to its first outcome, to log proportions."""
    owners = _owners(sizes)
    is_first = np.diff(owners, prepend=-1) > 0
    places = np.where(is_first, 0, np.arange(len(owners)) - owners).astype(np.int32)
    logits = jnp.pad(atoms, [(0, 0)] * (atoms.ndim - 1) + [(1, 0)])[..., places]
    peaks = (
        jnp.zeros((*atoms.shape[:-1], len(sizes)))
        .at[..., owners]
        .max(jax.lax.stop_gradient(logits))
    )
    logits -= peaks[..., owners]
    return logits - jnp.log(group_sums(jnp.exp(logits), sizes))[..., owners]


class LogRatioDirichlet(Distribution):
    """Independent Dirichlets of these sizes, each as log ratios to its first outcome."""

    support = constraints.real_vector
    pytree_data_fields = ("concentration",)
    pytree_aux_fields = ("sizes",)

    def __init__(self, concentration: Array, sizes: tuple[int, ...]) -> None:
        self.concentration, self.sizes = concentration, sizes
        super().__init__(concentration.shape[:-1], (sum(sizes) - len(sizes),))

    @jax.jit(static_argnames="sample_shape")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + self.concentration.shape
        draws = log_gamma_draws(key, jnp.broadcast_to(self.concentration, shape))
        firsts = np.cumsum((0, *self.sizes[:-1]), dtype=np.int32)
        return jnp.delete(draws - draws[..., firsts[_owners(self.sizes)]], firsts, axis=-1)

    @jax.jit
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        # Written around the mean, where the large terms cancel on paper and not in float32.
        a, total = self.concentration, group_sums(self.concentration, self.sizes)
        offsets = log_proportions(value, self.sizes) - jnp.log(a / total[..., _owners(self.sizes)])
        terms = a * exp_remainder(offsets) + gammaln_remainder(a)
        return gammaln_remainder(total).sum(-1) - terms.sum(-1)


class ProportionFamily(Family):
    """
    Counts of outcomes, in groups that each have their own Dirichlet prior. Encoded rows are those
    counts, and a missing cell has none. The parameters are the concentrations.
    """

    pytree_data_fields = ("concentration",)

    concentration: Array
    sizes: tuple[int, ...]
    """The number of outcomes in each group."""

    @property
    def width(self) -> int:
        return sum(self.sizes)

    def _totals(self, x: np.ndarray) -> np.ndarray:
        """Each group's count in each row."""
        return x.sum(axis=0)[None] if len(self.sizes) == 1 else group_sums(x.T, self.sizes).T

    def _means(self, concentration: Array) -> Array:
        return concentration / group_sums(concentration, self.sizes)[..., _owners(self.sizes)]

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        smoothed = x + 1e-6 * self._means(self.concentration)[:, None]
        return np.sqrt(self._means(smoothed.T).T)

    def log_base(self, x: np.ndarray) -> Array:
        """The multinomial coefficients."""
        totals = self._totals(x)
        if totals.max() <= 1:
            return 0.0
        if scipy.sparse.issparse(x):
            return (
                gammaln(totals + 1).sum(axis=0) - summed_log_rising(np.ones((1, self.width)), x)[0]
            )
        return log_factorial(totals).sum(axis=0) - log_factorial(x).sum(axis=0)

    def prior(self, hyper: Hyper) -> Array:
        return self.concentration

    def update(self, prior: Array, statistics: Array) -> Array:
        return prior + statistics[..., 1:]

    def log_normalizer(self, parameters: Array) -> Array:
        return gammaln(parameters).sum(-1) - gammaln(group_sums(parameters, self.sizes)).sum(-1)

    def natural(self, parameters: Array) -> Array:
        xp, totals = namespace(parameters), digamma(group_sums(parameters, self.sizes))
        expected = digamma(parameters) - totals[..., _owners(self.sizes)]
        return xp.concatenate([xp.zeros_like(expected[..., :1]), expected], axis=-1)

    def log_predictive(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        if (totals := self._totals(x)).max() <= 1:
            return np.log(self._means(parameters)) @ x
        rising = summed_log_rising(parameters, x) - summed_log_rising(
            group_sums(parameters, self.sizes), totals
        )
        return rising + self.log_base(x)

    def atoms(self, parameters: Array) -> Distribution:
        return LogRatioDirichlet(parameters, self.sizes)

    def describe(self, atoms: Array) -> dict[str, Array]:
        return {"probs": self._arrange(jnp.exp(log_proportions(atoms, self.sizes)))}

    def estimate(self, parameters: Array) -> dict[str, Array]:
        return {"probs": self._arrange(self._means(parameters))}

    def _arrange(self, proportions: Array) -> Array:
        """All groups' proportions, in the shape that the user expects."""
        return proportions

    def shift(self, parameters: Array, step: Array) -> Array:
        xp = namespace(step)
        return parameters * xp.exp(step / xp.sqrt(parameters + 1))

    def _drawn(
        self, parameters: np.ndarray, probs: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Proportions for each row, drawn from its component's posterior."""
        return self._means(rng.gamma(parameters[probs.argmax(axis=0)]) + np.finfo(float).tiny)


def summed_log_rising(start: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For ``start (K, V)`` and ``counts (V, n)``, the log rising factorials summed over ``V``."""
    entries = scipy.sparse.csc_array(counts)
    bases = start[:, entries.indices]
    terms = gammaln(bases + entries.data) - gammaln(start)[:, entries.indices]
    by_row = scipy.sparse.csc_array(
        (np.ones(entries.nnz), np.arange(entries.nnz), entries.indptr),
        (entries.nnz, counts.shape[1]),
    )
    return terms @ by_row
