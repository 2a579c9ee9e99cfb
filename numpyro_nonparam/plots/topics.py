# SPDX-License-Identifier: Apache-2.0
"""The plot of a topic model."""

from typing import Any

import numpy as np

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.plots.canvas import TEXT, axes, colours, short, summary_of


def top_words(
    summary: Any, vocabulary: Any = None, n: int = 6, *, topics: Any = 20, ax: Any = None
) -> Any:
    """
    A bar for each topic's weight, beside its ``n`` likeliest words.

    :param vocabulary: the word in each column, if the model was not given them.
    :param topics: how many of the largest topics to draw, or a list of their numbers.
    """
    summary = summary_of(summary, "top_words", "it is for the topics of an HDP")
    every = np.arange(summary.num_topics)
    chosen = every[topics] if np.ndim(topics) else every[: check_size("topics", topics)]
    words, places, ax = summary.top_words(vocabulary, n), np.arange(len(chosen)), axes(ax)
    ax.barh(places, summary.weights[chosen], color=colours(len(every))[chosen], alpha=0.4)
    for place, topic in enumerate(chosen):
        text = " " + ", ".join(map(short, words[topic]))
        ax.text(0, place, text, va="center", fontsize="small", clip_on=True, **TEXT)
    ax.set_yticks(places, chosen)
    ax.set(xlabel="weight", ylabel="topic", ylim=(len(chosen) - 0.5, -0.5))
    if len(chosen) < len(every):
        ax.set_ylabel(f"topic ({len(chosen)} of {len(every)})")
    return ax
