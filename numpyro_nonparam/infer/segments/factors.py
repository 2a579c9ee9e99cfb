# SPDX-License-Identifier: Apache-2.0
"""
The guide's distributions of a process's changes, and of its atoms given them.

Both read a table of the segments that occur in many exact draws. It is a backward Markov chain, as
the posterior is, but small enough to be a ``param`` site, and it needs no data and no float64.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.engine.segments.design import parts_of
from numpyro_nonparam.engine.segments.search import Solution
from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.families.base import Parameters
from numpyro_nonparam.infer.factors import Fitted, pack, posteriors
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.processes.segment_sites import Changes, Held, segment_starts

# The draws are as many as make this many segments, within these limits.
_SEGMENTS, _FEWEST, _MOST = 8000, 64, 2000


def tables(rng: np.random.Generator, solution: Solution, units_move: bool) -> tuple[Array, Array]:
    """
    The starts of the two factors. Each row begins with a segment's start and end. The first table
    then has its slice of the unit interval, among those with its end. The second has its posterior.

    :param units_move: whether the family's working units depend on latent sites.
    """
    steps, size = solution.steps, len(solution.steps) + 1
    count = int(np.clip(_SEGMENTS / (1 + solution.change_probs.sum()), _FEWEST, _MOST))
    _, starts, ends = solution.segmentations.draw(rng, count)
    codes, counts = np.unique(ends * size + starts, return_counts=True)
    ends, starts = np.divmod(codes, size)
    totals = np.bincount(ends, counts)
    upper = counts.cumsum() - (totals.cumsum() - totals)[ends]
    changes = np.stack([starts, ends, (upper - counts) / totals[ends], upper / totals[ends]], 1)
    fitted = steps.posteriors(steps.spans(starts, ends))
    fitted = _convert(steps.family, fitted, to_working=False) if units_move else fitted
    return changes, np.hstack([changes[:, :2], pack(fitted)])


def _convert(family: Family, parameters: Parameters, to_working: bool) -> Parameters:
    """Posteriors from working units to the user's, or back."""

    def convert(part: Any, own: Any) -> Any:
        if not part.is_real:
            return own
        move = part.units.standardize if to_working else part.units.restore
        loc = move(own.loc)
        if part.takes_covariates:  # slopes are stretched, and not moved
            loc = loc - move(np.zeros(part.size)) * (np.arange(loc.shape[-2]) > 0)[:, None]
        log_scales = part.units.log_scales()[: own.root.shape[1]] * (-1 if to_working else 1)
        stretch = namespace(log_scales).exp(log_scales).reshape(-1, *(1,) * (own.root.ndim - 2))
        return own._replace(loc=loc, root=own.root * stretch)

    if not isinstance(family, Product):
        return convert(family, parameters)
    return [convert(part, own) for (part, _), own in zip(parts_of(family), parameters, strict=True)]


def _ends(table: Array) -> tuple[Array, Array]:
    return tuple(jnp.round(table[:, :2]).astype(int).T)  # type: ignore[return-value]


def _in_use(table: Array, changes: Array) -> Array:
    """Which of a table's segments a segmentation has."""
    starts, ends = _ends(table)
    is_end = jnp.append(changes > 0, True)
    return is_end[ends] & (segment_starts(changes)[ends - 1] == starts)


class _Tabled(Distribution):
    support = Changes.support
    pytree_data_fields = ("table",)

    def __init__(self, table: Array, steps: int) -> None:
        self.table = table
        super().__init__((), (steps,), validate_args=False)

    @jax.jit(static_argnames="sample_shape")
    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        (steps,), (starts, ends), (lower, upper) = (
            self.event_shape,
            _ends(self.table),
            self.table.T[2:],
        )

        def follow(uniforms: Array) -> Array:
            own = uniforms[ends - 1]
            sources = (
                jnp.zeros(steps + 1, int).at[ends].max(starts * (lower <= own) * (own < upper))
            )
            return jax.lax.while_loop(
                lambda state: state[0] > 0,
                lambda state: (sources[state[0]], state[1].at[state[0]].set(1)),
                (sources[-1], jnp.zeros(steps)),
            )[1]

        uniforms = jax.random.uniform(key, self.shape(sample_shape))
        return jnp.vectorize(follow, signature="(n)->(n)")(uniforms)

    @jax.jit
    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        def score(changes: Array) -> Array:
            used, (lower, upper) = _in_use(self.table, changes), self.table.T[2:]
            is_listed = used.sum() == 1 + (changes[1:] > 0).sum()
            return jnp.where(is_listed, used @ jnp.log(upper - lower), -jnp.inf)

        return jnp.vectorize(score, signature="(n)->()")(value)


def changes_factor(length: int, fitted: Fitted, prior: Distribution, process: Any) -> Distribution:
    """:param length: that of the series that the guide's plan was made for."""
    table = fitted.start
    if not isinstance(table, jax.core.Tracer):
        length = round(float(np.asarray(table)[-1, 1]))
    return _Tabled(table, length)


def atoms_factor(units_move: bool, fitted: Fitted, prior: Any, process: Any) -> Distribution:
    own = _by_step(units_move, fitted.start, prior.changes, process.family, process.base_measure)
    return Held(process.family.atoms(own), prior.changes)


@jax.jit(static_argnums=0)
def _by_step(units_move: bool, table: Array, changes: Array, family: Family, like: Any) -> Any:
    """The posterior of the segment that starts at each step, wherever one does."""
    used = _in_use(table, changes) * jnp.arange(len(table))
    rows = jnp.zeros(len(changes), int).at[_ends(table)[0]].max(used)[segment_starts(changes)]
    own = posteriors(Fitted(table[:, 2:], 0 * table[:, 2:]), family, like)
    own = _convert(family, own, to_working=True) if units_move else own
    return jax.tree.map(lambda leaf: leaf[rows], own)
