# SPDX-License-Identifier: Apache-2.0
"""Cutting sequences into visits to lines that restart, and that may recur."""

from dataclasses import replace

import numpy as np

from numpyro_nonparam.engine.segments.search import ROUGH, solve
from numpyro_nonparam.engine.segments.steps import Steps, older

# A cut moves this far at most in a sweep. Its segment may join the best few of the largest groups.
_REACH, _SWEEPS = 24, 3
_LARGEST, _BEST = 32, 3


def visit_edges(steps: Steps, lengths: list[int]) -> np.ndarray:
    """
    Where each visit starts, and last the number of steps.

    Where two lines nearly meet, their own steps hardly place the cut, and a cut that is a few steps
    out makes a recurring line look new. So the best segmentation is refined: each segment in turn
    takes the start, and the group of like segments, that together have the most evidence.
    """
    ends = np.cumsum(lengths)
    firsts = ends - lengths
    cuts = [
        first + solve(_part(steps, first, end), None, ROUGH).segmentations.best
        for first, end in zip(firsts, ends, strict=True)
    ]
    edges = np.union1d(np.concatenate(cuts), np.r_[0, ends]).astype(int)
    own, is_free = steps.cells(edges)[:, 0], ~np.isin(edges, firsts)
    groups, totals = np.arange(len(own)), own.copy()
    for _ in range(_SWEEPS if is_free[:-1].any() else 0):
        before = edges.copy()
        for i in range(len(own)):
            totals[groups[i]] -= own[i]
            groups[i] = -1
            sizes = np.bincount(groups + 1, minlength=len(own) + 1)[1:]
            totals[sizes == 0] = 0
            places, heads, tails, gains = edges[[i]], None, own[[i]], np.zeros(1)
            if is_free[i]:
                places, heads, tails = _cuts(steps, *edges[i - 1 : i + 2])
                heads -= own[i - 1]
                gains = steps.score(totals[groups[i - 1]] + heads)
            others = np.argsort(-sizes, kind="stable")[:_LARGEST]
            others = others[(sizes[others] > 0) & ~(is_free[i] & (others == groups[i - 1]))]
            others = np.r_[others, sizes.argmin()]
            alone = steps.score(totals[others])
            rank = np.argsort(alone - steps.score(totals[others] + own[i]))
            best = np.union1d(rank[:_BEST], len(others) - 1)
            joined = totals[others[best], None] + tails
            scores = steps.score(joined.reshape(-1, own.shape[1])).reshape(len(best), -1)
            k, j = divmod(int((scores - alone[best, None] + gains).argmax()), len(places))
            groups[i], edges[i], own[i] = others[best[k]], places[j], tails[j]
            totals[groups[i]] += own[i]
            if heads is not None:
                totals[groups[i - 1]] += heads[j]
                own[i - 1] += heads[j]
        if np.array_equal(before, edges):
            break
    return edges


def _part(steps: Steps, first: int, end: int) -> Steps:
    return replace(steps, terms=steps.terms[first:end])


def _cuts(steps: Steps, first: int, cut: int, end: int) -> tuple[np.ndarray, ...]:
    """The places near a cut, and for each the statistics of the segments before and after it."""
    ages = np.arange(max(first + 1, cut - _REACH), min(end, cut + _REACH + 1)) - first
    cells = _part(steps, first, end).cells(np.r_[0, ages, end - first])
    cells = older(cells, np.r_[0, ages])
    tails = older(cells[:0:-1].cumsum(axis=0)[::-1], -ages)
    return first + ages, cells[:-1, 0].cumsum(axis=0), tails[:, 0]
