# SPDX-License-Identifier: Apache-2.0
"""
Markov recursions in JAX, for densities, gradients and draws.

They see a matrix of log-likelihoods ``(T, K)``, the chances of the first state ``(K,)``, and the
transition matrix ``(K, K)``. Several sequences lie end to end, and ``starts`` flags the first step
of each. A gap is a row of zeros.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

LEAST_CHANCE = 1e-15
"""Added to every chance, so that no recursion underflows, nor its gradient in float32."""


def _ahead(chances: Array, is_start: Array, initial: ArrayLike, transitions: ArrayLike) -> Array:
    # Written as a sum, the product fuses with the rest of a step.
    return jnp.where(is_start, initial, (chances[:, None] * transitions).sum(0)) + LEAST_CHANCE


@jax.jit
def forward(
    log_likelihoods: Array, initial: Array, transitions: Array, starts: Array
) -> tuple[Array, Array]:
    r"""
    The forward filter.

    :return: :math:`p(z_t \mid y_{\le t})`, of shape ``(T, K)``, and
        :math:`\log p(y_t \mid y_{<t})`, whose sum is the log-likelihood.

    >>> half = jnp.full(2, 0.5)
    >>> likelihoods, starts = jnp.array([[0.2, 0.6], [0.5, 0.1]]), jnp.array([True, False])
    >>> terms = forward(jnp.log(likelihoods), half, jnp.eye(2), starts)[1]
    >>> round(float(jnp.exp(terms.sum())), 4)
    0.08
    """
    peaks = lax.stop_gradient(log_likelihoods.max(axis=1, keepdims=True))
    possible = jnp.isfinite(peaks)
    likelihoods = jnp.exp(jnp.where(possible, log_likelihoods - jnp.where(possible, peaks, 0), 0))

    def step(chances: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        joint = _ahead(chances, own[1], initial, transitions) * own[0]
        return joint / joint.sum(), joint

    joint = lax.scan(step, jnp.zeros_like(likelihoods[0] * initial), (likelihoods, starts))[1]
    totals = joint.sum(axis=1, keepdims=True)
    return joint / totals, (jnp.log(totals) + peaks)[:, 0]


def _gumbels(key: Array, steps: int, size: int) -> Array:
    return jax.random.gumbel(key, (steps * size,)).reshape(steps, size)


@jax.jit
def sample_backward(key: Array, filtered: Array, transitions: Array, starts: Array) -> Array:
    """A path drawn from its posterior, given what :func:`forward` filtered."""
    # The last row stands for the state after the end of a sequence, which says nothing.
    size = filtered.shape[1]
    into = jnp.vstack([jnp.log(transitions.T + LEAST_CHANCE), jnp.zeros(size)])

    def step(following: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        state = lax.argmax(own[0] + into[following], 0, jnp.int32)
        return jnp.where(own[1], size, state), state

    scores = jnp.log(filtered) + _gumbels(key, *filtered.shape)
    return lax.scan(step, jnp.int32(size), (scores, starts), reverse=True)[1]


@jax.jit
def sample_path(key: Array, initial: Array, transitions: Array, starts: Array) -> Array:
    """A path drawn from the chain itself."""
    logits, size = jnp.log(jnp.vstack([transitions, initial])), len(initial)

    def step(state: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        state = lax.argmax(own[0] + logits[jnp.where(own[1], size, state)], 0, jnp.int32)
        return state, state

    return lax.scan(step, jnp.int32(size), (_gumbels(key, len(starts), size), starts))[1]
