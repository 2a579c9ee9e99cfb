# SPDX-License-Identifier: Apache-2.0
"""The distributions of a change-point process's two latent sites."""

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, xlog1py, xlogy
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import biject_to

from numpyro_nonparam.ops.arrays import Array


class _Flags(type(constraints.dependent)):  # type: ignore[misc]
    """Zeros and ones that NumPyro should neither enumerate nor take for continuous."""


@biject_to.register(_Flags)
def _refuse_gradients(constraint: _Flags) -> None:
    raise ValueError(
        "The changes of a `ChangePoints` process are discrete, so NUTS and the stock autoguides "
        "cannot move them. Use `CRPGibbs`, `StickVI` or `AutoStickGuide`."
    )


def segment_starts(changes: Array) -> Array:
    """For each step, the first step of its segment."""
    steps = jnp.arange(changes.shape[-1])
    return jax.lax.cummax(jnp.where(changes > 0, steps, 0), axis=changes.ndim - 1)


class Changes(Distribution):
    """
    A 1 at each step that starts a new segment, and 0 elsewhere, the first step included.

    :param hazard: the chance of each 1, or ``None`` for one that is drawn from ``Beta(1, steps)``.
    """

    support = _Flags(is_discrete=False, event_dim=1)
    pytree_data_fields = ("hazard",)

    def __init__(self, hazard: Array, steps: int) -> None:
        self.hazard = hazard
        super().__init__((), (steps,), validate_args=False)

    @jax.jit(static_argnames="sample_shape")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (steps,), uniforms = self.event_shape, jax.random.uniform(key, self.shape(sample_shape))
        hazard = self.hazard
        if hazard is None:
            hazard = -jnp.expm1(jnp.log1p(-uniforms[..., :1]) / steps)
        return (uniforms < hazard).astype(float).at[..., 0].set(0)

    @jax.jit
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        (steps,), count = self.event_shape, value[..., 1:].sum(-1, dtype=float)
        if self.hazard is None:
            return betaln(1 + count, 2 * steps - 1 - count) + jnp.log(1.0 * steps)
        return xlogy(count, self.hazard) + xlog1py(steps - 1 - count, -self.hazard)


class Held(Distribution):
    """
    A vector for each step, drawn at the start of each segment and held until its end.

    :param fresh: the distribution of a new vector: one for all the steps, or one for each.
    """

    support = constraints.real_matrix
    pytree_data_fields = ("fresh", "changes")

    def __init__(self, fresh: Distribution, changes: Array) -> None:
        self.fresh, self.changes = fresh, changes
        super().__init__((), (len(changes), *fresh.event_shape), validate_args=False)

    @jax.jit(static_argnames="sample_shape")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        steps = () if self.fresh.batch_shape else self.changes.shape
        return self.fresh.sample(key, sample_shape + steps)[..., segment_starts(self.changes), :]

    @jax.jit
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        is_start = (self.changes > 0).at[0].set(True)
        return jnp.where(is_start, self.fresh.log_prob(value), 0).sum(-1)
