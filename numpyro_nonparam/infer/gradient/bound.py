# SPDX-License-Identifier: Apache-2.0
"""The bound of a model with no closed form, made deterministic by a fixed design of draws."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from numpyro_nonparam.allocations.mixture import expected_log_weights, log_marginal
from numpyro_nonparam.engine.gradient.slots import FLOOR, Evaluation, Labels
from numpyro_nonparam.infer.factors import stick_parameters
from numpyro_nonparam.infer.gradient.joint import Joint
from numpyro_nonparam.infer.tracing import site_log_prob
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, normalize

_MOST_DRAWS = 32


def design(joint: Joint) -> tuple[np.ndarray, np.ndarray]:
    """
    Standard normal draws of the joint's vector, and their masses. The first is zero.

    The rest are columns of a Hadamard matrix and their negatives, at Gauss-Hermite's nodes. They
    integrate quintics in one coordinate exactly, and cubics among up to 16. All slots get the same
    ones, so swapping slots changes nothing.
    """
    columns, used = np.full(joint.size, -1), 0
    for slots in map(joint.slot_coordinates, joint.mixtures):
        columns[slots] = used + np.arange(slots.shape[1])
        used += slots.shape[1]
    others = np.flatnonzero((columns < 0) & joint.is_random)
    columns[others] = used + np.arange(len(others))
    width = min(2 ** max(int(columns.max()).bit_length(), 1), _MOST_DRAWS // 2)
    signs = np.random.default_rng(0).choice([-1, 1], (width, columns.max() + 1))
    signs[:, :width] = scipy.linalg.hadamard(width)[:, : signs.shape[1]]
    noise = 3**0.5 * np.concatenate([0 * signs[:1], signs, -signs])[:, columns] * joint.is_random
    return noise, np.append(2 / 3, np.full(2 * width, 1 / 6 / width))


class Bound:
    """
    The search's objective, on some rows of each mixture. Its long sums are made in float64.

    Labels of data are summed out within each draw, as ``Trace_ELBO`` does. Latent rows share one
    set of responsibilities across the draws, or the mixture could put a narrow component on each of
    the few fixed draws and beat the true evidence. So do a chain's steps, whose labels are then
    found outside the compiled function.

    :param indices: each mixture's rows, or ``None`` for all.
    :param weights: how many times each of those counts.
    """

    def __init__(
        self, joint: Joint, indices: list[np.ndarray | None], weights: list[np.ndarray]
    ) -> None:
        self.joint, self.mixtures, self.weights = joint, joint.mixtures, weights
        self.noise, self.masses = design(joint)
        self.is_shared = [mixture.shares_labels for mixture in self.mixtures]
        self.padded = []
        """Each mixture's index and weights, with rows that count for nothing after its own."""
        for mixture, index, weight in zip(self.mixtures, indices, weights, strict=True):
            index, count = mixture.padded(index, len(weight))
            self.padded.append((index, _widen(weight, count)))
        self._compiled = programs.jit(self._sum_over_draws)

    def __call__(self, point: np.ndarray, labels: list[Labels], held: bool) -> Evaluation:
        counts = [own.shares @ weight for own, weight in zip(labels, self.weights, strict=True)]
        gradient, rows, rest, sticks = self._evaluate(point, labels, counts, held)
        labels = [
            mixture.relabel(old, logits)
            if is_shared and not held
            else Labels(shares, old.active, evidence)
            for mixture, is_shared, old, (logits, shares, evidence) in zip(
                self.mixtures, self.is_shared, labels, rows, strict=True
            )
        ]
        if any(self.is_shared) and not held:
            gradient = self._evaluate(point, labels, counts, held)[0]
        is_random = self.joint.is_random
        with np.errstate(all="ignore"):
            value = self.masses @ rest + (point[1] + math.log(2 * math.pi * math.e) / 2) @ is_random
            value += sum(w @ own.evidence for w, own in zip(self.weights, labels, strict=True))
            summed = [c for c, m in zip(counts, self.mixtures, strict=True) if m.sticks]
            for count, (taken, left, expected) in zip(summed, sticks, strict=True):
                value += self.masses @ (log_marginal(taken, left, count) - expected @ count)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            value = -np.inf
        return Evaluation(float(value), gradient + np.outer([0, 1], is_random), labels)

    def _evaluate(
        self, point: np.ndarray, labels: list[Labels], counts: list[np.ndarray], held: bool
    ) -> Any:
        given = [
            (_widen(own.shares, len(weight)), count, own.active, not (held or is_shared))
            for own, count, (_, weight), is_shared in zip(
                labels, counts, self.padded, self.is_shared, strict=True
            )
        ]
        results = jax.tree.map(lambda a: np.asarray(a, float), self._compiled(point, given))
        (gradient, rows), (rest, sticks) = results
        rows = [[a[..., : len(w)] for a in own] for own, w in zip(rows, self.weights, strict=True)]
        return gradient, rows, rest, sticks

    @jax.default_matmul_precision("highest")
    def _sum_over_draws(self, point: Array, given: Any) -> Any:
        loc, scale = point[0], jnp.exp(point[1])

        def add(sums: Any, draw: Any) -> Any:
            noise, mass = draw
            differentiate = jax.grad(self._one_draw, has_aux=True)
            gradient, (rows, small) = differentiate(loc + scale * noise, given)
            gradient = jnp.stack([gradient, gradient * scale * noise])
            return jax.tree.map(lambda a, b: a + mass * b, sums, (gradient, rows)), small

        rows = [(jnp.zeros_like(s), jnp.zeros_like(s), jnp.zeros_like(s[0])) for s, *_ in given]
        return jax.lax.scan(add, (jnp.zeros_like(point), rows), (self.noise, self.masses))

    def _one_draw(self, vector: Array, given: Any) -> tuple[Array, Any]:
        run, rerun, rest = self.joint.run(vector)
        rest += sum(site_log_prob(run.sites[name]).sum() for name in self.joint.densities)
        total, rows, sticks = rest, [], []
        for mixture, (index, weight), (shares, counts, active, is_free) in zip(
            self.mixtures, self.padded, given, strict=True
        ):
            log_likelihoods, log_weights = mixture.terms(run, rerun, index)
            if mixture.sticks is not None:
                prior = stick_parameters(run.sites[mixture.sticks]["fn"])
                total += log_marginal(*prior, counts)
                # At the optimal counts these add nothing to the gradient, only to compile time.
                expected = expected_log_weights(*jax.lax.stop_gradient(prior), counts)
                log_weights = expected[:, None]
                sticks.append((*prior, expected))
            # The floor keeps a row that no component supports from hiding all differences.
            logits = jnp.maximum(log_likelihoods + log_weights, FLOOR)
            logits = jnp.where(active[:, None], logits, 2 * FLOOR)
            free, evidence = normalize(jax.lax.stop_gradient(logits))
            shares = jnp.where(is_free, free * active[:, None], shares)
            fit = (shares * logits).sum(axis=0)
            total += fit @ weight
            rows.append((logits, shares, jnp.where(is_free, evidence, fit)))
        return total, (rows, (rest, sticks))


def _widen(array: np.ndarray, width: int) -> np.ndarray:
    wide = np.zeros((*array.shape[:-1], width))
    wide[..., : array.shape[-1]] = array
    return wide
