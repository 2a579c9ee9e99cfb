# SPDX-License-Identifier: Apache-2.0
"""The guide's distributions at the sites of a feature model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from numpyro_nonparam.distributions import RelaxedBernoulli, RelaxedBernoulliStraightThrough
from numpyro_nonparam.infer.factors import Fitted, normal_parameters
from numpyro_nonparam.infer.tracing import unwrap
from numpyro_nonparam.ops.arrays import Array

TEMPERATURE = 0.1
"""Where the annealing ends, and so where SVI carries on."""


class FeatureDraws(Distribution):
    """
    A row's features. They are drawn in logit space, and scored by the Bernoulli mass, as the model
    scores them. No density of a rounded sigmoid is ever taken, so any temperature is safe.

    :param temperature: of the relaxation. With 0 the draws are binary and have no gradient.
    :param straight_through: whether to round the draws, and relax only their gradient.
    """

    support = constraints.independent(constraints.unit_interval, 1)
    pytree_data_fields = ("logits",)
    pytree_aux_fields = ("temperature", "straight_through")

    def __init__(self, logits: Array, temperature: float, straight_through: bool) -> None:
        self.logits, self.temperature, self.straight_through = logits, temperature, straight_through
        super().__init__(logits.shape[:-1], logits.shape[-1:], validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        is_binary = self.straight_through or not self.temperature
        form = RelaxedBernoulliStraightThrough if is_binary else RelaxedBernoulli
        logits = self.logits if self.temperature else jax.lax.stop_gradient(self.logits)
        relaxed = form(self.temperature or 1.0, logits=logits.reshape(-1), validate_args=False)
        return relaxed.sample(key, sample_shape).reshape(self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        # The gradient that this leaves out has mean zero. Between the rare flips of a confident
        # entry it keeps one sign, and Adam would follow it until the entry became doubtful.
        logits = jax.lax.stop_gradient(self.logits)
        mass = RelaxedBernoulliStraightThrough(1.0, logits=logits, validate_args=False)
        return mass.log_prob(value).sum(axis=-1)


def draws(
    fitted: Fitted,
    prior: Distribution,
    process: Any,
    temperature: float = TEMPERATURE,
    straight_through: bool = False,
) -> Distribution:
    return FeatureDraws(fitted.start + fitted.step, temperature, straight_through)


def loadings(fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """
    Normals, of which those with no width are the model's own. Unused features thus follow a sampled
    scale, and no cap pulls on it.
    """
    (loc, scale), base = normal_parameters(fitted), unwrap(prior)
    loc, scale = jnp.where(scale > 0, loc, base.loc), jnp.where(scale > 0, scale, base.scale)
    return dist.Normal(loc, scale, validate_args=False).to_event(prior.event_dim)
