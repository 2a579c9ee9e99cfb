# SPDX-License-Identifier: Apache-2.0
"""Finding likely changes cheaply, so that no short segment hides between the first nodes."""

import numpy as np

from numpyro_nonparam.engine.segments.steps import Steps, older

_NARROWEST, _WIDEST_SEARCHED = 4, 32


def screen(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """
    Find where neighbouring windows differ, at every scale.

    :return: the bounds of each such pair of windows, and the log of the chance that they hold a
        change, in a series that expects one, over the chance that earns a node.
    """
    bounds = np.r_[np.arange(0, len(steps), _NARROWEST), len(steps)]
    cells = steps.cells(bounds)
    alone, suspects, scores = steps.score(cells[:, 0]), [], []
    while len(cells) > 1:
        pairs = cells[:-1] + older(cells[1:], bounds[1])
        together = steps.score(pairs[:, 0])
        log_factors = alone[:-1] + alone[1:] - together
        own = np.flatnonzero(log_factors > 2)
        suspects.append(bounds[own + np.arange(3)[:, None]])
        scores.append(log_factors[own] + np.log(bounds[1] / len(steps) / 0.03))
        rest = slice(len(cells) // 2 * 2, None)
        cells, alone = np.r_[pairs[::2], cells[rest]], np.r_[together[::2], alone[rest]]
        bounds = np.r_[bounds[:-1:2], bounds[-1]]
    return np.hstack(suspects), np.hstack(scores)


def sharpest(steps: Steps, suspects: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """
    The best place for one change in each narrow pair of windows that :func:`screen` found, and the
    steps beside it. That saves a round of the programme, and the nodes that would close in on it.
    """
    found, width, terms = [np.zeros(0, int)], 2 * _NARROWEST, steps.terms.shape[1:]
    while (width := 2 * width) <= 2 * _WIDEST_SEARCHED:
        own = suspects[2] - suspects[0] == width
        firsts, heights = suspects[0, own], scores[own]
        # Of two pairs that share a window, the likelier is searched.
        is_near, rises = np.diff(firsts) < width, np.diff(heights) > 0
        firsts = np.delete(firsts, np.flatnonzero(is_near) + ~rises[is_near])
        if not len(firsts):
            continue
        ages = np.arange(width).repeat(len(firsts))
        each = older(steps.terms[ages + np.tile(firsts, width)], ages).reshape(width, -1, *terms)
        heads = each[:-1, :, 0].cumsum(axis=0).reshape(-1, terms[1])
        tails = each[:0:-1].cumsum(axis=0)[::-1].reshape(-1, *terms)
        fits = steps.score(heads) + steps.score(older(tails, -ages[len(firsts) :])[:, 0])
        best = firsts + 1 + fits.reshape(width - 1, -1).argmax(axis=0)
        found += [best - 1, best, best + 1]
    return np.concatenate(found)
