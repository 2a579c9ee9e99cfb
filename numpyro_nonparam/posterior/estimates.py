# SPDX-License-Identifier: Apache-2.0
"""Components' parameters as the named columns of a table, with intervals."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from scipy.special import betaincinv

from numpyro_nonparam.families.base import Family, Parameters
from numpyro_nonparam.ops import programs
from numpyro_nonparam.posterior.summary import ENDS, Estimate, Table

_MOST_COLUMNS = 100
# Draws are as many as make this many numbers, within these limits.
_CELLS, _FEWEST, _MOST = 2**22, 64, 1024
_BUCKET = 8
_SCALES = {"covariance": "sd", "scale_matrix": "scale"}


def shares(counts: np.ndarray, total: Any = None) -> Estimate:
    """Each count's share of the total, with its Jeffreys interval."""
    rest = (counts.sum() if total is None else total) - counts
    mean = counts / (counts + rest)
    low, high = (betaincinv(counts + 0.5, rest + 0.5, end) for end in ENDS)
    return Estimate(mean, np.minimum(low, mean), np.maximum(high, mean))


def atom_draws(family: Family, posteriors: Parameters) -> dict[str, np.ndarray]:
    """Draws of a family's named parameters, of shape ``(draws, components, ...)``."""
    leaves = jax.tree.leaves(posteriors)
    size, cells = len(leaves[0]), sum(leaf[0].size for leaf in leaves)
    count = int(np.clip(_CELLS // (cells * _BUCKET * -(-size // _BUCKET)), _FEWEST, _MOST))
    draw, parts = programs.jit(partial(_draw, count=count), calls=size / _BUCKET), []
    # Copies, because JAX remembers an array's conversion even when the float width changes.
    with jax.enable_x64():
        for start in range(0, size, _BUCKET):
            places = np.arange(start, start + _BUCKET) % size
            own = jax.tree.map(lambda leaf, places=places: leaf[places], posteriors)
            parts.append(draw(jax.tree.map(np.array, family), own, start))
    return {name: np.hstack([part[name] for part in parts])[:, :size] for name in parts[0]}


def _draw(family: Family, posteriors: Parameters, seed: int, count: int) -> dict[str, Any]:
    return family.describe(family.atoms(posteriors).sample(jax.random.key(seed), (count,)))


def atom_columns(
    atoms: dict[str, np.ndarray], draws: dict[str, np.ndarray], family: Any = None
) -> Table:
    """
    A column for each of the first 100 numbers that describe a component, named after the user's
    columns. Of a covariance, only the standard deviations are listed, and last.

    :param atoms: the estimates, component first, and ``draws`` the same with a leading axis.
    """

    def columns() -> Iterator[tuple[str, Estimate]]:
        for key in sorted(atoms, key=lambda key: key.rpartition("/")[2] in _SCALES):
            name, axes = _axes(key, family)
            mean, drawn = atoms[key], draws[key]
            if name in _SCALES:
                name = _SCALES[name]
                if mean.ndim == 3:
                    mean, drawn = (a.diagonal(axis1=-2, axis2=-1) for a in (mean, drawn))
                mean, drawn = np.sqrt(mean), np.sqrt(drawn)
            for index in np.ndindex(mean.shape[1:]):
                if (label := _label(name, axes, index)) is not None:
                    estimate = Estimate.from_draws(drawn[:, :, *index])
                    yield label, estimate._replace(mean=mean[:, *index])

    return dict(islice(columns(), _MOST_COLUMNS))


def _axes(key: str, family: Any) -> tuple[str, tuple[Any, Any, Any]]:
    """An atom's own name, and its family's columns, covariates and levels."""
    columns = getattr(family, "columns", None)
    part, _, name = key.rpartition("/")
    if part in getattr(family, "labels", ()):
        place = family.labels.index(part)
        family, columns = family.parts[place], family.names[place]
    elif part:
        name = key
    inputs = getattr(family, "inputs", None) if name == "slope" else None
    covariates = inputs and inputs.shape and (inputs.columns or range(inputs.size))
    return name, (columns, covariates, getattr(family, "levels", None))


def _label(name: str, axes: tuple[Any, Any, Any], index: tuple[int, ...]) -> str | None:
    """``None`` for a cell that only pads a column with fewer levels than another."""
    (columns, covariates, levels), rest, words = axes, list(index), []
    if covariates:
        words.append(str(covariates[rest.pop(0)]))
    level = rest.pop() if levels else None
    if columns:
        words.append(str(columns[rest[0] if rest else 0]))
    else:
        words += map(str, rest)
    if level is not None:
        own = levels[rest[0] if rest else 0]
        if level >= len(own):
            return None
        words = [*words[:-1], "=".join([*words[-1:], str(own[level])])]
    return f"{name}[{', '.join(words)}]" if words else name
