# SPDX-License-Identifier: Apache-2.0
"""The Indian buffet process as a distribution over binary matrices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, kl_divergence
from numpyro.distributions.constraints import positive
from numpyro.distributions.util import validate_sample

from numpyro_nonparam.distributions import constraints
from numpyro_nonparam.distributions.util import check_same_event, check_size, register_vmap_over
from numpyro_nonparam.ops.partitions import compare_neighbours, left_order
from numpyro_nonparam.ops.special import log_rising_factorial


@register_vmap_over
class IndianBuffetProcess(Distribution):
    r"""
    The Indian buffet process on :math:`n` rows, given that it uses at most ``max_features``
    features. A matrix with :math:`K` features, which are on in :math:`m_k` rows, has probability

    .. math:: \frac{\alpha^K e^{-\alpha H_n}}{Z \prod_h K_h!}
        \prod_{k=1}^{K} \frac{(n - m_k)! \, (m_k - 1)!}{n!},

    where :math:`H_n` is the harmonic number, :math:`K_h` counts the columns with pattern :math:`h`,
    and :math:`Z` is the chance that a :math:`\mathrm{Poisson}(\alpha H_n)` count fits. A value is
    in left-ordered form, padded with empty columns; :meth:`canonical` puts any matrix in that form.

    :param concentration: :math:`\alpha > 0`, the mean number of features in a row if :math:`Z = 1`.
    :param num_rows: :math:`n`, a Python integer.
    :param max_features: the number of columns, a Python integer. The value of
        :func:`~numpyro_nonparam.truncation.features_needed` is always enough.

    >>> round(float(IndianBuffetProcess(3.0, 20, 40).expected_num_features), 3)
    10.793
    """

    arg_constraints = {"concentration": positive}
    support = constraints.left_ordered
    canonical = staticmethod(left_order)

    def __init__(
        self,
        concentration: ArrayLike,
        num_rows: int,
        max_features: int,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration = concentration
        event_shape = (check_size("num_rows", num_rows), check_size("max_features", max_features))
        super().__init__(jnp.shape(concentration), event_shape, validate_args=validate_args)

    @property
    def num_rows(self) -> int:
        return self.event_shape[0]

    @property
    def max_features(self) -> int:
        return self.event_shape[1]

    @property
    def _harmonic(self) -> float:
        return float(np.sum(1 / np.arange(1, self.num_rows + 1)))

    @property
    def num_features_log_probs(self) -> Array:
        """The log chances that 0, 1, ..., ``max_features`` features are in use."""
        counts = jnp.arange(self.max_features + 1.0)
        log_rate = jnp.log(self.concentration * self._harmonic)[..., None]
        return jax.nn.log_softmax(counts * log_rate - gammaln(counts + 1))

    @property
    def expected_num_features(self) -> Array:
        """The mean number of features in use."""
        return jnp.sum(jnp.exp(self.num_features_log_probs) * jnp.arange(self.max_features + 1), -1)

    @property
    def expected_features_per_row(self) -> Array:
        """The mean number of features in a row."""
        return self.expected_num_features / self._harmonic

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return _sample(self, key, sample_shape + self.batch_shape)

    @validate_sample
    def log_prob(self, value: ArrayLike) -> Array:
        return _log_prob(self, value)


@jax.jit(static_argnames="shape")
def _sample(ibp: IndianBuffetProcess, key: Array, shape: tuple[int, ...]) -> Array:
    # Given their number, features are independent. One starts in row i with chance proportional
    # to 1 / i, and is then on in each later row with a chance that is Beta(1, i).
    count_key, start_key, chance_key, entry_key = jax.random.split(key, 4)
    rows = jnp.arange(1, ibp.num_rows + 1)
    columns = (*shape, 1, ibp.max_features)
    count = jax.random.categorical(count_key, ibp.num_features_log_probs, shape=shape)
    start = jax.random.choice(start_key, rows, columns, p=1 / (rows * ibp._harmonic))
    chance = -jnp.expm1(-jax.random.exponential(chance_key, columns) / start)
    later = jax.random.uniform(entry_key, shape + ibp.event_shape) < chance
    on = (rows[:, None] == start) | ((rows[:, None] > start) & later)
    in_use = jnp.arange(ibp.max_features) < count[..., None, None]
    return left_order(on & in_use).astype(int)


@jax.jit
def _log_prob(ibp: IndianBuffetProcess, matrix: Array) -> Array:
    sizes = jnp.sum(matrix.astype(int), axis=-2)
    in_use = sizes > 0
    sizes = jnp.maximum(sizes, 1)
    columns = gammaln(1.0 * sizes) - log_rising_factorial(ibp.num_rows - sizes + 1.0, sizes)

    # Equal columns are neighbours, so the places within each run multiply to the factorials K_h!.
    index = jnp.arange(ibp.max_features)
    differs = jnp.insert(compare_neighbours(matrix) != 0, 0, True, axis=-1)
    place = index + 1 - lax.cummax(differs * index, differs.ndim - 1)
    terms = columns - jnp.log(ibp._harmonic) + jnp.log((index + 1) / place)

    is_count = in_use.sum(-1, keepdims=True) == jnp.arange(ibp.max_features + 1)
    log_prob = jnp.where(is_count, ibp.num_features_log_probs, 0).sum(-1)
    log_prob += jnp.where(in_use, terms, 0).sum(-1)
    return jnp.where(constraints.left_ordered(matrix), log_prob, -jnp.inf)


@kl_divergence.register(IndianBuffetProcess, IndianBuffetProcess)
def _kl_indian_buffet(p: IndianBuffetProcess, q: IndianBuffetProcess) -> Array:
    check_same_event(p, q)
    # The concentration affects only the number of features.
    log_p, log_q = p.num_features_log_probs, q.num_features_log_probs
    return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1)
