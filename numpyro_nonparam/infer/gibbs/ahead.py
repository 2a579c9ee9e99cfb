# SPDX-License-Identifier: Apache-2.0
"""
Sweeps that run outside NumPyro's loop, a block at a time.

NumPyro compiles its loop afresh for every run, at shapes that cannot change. So the loop only reads
states from a buffer, and a callback refills that. The sweeps are then a program of their own, which
later runs share, and which can give way to one with more slots. The chain is the one that single
steps would give.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from numpyro_nonparam.infer.gibbs.sampler import Sampler
from numpyro_nonparam.infer.gibbs.state import CRPState
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array, take
from numpyro_nonparam.ops.triangles import may_wait

# A callback costs as much as a few small sweeps. The buffer holds at most this many states, and
# more than one only within these bytes.
_STATES, _BYTES = 128, 2**19


def can_call_back() -> bool:
    """
    Whether a callback may run a JAX program. It holds one of the CPU's threads while it waits for
    the others, so there must be another, which no second callback can take.
    """
    is_main = threading.current_thread() is threading.main_thread()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return is_main and (cores or 1) > 1 and jax.default_backend() == "cpu"


class Ahead:
    """
    :ivar sampler: the present one. A block that fills its slots is redone by one with twice as
        many. That can happen only a few times, so it does not change what the chain converges to.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.dtypes = sampler, None

    @cached_property
    def sweeps(self) -> Any:
        with jax.core.eval_context():
            return self._program(self.sampler, self.first)

    def _program(self, sampler: Sampler, state: CRPState) -> Any:
        """From a state to the next few, all in words; or nothing, if that could wait for ever."""

        def sweeps(state: CRPState, count: Array, num_warmup: Array) -> CRPState:
            def sweep(state: CRPState, is_wanted: Array) -> Any:
                step = partial(sampler.step, num_warmup=num_warmup, given={})
                state = lax.cond(is_wanted, step, lambda same: same, state)
                return state, _words(state)

            return lax.scan(sweep, _typed(state, self.dtypes), np.arange(self.length) < count)[1]

        arguments, layout = (state, np.int32(0), np.int32(0)), jax.tree.structure(state)
        with self._settings():
            traced = jax.make_jaxpr(sweeps)(*arguments)
            if may_wait(traced.jaxpr):
                return None
        program = programs.jit(jaxpr_as_fun(traced))

        def run(*arguments: Any) -> CRPState:
            with self._settings():
                results = jax.device_get(program(*jax.tree.leaves(arguments)))
            return jax.tree.unflatten(layout, results)

        return run

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """The same on every thread, since a program is compiled anew under others."""
        with jax.enable_x64(self.is_x64), jax.default_device(jax.local_devices()[0]):
            yield

    def init(self, state: CRPState) -> CRPState:
        """From the sampler's first state, one with room to grow and an empty buffer."""
        dtypes, self.first = jax.tree.map(lambda a: a.dtype, state), jax.device_get(_words(state))
        if dtypes != self.dtypes:
            vars(self).pop("sweeps", None)
        self.dtypes, self.is_x64 = dtypes, jax.config.jax_enable_x64  # type: ignore[attr-defined]
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(self.first))
        self.length = int(np.clip(2 ** (_BYTES // size).bit_length() // 2, 1, _STATES))
        state = self.sampler.outward(state, is_roomy=True)
        words = jax.device_get(_words(state))
        empty = jax.tree.map(lambda a: np.zeros((self.length, *a.shape), a.dtype), words)
        return state._replace(ahead=(empty.rng_key, empty))

    def step(self, state: CRPState, num_warmup: int) -> CRPState:
        """The buffer holds each state at its index's remainder, and the key that leads to it."""
        ahead, state = state.ahead, state._replace(ahead=None)
        place, words = lax.rem(state.i, np.int32(len(ahead[0]))), _words(state)

        def lacks(ahead: Any) -> Array:
            key, index = take((ahead[0], ahead[1].i), place)
            return (key != words.rng_key).any() | (index != state.i + 1)

        def refill(ahead: Any) -> Any:
            # It is given the old keys, or XLA would move it out of the loop, to run at every step.
            arguments = words, np.int32(num_warmup), ahead[0]
            return jax.pure_callback(self._fill, ahead, *arguments, vmap_method="sequential")

        # Unlike a branch, a loop copies nothing when it is skipped, and is skipped under `vmap`.
        ahead = lax.while_loop(lacks, refill, ahead)
        return _typed(take(ahead[1], place), self.dtypes)._replace(ahead=ahead)

    def _grow(self, state: CRPState) -> bool:
        """Double the slots. Returns whether it could."""
        with self._settings():
            sampler = self.sampler.grown()
        if sweeps := sampler and self._program(sampler, sampler.inward(state)):
            self.sampler, self.sweeps = sampler, sweeps
        return sweeps is not None

    def _fill(self, state: CRPState, num_warmup: Array, _: Array) -> tuple[Array, CRPState]:
        state, num_warmup = jax.tree.map(np.asarray, (state, num_warmup))
        # A run may end at any step, so blocks lengthen slowly, to waste little.
        count = np.clip(state.i // 8, 1, self.length).astype(np.int32)
        while not self.sampler.holds(state) and self._grow(state):
            pass
        while True:
            states = self.sweeps(self.sampler.inward(state), count, num_warmup)
            if state.overflowed or not (states.overflowed[count - 1] and self._grow(state)):
                break
        keys = np.vstack([state.rng_key, states.rng_key[:-1]])

        def placed(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
            buffer = np.zeros((self.length, *like.shape), like.dtype)
            shared = tuple(map(slice, map(min, rows.shape[1:], like.shape)))
            buffer[(state.i + np.arange(count)) % self.length, *shared] = rows[:count, *shared]
            return buffer

        return placed(keys, state.rng_key), jax.tree.map(placed, states, state)


def _words(tree: Any) -> Any:
    """Callbacks take no keys, and their threads cannot see a scoped ``enable_x64``."""

    def convert(leaf: Array) -> Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        return lax.bitcast_convert_type(leaf, np.uint32) if leaf.dtype.itemsize == 8 else leaf

    return jax.tree.map(convert, tree)


def _typed(tree: Any, dtypes: Any) -> Any:
    """The inverse of :func:`_words`."""

    def convert(leaf: Array, dtype: Any) -> Array:
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(leaf, dtype=dtype)
        return leaf if leaf.dtype == dtype else lax.bitcast_convert_type(leaf, dtype)

    return jax.tree.map(convert, tree, dtypes)
