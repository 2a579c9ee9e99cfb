# SPDX-License-Identifier: Apache-2.0
"""What all the plots share: their axes, their colours, and labels that stay text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numpyro_nonparam.ops.extras import require
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.posterior.summary import Summary

matplotlib = require("matplotlib", "plots")

TEXT = {"parse_math": False, "usetex": False}
"""For users' words, in which a dollar sign is just that."""
_MOST_NAMES, _LONGEST_NAME = 40, 24


def axes(ax: Any) -> Any:
    if ax is None:
        ax = require("matplotlib.pyplot", "plots").subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def summary_of(fit: Any, needs: str, advice: str) -> Any:
    """
    :param fit: a summary, or a posterior with one process.
    :param needs: an attribute that the summary must have, and ``advice`` what to say if not.
    """
    if isinstance(fit, Posterior):
        if len(fit) != 1:
            raise ValueError(f"The posterior has the processes {list(fit)}. Pass `post[name]`.")
        (fit,) = fit.values()
    if not isinstance(fit, Summary):
        raise TypeError(f"Pass a summary, such as `post['mix']`; got {type(fit).__name__}.")
    if not (hasattr(type(fit), needs) or needs in vars(fit)):
        raise ValueError(f"These {fit.noun}s cannot be drawn this way: {advice}.")
    return fit


def colours(count: int) -> np.ndarray:
    """A colour for each component. Neighbours in the order differ even when there are many."""
    if count <= 10:
        return matplotlib.colormaps["tab10"](np.arange(count))
    steps = np.arange(count)
    shades = 0.55 + 0.2 * (steps % 3)
    hsv = np.column_stack([steps * 0.381966 % 1, np.full(count, 0.7), shades])
    return matplotlib.colors.to_rgba_array(matplotlib.colors.hsv_to_rgb(hsv))


def legend(ax: Any, *entries: Any, **style: Any) -> None:
    """In a strip of its own along the top, where it hides nothing."""
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + 0.1 * (high - low))
    place = {"loc": "upper left", "borderaxespad": 0, "ncols": 10}
    spacing = {"columnspacing": 0.8, "handletextpad": 0.3, "handlelength": 1, "fontsize": "small"}
    ax.legend(*entries, frameon=False, **place, **spacing, **style)


def whole_ticks(*each: Any) -> None:
    for axis in each:
        axis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True, min_n_ticks=1))


def name_ticks(axis: Any, names: Sequence[Any] | None, **style: Any) -> None:
    """Label the positions 0, 1 ... with names, if there are few enough to read."""
    if names is None or len(names) > _MOST_NAMES:
        whole_ticks(axis)
    else:
        axis.set_ticks(range(len(names)), list(map(short, names)), **TEXT, **style)


def short(name: Any) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "..."


def some(count: int, most: int) -> np.ndarray:
    """All of ``count`` places, or a fixed sample of ``most``, in order."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def place_of(column: Any, names: Sequence[Any] | None, count: int) -> int:
    """The position of a column that is given by its name or by its position."""
    if names and column in names:
        return list(names).index(column)
    if isinstance(column, int | np.integer) and 0 <= column < count:
        return int(column)
    raise ValueError(f"There is no column {column!r}; there are {list(names or range(count))}.")
