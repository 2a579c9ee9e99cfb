"""Kinds of data that break mixture packages, under default settings."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer import MCMC
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

from benchmarks.problems import BLOB_CENTRES, four_blobs, large_mixture
from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, StickVI, families, models
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import cluster, fit, fit_svi, observing
from tests.scaling_helpers import interrupt

BLOBS, LABELS = four_blobs()


def assert_finds(summary, labels, at_least=0.99):
    assert summary.num_clusters == len(np.unique(labels))
    assert adjusted_rand_score(labels, summary.labels) > at_least


def groups(centres, rows, sd=1.0, seed=0):
    labels = np.repeat(np.arange(len(centres)), rows)
    return np.random.default_rng(seed).normal(np.asarray(centres)[labels], sd), labels


@pytest.mark.parametrize("seed", range(10))
def test_four_blobs(seed):
    y, labels = four_blobs(seed)
    assert_finds(cluster(y, seed), labels)
    known = families.Gaussian(np.zeros(2), 0.2, covariance=1.0)
    assert_finds(cluster(y, seed, family=known, concentration=0.1, truncation=10), labels)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1000, 50_000), (0.001, 0), (1, [1.7e9, 0]), ([1e-8, 1e8], 0)]
)
def test_units_do_not_matter(scale, shift):
    y, _ = groups(BLOB_CENTRES, [100, 200, 300, 150])
    plain, moved = cluster(y), cluster(y * scale + shift)
    assert_array_equal(moved.labels, plain.labels)
    assert_allclose((moved.atoms["loc"] - shift) / scale, plain.atoms["loc"], atol=1e-3)
    log_jacobian = np.log(np.ones(2) * scale).sum()
    assert_allclose(moved.log_density, plain.log_density - log_jacobian, atol=0.01)


@pytest.mark.parametrize("truncation", [4, 10, 20, 40, None])
@pytest.mark.parametrize("concentration", [0.01, 0.1, 1.0, 10.0])
def test_neither_cap_nor_concentration_matters(truncation, concentration):
    assert_finds(cluster(BLOBS, truncation=truncation, concentration=concentration), LABELS)


@pytest.mark.parametrize(
    "options", [{"discount": 0.5}, {"prior": "dirichlet", "truncation": 30}], ids=str
)
def test_other_weight_priors(options):
    post = fit(models.mixture(BLOBS, **options), BLOBS)
    assert_finds(post["mix"], LABELS)
    assert "gradient" not in post.guide.explain()


def test_a_cap_warns_only_if_it_binds():
    with pytest.warns(TruncationWarning, match="cap of 3 .* binds"):
        assert cluster(BLOBS, truncation=3).num_clusters == 3
    y = np.random.default_rng(0).normal(5, 2, 500)
    single = cluster(y, truncation=1)
    assert_allclose(
        [single.atoms["loc"], single.atoms["covariance"]], [[y.mean()], [y.var()]], 0.02
    )


@pytest.mark.parametrize(
    "centres",
    [
        20.0 * np.indices((10, 10)).reshape(2, -1).T,
        10.0 * np.arange(100),
        np.random.default_rng(0).normal(0, 20, (100, 5)),
    ],
    ids=["grid", "line", "scattered"],
)
def test_a_hundred_clusters(centres):
    y, labels = groups(centres, 30)
    post = fit(models.mixture(y), y)
    assert_finds(post["mix"], labels)
    trace = numpyro.handlers.trace(numpyro.handlers.seed(post.model, 0)).get_trace(y)
    assert len(trace["mix/weights"]["value"]) > 100


@pytest.mark.parametrize("columns", [1, 2, 8])
@pytest.mark.parametrize("rows", [50, 300, 3000, 100_000])
def test_one_gaussian(rows, columns):
    assert cluster(np.random.default_rng(rows).normal(size=(rows, columns))).num_clusters == 1


@pytest.mark.parametrize("rows", [200, 5000])
def test_tight_clusters_in_float32(rows):
    y, labels = groups([[0, 0], [1000, 0], [2000, 1000]], rows, sd=0.01)
    summary = cluster(y.astype(np.float32))
    assert_finds(summary, labels)
    assert_allclose(np.diagonal(summary.atoms["covariance"], 0, 1, 2) ** 0.5, 0.01, rtol=0.1)


@pytest.mark.parametrize("rows", [5000, 10_000, 200_000])
def test_a_small_far_cluster(rows):
    y, labels = groups([[0, 0], [15, 15]], [rows, 10])
    assert_finds(cluster(y), labels)


@pytest.mark.parametrize(
    "y",
    [
        np.column_stack([BLOBS, np.full(800, 7.0)]),
        np.column_stack([BLOBS, BLOBS[:, 0]]),
        BLOBS.round(),
    ],
    ids=["constant column", "identical columns", "rounded"],
)
def test_degenerate_columns(y):
    summary = cluster(y)
    assert_finds(summary, LABELS)
    assert np.isfinite(summary.log_density).all()


@pytest.mark.parametrize(("rows", "copies"), [(800, 2), (800, 3), (200, 4), (60, 8), (40, 100)])
def test_duplicated_rows(rows, copies):
    index = np.repeat(np.arange(rows), copies)
    post = fit(models.mixture(BLOBS[index]), BLOBS[index])
    assert_finds(post["mix"], LABELS[index])
    assert np.diff(post.losses).max(initial=0) < 1e-8


@pytest.mark.parametrize("is_even", [True, False])
def test_a_few_dozen_rows_repeated_often_are_clusters(is_even):
    rng = np.random.default_rng(0)
    labels = np.arange(600) % 25 if is_even else rng.integers(25, size=600)
    assert_finds(cluster(rng.normal(size=(25, 4))[labels]), labels)
    y = (rng.random((25, 30)) < 0.5)[labels]
    assert_finds(cluster(y, family=families.Bernoulli), labels)


def test_rows_drawn_with_replacement():
    index = np.random.default_rng(0).integers(200, size=1000)
    assert_finds(cluster(BLOBS[index]), LABELS[index])


def test_one_row_repeated_often_is_a_cluster():
    y = np.vstack([np.tile(BLOBS[:200], (3, 1)), np.zeros((100, 2))])
    assert_finds(cluster(y), np.append(np.tile(LABELS[:200], 3), np.full(100, 4)))


def test_ties_of_one_measurement_in_two_units_are_not_copies():
    y, labels = groups([0.0, 5.0], 500)
    assert_finds(cluster(y.round(1)[:, None] * [1, 1.8] + [0, 32]), labels, 0.95)


@pytest.mark.parametrize(
    "y",
    [BLOBS[:1], BLOBS[:2], [3.0], np.ones((50, 2)), np.random.default_rng(0).normal(size=(10, 40))],
    ids=["one row", "two rows", "one number", "all equal", "wide"],
)
def test_hardly_any_data(y):
    summary = cluster(y)
    assert summary.num_clusters == 1 and np.isfinite(summary.log_density).all()
    assert_allclose(summary.atoms["loc"][0], np.mean(y, axis=0), atol=0.1)


def test_a_gross_outlier_leaves_the_rest_alone():
    assert_finds(cluster(np.vstack([BLOBS, [1e9, 0]])), np.append(LABELS, 4))


@pytest.mark.parametrize("value", [1e2, 1e7, 1e9])
def test_a_gross_outlier_does_not_fuse_near_clusters(value):
    y = load_iris().data
    labels = np.append(cluster(y).labels, 3)
    assert_finds(cluster(np.vstack([y, [value, 0, 0, 0]])), labels, 0.9)


def test_a_small_far_cluster_keeps_its_width():
    y, labels = groups([[0, 0], [1e5, 1e5], [1e5, 1e5 + 20]], [2000, 60, 60])
    assert_finds(summary := cluster(y), labels)
    assert_allclose(np.diagonal(summary.atoms["covariance"], 0, 1, 2) ** 0.5, 1, rtol=0.15)


@pytest.mark.parametrize(("clusters", "rows", "columns"), [(6, 100, 50), (5, 200, 200)])
def test_many_columns(clusters, rows, columns):
    y, labels = groups(np.random.default_rng(1).normal(0, 3, (clusters, columns)), rows)
    assert_finds(cluster(y), labels)


@pytest.mark.parametrize("is_mixed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_many_gaps_in_each_row_reach_the_exact_optimum(is_mixed, monkeypatch):
    rng = np.random.default_rng(1)
    y, labels = groups(rng.normal(size=(4, 80)), [70, 70, 50, 10])
    y[rng.random(y.shape) < 0.14] = np.nan
    y = pd.DataFrame(y).add_prefix("c").assign(flag=labels > 1) if is_mixed else y
    model = models.mixture(y)
    assert model.family.has_dear_gaps(model.family.encode(np.asarray(y, float)))
    assert_finds((post := fit(model, y))["mix"], labels)
    monkeypatch.setattr(families.Gaussian, "has_dear_gaps", lambda *_: False)
    assert post.losses[-1] == pytest.approx(fit(model, y).losses[-1], abs=0.5)


def test_thousands_of_independent_columns():
    y, labels = groups(np.random.default_rng(1).normal(size=(4, 2000)), 30)
    assert_finds(cluster(y, family=families.Gaussian.from_data(y, covariance="diagonal")), labels)


@pytest.mark.parametrize("kind", ["neighbours", "factors", "none"])
def test_strongly_correlated_columns(kind):
    rng, columns = np.random.default_rng(0), np.arange(50)
    root = {
        "neighbours": np.linalg.cholesky(0.95 ** np.abs(columns[:, None] - columns)),
        "factors": np.hstack([rng.normal(0, 0.6, (50, 3)), 0.3 * np.eye(50)]),
        "none": np.eye(50),
    }[kind]
    noise, labels = rng.normal(size=(600, root.shape[1])) @ root.T, np.arange(600) % 6
    y = rng.normal(size=(6, 50))[labels] + noise
    assert (families.Gaussian.from_data(y).within is None) == (kind == "none")
    assert_finds(cluster(y), labels)
    assert cluster(noise[:200]).num_clusters == 1


def test_many_rows():
    y, labels = large_mixture(1, rows=60_000)
    assert_finds(cluster(y), labels)


def test_new_rows():
    post = fit(models.mixture(BLOBS), BLOBS)
    axis = np.arange(-20, 20, 0.2)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    assert_allclose(np.exp(post.on(grid)["mix"].log_density).sum() * 0.04, 1, atol=0.01)

    new = post.on(np.vstack([BLOB_CENTRES, [60, 60]]))["mix"]
    assert_array_equal(
        new.labels[:4], [post["mix"].labels[np.argmax(k == LABELS)] for k in range(4)]
    )
    assert -np.inf < new.log_density[4] < new.log_density[:4].min() - 15
    assert_allclose(new.probs.sum(axis=1), 1)
    assert len(post["mix"].labels) == len(BLOBS)


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        lambda y: y.astype(np.int16),
        lambda y: pd.DataFrame(y).astype("Int64"),
        lambda y: pd.DataFrame(y).astype({0: "Float64", 1: "int8"}),
        scipy.sparse.csr_matrix,
    ],
    ids=["lists", "int16", "nullable", "mixed", "sparse"],
)
def test_data_as_users_hold_it(hold):
    y = (5 * BLOBS).round()
    assert_allclose(cluster(hold(y)).log_density, cluster(y).log_density)


def test_frame_columns_are_matched_by_name():
    frame = pd.DataFrame(BLOBS, columns=["a", "b"])
    family = families.Gaussian.from_data(frame)
    post = fit(observing(lambda: DPMixture("mix", family)), frame)
    assert_array_equal(post.on(frame[["b", "a"]])["mix"].labels, post["mix"].labels)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        post.on(frame[["a"]])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.zeros((5, 3)), r"`y` has shape \(5, 3\).* 2 columns"),
        (np.zeros(2), r"`y` has shape \(2,\)"),
        ([[0, 0], [np.inf, 0]], "`y` holds inf at row 1, column 0"),
    ],
)
def test_bad_new_rows(y, message):
    with pytest.raises(ValueError, match=message):
        fit(models.mixture(BLOBS), BLOBS).on(y)


@pytest.mark.parametrize(("count", "shown"), [(2.5, "2.5"), (-1, "-1")])
def test_bad_counts(count, shown):
    def component():
        return dist.Poisson(numpyro.sample("rate", dist.Gamma(1.0, 0.1)))

    with pytest.raises(ValueError, match=f"`y` holds {shown} at row 2"):
        fit(observing(lambda: DPMixture("mix", component)), np.array([1, 0, count, 4]))


def test_a_column_vector_is_not_broadcast_against_the_plate():
    family = families.Gaussian.from_data(BLOBS[:, 0])
    with pytest.raises(ValueError, match=r"`y` has shape \(800, 1\)"):
        fit(observing(lambda: DPMixture("mix", family)), BLOBS[:, :1])


@pytest.mark.parametrize("imputed", [1, 100])
def test_values_off_the_grid_do_not_hide_the_rounding(imputed):
    y = np.random.default_rng(0).normal(50, 1.5, (1000, 2)).round()
    y[:imputed, 0] = y[:, 0].mean()
    assert cluster(y).num_clusters == 1


def test_forecasts_keep_large_offsets():
    y, _ = groups([-5.0, 0.0, 5.0], 300, sd=0.5)
    plain, moved = (cluster(y + offset).predictive() for offset in (0, 1.7e9))
    assert_allclose(moved.quantile([0.05, 0.95]) - 1.7e9, plain.quantile([0.05, 0.95]), atol=0.05)
    assert_allclose(plain.quantile([0.05, 0.95]), np.quantile(y, [0.05, 0.95]), atol=0.1)
    assert_allclose(moved.sample(jax.random.key(0), 2000).std(), y.std(), rtol=0.05)


def test_rows_of_very_unequal_scales_share_no_correlations():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(500, 20)).cumsum(axis=1)
    assert families.Gaussian.from_data(y).within is not None
    assert families.Gaussian.from_data(y * rng.lognormal(0, 0.6, (500, 1))).within is None


@pytest.mark.slow
def test_shared_correlations_under_every_method(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    y = rng.normal(rng.normal(0, 3, (3, 10))[labels] + rng.normal(size=(300, 10)).cumsum(1), 0.1)
    model = models.mixture(y)
    assert model.family.within is not None
    assert_finds(fit_svi(model, y, steps=50)[0]["mix"], labels)
    mcmc = MCMC(CRPGibbs(model), num_warmup=30, num_samples=30, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    assert_finds(Posterior.from_mcmc(mcmc, y)["mix"], labels)
    (post := fit(model, y)).save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.mixture(y[:5]))
    assert_allclose(loaded.on(y)["mix"].log_density, post["mix"].log_density)


def test_a_fit_with_copies_and_an_outlier_resumes(tmp_path):
    y = np.tile(np.vstack([BLOBS[:200], [1e4, 0]]), (3, 1))
    stick_vi = StickVI(models.mixture(y), progress_bar=False, checkpoint=tmp_path / "fit")
    interrupt(run := lambda: stick_vi.run(jax.random.key(0), y), 1)
    assert_array_equal((post := run()).losses, fit(stick_vi.model, y).losses)
    assert_finds(post["mix"], np.tile(np.append(LABELS[:200], 4), 3))
