# SPDX-License-Identifier: Apache-2.0
"""First guesses, from geometry alone, at how rows group. The bound judges every one of them."""

import numpy as np

# In more columns than the first, cuts are sought among the second number of axes.
_MOST_AXES, _MAIN_AXES = 128, 16


def seed_labels(rng: np.random.Generator, x: np.ndarray, usual: int, most: int) -> np.ndarray:
    """
    Label rows by their nearest greedy k-means++ seed.

    There are ``usual`` seeds, or up to ``most`` if the spread about the seeds collapses at some
    larger number. Splits cannot find many evenly spaced clusters, as halving a row of them gains
    nothing, so these must be seeded.

    :param x: rows of shape ``(C, n)``.
    """
    x = x - np.median(x, axis=1, keepdims=True)
    sample = x[:, rng.permutation(x.shape[1])[: max(1000, 5 * most)]]
    # Repeats are left out, or the spread would collapse with one seed on each distinct row.
    sample = sample[:, np.sort(np.unique(rng.random(len(x)) @ sample, return_index=True)[1])]
    most = min(most, max(usual, sample.shape[1] // 5))
    norms = (sample * sample).sum(axis=0)
    lifted = np.vstack([-2 * sample, norms, np.ones_like(norms)])
    points = np.vstack([sample, np.ones_like(norms), norms]).T

    seeds, nearest, spreads = [0], np.maximum(points[0] @ lifted, 0), []
    negligible = 1e-12 * np.median(norms) * len(norms)
    for quantiles in rng.random((most, 4)):
        running = np.cumsum(nearest)
        spreads.append(running[-1])
        if len(seeds) == most or running[-1] <= negligible:
            break
        candidates = np.searchsorted(running, quantiles * running[-1])
        trials = np.minimum(nearest, points[candidates] @ lifted)
        best = trials.sum(axis=1).argmin()
        seeds.append(candidates[best])
        nearest = np.maximum(trials[best], 0)

    # A fifth fewer seeds leave at most 1.6 times the spread of a smooth density.
    sizes = np.arange(1, len(seeds) + 1)
    collapsed = np.array(spreads)[(0.8 * sizes).astype(int) - 1] > 2 * np.array(spreads)
    centres = sample[:, seeds[: max(usual, sizes[collapsed].max(initial=0))]]
    distances = (centres * centres).sum(axis=0)[:, None] - 2 * centres.T @ x
    return np.unique(distances.argmin(axis=0), return_inverse=True)[1]


def bisections(x: np.ndarray, weights: np.ndarray, evidence: np.ndarray) -> list[np.ndarray]:
    """
    Ways to cut one cluster in two, each a boolean per row.

    The cuts cross its longest axis, its most two-humped column, and its flattest-topped direction,
    which finds clusters that lie side by side. The last parts its core from its halo.
    """
    shares = weights / weights.sum()
    x = x - (x @ shares)[:, None]
    main = x if len(x) <= _MOST_AXES else _main_directions(x)
    variances, axes = np.linalg.eigh((main * shares) @ main.T)
    cuts = [evidence < np.quantile(evidence, 0.3)]
    if variances[-1] > 0:
        kept = variances > 1e-10 * variances[-1]
        white = (axes[:, kept] / np.sqrt(variances[kept])).T @ main
        projections = [white[-1]]
        if len(white) > 1:
            fourth_moments = (white * (shares * (white * white).sum(axis=0))) @ white.T
            projections.append(np.linalg.eigh(fourth_moments)[1][:, 0] @ white)
            squares = x * x
            spread = squares @ shares
            # Kurtosis less squared skewness is 1 for two points, however unequal their weights.
            humps = (squares**2 @ shares) * spread - ((squares * x) @ shares) ** 2
            flatness = np.divide(humps, spread**3, out=np.full(len(x), np.inf), where=spread**3 > 0)
            projections.append(x[flatness.argmin()])
        cuts += [_best_cut(projection, shares) for projection in projections]
    return [cut for cut in cuts if 0 < cut.sum() < len(cut)]


def _main_directions(x: np.ndarray) -> np.ndarray:
    """The rows along their few longest axes, which subspace iteration finds."""
    basis = x[:, :_MAIN_AXES]
    for _ in range(4):
        basis = np.linalg.qr(x @ (x.T @ basis))[0]
    return basis.T @ x


def _best_cut(projection: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The threshold on centred values that leaves the most variance between the two sides."""
    order = np.argsort(projection)
    mass = np.cumsum(shares[order])[:-1]
    between = np.cumsum((shares * projection)[order])[:-1] ** 2 / (mass * (1 - mass) + 1e-12)
    return projection > projection[order[between.argmax()]]


def neighbourhoods(x: np.ndarray, seeds: int) -> list[np.ndarray]:
    """
    Nested groups of 1, 2, 4 ... rows around a few seeds that lie apart.

    :param x: rows of shape ``(C, n)``, the most promising seeds first.
    """
    groups, free = [], np.ones(x.shape[1], bool)
    sizes = np.unique(np.ceil(np.geomspace(1, len(free), 2 * len(free).bit_length())).astype(int))
    while seeds and free.any():
        order = np.argsort(((x - x[:, [free.argmax()]]) ** 2).sum(axis=0), kind="stable")
        groups += [order[:size] for size in sizes]
        free[order[: 1 + len(free) // 8]] = False
        seeds -= 1
    return groups
