# SPDX-License-Identifier: Apache-2.0
"""Posterior draws of a chain's components, and what they say of steps seen and to come."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_nonparam.infer.tracing import Run
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, take
from numpyro_nonparam.processes.chain import Components, Reading, emit
from numpyro_nonparam.processes.conditional import RowMixture


@dataclass(frozen=True)
class Drawn:
    """
    :param build: from one draw to the components.
    :param draws: arrays with a leading axis over draws.
    :param slots: which component is each regime, in each draw: ``(draws, regimes)``.
    :param is_exact: whether to compute in float64, which the user's own code cannot be made to.
    """

    build: Callable[[Any], Components]
    draws: Any
    slots: np.ndarray
    is_exact: bool = False

    @classmethod
    def of_family(cls, family: Any, atoms: np.ndarray, slots: np.ndarray) -> Self:
        # Copies, because JAX remembers an array's conversion even when the float width changes.
        family = jax.tree.map(np.array, family)
        return cls(lambda own: partial(family.component, own), np.array(atoms, float), slots, True)

    @classmethod
    def of_model(cls, name: str, run: Callable[[Any], Run], draws: Any, slots: np.ndarray) -> Self:
        return cls(lambda draw: run(draw).processes[name].components, draws, slots)

    def _compiled(self, function: Callable[..., Array], calls: int = 1) -> Callable[..., Any]:
        compiled = programs.jit(function, calls)

        def call(*arguments: Any) -> np.ndarray:
            with jax.enable_x64() if self.is_exact else nullcontext():
                return np.asarray(compiled(*jax.tree.map(np.array, arguments)), float)

        return call

    def _each(self, function: Callable[..., Array], *arguments: Any) -> Iterator[np.ndarray]:
        return (function(take(self.draws, i), *arguments) for i in range(len(self.slots)))

    def log_likelihoods(self, reading: Reading) -> Callable[[], Iterator[np.ndarray]]:
        """Gives, draw by draw, each step's under every component: ``(components, steps)``."""

        def score(draw: Any, covariates: Array) -> Array:
            fn = self.build(draw)(covariates)
            rows = RowMixture(np.zeros(fn.batch_shape[-1]), fn, validate_args=False)
            terms = rows.component_log_probs(np.array(reading.values)).T
            return jnp.where(reading.scored, jnp.where(terms > -1e25, terms, -1e25), 0)

        return partial(self._each, self._compiled(score, len(self.slots)), reading.covariates)

    def fitted(self, reading: Reading, probs: np.ndarray) -> np.ndarray:
        def mean(draws: Any, slots: Array, covariates: Array, probs: Array) -> Array:
            def add(total: Array, own: Any) -> tuple[Array, None]:
                fn = self.build(own[0])(covariates)
                means = jnp.broadcast_to(fn.mean, (len(probs), fn.batch_shape[-1], *fn.event_shape))
                means = means[:, own[1]].reshape(*probs.shape, -1)
                return total + (probs[..., None] * means).sum(axis=1), None

            zeros = jnp.zeros((len(probs), reading.values[0].size))
            return jax.lax.scan(add, zeros, (draws, slots))[0] / len(slots)

        return self._compiled(mean)(self.draws, self.slots, reading.covariates, probs)

    def emit(
        self, seed: int, paths: np.ndarray, x: Array, past: np.ndarray, ages: Array = None
    ) -> np.ndarray:
        """
        Values along each path of regimes, under each draw in turn.

        :param ages: for each path, what replaces the first column of ``x``.
        """

        def simulate(each: tuple[Any, Array, Array], x: Array, past: Array, seed: Array) -> Array:
            def one(key: Array, draw: Any, labels: Array, ages: Array) -> Array:
                own = x if ages is None else x.at[:, 0].set(ages)
                return emit(key, self.build(draw), labels, own, past, np.zeros(len(labels), bool))

            return jax.vmap(one)(jax.random.split(jax.random.key(seed), len(paths)), *each)

        which = np.arange(len(paths)) % len(self.slots)
        labels = np.take_along_axis(self.slots[which], paths, axis=1)
        return self._compiled(simulate)((take(self.draws, which), labels, ages), x, past, seed)
