# SPDX-License-Identifier: Apache-2.0
"""Draws of a discrete random measure."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Delta

from numpyro_nonparam.distributions.stick_mixture import StickMixture
from numpyro_nonparam.distributions.stick_weights import StickWeights
from numpyro_nonparam.distributions.tfp import as_numpyro
from numpyro_nonparam.ops.sticks import log_stick_weights


class DiscreteMeasure(StickMixture):
    r"""
    The distribution :math:`\sum_k w_k \delta_{\theta_k}`. Its ``log_prob`` is a log mass.

    :param log_weights: an array of shape ``(..., K)``.
    :param atoms: an array of shape ``(..., K, *event_shape)``.
    :param event_dim: the number of dimensions of one atom.

    >>> float(DiscreteMeasure(jnp.zeros(2), jnp.array([1.0, 3.0])).mean)
    2.0
    """

    def __init__(
        self,
        log_weights: ArrayLike,
        atoms: ArrayLike,
        event_dim: int = 0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        component = Delta(atoms, event_dim=event_dim, validate_args=False)
        super().__init__(log_weights, component, validate_args=validate_args)

    @property
    def atoms(self) -> Array:
        return self.component.v  # type: ignore[attr-defined]

    def cdf(self, value: ArrayLike) -> Array:
        if self.event_shape:
            raise NotImplementedError("The CDF is defined only for scalar atoms.")
        return jnp.sum(self.weights * (self.atoms <= jnp.expand_dims(value, -1)), axis=-1)


def random_measure(
    rng_key: Array, weights: StickWeights, base: Any, sample_shape: tuple[int, ...] = ()
) -> DiscreteMeasure:
    r"""
    Draw :math:`G = \sum_k w_k \delta_{\theta_k}`, with independent atoms from a base distribution.
    With :class:`GEM` weights this is a truncated Dirichlet or Pitman-Yor process.

    :param rng_key: a PRNG key.
    :param weights: the distribution of the weights, such as :class:`GEM`.
    :param base: the distribution of one atom, from NumPyro or TFP.
    :param sample_shape: the shape of independent draws, which leads the result's batch shape.

    >>> from numpyro.distributions import Normal
    >>> from numpyro_nonparam.distributions import GEM
    >>> random_measure(jax.random.key(0), GEM(2.0, 50), Normal(), (3,)).atoms.shape
    (3, 50)
    """
    base = as_numpyro(base)
    weights_key, atoms_key = jax.random.split(rng_key)
    shape = sample_shape + lax.broadcast_shapes(weights.batch_shape, base.batch_shape)
    logits = weights.sticks.expand((*shape, weights.truncation - 1)).sample(weights_key)
    atoms = base.expand(shape).sample(atoms_key, (weights.truncation,))
    return DiscreteMeasure(
        log_stick_weights(logits), jnp.moveaxis(atoms, 0, len(shape)), base.event_dim
    )
