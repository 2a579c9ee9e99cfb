# SPDX-License-Identifier: Apache-2.0
"""Plots of a mixture."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from numpyro_nonparam.plots.canvas import (
    TEXT,
    axes,
    colours,
    legend,
    matplotlib,
    place_of,
    short,
    some,
    summary_of,
)
from numpyro_nonparam.posterior.summary import INTERVAL, central

_MOST_POINTS, _MOST_BINNED, _MOST_PAIRED, _GRID = 20_000, 200_000, 800, 500
_MOST_INTEGRATED, _DRAWS = 4, 200
_ADVICE = "it is for the clusters of a mixture"


def _table(summary: Any, most: int) -> tuple[np.ndarray, np.ndarray, Any]:
    """Some of the rows, their places, and the columns' names."""
    observed = summary._observed
    if scipy.sparse.issparse(observed.values):
        raise ValueError("Sparse rows have no columns to draw. Use `plots.weights`.")
    rows = some(len(observed.values), most)
    table = np.asarray(observed.values[rows], float).reshape(len(rows), -1)
    names = getattr(summary.family, "columns", None) or getattr(observed.frame, "columns", ())
    return table, rows, list(names) if len(names) == table.shape[1] else None


def density(summary: Any, column: Any = 0, *, prob: float = INTERVAL, ax: Any = None) -> Any:
    """
    The posterior predictive density of one column, with its band, over a histogram.

    :param column: a name or a position.
    :param prob: the band's posterior probability at each point.
    """
    summary = summary_of(summary, "density_band", _ADVICE)
    if summary._observed.covariates is not None:
        raise ValueError(
            "This density depends on covariates. Use `plots.clusters`, or `predictive(x)`."
        )
    table, _, names = _table(summary, _MOST_BINNED)
    place = place_of(column, names, table.shape[1])
    if table.shape[1] > 1 and summary.family is None:
        raise ValueError("Only a family can integrate out the other columns. Use `plots.clusters`.")
    values = table[~np.isnan(table[:, place]), place]
    low, high = values.min(), values.max()
    bins: Any = int(np.clip(max(2 * len(values) ** (1 / 3), 6 * summary.num_clusters), 15, 300))
    if summary._observed.is_real:
        margin = (high - low) / 20 or 1.0
        grid = np.linspace(low - margin, high + margin, _GRID)
    elif np.all(values == values.round()):
        grid = np.unique(np.quantile(np.unique(values), np.linspace(0, 1, _GRID), method="lower"))
        step = np.ceil((high - low + 1) / (2 * bins))
        bins = np.arange(low - 0.5, high + step, step)
    else:
        grid = np.linspace(low, high, _GRID)
    draws, ax = _marginal(summary, names, place, grid), axes(ax)
    ax.hist(values, bins, density=True, color="0.85", histtype="stepfilled", label="data")
    band = central(draws, prob)
    ax.fill_between(grid, *band, color="C0", alpha=0.3, linewidth=0, label=f"{prob:.0%} band")
    ax.plot(grid, draws.mean(axis=0), color="C0", linewidth=1.2, label="posterior mean")
    ax.set_xlabel(short(names[place]) if names else "y", **TEXT)
    ax.set_ylabel("density")
    legend(ax)
    return ax


def _marginal(summary: Any, names: Any, place: int, grid: np.ndarray) -> np.ndarray:
    """One column's density on a grid, under each draw."""
    shape, key = summary._observed.values.shape[1:], names[place] if names else place
    real = _real_part(summary, names)
    if real is None or key not in real.columns or len(real.columns) <= _MOST_INTEGRATED:
        points = np.full((len(grid), math.prod(shape)), np.nan)
        points[:, place] = grid
        return np.exp(summary.predictive().log_density_draws(points.reshape(-1, *shape)))
    from scipy import stats  # slow to import

    # Integrating out many cells is slow, and a cluster's own marginal is known.
    atoms, i = summary._atom_draws(), real.columns.index(key)
    loc, variance = atoms[real.loc][:_DRAWS, :, i], atoms[real.matrix][:_DRAWS, :, i, i]
    weights = np.random.default_rng(0).dirichlet(summary._sizes, len(loc))
    shapes = stats.t(real.tails or np.inf, loc[..., None], variance[..., None] ** 0.5)
    return np.einsum("dk,dkg->dg", weights, shapes.pdf(grid))


def clusters(summary: Any, columns: Any = None, *, prob: float = INTERVAL, ax: Any = None) -> Any:
    """
    Rows coloured by their clusters, with an ellipse for each cluster that has a covariance. Of more
    than 20,000 rows, a sample is drawn.

    :param columns: two names or positions. By default they are the first two; and data of one
        column is drawn against its first covariate, or else against the rows' order.
    :param prob: the share of a normal cluster that its ellipse holds.
    """
    summary = summary_of(summary, "density_band", _ADVICE)
    table, rows, names = _table(summary, _MOST_POINTS)
    observed, real = summary._observed, _real_part(summary, names)
    fitted = real.columns if real else []
    if table.shape[1] == 1 and columns is None:
        x = rows if observed.covariates is None else observed.covariates[rows]
        points, places = np.column_stack([x.reshape(len(rows), -1)[:, 0], table]), []
        titles = ["row" if observed.covariates is None else "x", names[0] if names else "y"]
    else:
        columns = (fitted if len(fitted) > 1 else range(2))[:2] if columns is None else columns
        if isinstance(columns, str) or len(columns) != 2:
            raise ValueError(f"`columns` must be two names or positions; got {columns!r}.")
        places = [place_of(column, names, table.shape[1]) for column in columns]
        points, titles = table[:, places], [names[i] if names else f"column {i}" for i in places]
    labels = summary.labels[rows if observed.groups is None else observed.groups[rows]]
    palette, ax = colours(summary.num_clusters), axes(ax)
    size = float(np.clip(4000 / len(rows), 1.5, 16))
    ax.scatter(*points.T, s=size, c=palette[labels], linewidths=0, alpha=0.8, rasterized=True)
    keys = [names[i] if names else i for i in places]
    if real and keys and all(key in fitted for key in keys):
        atoms = summary.atoms[real.loc], summary.atoms[real.matrix]
        _ellipses(ax, atoms, [fitted.index(key) for key in keys], prob, palette)
    if summary.num_clusters <= 10:
        marks = [
            matplotlib.lines.Line2D([], [], color=c, marker="o", linestyle="") for c in palette
        ]
        legend(ax, marks, ["cluster 0", *map(str, range(1, len(marks)))])
    ax.set_xlabel(short(titles[0]), **TEXT)
    ax.set_ylabel(short(titles[1]), **TEXT)
    return ax


class _RealPart(NamedTuple):
    loc: str
    matrix: str
    """The names of two atoms."""
    columns: list[Any]
    tails: float | None


def _real_part(summary: Any, names: Any) -> _RealPart | None:
    """The columns in which the clusters have centres and matrices, if there are any."""
    atoms, family = summary.atoms, summary.family
    for key in atoms:
        part, slash, name = key.rpartition("/")
        loc = f"{part}{slash}loc"
        if name in ("covariance", "scale_matrix") and loc in atoms and atoms[key].ndim == 3:
            if family and part:
                place = family.labels.index(part)
                family, names = family.parts[place], family.names[place]
            columns = list(names or range(atoms[loc].shape[1]))
            return _RealPart(loc, key, columns, getattr(family, "tails", None))
    return None


def _ellipses(ax: Any, atoms: Any, places: list[int], prob: float, palette: np.ndarray) -> None:
    angles = np.linspace(0, 2 * np.pi, 80)
    circle = np.sqrt(-2 * np.log1p(-prob)) * np.array([np.cos(angles), np.sin(angles)])
    for loc, matrix, colour in zip(*atoms, palette, strict=True):
        (xx, xy), (_, yy) = matrix[np.ix_(places, places)]
        root = np.array([[xx, 0], [xy, np.sqrt(max(xx * yy - xy**2, 0))]]) / np.sqrt(xx)
        ax.plot(*(loc[places, None] + root @ circle), color=0.75 * colour[:3], linewidth=1)


def coclustering(summary: Any, *, ax: Any = None) -> Any:
    """
    The chance that two rows share a cluster, with the rows in the order of their clusters. Of more
    than 800 rows, a sample is drawn.
    """
    summary = summary_of(summary, "density_band", _ADVICE)
    rows = some(len(summary.labels), _MOST_PAIRED)
    rows = rows[np.lexsort([-summary.probs[rows].max(axis=1), summary.labels[rows]])]
    ax = axes(ax)
    image = ax.imshow(summary._shared(rows), cmap="Blues", vmin=0, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="chance of sharing a cluster")
    ax.set(xlabel="rows, by cluster", ylabel="rows, by cluster")
    return ax
