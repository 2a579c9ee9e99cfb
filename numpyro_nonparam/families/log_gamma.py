# SPDX-License-Identifier: Apache-2.0
"""The log of a gamma variable, the form in which families' sample sites hold positive values."""

import jax.numpy as jnp
from jax import lax
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.ops.arrays import Array, gammaln, namespace
from numpyro_nonparam.ops.gamma import log_gamma_draws
from numpyro_nonparam.ops.special import exp_remainder, gammaln_remainder


class LogGamma(Distribution):
    r"""
    The distribution of :math:`\log G` for :math:`G \sim \mathrm{Gamma}(a, b)`.

    :param concentration: the shape :math:`a`.
    :param rate: the rate :math:`b`.
    """

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    reparametrized_params = ["concentration", "rate"]
    support = constraints.real

    def __init__(
        self, concentration: Array, rate: Array = 1.0, *, validate_args: bool | None = None
    ) -> None:
        self.concentration, self.rate = concentration, rate
        batch_shape = lax.broadcast_shapes(jnp.shape(concentration), jnp.shape(rate))
        super().__init__(batch_shape, validate_args=validate_args)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        concentration = jnp.broadcast_to(self.concentration, self.shape(sample_shape))
        return log_gamma_draws(key, concentration) - jnp.log(self.rate)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        a, b = self.concentration, self.rate
        xp = namespace(value, a, b)
        if xp is not jnp:
            return a * (value + xp.log(b)) - b * xp.exp(value) - gammaln(a)
        # The same density, arranged so that float32 survives shapes in the millions.
        return -a * exp_remainder(value - jnp.log(a / b)) - gammaln_remainder(a)
