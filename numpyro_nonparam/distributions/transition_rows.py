# SPDX-License-Identifier: Apache-2.0
"""A transition matrix with Dirichlet rows, in the form in which a sample site holds it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.special import exp_remainder, gammaln_remainder


class TransitionRows(Distribution):
    r"""
    A matrix with rows :math:`\pi_j \sim \mathrm{Dirichlet}(a_j)`, held as the :math:`K - 1` numbers
    :math:`\operatorname{asinh} \log (\pi_{jk} / \pi_{jj})` of each row, with :math:`k` counted on
    from :math:`j`.

    The log of a move that is never made has a spread of :math:`1 / a_{jk}`, which may be millions
    and depends on other sites. After ``asinh`` that funnel is a shift, with a spread near 1.

    :param concentration: :math:`a > 0`, of shape ``(K, K)``.
    """

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 2)}
    reparametrized_params = ["concentration"]
    support = constraints.real_matrix

    def __init__(self, concentration: ArrayLike, *, validate_args: bool | None = None) -> None:
        self.concentration = concentration
        *batch_shape, size, _ = jnp.shape(concentration)
        super().__init__(tuple(batch_shape), (size, size - 1), validate_args=validate_args)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + jnp.shape(self.concentration)
        return pack_rows(log_gamma_draws(key, jnp.broadcast_to(self.concentration, shape)))

    def log_prob(self, value: ArrayLike, intermediates: None = None) -> Array:
        return _log_prob(self.concentration, value)


def _rolled(matrix: Array, sign: int) -> Array:
    """Each row rotated by its number: to put the diagonal first, or with -1 to put it back."""
    rows = np.arange(size := matrix.shape[-1])[:, None]
    return matrix[..., rows, (rows.T + sign * rows) % size]


@jax.jit
def pack_rows(log_rows: Array) -> Array:
    """The value that stands for these log transition weights, which need not be normalised."""
    rolled = _rolled(log_rows, 1)
    return jnp.arcsinh(rolled[..., 1:] - rolled[..., :1])


def _log_rolled(value: Array) -> Array:
    first = jnp.zeros((*value.shape[:-1], 1), value.dtype)
    return jax.nn.log_softmax(jnp.concatenate([first, jnp.sinh(value)], axis=-1))


@jax.jit
def unpack_rows(value: Array) -> Array:
    """The transition matrix that a value stands for."""
    return _rolled(jnp.exp(_log_rolled(value)), -1)


@jax.jit
def _log_prob(concentration: Array, value: Array) -> Array:
    # As in LogitBeta, the leading terms cancel on paper, so float32 survives large counts.
    a = _rolled(concentration, 1)
    total = a.sum(axis=-1, keepdims=True)
    terms = a * exp_remainder(_log_rolled(value) - jnp.log(a / total)) + gammaln_remainder(a)
    log_jacobian = jnp.log(jnp.cosh(value)).sum((-2, -1))
    return gammaln_remainder(total).sum((-2, -1)) - terms.sum((-2, -1)) + log_jacobian
