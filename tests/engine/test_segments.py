"""The dynamic programme, against enumeration and against itself with nothing pruned."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln

from numpyro_nonparam import families
from numpyro_nonparam.engine.segments import chain
from numpyro_nonparam.engine.segments.design import Design
from numpyro_nonparam.engine.segments.search import resample, solve
from numpyro_nonparam.engine.segments.steps import Steps, Track
from tests.segment_helpers import Enumeration, regression_evidence

Y = np.array([0.1, 0.4, 0.2, 3.1, np.nan, 4.4, 5.2, 0.3, -0.2, 0.9])
X = np.random.default_rng(0).normal(size=10)
COUNTS = np.array([0, 1, 0, 9, 7, np.nan, 12, 3, 2, 4])


def steps_of(family, y, x=None, trend=False, lags=0):
    track = Track(y, x, np.ones(len(y), bool), np.ones(len(y)))
    return Steps.of(family, {}, Design(trend, lags), [track])


def regression(trend, x, lags):
    size = 1 + trend + (x is not None) + lags
    loc, precision = np.linspace(1, 0, size), np.linspace(0.05, 0.5, size)
    earlier = np.r_[np.nan, Y[:-1]]

    def evidence(s, e):
        columns = [np.ones(e - s)] + [np.arange(e - s)] * trend
        columns += [] if x is None else [x[s:e]]
        design = np.stack(columns + [earlier[s:e]] * lags, axis=1)
        y = np.where(np.isnan(design).any(axis=1), np.nan, Y[s:e])
        return regression_evidence(y, design, loc, precision, 3.0, 0.6)

    if size == 1:
        return steps_of(families.Gaussian(loc[0], precision[0], 3.0, 0.6), Y), evidence
    family = families.LinearRegression(loc, precision, 3.0, 0.6)
    return steps_of(family, Y, x, trend, lags), evidence


def counts():
    def evidence(s, e):
        y = COUNTS[s:e][~np.isnan(COUNTS[s:e])]
        total = gammaln(2 + y.sum()) - (2 + y.sum()) * np.log(0.5 + len(y))
        return total + 2 * np.log(0.5) - gammaln(y + 1).sum()

    return steps_of(families.Poisson(2.0, 0.5), COUNTS), evidence


CASES = {
    "level": lambda: regression(False, None, 0),
    "trend": lambda: regression(True, None, 0),
    "covariate": lambda: regression(False, X, 0),
    "everything": lambda: regression(True, X, 1),
    "counts": counts,
}


@pytest.mark.parametrize("block", [3, 32])
@pytest.mark.parametrize("hazard", [None, 0.3])
@pytest.mark.parametrize("case", CASES)
def test_the_programme_matches_enumeration(case, hazard, block, monkeypatch):
    monkeypatch.setattr(chain, "_BLOCK", block)
    steps, evidence = CASES[case]()
    exact, found = Enumeration(10, evidence, hazard), solve(steps, hazard)
    tolerance = 1e-9 if hazard else 1e-5
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=tolerance)
    np.testing.assert_allclose(found.change_probs, exact.change_probs, atol=tolerance)
    probs = found.segmentations.count_probs
    np.testing.assert_allclose(
        np.pad(probs, (0, 11 - len(probs))), exact.count_probs, atol=tolerance
    )
    assert found.segmentations.best.tolist() == exact.best.tolist()


def test_draws_follow_the_posterior(monkeypatch):
    monkeypatch.setattr(chain, "_BLOCK", 4)
    steps, evidence = CASES["trend"]()
    exact, size = Enumeration(10, evidence), 40_000
    draws, starts, _ = solve(steps, None).segmentations.draw(np.random.default_rng(0), size)
    codes = np.bincount(draws, (starts > 0) * 2 ** (9 - starts)).astype(int)
    seen, expected = np.bincount(codes, minlength=512), size * exact.probs
    common = expected > 5
    seen, expected = (np.r_[a[common], a[~common].sum()] for a in (seen, expected))
    assert stats.chisquare(seen, expected).pvalue > 1e-3


def test_the_step_on_a_random_set_of_nodes_keeps_the_posterior():
    steps, evidence = CASES["counts"]()
    exact, rng, size = Enumeration(10, evidence), np.random.default_rng(0), 3000
    offers, totals = np.linspace(0.15, 0.9, 10), np.zeros(10)
    for flags in exact.flags[rng.choice(512, size, p=exact.probs)]:
        totals[resample(rng, steps, None, np.flatnonzero(flags), offers)] += 1
    np.testing.assert_allclose(totals / size, exact.change_probs, atol=4 * 0.5 / size**0.5)


def test_any_segments_statistics():
    steps, _ = CASES["everything"]()
    starts, ends = np.array([3, 0, 3, 9]), np.array([10, 7, 4, 10])
    for statistics, start, end in zip(steps.spans(starts, ends), starts, ends, strict=True):
        bounds = np.unique([0, start, end, 10])
        np.testing.assert_allclose(statistics, steps.cells(bounds)[int(start > 0), 0])


def test_long_series_are_summed_in_pieces(monkeypatch):
    whole, bounds = CASES["everything"]()[0], np.array([0, 2, 3, 9, 10])
    expected = whole.cells(bounds)
    monkeypatch.setattr("numpyro_nonparam.engine.segments.steps._PIECE", 1)
    monkeypatch.setattr("numpyro_nonparam.engine.segments.steps._FEWEST_ROWS", 3)
    pieces = CASES["everything"]()[0]
    np.testing.assert_allclose(pieces.cells(bounds), expected)
    assert pieces.log_base == pytest.approx(whole.log_base)


def levels(length, changes, sizes, seed):
    rng = np.random.default_rng(seed)
    jumps = np.zeros(length)
    jumps[changes] = sizes
    return jumps.cumsum() + rng.normal(size=length)


LONG = {
    "none": lambda: levels(2500, [], [], 0),
    "faint": lambda: levels(2500, [1400], [0.25], 1),
    "burst": lambda: levels(2500, [1203, 1209], [3.5, -3.5], 2),
    "frequent": lambda: levels(2500, np.arange(12, 2500, 12), 2.5 * (-1) ** np.arange(208), 3),
    "mixed": lambda: levels(2500, [300, 330, 900, 2000, 2495], [1, 1.5, -0.4, 30, 3], 4),
}


@pytest.mark.parametrize("case", LONG)
def test_a_long_series_matches_the_unpruned_programme(case, monkeypatch):
    steps = steps_of(families.Gaussian(0.0, 0.02, 4.0, 4.0), LONG[case]())
    found = solve(steps, None)
    monkeypatch.setattr(chain, "_SLACK", np.inf)
    monkeypatch.setattr(chain, "_MOST_STARTS", 10**6)
    exact = solve(steps, None, tolerance=0)
    assert exact.is_complete
    assert found.segmentations.best.tolist() == exact.segmentations.best.tolist()
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=0.02)
    np.testing.assert_allclose(found.change_probs, exact.change_probs, atol=3e-3)


@pytest.mark.parametrize("every", [10**6, 500])
def test_the_segments_scored_grow_no_faster_than_the_length(every):
    def scored(length):
        changes = np.arange(every, length, every)
        y = levels(length, changes, 3.0 * (-1) ** np.arange(len(changes)), 0)
        found = solve(steps_of(families.Gaussian(0.0, 0.02, 4.0, 4.0), y), None).segmentations
        assert len(found.best) == len(changes)
        return sum(block.log_chances.size for block in found.chain.blocks)

    assert scored(200_000) < 12 * scored(20_000)
