# SPDX-License-Identifier: Apache-2.0
"""Binary features: their prior given counts, and each row's choice among them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import betaln, digamma, entr, expit

from numpyro_nonparam.ops.arrays import Array, namespace

# Up to this many features, looking at every pattern costs no more than searching among them.
_ENUMERABLE = 8


def harmonic(num_rows: int) -> float:
    return float(digamma(num_rows + 1) + np.euler_gamma)


def log_pattern_prior(counts: np.ndarray, num_rows: int) -> float:
    r"""
    The part of the Indian buffet's log mass that the concentration does not touch:

    .. math:: \log p(Z) = K \log \alpha - \alpha H_n + \sum_k \log B(m_k, n - m_k + 1).

    With expected counts :math:`m_k` it is the bound at the best beta factors for the chances.
    """
    return float(betaln(counts, num_rows - counts + 1).sum())


def expected_log_odds(counts: np.ndarray, num_rows: int) -> np.ndarray:
    """The mean log odds of each feature under those factors."""
    return digamma(counts) - digamma(num_rows - counts + 1)


def entropy(probs: Array) -> Array:
    """The entropy of each Bernoulli."""
    own = jax.scipy.special.entr if isinstance(probs, jax.Array) else entr
    return own(probs) + own(1 - probs)


class Energy(NamedTuple):
    r"""
    Each row's log joint as a quadratic in its binary vector, :math:`h^\top z - z^\top G z / 2`.
    Rows are on the last axis throughout.

    :param field: :math:`h`, of shape ``(K, rows)``.
    :param gram: :math:`G`, of shape ``(K, K, rows)``, or ``(K, K, 1)`` if all rows share it.
    """

    field: np.ndarray
    gram: np.ndarray

    @property
    def _diagonal(self) -> np.ndarray:
        return self.gram.diagonal().T

    def _pull(self, probs: np.ndarray, features: int | slice = slice(None)) -> np.ndarray:
        if self.gram.shape[2] == 1:
            return self.gram[features, :, 0] @ probs
        return namespace(probs).einsum("...jn,jn->...n", self.gram[features], probs)

    def logits(self, probs: np.ndarray) -> np.ndarray:
        """Each feature's log odds, given the chances of the others."""
        return self.field - self._pull(probs) + self._diagonal * (probs - 0.5)

    def bound(self, probs: np.ndarray) -> np.ndarray:
        """Each row's expected log joint plus its entropy."""
        expected = self.field - (self._pull(probs) + self._diagonal * (1 - probs)) / 2
        return (probs * expected + entropy(probs)).sum(axis=0)

    def sweep(self, probs: np.ndarray, times: int = 2) -> np.ndarray:
        """Update each feature in turn, which never lowers the bound."""
        probs, diagonal = probs.astype(float, order="C"), self._diagonal
        for k in list(range(len(probs))) * times:
            logits = self.field[k] - self._pull(probs, k) + diagonal[k] * (probs[k] - 0.5)
            # Saturating keeps denormal numbers, which are slow, out of later products.
            probs[k] = expit(np.maximum(logits, -40.0))
        return probs

    def search(self, probs: np.ndarray | None = None) -> np.ndarray:
        """
        Look for each row's best mode, by changes that single updates cannot make.

        :param probs: chances to improve on. A row keeps them unless a better mode turns up.
        """
        if len(self.field) <= _ENUMERABLE:
            starts = [self._best_pattern()]
        else:
            nearest = self.sweep(self._least_squares()) if probs is None else probs
            starts = [self._flip_pairs(nearest > 0.5), nearest]
        best = self.sweep(starts[0])
        for other in starts[1:] or ([] if probs is None else [probs]):
            best = self.better(best, self.sweep(other))
        return best

    def better(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For each row, whichever chances have the higher bound."""
        return namespace(first).where(self.bound(first) >= self.bound(second), first, second)

    def _best_pattern(self) -> np.ndarray:
        size = len(self.field)
        patterns = 1.0 * (np.arange(2**size)[:, None] >> np.arange(size) & 1)
        pairs = (patterns[:, :, None] * patterns[:, None]).reshape(2**size, size**2)
        gram = self.gram.reshape(size**2, self.gram.shape[2])
        best = (patterns @ self.field - pairs @ gram / 2).argmax(axis=0)
        return namespace(best).asarray(patterns)[best].T

    def _least_squares(self) -> np.ndarray:
        """The best real vector, with the entropy replaced by its parabola at one half."""
        solve = namespace(self.field).linalg.solve
        matrices = self.gram.T + 4 * np.eye(len(self.field))
        if len(matrices) == 1:
            return solve(matrices[0], self.field + 2).clip(0, 1)
        return solve(matrices, self.field.T[..., None] + 2)[..., 0].T.clip(0, 1)

    def _flip_pairs(self, on: np.ndarray) -> np.ndarray:
        """Flip the best one or two entries of each row until no flip helps."""
        z, rows = 1.0 * on, np.arange(on.shape[1])
        for _ in range(len(z)):
            gram = self.gram if self.gram.shape[2] == 1 else self.gram[..., rows]
            signs = 1 - 2 * z[:, rows]
            single = signs * Energy(self.field[:, rows], gram).logits(z[:, rows])
            # The first of a useful pair is among the flips that cost least alone.
            firsts, index = np.argsort(-single, axis=0)[:_ENUMERABLE], np.arange(len(rows))
            coupling = gram[firsts, :, index % gram.shape[2]]
            gains = single.T - signs[firsts, index][..., None] * signs.T * coupling
            np.put_along_axis(gains, firsts[..., None], 0.0, axis=2)
            totals = gains.max(axis=2) + single[firsts, index]
            index = np.flatnonzero(totals.max(axis=0) > 1e-6)
            if not len(index):
                break
            choice, rows = totals.argmax(axis=0)[index], rows[index]
            first, second = firsts[choice, index], gains[choice, index].argmax(axis=1)
            z[first, rows], z[second, rows] = 1 - z[first, rows], 1 - z[second, rows]
        return z


class TracedEnergy(Energy):
    """The same search under ``jit``, where no array is changed and every loop has a set length."""

    def sweep(self, probs: Array, times: int = 2) -> Array:
        def update(step: Array, probs: Array) -> Array:
            k = step % len(probs)
            logits = self.field[k] - self._pull(probs, k) + self._diagonal[k] * (probs[k] - 0.5)
            return probs.at[k].set(jax.nn.sigmoid(jnp.maximum(logits, -40.0)))

        return lax.fori_loop(0, times * len(probs), update, probs.astype(self.field.dtype))

    def _flip_pairs(self, on: Array) -> Array:
        size, features = len(on), jnp.arange(len(on))[:, None]

        def flip(_: Array, z: Array) -> Array:
            signs = 1 - 2 * z
            single = signs * self.logits(z)
            pairs = single[:, None] + single - signs[:, None] * signs * self.gram
            gains = jnp.where(jnp.eye(size, dtype=bool)[..., None], single, pairs)
            gains = gains.reshape(size**2, -1)
            first, second = jnp.divmod(gains.argmax(axis=0), size)
            chosen = ((features == first) | (features == second)) & (gains.max(axis=0) > 1e-6)
            return jnp.where(chosen, 1 - z, z)

        return lax.fori_loop(0, _ENUMERABLE, flip, on.astype(self.field.dtype))
