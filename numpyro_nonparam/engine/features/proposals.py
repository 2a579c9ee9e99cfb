# SPDX-License-Identifier: Apache-2.0
"""Guesses at new features from a table of numbers, and at better bases for those in hand."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_nonparam.allocations.features import entropy

_MOST_AXES = 128
_TRIES = 20


class Move(NamedTuple):
    probs: np.ndarray
    """The proposed chances, of shape ``(K, rows)``."""
    sources: np.ndarray
    """For each proposed feature, the present one that it comes from, or -1."""


def _principal(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading principal scores, ``(axes, rows)``, and their variances, largest first."""
    centred = table - table.mean(axis=0)
    is_tall = len(table) >= table.shape[1]
    values, vectors = np.linalg.eigh(centred.T @ centred if is_tall else centred @ centred.T)
    kept = np.flatnonzero(values > 1e-12 * values[-1] + 1e-100)[::-1][:_MOST_AXES]
    scores = (centred @ vectors[:, kept] if is_tall else vectors[:, kept] * values[kept] ** 0.5).T
    return scores, values[kept] / len(table)


def _noise_and_rank(variances: np.ndarray, rows: int) -> tuple[float, int]:
    """The variance of an axis of noise, and how many axes lie clear of those."""
    noise = float(np.quantile(variances, 0.4))
    edge = (1 + np.sqrt(len(variances) / rows)) ** 2
    return noise, max(int(np.sum(variances > 1.5 * edge * noise)), 1)


def _unmixing(rng: np.random.Generator, white: np.ndarray) -> np.ndarray:
    """
    The rotation of whitened scores to independent components. It maximises the squares of their
    third and fourth cumulants, which no binary variable has both at zero.
    """
    rows, rotation = white.shape[1], rng.normal(size=(len(white), len(white)))
    for _ in range(40):
        left, _, right = np.linalg.svd(rotation)
        unmixing = left @ right
        sources = unmixing @ white
        squares = sources * sources
        third, fourth = squares @ white.T / rows, squares * sources @ white.T / rows - 3 * unmixing
        pulls = np.stack([third, fourth])
        rotation = ((pulls * unmixing).sum(axis=2, keepdims=True) * pulls).sum(axis=0)
    return unmixing


def _two_means(scores: np.ndarray, metric: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Move each cut to halfway between the means of its two sides, until it rests."""
    rows = scores.shape[1]
    for _ in range(15):
        shares = cuts.mean(axis=1).clip(0.5 / rows, 1 - 0.5 / rows)
        covariances = cuts @ scores.T / rows
        midpoints = covariances**2 @ metric * (1 / shares - 1 / (1 - shares)) / 2
        last, cuts = cuts, (covariances * metric) @ scores > midpoints[:, None]
        if np.mean(last != cuts) < 1e-4:
            break
    return 1.0 * (cuts ^ (cuts.mean(axis=1, keepdims=True) > 0.5))


def _first_cuts(rng: np.random.Generator, scores: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """Cuts towards random rows, and round the furthest rows, where a rare feature shows first."""
    distances = metric @ scores**2
    furthest = np.argsort(-distances)[: _TRIES // 4]
    seeds = np.append(furthest, rng.integers(len(distances), size=_TRIES))
    thresholds = np.append(distances[furthest] / 2, np.zeros(_TRIES))
    return (scores[:, seeds].T * metric) @ scores > thresholds[:, None]


def _ranked_cuts(
    cuts: np.ndarray, explained: np.ndarray, axes: int, overlap: float
) -> tuple[np.ndarray, np.ndarray]:
    """:param explained: the share of each of some variances that each cut explains."""
    shares, rows = cuts.mean(axis=1), cuts.shape[1]
    fits = -np.log1p(-explained.clip(0, 1 - 1e-9)).sum(axis=1) / 2
    # Each cut pays for its entries, and for a loading on every axis.
    price = axes * (1 + np.log1p(rows * shares * (1 - shares))) / 2
    gains = rows * (fits - entropy(shares)) - price
    # A weak feature loses as a hard cut and gains once softened, so losers are ranked by fit alone.
    kept = _distinct(cuts, np.lexsort((-fits, -gains.clip(0))), overlap)
    return cuts[kept], gains[kept]


def _squared_correlations(cuts: np.ndarray, centred: np.ndarray) -> np.ndarray:
    covariances = cuts @ centred / len(centred)
    return covariances**2 / (np.outer(cuts.var(axis=1), centred.var(axis=0)) + 1e-300)


def splits(
    rng: np.random.Generator, table: np.ndarray, is_discrete: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """
    Distinct ways to cut the rows in two that explain the most variance.

    :param is_discrete: whether a column may take so few values that a cut explains it for nothing.
        The column that each cut explains best is then left out of its gain.
    :return: the smaller side of each cut, ``(cuts, rows)``, best first, and a guess at its gain.
    """
    scores, variances = _principal(table)
    metric = np.ones_like(variances)
    cuts = _two_means(scores, metric, _first_cuts(rng, scores, metric))
    explained = _squared_correlations(cuts, table - table.mean(axis=0))
    if is_discrete:
        explained = np.sort(explained, axis=1)[:, :-1]
    return _ranked_cuts(cuts, explained, len(variances), 0.3)


def binary_sources(rng: np.random.Generator, table: np.ndarray) -> np.ndarray:
    """
    Cuts across the directions in which the table takes just two values, best first. Each is a
    single feature, where the cut that explains the most variance is often a blend of several.
    """
    scores, variances = _principal(table)
    if not len(variances):
        return scores
    noise, rank = _noise_and_rank(variances, len(table))
    found = []
    # The rank is a guess. Too high a one fits noise when rows are few, and too low loses features.
    for axes in {rank, min(2 * rank + 2, len(variances), max(rank, len(table) // 10))}:
        white = scores[:axes] / np.sqrt(variances[:axes, None])
        metric = variances[:axes] / (variances[:axes] + noise * (axes > rank) * axes / len(table))
        sources = _unmixing(rng, white) @ white
        middles = (sources**3).mean(axis=1, keepdims=True) / 2
        cuts = np.concatenate([sources > middles, _first_cuts(rng, white, metric)])
        cuts = _two_means(white, metric, cuts)
        found.append((cuts, _squared_correlations(cuts, white.T).sum(axis=1, keepdims=True)))
    cuts, explained = map(np.concatenate, zip(*found, strict=True))
    cuts, gains = _ranked_cuts(cuts, explained, 2 * rank, 0.7)
    return cuts[gains > 0]


def _distinct(cuts: np.ndarray, order: np.ndarray, overlap: float) -> list[int]:
    """Greedily, the cuts of whose variance the earlier ones explain under ``overlap``."""
    covariance = np.atleast_2d(np.cov(cuts, bias=True))
    variances, kept = covariance.diagonal().copy(), []
    for k in order.tolist():
        if covariance[k, k] > (1 - overlap) * variances[k] > 0:
            kept.append(k)
            covariance = covariance - np.outer(covariance[k], covariance[k] / covariance[k, k])
    return kept


def sparse_sources(rng: np.random.Generator, table: np.ndarray) -> np.ndarray:
    """For features with real weights: the rows in which each independent component stands out."""
    scores, variances = _principal(table)
    if not len(variances):
        return scores
    noise, rank = _noise_and_rank(variances, len(table))
    white = scores[:rank] / np.sqrt(variances[:rank, None])
    unmixing = _unmixing(rng, white)
    sources = unmixing @ white
    sources -= np.median(sources, axis=1, keepdims=True)
    # Cumulants are noisy, but the rows without a feature lie in a plane, which fixes it exactly.
    for softness in np.geomspace(0.5, 0.01, 15):
        widths = np.sqrt(unmixing**2 @ (noise / variances[:rank]))[:, None]
        weights = (sources**2 + softness**2 + 4 * widths**2) ** -1.5
        centres = weights @ white.T / weights.sum(axis=1, keepdims=True)
        for k, centred in enumerate(white - centre[:, None] for centre in centres):
            unmixing[k] = np.linalg.eigh((centred * weights[k]) @ centred.T)[1][:, 0]
            sources[k] = unmixing[k] @ centred
    kept = _distinct(sources, np.arange(rank), 0.9)
    return 1.0 * (np.abs(sources) > 2.5 * widths)[kept]


def oriented(cuts: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The cuts, each turned so that a row with no features lies nearest the table's origin."""
    effects = np.linalg.lstsq(np.column_stack([np.ones(len(table)), cuts.T]), table)[0]
    return next((move.probs for move in reoriented(cuts, effects)), cuts)


def added(probs: np.ndarray, cuts: np.ndarray) -> Move:
    sources = np.append(np.arange(len(probs)), np.full(len(cuts), -1))
    return Move(np.concatenate([probs, cuts]), sources)


def removed(probs: np.ndarray, features: int | np.ndarray) -> Move:
    kept = np.delete(np.arange(len(probs)), features)
    return Move(probs[kept], kept)


def replaced(probs: np.ndarray, features: int | np.ndarray, columns: np.ndarray) -> Move:
    probs = probs.copy()
    probs[features] = columns
    return Move(probs, np.arange(len(probs)))


def reoriented(probs: np.ndarray, effects: np.ndarray) -> Iterator[Move]:
    """Complement at once all the features that then leave the least for an intercept to do."""
    # A feature that is always on acts as an intercept.
    always = probs.mean(axis=1) > 0.99
    offset = effects[0] + effects[1:][always].sum(axis=0)
    flips = np.zeros(len(probs), bool)
    flips[~always] = np.linalg.lstsq(effects[1:][~always].T, -offset)[0] > 0.5
    if flips.any():
        yield removed(replaced(probs, flips, 1 - probs[flips]).probs, np.flatnonzero(always))


def merges(probs: np.ndarray, effects: np.ndarray, weighted: bool) -> Iterator[Move]:
    """Join features whose loadings are nearly equal, or nearly opposite, the closest first."""
    directions = effects[1:] / (np.linalg.norm(effects[1:], axis=1, keepdims=True) + 1e-300)
    cosines = np.triu(directions @ directions.T, 1)
    cosines = np.abs(cosines) if weighted else cosines
    for i, j in _ranked(np.abs(cosines), 0.7):
        joined = probs[i] + np.sign(cosines[i, j]) * probs[j]
        # The sum takes three values. Whichever end is rarer is lost.
        joined = joined - (cosines[i, j] > 0) + 1
        low = not weighted and np.sum(joined < 0.5) < np.sum(joined > 1.5)
        yield removed(replaced(probs, i, (joined - low).clip(0, 1)).probs, j)


def reductions(probs: np.ndarray, effects: np.ndarray) -> Iterator[Move]:
    """
    Write three features as two, where the loadings of one are a sum or a difference of the others'.
    A wrong basis for two features needs such a third, for the one pattern that it cannot express.
    """
    size, signed = len(probs), np.concatenate([effects[1:], -effects[1:]])
    gram, features = signed @ signed.T, np.tile(np.arange(size), 2)
    squares, yielded = gram.diagonal() + 1e-300, set()
    for k in np.argsort(probs.sum(axis=1)).tolist():
        own = squares - 2 * gram[k]
        errors = squares[k] + own[:, None] + own + 2 * gram
        is_near = errors < 0.1 * np.minimum.outer(squares, squares).clip(max=squares[k])
        for pair in np.argwhere(is_near & (features[:, None] < features)):
            group = frozenset([k, *features[pair]])
            if len(group) == 3 and group not in yielded:
                yielded.add(group)
                a, b = probs[features[pair]] + np.where(pair < size, 1, -1)[:, None] * probs[k]
                forms = np.array([a, b, a + b, a - b])
                forms *= np.sign(forms.sum(axis=1, keepdims=True))
                binary = np.argsort(np.abs(forms - forms.clip(0, 1)).sum(axis=1))[:2]
                yield removed(replaced(probs, features[pair], forms[binary].clip(0, 1)).probs, k)


def exchanges(probs: np.ndarray) -> Iterator[Move]:
    """
    Replace a feature by its exclusive or with another. If the two never take one of their four
    joint values, this changes the basis and leaves the fit as it was. Such pairs come first.
    """
    sides = np.stack([probs, 1 - probs])
    found = np.einsum("ain,bjn->abij", sides, sides, optimize=True)
    totals = sides.sum(axis=2)
    expected = totals[:, None, :, None] * totals[None, :, None, :] / probs.shape[1]
    shortfall = ((expected - found) / (expected + 2)).max(axis=(0, 1))
    shortfall[:, probs.mean(axis=1) > 0.9] += 0.5
    np.fill_diagonal(shortfall, 0)
    for i, j in _ranked(shortfall, 0.3):
        yield replaced(probs, i, probs[i] + probs[j] - 2 * probs[i] * probs[j])


def regroupings(
    rng: np.random.Generator, probs: np.ndarray, effects: np.ndarray, residuals: np.ndarray
) -> Iterator[Move]:
    """Find afresh the features of a group that occur together, the tightest group first."""
    overlaps = _squared_correlations(probs, (probs - probs.mean(axis=1, keepdims=True)).T)
    linked = overlaps > 0.03 + 6 / probs.shape[1]
    tried: list[set[int]] = []
    for k in np.argsort(-(overlaps * linked).sum(axis=1)):
        group = np.flatnonzero(linked[linked[k]].any(axis=0))
        if len(group) > 1 and set(group) not in tried:
            tried.append(set(group))
            table = residuals + probs[group].T @ effects[1 + group]
            cuts = oriented(binary_sources(rng, table)[: len(group)], table)
            rest = removed(probs, group)
            yield Move(
                np.concatenate([rest.probs, cuts]),
                np.append(rest.sources, [-1] * len(cuts)).astype(int),
            )


def _ranked(scores: np.ndarray, least: float) -> list[list[int]]:
    return np.argwhere(scores > least)[np.argsort(-scores[scores > least], kind="stable")].tolist()
