# SPDX-License-Identifier: Apache-2.0
"""A hidden Markov model as the distribution of some steps."""

import copy
import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution, MaskedDistribution

from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import as_numbers, refuse
from numpyro_nonparam.ops.markov import forward, sample_path
from numpyro_nonparam.ops.sequences import Design, ages_along, positions_in
from numpyro_nonparam.processes.conditional import RowMixture, check_support

Components = Callable[[Array], Distribution]
"""From the covariates of some steps, or ``None``, to their distributions, with the state last."""

# A regime drawn from the prior may be explosive. Its series stops growing here.
_LARGEST = 1e15


class Reading(NamedTuple):
    """Steps in one list, sequence after sequence."""

    table: Array
    """Steps by columns, with NaN in the gaps."""
    values: Array
    """What the components score. A step that is scored stands in for each that is not."""
    covariates: Array
    scored: Array
    """The steps that have a likelihood. All others are gaps."""
    positions: Array


class MarkovMixture(RowMixture):
    """
    A mixture whose labels follow a Markov chain along the last batch dimension, and are summed out.
    ``log_prob`` gives each step's density given the steps before it, so it sums to the joint.
    """

    transitions: Array
    components: Components
    lengths: np.ndarray | None = None
    design: Design | None = None
    """Set if the covariates are more than those that were given."""
    start: Array = 0.0
    ages: Array = None
    """Set if the trend restarts at every visit."""
    first_step: Array = np.zeros(1)
    """What the trend counts at the start of each sequence, or of all."""
    names: tuple[Any, ...] | None = None
    """Those of the covariates that were given."""
    _masks: tuple[Array, ...] = ()

    def _with(self, **attributes: Any) -> Self:
        other = copy.copy(self)
        other.__dict__.update(attributes)
        return other

    def expand(self, batch_shape: Any) -> Self:
        shape = np.broadcast_shapes(tuple(batch_shape), self.batch_shape)
        return self if shape == self.batch_shape else self._with(_batch_shape=shape)

    def sequences(self, lengths: Any) -> Self:
        """
        The distribution of several sequences, end to end. Each starts afresh, and all share the
        regimes and their transitions. Summaries then hold a list, with an entry for each.

        :param lengths: the number of steps in each.
        """
        if isinstance(lengths, jax.core.Tracer):
            raise ValueError("`lengths` fixes shapes, so it cannot be traced. Pass a list.")
        values = as_numbers(lengths, "lengths")
        if values.ndim != 1:
            raise ValueError(f"`lengths` must be a list of numbers; its shape is {values.shape}.")
        refuse(
            ~(values >= 1) | (values % 1 > 0), values, "lengths", "but must be whole and positive"
        )
        total = int(values.sum())
        if self.batch_shape[-1:] not in ((), (total,)):
            raise ValueError(f"`lengths` add up to {total}, for {self.batch_shape[-1]} steps.")
        return self._with(lengths=values.astype(int)).expand((total,))

    def mask(self, mask: Any) -> Any:
        """Masked steps are gaps: the chain moves on through them, and sees nothing."""
        if mask is True or mask is False:
            return super().mask(mask)
        mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
        return _MaskedSteps(self._with(_masks=(*self._masks, mask)), mask)

    def grouped(self, index: Any) -> Any:
        raise ValueError("The steps of a chain have no groups. For several, use `sequences`.")

    def cdf(self, value: Array) -> Array:
        raise NotImplementedError("Steps depend on each other, so censor the components instead.")

    @property
    def mean(self) -> Array:
        raise NotImplementedError

    @property
    def variance(self) -> Array:
        raise NotImplementedError

    def check(self, data: Any, name: str) -> np.ndarray:
        """Observations as an array, in which a step of NaN is a gap."""
        if self.family is not None:
            values: Any = self.family.check(data, name)
            return values.toarray() if scipy.sparse.issparse(values) else values
        values = as_numbers(data, name)
        gaps = np.isnan(values).all(axis=tuple(range(-min(self.event_dim, values.ndim), 0)))
        if not gaps.any():
            return check_support(self.component, values, name)
        if not gaps.all():
            filled = values.copy()
            filled[gaps] = values[~gaps][0]
            check_support(self.component, filled, name)
        return values

    def _positions(self, shape: tuple[int, ...]) -> np.ndarray:
        if not shape:
            raise ValueError("A chain needs its number of steps. Put it in a plate over them.")
        lengths = shape[-1:] if self.lengths is None else self.lengths
        return np.tile(positions_in(lengths), math.prod(shape[:-1]))

    def _given(self, shape: tuple[int, ...], x: Array) -> Array:
        """The covariates that were given, repeated for each sequence in a batch."""
        return x if x is None or len(shape) == 1 else x[np.arange(math.prod(shape)) % len(x)]

    def _counted(self, positions: np.ndarray, ages: Array, first_step: Array) -> Array:
        """What the trend counts at each step. Only a sequence's first visit began before it."""
        ages, sequence = positions if ages is None else ages, np.cumsum(positions == 0) - 1
        count = len(first_step)
        if count not in (1, 1 if self.lengths is None else len(self.lengths), sequence[-1] + 1):
            raise ValueError(f"`first_step` has {count} entries, for {sequence[-1] + 1} sequences.")
        return ages + first_step[sequence % count] * (ages == positions)

    def read(self, value: Any, convert: Callable[[Array], Array] = lambda array: array) -> Reading:
        """:param convert: is applied to every array first."""
        value = convert(
            value if isinstance(value, jax.Array | np.ndarray) else self.check(value, "y")
        )
        shape = value.shape[: max(value.ndim - self.event_dim, 0)]
        expected = self.batch_shape or shape[-1:]
        if (
            value.shape[len(shape) :] != self.event_shape
            or (shape[-len(expected) :] if self.batch_shape else shape) != expected
        ):
            raise ValueError(
                f"The series has shape {value.shape}, but the chain expects "
                f"{self.batch_shape or ('steps',)} and then {self.event_shape}."
            )
        positions, kept = self._positions(shape), [convert(mask) for mask in self._masks]
        xp, table = namespace(value, *kept), value.reshape(len(positions), -1)
        kept = [xp.broadcast_to(mask, shape).ravel() for mask in kept]
        if kept:
            table = xp.where(reduce(xp.logical_and, kept)[:, None], table, np.nan)
        covariates = None if self.covariates is None else convert(self.covariates)
        covariates, cells = self._given(shape, covariates), table
        if self.design is not None:
            start = convert(self.start).reshape(-1)
            ages = None if self.ages is None else self._given(shape, convert(self.ages))
            ages = self._counted(positions, ages, convert(self.first_step))
            covariates = self.design.covariates(table, positions, covariates, start, ages)
            cells = self.design.scored(table, positions)
        scored = ~xp.isnan(cells).all(axis=1)
        stand_in = xp.nan_to_num(xp.asarray(cells)[scored.argmax()])
        values = xp.where(scored[:, None], cells, stand_in).reshape(-1, *self.event_shape)
        if self.family is None and getattr(self.component.support, "is_discrete", False):
            values = values.astype(int)
        return Reading(table, values, covariates, scored, positions)

    def _terms(self, reading: Reading) -> Array:
        rows = RowMixture(
            self.log_weights, self.components(reading.covariates), validate_args=False
        )
        return jnp.where(reading.scored[:, None], rows.component_log_probs(reading.values), 0)

    def component_log_probs(self, value: Any) -> Array:
        """Each step's log-likelihood in each state, or 0 in a gap: ``(steps, K)``."""
        return self._terms(self.read(value))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        reading = self.read(value)
        starts = reading.positions == 0
        terms = forward(self._terms(reading), self.weights, self.transitions, starts)[1]
        shape = np.shape(value)
        return jnp.where(reading.scored, terms, 0).reshape(shape[: len(shape) - self.event_dim])

    def sample_with_intermediates(
        self, key: Array, sample_shape: tuple[int, ...] = ()
    ) -> tuple[Array, list[Array]]:
        """Return the draws, and a list that holds their labels."""
        shape, keys = sample_shape + self.batch_shape, jax.random.split(key)
        positions, x = self._positions(shape), self._given(shape, self.covariates)
        labels = sample_path(keys[0], self.weights, self.transitions, positions == 0)
        lags = 0 if self.design is None else self.design.lags
        if self.design is not None:
            is_new = (positions == 0) | (labels != jnp.roll(labels, 1))
            ages = None if self.ages is None else ages_along(is_new)
            x = self.design.outside(self._counted(positions, ages, self.first_step), x)
        past = jnp.broadcast_to(self.start, (lags, *self.event_shape))
        values = emit(keys[1], self.components, labels, x, past, positions == 0)
        return values.reshape(shape + self.event_shape), [labels.reshape(shape)]


def emit(
    key: Array, components: Components, labels: Array, x: Array, past: Array, starts: Array
) -> Array:
    """
    Draw the steps, given their states.

    :param x: the covariates that do not come from the series, if any.
    :param past: the lags of each sequence's first step, latest first.
    """

    def draw(key: Array, x: Array, labels: Array) -> Array:
        fn = components(x)
        draws = fn.expand((len(labels), fn.batch_shape[-1])).sample(key)
        return draws[np.arange(len(labels)), labels]

    if not len(past):
        return draw(key, x, labels)

    def step(lags: Array, own: Any) -> tuple[Array, Array]:
        key, label, outside, is_start = own
        lags = jnp.where(is_start, past, lags)
        value = draw(key, jnp.append(lags, outside)[None], label[None])
        if value.dtype.kind == "f":
            value = jnp.clip(value, -_LARGEST, _LARGEST)
        return jnp.concatenate([value, lags[:-1]], dtype=lags.dtype), value[0]

    each = jax.random.split(key, len(labels)), labels, x, starts
    return jax.lax.scan(step, jnp.asarray(past, float), each)[1]


class _MaskedSteps(MaskedDistribution):
    """Shows a mask to inference. The chain under it already has the mask, and does the work."""

    def expand(self, batch_shape: Any) -> Any:
        return _MaskedSteps(self.base_dist.expand(batch_shape), self._mask)

    def mask(self, mask: Any) -> Any:
        return _MaskedSteps(self.base_dist.mask(mask), self._mask)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return self.base_dist.log_prob(value)
