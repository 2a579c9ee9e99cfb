# SPDX-License-Identifier: Apache-2.0
"""Plots of latent features."""

from typing import Any

import numpy as np

from numpyro_nonparam.plots.canvas import axes, name_ticks, some, summary_of, whole_ticks

_MOST_ROWS = 500
_ADVICE = "it is for the features of an IBP"


def _image(ax: Any, values: np.ndarray, label: str, **style: Any) -> None:
    if values.size:
        image = ax.imshow(values, aspect="auto", interpolation="nearest", **style)
        ax.figure.colorbar(image, ax=ax, label=label)
    else:
        ax.text(0.5, 0.5, "no features", ha="center", transform=ax.transAxes)


def features(summary: Any, *, ax: Any = None) -> Any:
    """
    Each row's chance of each feature, with rows that have the same features together. Of more than
    500 rows, a sample is drawn.
    """
    probs = summary_of(summary, "loadings", _ADVICE).probs
    probs, ax = probs[some(len(probs), _MOST_ROWS)], axes(ax)
    order = np.lexsort([np.zeros(len(probs)), *(probs.T[::-1] < 0.5)])
    _image(ax, probs[order], "chance", cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="feature", ylabel="rows, by their features")
    whole_ticks(ax.xaxis, ax.yaxis)
    return ax


def loadings(summary: Any, *, standardize: bool = False, ax: Any = None) -> Any:
    """
    Each feature's effect on each column.

    :param standardize: whether to divide each column by its largest loading, for columns in
        different units.
    """
    summary, ax = summary_of(summary, "loadings", _ADVICE), axes(ax)
    values, names = summary.loadings, summary.columns
    if standardize:
        values = values / np.abs(values).max(axis=0, initial=1e-300)
    reach, label = np.abs(values).max(initial=0), "relative loading" if standardize else "loading"
    _image(ax, values, label, cmap="RdBu_r", vmin=-reach, vmax=reach)
    ax.set(xlabel="column", ylabel="feature")
    name_ticks(ax.xaxis, names if len(names or ()) == values.shape[1] else None, rotation=90)
    whole_ticks(ax.yaxis)
    return ax
