# SPDX-License-Identifier: Apache-2.0
"""The plot of a series that is divided into segments or regimes."""

from typing import Any

import numpy as np

from numpyro_nonparam.plots.canvas import TEXT, axes, colours, place_of, short, summary_of

# The share of the height that the chances take.
_STRIP = 0.18


def segments(summary: Any, column: Any = 0, *, ax: Any = None) -> Any:
    """
    A series with its fitted line, coloured by segment or regime, over the chance of a change at
    each step.

    :param column: a name or a position.
    """
    advice = "it is for change points and regimes. Of several series, pass `post[name].each[i]`"
    summary = summary_of(summary, "values", advice)
    values, given = summary.values, list(summary.series.columns or [summary.series.name])
    names = None if given == [None] else given
    place, times, ax = place_of(column, names, values.shape[1]), _times(summary.index), axes(ax)
    ax.plot(times, values[:, place], color="0.65", linewidth=0.7)
    palette, starts = colours(summary.labels.max() + 1), [0, *summary.change_steps]
    for start, end in zip(starts, [*starts[1:], len(times)], strict=True):
        colour = palette[summary.labels[start]]
        ax.plot(times[start:end], summary.fitted[start:end, place], color=colour, linewidth=1.3)
    low, high = ax.get_ylim()
    ax.set_ylim(low - (high - low) * 1.2 * _STRIP / (1 - 1.2 * _STRIP), high)
    ax.set_ylabel(short(names[place]) if names and names[place] is not None else "y", **TEXT)

    below, likely = ax.twinx(), summary.change_probs > 0.005
    below.vlines(times[likely], 0, summary.change_probs[likely], color="0.15", linewidth=1.2)
    below.set(ylim=(0, 1 / _STRIP), yticks=[0, 1])
    below.set_ylabel("chance of a change", loc="bottom", fontsize="small")
    below.spines["right"].set_bounds(0, 1)
    below.spines[["top", "left"]].set_visible(False)
    return ax


def _times(index: Any) -> Any:
    """Dates or numbers that matplotlib can place. Any other index becomes its positions."""
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return index if index.dtype.kind in "iufM" else np.arange(len(index))
