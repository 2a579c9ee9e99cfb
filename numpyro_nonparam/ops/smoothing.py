# SPDX-License-Identifier: Apache-2.0
"""
Forward-backward in NumPy and float64, exactly, with no loop over all the steps.

The steps are cut into chunks, which advance side by side. Each chunk is first reduced to a matrix
from the state before it to its last state. A tree of products of those gives the messages at every
chunk's two ends, and the usual recursions then run within all the chunks at once.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.ops.markov import LEAST_CHANCE

# A step shrinks a message by at most LEAST_CHANCE, so this many stay far from underflow.
_RESCALE_EVERY = 8
_LEAST_LOG_LIKELIHOOD = -120.0
# A group of chunks is what one core works on. Wide ones leave Python's lock free for longer, and
# these limits on their matrices and their steps keep them in the cache.
_LONGEST_CHUNK, _GROUP_CELLS, _GROUP_STEPS = 128, 2**17, 2**16
_FORGOTTEN = 1e-13

Each = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Smoothed(NamedTuple):
    probs: np.ndarray
    """Each step's chance of each state, given all the steps: ``(K, T)``."""
    moves: np.ndarray
    """The expected number of transitions from each state to each: ``(K, K)``."""
    log_evidence: np.ndarray
    """Each step's log density given those before it: ``(T,)``."""
    changes: np.ndarray | None
    """Each step's chance of a change from the step before, if asked for."""


def smooth(
    log_likelihoods: np.ndarray,
    initial: np.ndarray,
    transitions: np.ndarray,
    starts: np.ndarray,
    *,
    differ: np.ndarray | None = None,
    each: Each = map,
) -> Smoothed:
    """
    :param log_likelihoods: of each step under each state, ``(K, T)``. A gap is a column of zeros.
    :param initial: the weight of each first state, and ``transitions`` of each move from a row's
        state to a column's. They need not sum to 1. None counts as under ``LEAST_CHANCE``.
    :param starts: flags the first step of each sequence.
    :param differ: flags the moves that ``changes`` counts, ``(K, K)``.
    :param each: maps a function over groups of chunks, as a pool of threads may.

    >>> likelihoods, starts = np.array([[0.2, 0.5], [0.6, 0.1]]), np.array([True, False])
    >>> smooth(np.log(likelihoods), np.full(2, 0.5), np.eye(2), starts).probs.round(3)
    array([[0.625, 0.625],
           [0.375, 0.375]])
    """
    size, steps = log_likelihoods.shape
    initial, transitions = (np.maximum(a, LEAST_CHANCE) for a in (initial, transitions))
    # A chunk's first steps, and its part of the tree, cost the cube of the number of states.
    rounds = max(min(math.sqrt(steps) / 32, 5), math.sqrt(steps * size**3) / 2000)
    length = min(_LONGEST_CHUNK, _RESCALE_EVERY * math.ceil(rounds))
    count = math.ceil(steps / min(length * max(_GROUP_CELLS // size**2, 128), _GROUP_STEPS))
    span = length * math.ceil(steps / count / length)
    groups = [_Group(slice(first, first + span), length) for first in range(0, steps, span)]
    each = each if len(groups) > 1 else map
    result = Smoothed(
        np.empty((size, steps)),
        np.zeros((size, size)),
        np.empty(steps),
        None if differ is None else np.empty(steps),
    )

    def reduce(group: _Group) -> np.ndarray:
        group.load(log_likelihoods, starts, initial, transitions)
        return group.transfers()

    entering, leaving = _ends(np.concatenate(list(each(reduce, groups))))

    def finish(group: _Group) -> np.ndarray:
        own = slice(group.steps.start // length, group.steps.stop // length)
        return group.finish(entering[own].T, leaving[own].T, differ, result)

    return result._replace(moves=np.sum(list(each(finish, groups)), axis=0))


class _Group:
    """Consecutive chunks. Arrays are laid out as step within the chunk, state, chunk."""

    def __init__(self, steps: slice, length: int) -> None:
        self.steps, self.length = steps, length

    def load(
        self, log_likelihoods: np.ndarray, starts: np.ndarray, initial: Any, transitions: Any
    ) -> None:
        own, self.initial, self.transitions = log_likelihoods[:, self.steps], initial, transitions
        self.count = own.shape[1]
        (whole, rest), size = divmod(self.count, self.length), len(own)
        self.likelihoods = np.empty((self.length, size, whole + (rest > 0)))
        self.likelihoods[..., -1] = 0
        for flat, laid_out in self._pairs(own, self.likelihoods):
            laid_out[...] = flat
        self.peaks = self.likelihoods.max(axis=1)
        self.likelihoods -= self.peaks[:, None]
        np.maximum(self.likelihoods, _LEAST_LOG_LIKELIHOOD, out=self.likelihoods)
        np.exp(self.likelihoods, out=self.likelihoods)
        # The padding is a sequence of its own, and so tells the real steps nothing.
        flags = np.zeros(self.peaks.size, bool)
        flags[: self.count], flags[self.count : self.count + 1] = starts[self.steps], True
        flags = flags.reshape(-1, self.length).T
        self.restarts = {t: np.flatnonzero(flags[t]) for t in np.flatnonzero(flags.any(1)).tolist()}

    def _pairs(self, flat: np.ndarray, laid_out: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Matching views of ``(..., steps)`` and of this layout: whole chunks, then the last."""
        whole, rest = divmod(self.count, self.length)
        laid_out, end = np.moveaxis(laid_out, 0, -1), whole * self.length
        chunks = flat[..., :end].reshape(*flat.shape[:-1], whole, self.length)
        return [(chunks, laid_out[..., :whole, :]), (flat[..., end:], laid_out[..., -1, :rest])]

    def _write(self, flat: np.ndarray, laid_out: np.ndarray) -> None:
        for own, part in self._pairs(flat[..., self.steps], laid_out):
            own[...] = part

    def transfers(self) -> np.ndarray:
        """For each chunk, the weight of each last state after each state before it."""
        _, size, chunks = self.likelihoods.shape
        matrices, before = np.broadcast_to(np.eye(size)[..., None], (size, size, chunks)), 1.0
        for t, likelihoods in enumerate(self.likelihoods):
            last = matrices
            matrices = (self.transitions.T @ last.reshape(size, -1)).reshape(last.shape)
            if (fresh := self.restarts.get(t)) is not None:
                matrices[..., fresh] = self.initial[:, None, None] * last[..., fresh].sum(axis=0)
            matrices *= likelihoods[:, None]
            if (t + 1) % _RESCALE_EVERY == 0:
                totals = matrices.sum(axis=0)
                matrices *= 1 / totals
                before = before * totals
                before /= before.max(axis=0)
                # Once the last state has forgotten the first, one column stands for them all.
                if matrices.shape[1] > 1 and t + 1 < self.length and _are_alike(matrices):
                    matrices = matrices[:, :1]
        return np.ascontiguousarray((matrices * before).T)

    def finish(
        self, entering: np.ndarray, leaving: np.ndarray, differ: Any, result: Smoothed
    ) -> np.ndarray:
        """Write these steps' results, and return their moves."""
        (length, size, chunks), transitions = self.likelihoods.shape, self.transitions
        filtered, ratios = np.empty((length + 1, size, chunks)), np.empty_like(self.likelihoods)
        filtered[0], scales = entering, np.ones((length, chunks))
        for t in range(length):
            ahead = np.matmul(transitions.T, filtered[t], out=ratios[t])
            if (fresh := self.restarts.get(t)) is not None:
                ahead[:, fresh] = self.initial[:, None] * filtered[t][:, fresh].sum(axis=0)
            joint = np.multiply(ahead, self.likelihoods[t], out=filtered[t + 1])
            if (t + 1) % _RESCALE_EVERY == 0:
                joint *= 1 / np.add.reduce(joint, axis=0, out=scales[t])
        totals = np.ones(size) @ filtered
        scales *= totals[1:]
        scales /= totals[:-1]
        self.peaks += np.log(scales, out=scales)

        probs, current = self.likelihoods, filtered[-1] * leaving
        probs[-1] = current / current.sum(axis=0)
        for t in range(length - 1, -1, -1):
            behind = transitions @ np.divide(probs[t], ratios[t], out=ratios[t])
            if (fresh := self.restarts.get(t)) is not None:
                behind[:, fresh], ratios[t][:, fresh] = 1 / totals[t, fresh], 0
            if t:
                np.multiply(filtered[t], behind, out=probs[t - 1])
        ratios[self.count - (chunks - 1) * length :, :, -1] = 0

        self._write(result.probs, probs)
        self._write(result.log_evidence, self.peaks)
        if result.changes is not None:
            self._write(result.changes, ((transitions * differ).T @ filtered[:-1] * ratios).sum(1))
        del self.likelihoods
        return transitions * (filtered[:-1] @ ratios.mT).sum(axis=0)


def _are_alike(matrices: np.ndarray) -> bool:
    first = matrices[:, :1]
    return all(
        np.all(np.abs(part - first) <= _FORGOTTEN * first) for part in (matrices[:, -1:], matrices)
    )


def _ends(transfers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The forward message into each chunk and the backward one out of it, each ``(chunks, K)``."""
    count, size, _ = transfers.shape
    entering, leaving = np.full((2, count, size), 1 / size)
    if count == 1:
        return entering, leaving
    half, first, second = count // 2, transfers[:-1:2], transfers[1::2]
    pairs = first @ second
    pairs /= pairs.sum(axis=(1, 2), keepdims=True)
    before, after = _ends(np.concatenate([pairs, transfers[2 * half :]]))
    entering[::2], entering[1::2] = before, (before[:half, None] @ first)[:, 0]
    leaving[1::2], leaving[: 2 * half : 2] = after[:half], (second @ after[:half, :, None])[..., 0]
    leaving[-1] = after[-1]
    return entering / entering.sum(1, keepdims=True), leaving / leaving.sum(1, keepdims=True)
