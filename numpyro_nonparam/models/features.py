# SPDX-License-Identifier: Apache-2.0
"""The ready-made linear-Gaussian feature model."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_nonparam.families.units import Units
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_numbers, column_names, select_columns
from numpyro_nonparam.ops.samples import sampled
from numpyro_nonparam.processes import IBP, remember

_COMPARED_ROWS, _TOTAL_ROWS, _BLOCK = 500, 2000, 512
# Columns are copies if neither has more than this share of its variance to itself.
_UNSHARED = 1e-6


def latent_features(
    y: Any,
    *,
    noise: Literal["columns", "shared"] = "columns",
    intercept: bool = True,
    **options: Any,
) -> Callable[..., Any]:
    r"""
    Each row as a sum of binary features, from an Indian buffet named ``"features"``:

    .. math:: y_{nd} \sim N(b_d + \textstyle\sum_k z_{nk} a_{kd}, \sigma_d^2).

    Its sites are ``z``, ``loadings``, ``intercept``, ``noise``, ``y``, and the learned scales
    ``loading_scale`` and ``intercept_scale``, which are relative to each column's size. The
    intercept's scale can shrink to nothing, so data that need none keep their true origin. A column
    that is rounded to a grid has the variance of that rounding added to its noise.

    The model takes the rows, in which NaN marks a missing cell. Called without them it simulates
    ``num_rows`` rows, by default as many as ``y`` has.

    :param y: the training data: an array, a data frame or ``Batches``. It only scales the priors.
    :param noise: ``"columns"`` gives each column its own noise and its own units. ``"shared"``
        suits columns that measure the same thing, such as pixels.
    :param intercept: whether there is one.
    :param options: passed to :class:`~numpyro_nonparam.IBP`. The concentration is by default
        learned, from a ``Gamma(1, 1)`` prior.
    """
    if noise not in ("columns", "shared"):
        raise ValueError(f'`noise` must be "columns" or "shared"; got {noise!r}.')
    with sampled(y) as (sample,):
        names, table = column_names(sample), _as_table(sample)
    training_rows, columns = np.shape(y)[0], table.shape[1]
    centre, spread, rounding, is_constant = np.array(list(map(_measure, table.T))).T
    own_spread = spread
    if noise == "shared" and not is_constant.all():
        spread, rounding = (np.sqrt(np.mean(a[is_constant == 0] ** 2)) for a in (spread, rounding))
    # A copy or a total repeats other columns' noise, which would pass for features. So it is given
    # noise of its own full spread, and has next to no say.
    is_derived = _is_copy(table)
    is_derived[~is_derived] = _is_total(table[:: -(-len(table) // _TOTAL_ROWS), ~is_derived])
    rounding = np.asarray(np.where(is_derived, own_spread, rounding), float)
    # A constant column is all intercept, and must not keep the others' from shrinking.
    origin, reach = centre * is_constant, np.hypot(spread, centre * (1 - is_constant))
    units = names, origin, reach, spread, rounding
    options = {"concentration": dist.Gamma(1.0, 1.0)} | options

    def model(y: Any = None, *, num_rows: int = training_rows) -> None:
        names, origin, reach, spread, rounding = remember("units", units)
        seen = None
        if isinstance(y, jax.core.Tracer):
            y = y.reshape(len(y), columns)
            num_rows, seen, y = len(y), ~jnp.isnan(y), jnp.nan_to_num(y)
        elif isinstance(y, Batches):
            y = y.map(lambda rows: _as_table(select_columns(rows, names, "y"), columns))
            num_rows = len(y)
        elif y is not None:
            y = _as_table(select_columns(y, names, "y"), columns)
            num_rows = len(y)
            if np.isnan(y).any():
                seen, y = ~np.isnan(y), np.nan_to_num(y)

        ibp = IBP("features", **options)
        scale = numpyro.sample("loading_scale", dist.LogNormal(0.0, 1.0))
        with ibp.plate:
            prior = dist.Normal(np.zeros(columns), scale * spread)
            loadings = numpyro.sample("loadings", prior.to_event(1))
        offset = 0.0
        if intercept:
            scale = numpyro.sample("intercept_scale", dist.LogNormal(-2.0, 3.0))
            offset = numpyro.sample("intercept", dist.Normal(origin, scale * reach).to_event(1))
        sd = numpyro.sample("noise", dist.LogNormal(np.log(spread) - 1, 2.0).to_event())
        with numpyro.plate("rows", num_rows):
            z = numpyro.sample("z", ibp)
            mean = offset + jnp.matmul(z, loadings, precision="highest")
            cells = dist.Normal(mean, jnp.hypot(sd, rounding))
            numpyro.sample("y", (cells if seen is None else cells.mask(seen)).to_event(1), obs=y)

    return model


def _as_table(y: Any, columns: int | None = None) -> np.ndarray:
    table = as_numbers(y, "y")
    found = table.shape[1] if table.ndim == 2 else 1
    if table.ndim not in (1, 2) or columns not in (None, found):
        wanted = f"{columns} columns" if columns else "columns"
        raise ValueError(f"`y` has shape {table.shape}, but must be a table of rows by {wanted}.")
    return table.reshape(len(table), found)


def _is_copy(table: np.ndarray) -> np.ndarray:
    """Which columns repeat an earlier one, in any units, in the rows that hold both."""
    table = table[:: -(-len(table) // _COMPARED_ROWS)]
    seen = 1.0 * ~np.isnan(table)
    x = np.nan_to_num(table - np.nansum(table, axis=0) / seen.sum(axis=0).clip(1))
    x /= np.abs(x).max(axis=0).clip(1e-300)
    copies = []
    for end in range(_BLOCK, table.shape[1] + _BLOCK, _BLOCK):
        a, b, in_a, in_b = (
            x[:, end - _BLOCK : end].T,
            x[:, :end],
            seen[:, end - _BLOCK : end].T,
            seen[:, :end],
        )
        rows, sum_a, sum_b = in_a @ in_b, a @ in_b, in_a @ b
        spreads = (rows * (a**2 @ in_b) - sum_a**2) * (rows * (in_a @ b**2) - sum_b**2)
        is_same = (rows * (a @ b) - sum_a * sum_b) ** 2 > (1 - _UNSHARED) * spreads.clip(1e-6)
        copies.append(np.tril(is_same & (rows >= 20), end - _BLOCK - 1).any(axis=1))
    return np.concatenate(copies)


def _is_total(table: np.ndarray) -> np.ndarray:
    """Which columns are weighted sums of others, in the rows that are complete."""
    is_total = np.zeros(table.shape[1], bool)
    varied = np.flatnonzero(np.fmax.reduce(table) > np.fmin.reduce(table))
    x = table[:, varied][~np.isnan(table[:, varied]).any(axis=1)]
    if len(x) < len(varied) + 20:
        return is_total
    x = x - x.mean(axis=0)
    norms = np.linalg.norm(x, axis=0).clip(1e-300)
    x /= norms
    unshared = np.diagonal(np.linalg.qr(x, mode="r")) ** 2
    is_free = unshared > _UNSHARED
    if 2 * is_free.sum() < len(varied) + 3:  # so many relations mean that there is no noise
        return is_total
    weights = np.linalg.lstsq(x[:, is_free], x[:, ~is_free])[0].T
    weights[np.abs(weights) < 0.01] = 0
    # Under low noise, the features tie each column to all the free ones, by arbitrary weights.
    # A total has few parts or equal weights, unless it is a lone, exact index.
    levels = [
        len(np.unique(np.log(own[own > 0]).round(2))) for own in abs(weights) / norms[is_free]
    ]
    is_arbitrary = np.array(levels) > max(is_free.sum() / 2, 2)
    if is_arbitrary.sum() > 1 or np.any(unshared[~is_free][is_arbitrary] > _UNSHARED**2):
        return is_total
    # A total that comes before its parts makes the last of them the total less the others.
    # But a column that leads several such relations is a baseline for differences.
    last = varied[~is_free]
    totals = last.copy()
    for i, own in enumerate(weights):
        parts = np.flatnonzero(own)
        if len(parts) > 1 and own[parts[0]] > 0 > own[parts[1:]].max():
            totals[i] = varied[is_free][parts[0]]
    is_total[np.where(np.bincount(totals)[totals] > 1, last, totals)] = weights.any(axis=1)
    return is_total


def _measure(column: np.ndarray) -> tuple[float, float, float, bool]:
    """A column's centre, its spread, the spread of its rounding error, and if it is constant."""
    column = column[~np.isnan(column)]
    if not len(column) or np.ptp(column) == 0:
        value = column[0] if len(column) else 0.0
        return value, abs(value) or 1.0, 1e-3 * (abs(value) or 1.0), True
    units, variance = Units.measure(column[:, None], lambda variance: variance)
    return units.centre[0], units.scale[0], units.scale[0] * np.sqrt(variance[0]), False
