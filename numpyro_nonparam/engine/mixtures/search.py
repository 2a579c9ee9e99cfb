# SPDX-License-Identifier: Apache-2.0
"""The search for a conjugate mixture's structure: when to pass, when to move, when to stop."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.allocations.mixture import Sticks
from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.mixtures.ascent import Ascent, State, expectations
from numpyro_nonparam.engine.mixtures.moves import Proposer, apply
from numpyro_nonparam.engine.mixtures.passes import HOST_ROWS, Rows
from numpyro_nonparam.engine.mixtures.rounds import Search
from numpyro_nonparam.engine.mixtures.screening import (
    are_few,
    are_outliers,
    originals,
    without_copies,
)
from numpyro_nonparam.engine.mixtures.steps import is_wide
from numpyro_nonparam.engine.progress import Progress, Stopping
from numpyro_nonparam.engine.seeding import seed_labels
from numpyro_nonparam.engine.threads import serial_blas
from numpyro_nonparam.families.base import Hyper

MOST_COMPONENTS = 2000
"""Where growth stops if nothing else stops it."""

_USUAL_SEEDS, _MOST_SEEDS = 24, 512


class Result(NamedTuple):
    state: State
    progress: Progress
    listed: np.ndarray
    """Which components count as clusters."""
    needed: int
    """More than the truncation if that binds; otherwise the number of clusters."""


class Earlier(NamedTuple):
    """What a fit to earlier rows found."""

    statistics: np.ndarray
    hyper: Hyper
    settled: np.ndarray
    """The statistics of those earlier rows that are not fitted again."""
    reopened: int
    """The number that are. They come before the new rows."""


@serial_blas()
def fit_mixture(
    rng: np.random.Generator,
    rows: Rows,
    sticks: Sticks,
    stopping: Stopping,
    limit: int = MOST_COMPONENTS,
    earlier: Earlier | None = None,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """
    Fit a mixture, from scratch or on top of an earlier fit, whose components then come first.

    :param limit: how far past the truncation to look, to learn whether it binds.
    """
    cap = sticks.truncation or limit
    # The finite Dirichlet is defined by its size, so there is nothing past that to look at.
    open_ended = sticks if sticks.symmetric else replace(sticks, truncation=None)
    checkpoint, past = checkpoint or Checkpoint(), earlier and earlier.settled
    ascent, room = Ascent(rows, open_ended, past), cap if sticks.symmetric else limit
    search = Search(rng, ascent, room, stopping, checkpoint.within("free"))
    state, progress, listed = (
        _screened(search) if rows.on_host and not earlier else _plain(search, earlier)
    )
    needed = int(listed.sum())
    if sticks.symmetric or sticks.truncation is None or state.size < cap:
        return Result(state, progress, listed, needed)

    while state.size > cap:
        merge = max(Proposer(rng, ascent, state).merges(), key=lambda move: move.gain)
        state = ascent.evaluate(apply([merge], state.totals.statistics, ascent.fixed), state.hyper)
    search = Search(rng, Ascent(rows, sticks, past), cap, stopping, checkpoint.within("capped"))
    state = search.run(lambda: search.ascent.evaluate(state.totals.statistics, state.hyper))
    return Result(state, search.progress, search.clusters(state), needed)


def _plain(search: Search, earlier: Earlier | None = None) -> tuple[State, Progress, np.ndarray]:
    state = search.run(lambda: _seed(search, earlier))
    return state, search.progress, search.clusters(state)


def _screened(search: Search) -> tuple[State, Progress, np.ndarray]:
    """
    Copies of rows would split clusters, and gross outliers would fuse them. So the clusters are
    found without either, outliers are added as in an update, and all the rows only refine them.
    """
    ascent, rows, limit = search.ascent, search.ascent.rows, search.limit

    def part(name: str, stopping: Stopping, limit: int, rows: Rows, past: Any = None) -> Search:
        place = search.checkpoint.within(name)
        return Search(search.rng, Ascent(rows, ascent.sticks, past), limit, stopping, place)

    silent = search.stopping._replace(report=None)
    if core := originals(rows):
        found, _, listed = _screened(part("originals", silent, limit, core))
        if listed.sum() == 1 and are_few(len(core), len(rows) / len(core)):
            return _plain(search)  # the repeats are all the structure that there is
        statistics = found.totals.statistics * rows.total_weight / core.total_weight
    elif (far := are_outliers(rows)).any():
        found = _plain(part("bulk", silent, limit, rows.take(np.flatnonzero(~far))))[0]
        bulk, outliers = found.totals.statistics, rows.take(np.flatnonzero(far))
        update = part("outliers", silent, limit, outliers, bulk)
        found, _, listed = _plain(update, Earlier(bulk, found.hyper, bulk, 0))
        statistics = found.totals.statistics
    else:
        return _plain(search)
    # Components that have a past keep their places, and there is no room for others.
    final = part("all", search.stopping, found.size, rows, 0 * statistics)
    state = final.run(lambda: final.ascent.evaluate(statistics, found.hyper))
    listed &= state.counts >= min(0.5, state.counts.max())
    order = ascent.sticks.order(state.statistics[:, 0])
    return ascent.evaluate(state.statistics, state.hyper), final.progress, listed[order]


def _from_geometry(
    rng: np.random.Generator,
    rows: Rows,
    limit: int,
    earlier: Earlier | None,
    usual: int = _USUAL_SEEDS,
) -> tuple[np.ndarray, Hyper]:
    family = rows.family
    points = family.coordinates(rows.x)
    hyper = family.initial_hyper() if earlier is None else earlier.hyper
    natural = family.natural(family.prior(hyper))
    # A full covariance needs more rows to fit it the more columns there are.
    each = np.clip(len(points) // 3, 5, None if is_wide(natural.size, rows.width) else 40)
    most = min(limit, _MOST_SEEDS, 1 + len(rows) // int(each))
    labels = seed_labels(rng, points, min(most, usual), most)
    weights = (labels == np.arange(labels.max() + 1)[:, None]) * rows.weights
    statistics = rows.score(np.tile(natural, (len(weights), 1)))[1](weights)
    evidence = -np.inf
    for step in range(30):
        if not rows.is_linear and step % 2 == 0:
            statistics = rows.score(expectations(family, hyper, statistics)[0])[1](weights)
        hyper = family.tune(hyper, statistics) if earlier is None else hyper
        previous, evidence = evidence, family.log_evidence(hyper, statistics).sum()
        if abs(evidence - previous) < max(0.01 * len(rows), statistics.size / 1000):
            break
    return statistics, hyper


def _seed(search: Search, earlier: Earlier | None) -> State:
    """Too many clusters, since merging is more reliable than splitting; or a sample's fit."""
    ascent, room = search.ascent, search.limit - search.ascent.fixed
    if earlier is not None and room <= 0:
        return ascent.evaluate(earlier.statistics, earlier.hyper)
    if ascent.rows.on_host:
        new = ascent.rows.take(slice(earlier.reopened, None)) if earlier else ascent.rows
        statistics, hyper = _from_geometry(search.rng, new, room, earlier)
    else:
        statistics, hyper = _from_sample(search, room, earlier)
    if earlier is not None:
        statistics, hyper = np.vstack([earlier.statistics, statistics]), earlier.hyper
    elif ascent.rows.on_host and ascent.rows.family.has_dear_gaps(ascent.rows.x):
        statistics, hyper = _on_filled(search, statistics, hyper)
    return ascent.evaluate(statistics, hyper)


def _on_filled(search: Search, statistics: np.ndarray, hyper: Hyper) -> tuple[np.ndarray, Hyper]:
    """Merge seeds where passes are cheap: on rows whose missing cells are drawn from their own."""
    ascent, rows = search.ascent, search.ascent.rows
    labels = rows.labels(expectations(rows.family, hyper, statistics)[0], np.zeros(len(statistics)))
    complete = replace(ascent, rows=rows.filled(statistics, hyper, labels))
    rough, place = Stopping(1e-2, search.stopping.max_steps), search.checkpoint.within("filled")
    inner = Search(search.rng, complete, search.limit, rough, place)
    found = inner.run(lambda: complete.evaluate(statistics, hyper))
    return found.totals.statistics, found.hyper


def _from_sample(search: Search, limit: int, earlier: Earlier | None) -> tuple[np.ndarray, Hyper]:
    rows, sticks, family = search.ascent.rows, search.ascent.sticks, search.ascent.rows.family
    size, length = HOST_ROWS // 2, family.natural(family.prior(family.initial_hyper())).size
    if is_wide(length, rows.width):
        # A sample can support few components of so many parameters, unless it is large too.
        size = max(size, 20 * length)
        if 4 * size > len(rows):
            sample = rows.take(search.rng.choice(len(rows), HOST_ROWS, replace=False))
            usual = int(np.clip(len(rows) // length, _USUAL_SEEDS, 2 * _USUAL_SEEDS))
            return _from_geometry(search.rng, sample, limit, earlier, usual)
    sample = without_copies(rows.take(search.rng.choice(len(rows), size, replace=False)))
    rough, place = Stopping(1e-4, search.stopping.max_steps), search.checkpoint.within("sample")
    state = fit_mixture(search.rng, sample, sticks, rough, limit, checkpoint=place).state
    if search.ascent.can_leap and len(search.ascent.sample) > size:
        larger = Ascent(search.ascent.sample, sticks)
        state = larger.evaluate(state.totals.statistics * len(rows) / len(sample), state.hyper)
        for _ in range(12):
            state = larger.step(state)
        sample = larger.rows
    return state.totals.statistics * rows.total_weight / sample.total_weight, state.hyper
