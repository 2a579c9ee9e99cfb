# SPDX-License-Identifier: Apache-2.0
"""Whole fits of the linear feature model: to rows in memory, and to rows read in passes."""

import numpy as np

from numpyro_nonparam.engine.checkpoint import Checkpoint
from numpyro_nonparam.engine.features import proposals
from numpyro_nonparam.engine.features.linear import LinearFeatures, Priors, State
from numpyro_nonparam.engine.features.passes import FeatureRows, Parameters, Swept
from numpyro_nonparam.engine.features.rows import Table
from numpyro_nonparam.engine.features.scales import GRID, Known, Learned
from numpyro_nonparam.engine.features.search import EFFORT, FeatureSearch
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.engine.threads import serial_blas

# Rows on which a large table is searched first, and the factor by which they then grow.
_FIRST_ROWS, _GROWTH = 2000, 8
SAMPLE_ROWS = _FIRST_ROWS * _GROWTH


@serial_blas()
def fit_linear(
    rng: np.random.Generator,
    problem: LinearFeatures,
    stopping: Stopping,
    limit: int,
    checkpoint: Checkpoint | None = None,
) -> tuple[State, FeatureSearch]:
    """Search a sample of the rows, then ever more of them, for features too rare to show before."""
    order, within = rng.permutation(problem.num_rows), (checkpoint or Checkpoint()).within
    rows = problem.num_rows if problem.num_rows < 2 * _FIRST_ROWS else _FIRST_ROWS
    part = problem.take(order[:rows])
    if problem.past is None:
        search, state = _from_scratch(rng, part, stopping, limit, within("first"))
    else:
        search = FeatureSearch(rng, part, stopping, limit, fixed=part.fixed)
        state = search.run(part.carry_on(), place=within("first"))
    while rows < problem.num_rows:
        rows = problem.num_rows if 2 * _GROWTH * rows > problem.num_rows else _GROWTH * rows
        part, size = problem.take(order[:rows]), len(state.probs)
        search = FeatureSearch(rng, part, stopping, limit, fixed=part.fixed)
        state = search.run(part.extend(state), False, within(f"{rows}"))
        if len(state.probs) != size:
            state = search.run(state, True, within(f"{rows} again"))
    state = search.converge(state, within("last"))
    return state._replace(probs=state.probs[:, np.argsort(order)]), search


def _from_scratch(
    rng: np.random.Generator,
    problem: LinearFeatures,
    stopping: Stopping,
    limit: int,
    checkpoint: Checkpoint,
) -> tuple[FeatureSearch, State]:
    """The better of two searches: from the table's two-valued directions, and from nothing."""
    empty = problem.start(np.zeros((0, problem.num_rows)))
    residuals = problem.residuals(empty)
    cuts = proposals.binary_sources(rng, residuals)[:limit]
    cuts = proposals.oriented(cuts, residuals + problem.effects(empty)[0])
    results: list[tuple[FeatureSearch, State]] = []
    for start in [problem.start(cuts), empty] if len(cuts) else [empty]:
        if results and problem.cost(len(results[0][1].probs)) > EFFORT / 30:
            break
        search = FeatureSearch(rng, problem, stopping, limit)
        results.append((search, search.run(start, place=checkpoint.within(f"{len(results)}"))))
    return max(results, key=lambda result: result[1].bound)


def linear_guess(rng: np.random.Generator, table: np.ndarray, limit: int) -> np.ndarray:
    """The features that a linear-Gaussian model finds in a table, to start another model from."""
    centre, spread = table.mean(axis=0), table.std(axis=0)
    spread = np.where(spread > 0, spread, 1.0)
    logs = GRID[:, None] + np.zeros_like(centre)
    vague = Learned(logs, -(logs[:, :1] ** 2) / 50)
    # Standardised columns differ in their noise, and a shared level would cut the excess into
    # features. But a feature can copy a column with many ties, whose own noise would then vanish.
    ties = np.diff(np.sort(table, axis=0), axis=0) == 0
    is_continuous = np.all(ties.sum(axis=0) < 0.05 * len(table))
    noise = Learned(logs, -(logs**2) / 50) if is_continuous else vague
    means = np.stack([-centre / spread, 0 * centre])
    priors = Priors(noise, vague, vague, Known(np.ones(1)), means)
    problem = LinearFeatures(Table((table - centre) / spread, None), priors)
    return fit_linear(rng, problem, Stopping(1e-3, 100), limit)[0].probs


def parameters_of(state: State) -> Parameters:
    return Parameters(state.loadings, state.beliefs[0].mean, state.log_odds)


@serial_blas()
def fit_streamed(
    rng: np.random.Generator,
    rows: FeatureRows,
    sample: LinearFeatures,
    stopping: Stopping,
    limit: int,
    checkpoint: Checkpoint,
) -> tuple[State, FeatureSearch]:
    """
    Search a sample, then make passes over all the rows. When those come to rest, seek features that
    the sample missed among the worst-explained rows. The state's ``probs`` has no rows.
    """
    search = FeatureSearch(rng, sample, stopping, limit)
    progress, fine = search.progress, stopping.tolerance * rows.share.total

    def after_pass(state: State) -> tuple[State, Swept]:
        swept = rows.sweep(parameters_of(state))
        statistics = swept.statistics if sample.past is None else swept.statistics.plus(sample.past)
        statistics = statistics.select(np.flatnonzero(sample.in_use(statistics.counts[1:])))
        return sample.update(statistics, state.beliefs, rounds=2), swept

    def with_births(state: State, before: State, swept: Swept) -> State:
        # All the other rows stay as the last pass left them, and so act as earlier rows do.
        part = LinearFeatures(rows.take(swept.worst), sample.priors)
        probs = parameters_of(before).probs(part.table)
        rest = state.statistics.plus(part.statistics(probs), -1)
        part = LinearFeatures(part.table, sample.priors, rest)
        births = FeatureSearch(rng, part, stopping._replace(report=None), limit, fixed=len(probs))
        return births.run(part.maximize(probs, state.beliefs), changes_of_basis=False)

    if saved := checkpoint.load():
        state, progress.converged = State.restore(saved[0]), saved[1]
        progress.bounds = saved[2].tolist()
    else:
        place = checkpoint.within("sample")
        state = after_pass(fit_linear(rng, sample, stopping, limit, place)[0])[0]
        progress.record(state.bound, len(state.log_odds))
    while True:
        checkpoint.save((state, progress.converged, np.array(progress.bounds)))
        if progress.converged or progress.exhausted:
            return state, search
        trial, swept = after_pass(state)
        if not trial.bound - state.bound > fine and len(trial.log_odds) == len(state.log_odds):
            grown = with_births(trial, state, swept)
            if len(grown.log_odds) > len(trial.log_odds):
                trial = max(trial, after_pass(grown)[0], key=lambda own: own.bound)
        is_same = len(trial.log_odds) == len(state.log_odds) or trial.bound <= state.bound
        progress.converged = bool(is_same and not trial.bound - state.bound > fine)
        if trial.bound > state.bound:
            state = trial
            progress.record(state.bound, len(state.log_odds))
