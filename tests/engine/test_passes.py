"""Every kind of pass against the dense formula in float64."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from benchmarks import feature_problems, problems
from numpyro_nonparam import Batches, families
from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.features.passes import FeatureRows, Parameters
from numpyro_nonparam.engine.features.rows import Loadings
from numpyro_nonparam.engine.mixtures import compiled
from numpyro_nonparam.engine.mixtures.ascent import expectations
from numpyro_nonparam.engine.mixtures.passes import Rows
from numpyro_nonparam.engine.mixtures.sources import StreamedRows
from numpyro_nonparam.families import moments


class Accelerator(Devices):
    """The CPU, taking the path of a GPU."""

    is_cpu = False
    room = True

    def can_hold(self, size):
        return self.room


class FullAccelerator(Accelerator):
    room = False


def problem(family, columns, rows=11_000):
    y, labels = problems.large_mixture(0, rows, columns, 3)
    y = np.round(y / 3 + np.random.default_rng(0).normal(0, columns**0.5 / 3, y.shape), 1)
    family = family.from_data(y)
    x, weights = family.encode(y), np.random.default_rng(1).uniform(0.5, 2, rows)
    statistics = (labels == np.arange(3)[:, None]) @ family.features(x).T
    natural = expectations(family, family.initial_hyper(), statistics)[0]
    state = SimpleNamespace(natural=natural, log_weights=np.log([0.5, 0.3, 0.2]))
    state.statistics = statistics
    return family, y, weights, state


def sweep(rows, state):
    return rows.sweep(state.natural, state.log_weights, state.statistics)


@pytest.mark.parametrize("kind", [Devices, Accelerator, FullAccelerator])
@pytest.mark.parametrize(
    ("family", "columns"),
    [(families.Gaussian, 3), (families.Gaussian, 24), (families.StudentT, 24)],
)
def test_a_pass_matches_the_dense_formula(kind, family, columns, monkeypatch):
    if kind is not Devices:  # several blocks, the last of them ragged
        monkeypatch.setattr(compiled.Layout, "choose", lambda *_: compiled.Layout(256, 4, 4, 3))
    family, y, weights, state = problem(family, columns)
    x = family.encode(y)
    with monkeypatch.context() as patch:
        patch.setattr(moments, "_WIDE", 1000)
        log_likelihoods, summarize = family.scorer(x)(state.natural)
    logits = log_likelihoods + state.log_weights[:, None]
    expected = summarize(softmax(logits, axis=0) * weights)
    surveys = []
    for rows in Rows(family, x, weights), StreamedRows(family, [Batches([y[:7], y[7:]])], weights):
        rows.devices = kind(tuple(jax.local_devices()))
        totals = sweep(rows, state)
        np.testing.assert_allclose(totals.statistics, expected, rtol=1e-3, atol=0.05)
        assert totals.evidence == pytest.approx(logsumexp(logits, axis=0) @ weights, rel=1e-5)
        surveys.append(survey := rows.survey(state, np.array([1, 0.5, 0.1]), 5, seed=0))
        chances = softmax(logits, axis=0).sum(axis=1) * [1, 0.5, 0.1]
        assert np.all(np.abs(np.bincount(survey.labels) - chances) < 5 + 4 * chances**0.5)
        assert set(np.argsort(logsumexp(logits, axis=0))[:4]) <= set(survey.positions)
    np.testing.assert_array_equal(surveys[0].positions, surveys[1].positions)


def test_the_widest_rows_take_a_product_for_each_component(monkeypatch):
    family, y, weights, state = problem(families.Gaussian, 20, 300)
    x, shares = family.encode(y), np.stack([weights, weights**2, 0 * weights])
    monkeypatch.setattr(moments, "_WIDE_IN_JAX", 16)

    def step(x, natural, shares):
        log_likelihoods, summarize = family.scorer(x)(natural)
        return log_likelihoods, summarize(shares)

    expected = state.natural @ family.features(x), shares @ family.features(x).T
    for run, tolerance in (step, 1e-9), (jax.jit(step), 1e-2):
        for found, own in zip(run(x, state.natural, shares), expected, strict=True):
            np.testing.assert_allclose(found, own, atol=tolerance)


def test_rows_stay_on_an_accelerator_and_the_host_fetches_once(monkeypatch):
    family, y, weights, state = problem(families.Gaussian, 3)
    y, weights, calls = np.tile(y, (100, 1)), np.tile(weights, 100), []
    rows = StreamedRows(family, [Batches(lambda: calls.append("read") or [y])], weights)
    rows.devices = Accelerator(tuple(jax.local_devices()))
    first = sweep(rows, state)
    assert len(rows._compiled._kept[np.float32]) == 2
    calls.clear()
    for name in "device_put", "device_get", "block_until_ready":
        own = getattr(jax, name)
        monkeypatch.setattr(jax, name, lambda *a, n=name, f=own: calls.append(n) or f(*a))
    np.testing.assert_array_equal(sweep(rows, state).statistics, first.statistics)
    assert calls == ["device_put", "device_get"]
    assert first.statistics[:, 0].sum() == pytest.approx(weights.sum(), rel=1e-6)


@pytest.mark.parametrize(("features", "gaps"), [(3, 0.1), (10, 0.0)])
def test_a_feature_pass_on_devices_matches_the_planted_features(features, gaps):
    y, z, loadings = feature_problems.planted(0, 3000, 30, features, 0.1)
    y, design = problems.with_gaps(y, gaps), np.column_stack([np.ones(len(y)), z])
    y[77] += np.random.default_rng(0).normal(0, 0.2, 30)
    mean = np.column_stack([np.zeros(30), loadings.T])
    parameters = Parameters(
        Loadings.independent(mean, 0 * mean), np.full(30, 100.0), 0 * mean[0, 1:]
    )
    for kind in Devices, Accelerator:
        swept = FeatureRows(Batches(y), 0.0, kind(tuple(jax.local_devices()))).sweep(parameters)
        gram = np.einsum("nd,ni,nj->dij", 1.0 * ~np.isnan(y), design, design)
        np.testing.assert_allclose(swept.statistics.gram + 0 * gram, gram, atol=1e-6)
        np.testing.assert_allclose(swept.statistics.cross, np.nan_to_num(y).T @ design, atol=1e-6)
        assert 77 in swept.worst
