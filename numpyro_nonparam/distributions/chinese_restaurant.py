# SPDX-License-Identifier: Apache-2.0
"""The distribution over partitions that a Dirichlet or Pitman-Yor process induces."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, kl_divergence
from numpyro.distributions.constraints import positive
from numpyro.distributions.util import promote_shapes, validate_sample

from numpyro_nonparam.distributions import constraints
from numpyro_nonparam.distributions.util import check_same_event, check_size, register_vmap_over
from numpyro_nonparam.ops.partitions import canonical_labels, mean_num_clusters, seat_one_more
from numpyro_nonparam.ops.special import log_rising_factorial


@register_vmap_over
class ChineseRestaurantProcess(Distribution):
    r"""
    A distribution over the partitions of :math:`n` rows. One with :math:`K` clusters of sizes
    :math:`n_k` has probability

    .. math:: \frac{\prod_{k=1}^{K-1} (\alpha + k d) \prod_{k=1}^{K} (1 - d)_{n_k - 1}}
        {(\alpha + 1)_{n - 1}},

    where :math:`(x)_m` is the rising factorial. A value is a vector of labels that numbers the
    clusters in order of first appearance; :meth:`canonical` puts any labels in that form.

    :param concentration: :math:`\alpha > 0`.
    :param num_rows: :math:`n`, a Python integer.
    :param discount: :math:`0 \le d < 1`.

    >>> crp = ChineseRestaurantProcess(1.0, 4)
    >>> (24 * crp.num_clusters_probs).round().tolist()
    [0.0, 6.0, 11.0, 6.0, 1.0]
    """

    arg_constraints = {"concentration": positive, "discount": constraints.discount}
    support = constraints.partition
    canonical = staticmethod(canonical_labels)

    def __init__(
        self,
        concentration: ArrayLike,
        num_rows: int,
        discount: ArrayLike = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration, self.discount = promote_shapes(concentration, discount)
        batch_shape = lax.broadcast_shapes(jnp.shape(concentration), jnp.shape(discount))
        event_shape = (check_size("num_rows", num_rows),)
        super().__init__(batch_shape, event_shape, validate_args=validate_args)

    @property
    def num_rows(self) -> int:
        return self.event_shape[0]

    def _columns(self) -> list[Array]:
        """The concentration and the discount, each of shape ``batch_shape + (1,)``."""
        pair = jnp.broadcast_arrays(1.0 * self.concentration, 1.0 * self.discount)
        return [parameter[..., None] for parameter in pair]

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        uniforms = jax.random.uniform(key, (*self.shape(sample_shape), 2))
        return _seat_rows(self.concentration, self.discount, uniforms)

    def _log_prob_given(self, exceeds: Array, sizes: Array, multiplicities: ArrayLike) -> Array:
        """
        The log probability, which is linear in ``exceeds`` (whether there are more than 1, 2, ...,
        ``n - 1`` clusters) and in the number of clusters of each of ``sizes``.
        """
        concentration, discount = self._columns()
        steps = jnp.arange(1, self.num_rows)
        # Pairing each factor with one of the denominator's keeps a large concentration accurate.
        opening = jnp.log((concentration + steps * discount) / (concentration + steps))
        joining = -jnp.log(concentration + steps)
        growing = log_rising_factorial(1 - discount, sizes - 1)
        seating = exceeds * opening + (1 - exceeds) * joining
        return seating.sum(-1) + jnp.sum(multiplicities * growing, axis=-1)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return _log_prob(self, value)

    @property
    def expected_num_clusters(self) -> Array:
        """The mean number of clusters."""
        return jnp.asarray(mean_num_clusters(self.num_rows, self.concentration, self.discount))

    @property
    def num_clusters_probs(self) -> Array:
        """The chances of 0, 1, ..., ``n`` clusters. It takes time quadratic in ``n``."""
        concentration, discount = self._columns()

        def step(probs: Array, seated: Array) -> tuple[Array, None]:
            return seat_one_more(probs, seated, concentration, discount), None

        first = jnp.zeros_like(concentration + discount) + (jnp.arange(self.num_rows + 1) == 1)
        return lax.scan(step, first, jnp.arange(1, self.num_rows))[0]

    @property
    def expected_size_counts(self) -> Array:
        r"""
        The mean number of clusters of each size :math:`m = 1, \ldots, n`:
        :math:`\binom{n}{m} (1 - d)_{m - 1} (\alpha + d)_{n - m} / (\alpha + 1)_{n - 1}`.
        """
        concentration, discount = self._columns()
        n, m = self.num_rows, jnp.arange(1, self.num_rows)
        # Built from ratios near 1, since the factorials themselves cancel badly.
        log_ratios = -jnp.log1p((1 - discount) / (concentration + discount + m - 1))
        singletons = jnp.log(n) + log_ratios.sum(-1, keepdims=True)
        log_steps = jnp.log((m - discount) / (m + 1)) + jnp.log(
            (n - m) / (concentration + discount + (n - m - 1))
        )
        return jnp.exp(jnp.cumsum(jnp.concatenate([singletons, log_steps], axis=-1), axis=-1))

    def _mean_log_prob(self, other: "ChineseRestaurantProcess") -> Array:
        probs = self.num_clusters_probs
        exceeds = lax.cumsum(probs, probs.ndim - 1, reverse=True)[..., 2:]
        sizes = jnp.arange(1, self.num_rows + 1)
        return other._log_prob_given(exceeds, sizes, self.expected_size_counts)

    def entropy(self) -> Array:
        return -self._mean_log_prob(self)


@jax.jit
def _log_prob(crp: ChineseRestaurantProcess, labels: Array) -> Array:
    labels = labels.astype(int)
    count = jnp.vectorize(lambda z: jnp.bincount(z, length=crp.num_rows), signature="(n)->(n)")
    sizes = count(labels)
    log_prob = crp._log_prob_given(1.0 * (sizes[..., 1:] > 0), jnp.maximum(sizes, 1), 1)
    return jnp.where(constraints.partition(labels), log_prob, -jnp.inf)


@jax.jit
def _seat_rows(concentration: ArrayLike, discount: ArrayLike, uniforms: Array) -> Array:
    # A cluster's pull, size - d, is 1 - d for its founder and 1 for each who joined. So a row
    # opens a cluster, picks one uniformly, or follows a uniform joiner: constant work for each.
    def seat_all(concentration: Array, discount: Array, uniforms: Array) -> Array:
        def seat(state: tuple, uniform: Array) -> tuple[tuple, Array]:
            clusters, joiners, joined = state
            point = uniform[0] * (concentration + clusters + joiners)
            follows = point < joiners
            opens = point >= joiners + clusters * (1 - discount)
            pick = (uniform[1] * jnp.where(follows, joiners, clusters)).astype(int)
            label = jnp.where(opens, clusters, jnp.where(follows, joined[pick], pick))
            return (clusters + opens, joiners + ~opens, joined.at[joiners].set(label)), label

        zero = jnp.zeros((), int)
        return lax.scan(seat, (zero, zero, jnp.zeros(len(uniforms), int)), uniforms)[1]

    return jnp.vectorize(seat_all, signature="(),(),(n,2)->(n)")(concentration, discount, uniforms)


@kl_divergence.register(ChineseRestaurantProcess, ChineseRestaurantProcess)
def _kl_chinese_restaurant(p: ChineseRestaurantProcess, q: ChineseRestaurantProcess) -> Array:
    check_same_event(p, q)
    return p._mean_log_prob(p) - p._mean_log_prob(q)
