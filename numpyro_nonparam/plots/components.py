# SPDX-License-Identifier: Apache-2.0
"""Plots that suit every process."""

from typing import Any

import numpy as np

from numpyro_nonparam.plots.canvas import axes, colours, summary_of, whole_ticks
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.posterior.summary import Estimate


def weights(summary: Any, *, ax: Any = None) -> Any:
    """A bar for each component's weight, or each feature's chance, with its interval."""
    summary = summary_of(summary, "table", "")
    table = summary.table()
    name = next((name for name in ("weight", "chance", "share") if name in table), None)
    if name is None:
        raise ValueError(f"These {summary.noun}s have no weights.")
    column, ax = table[name], axes(ax)
    heights = column.mean if isinstance(column, Estimate) else column
    places = np.arange(len(heights))
    ax.bar(places, heights, 0.8 if len(places) < 40 else 1, color=colours(len(places)))
    if isinstance(column, Estimate):
        ax.vlines(
            places, column.low, column.high, color="0.2", linewidth=1 if len(places) < 40 else 0.5
        )
    ax.set(xlabel=summary.noun, ylabel=name)
    whole_ticks(ax.xaxis)
    return ax


def count(summary: Any, *, ax: Any = None) -> Any:
    """The posterior over the number of components."""
    noun = summary_of(summary, "table", "").noun
    advice = "a variational fit has one count, so use CRPGibbs"
    probs = getattr(summary_of(summary, f"num_{noun}s_probs", advice), f"num_{noun}s_probs")
    first, last = np.flatnonzero(probs > 1e-3 * probs.max())[[0, -1]]
    ax = axes(ax)
    ax.bar(np.arange(first, last + 1), probs[first : last + 1], color="C0")
    ax.set(xlabel=f"number of {noun}s", ylabel="posterior chance", xlim=(first - 1.5, last + 1.5))
    whole_ticks(ax.xaxis)
    return ax


def bound(post: Posterior, *, ax: Any = None) -> Any:
    """The variational bound after each pass and each accepted move."""
    if not isinstance(post, Posterior) or post.losses is None:
        raise ValueError("Pass the posterior of a variational fit. No other has a bound.")
    bounds, ax = -post.losses, axes(ax)
    ax.plot(bounds, marker="." if len(bounds) < 100 else None)
    # The first steps can lie so far below the rest that nothing else would show.
    low, high = np.quantile(bounds, 0.1, method="lower"), bounds.max()
    if low < high and bounds.min() < low - 10 * (high - low):
        ax.set_ylim(2 * low - high, high + (high - low) / 10)
    ax.set(xlabel="step", ylabel="bound on the log evidence")
    whole_ticks(ax.xaxis)
    return ax
