"""Data on disk or in batches, online updates, and checkpoints."""

import tracemalloc

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
import scipy.sparse
from numpyro.infer import MCMC
from sklearn.metrics import adjusted_rand_score

from benchmarks import feature_problems, problems
from numpyro_nonparam import Batches, CRPGibbs, DPMixture, Posterior, StickVI, families, models
from numpyro_nonparam.truncation import TruncationWarning
from tests.feature_helpers import assert_recovers, feature_model, known_noise
from tests.helpers import fit, fit_svi, observing, three_normals_model
from tests.scaling_helpers import batched, interrupt, mapped

KEY = jax.random.key(0)


def update(post, *args, model=None):
    return StickVI(model or post.model, progress_bar=False).update(KEY, post, *args)


def assert_same_fit(post, expected):
    assert post.losses[-1] == pytest.approx(expected.losses[-1], rel=1e-5)
    assert np.mean(post["mix"].labels != expected["mix"].labels) < 1e-3


def test_a_mapped_file_is_never_held_whole(tmp_path):
    y, labels = problems.large_mixture(0, 2_000_000, 8, 3)
    y = mapped(tmp_path, y)
    fit(models.mixture(y[:20_000]), y[:20_000])  # compiles
    tracemalloc.start()
    try:
        found = fit(models.mixture(y), y)["mix"].labels
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert adjusted_rand_score(labels[::20], found[::20]) > 0.99
    assert peak < y.nbytes / 2


@pytest.mark.parametrize("make", [models.mixture, models.latent_features])
def test_a_model_of_two_billion_rows_is_read_without_them(make):
    y = feature_problems.five_features()[0]
    post = fit(make(y), y)
    (name,) = post
    assert post.on(Batches([y], num_rows=2 * 10**9))[name].atoms.keys() == post[name].atoms.keys()


@pytest.mark.parametrize("form", ["small", "gaps", "sparse", "frame"])
def test_batches_give_the_fit_of_the_whole_table(form):
    y, labels = problems.four_blobs(rows=800 if form == "small" else 12_000)
    family = families.Multinomial if form == "sparse" else families.Gaussian
    if form == "gaps":
        y[9000:] = problems.with_gaps(y[9000:])
    elif form == "sparse":
        y = scipy.sparse.csr_array(problems.discrete_rows("Multinomial", rows=12_000)[0])
    elif form == "frame":
        y = pd.DataFrame({"a": y[:, 0], "b": y[:, 1], "kind": np.array([*"pqrs"])[labels]})
    post, expected = (fit(models.mixture(rows, family), rows) for rows in (batched(y), y))
    assert_same_fit(post, expected)
    np.testing.assert_allclose(post["mix"].log_density, expected["mix"].log_density, atol=1e-2)
    if form == "gaps":
        np.testing.assert_allclose(post["mix"].imputed, expected["mix"].imputed, atol=1e-2)


def test_ten_far_rows_at_the_end_of_a_stream_are_a_cluster():
    rng = np.random.default_rng(0)
    y = batched(np.vstack([rng.normal(size=(100_000, 3)), rng.normal(12, 1, (10, 3))]))
    labels = fit(models.mixture(y), y)["mix"].labels
    np.testing.assert_array_equal(labels, np.repeat([0, 1], [100_000, 10]))


def test_covariates_are_streamed_too(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 12_000)
    y = np.where(rng.random(len(x)) < 0.4, 2 * x, 5 - x) + rng.normal(0, 0.2, len(x))

    def run(x, y):
        family = families.LinearRegression.from_data(x, y)

        def model(x, y):
            mix = DPMixture("mix", family)
            with numpyro.plate("rows", len(y)):
                numpyro.sample("y", mix.given(x), obs=y)

        return fit(model, x, y)

    expected = run(x, y)
    assert expected["mix"].num_clusters == 2
    for arguments in (batched(x, 700), batched(y)), (mapped(tmp_path, x), y):
        assert_same_fit(run(*arguments), expected)


def test_a_streamed_posterior_plots_its_rows():
    plots = pytest.importorskip("numpyro_nonparam.plots")
    axes = pytest.importorskip("matplotlib.figure").Figure().subplots()
    y = problems.four_blobs()[0]
    post = fit(models.mixture(batched(y)), batched(y))
    plots.clusters(post["mix"], ax=axes)
    np.testing.assert_allclose(axes.collections[0].get_offsets(), y)


def test_a_bad_value_is_named_by_its_place_in_the_stream():
    y = np.ones((50_000, 2))
    model = models.mixture(y, families.Poisson)
    y[43_210, 1] = 2.5
    with pytest.raises(ValueError, match=r"2\.5 at row 43210, column 1"):
        fit(model, batched(y))
    y[40_000:, 1] = -1
    with pytest.raises(ValueError, match=r"-1\.0 at row 4000\d, column 1"):
        families.Poisson.from_data(batched(y))


def test_a_model_that_computes_with_a_mapped_array_loads_it(tmp_path):
    y = problems.four_blobs(rows=12_000)[0]
    plain = models.mixture(y - y.mean())

    def model(y):
        plain(y - y.mean())

    assert_same_fit(fit(model, mapped(tmp_path, y)), fit(model, y))
    huge = np.memmap(tmp_path / "huge", np.float32, "w+", shape=(2**29, 2))
    with pytest.raises(MemoryError, match="cannot read it in pieces"):
        fit(model, huge)


def test_fits_that_cannot_stream_resume_or_continue_say_so(tmp_path):
    y = problems.three_normals(rows=90)[0]
    model = models.mixture(y)
    for run in (
        lambda: fit(three_normals_model, batched(y)),
        lambda: fit_svi(model, batched(y)),
        lambda: MCMC(CRPGibbs(model), num_warmup=1, num_samples=1).run(KEY, batched(y)),
    ):
        with pytest.raises((TypeError, ValueError), match="`Batches`"):
            run()
    with pytest.raises(ValueError, match="cannot be resumed"):
        StickVI(three_normals_model, checkpoint=tmp_path / "fit").run(KEY, y)
    post = fit(model, y)
    with pytest.raises(ValueError, match="cannot be continued"):
        update(post, y, model=three_normals_model)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        update(post, y, model=models.mixture(3 * y))


def test_features_stream_with_gaps_and_a_rare_one(tmp_path):
    y, z, _ = feature_problems.planted(0, 200_000, 12, 3, 0.2)
    rare = np.isin(np.arange(len(y)), 70_000 + 1000 * np.arange(8))
    y = mapped(tmp_path, problems.with_gaps(y + np.outer(rare, np.resize([2, -2], 12)), 0.01))
    post = fit(models.latent_features(y), y)
    assert_recovers(post["features"], np.column_stack([z, rare]), wrong=1e-4)
    np.testing.assert_array_equal(post["features"].probs[:, 3] > 0.5, rare)
    assert not np.isnan(post.on(y[:20_000])["features"].imputed).any()


def test_a_users_feature_model_reads_batches():
    y, z, loadings = feature_problems.five_features()
    post = fit(feature_model(known_noise(0.1)), batched(y, 30))
    assert_recovers(post["features"], z, loadings)


@pytest.mark.parametrize("family", [families.Gaussian, families.StudentT])
def test_a_fifth_group_appears_and_old_labels_keep_their_meaning(family):
    y = problems.four_blobs(rows=2000)[0]
    post = fit(models.mixture(y[:500], family), y[:500])
    before = post.on(problems.BLOB_CENTRES)["mix"].labels
    for start in 500, 1000, 1500:
        post = update(post, y[start : start + 500])
        assert post["mix"].num_clusters == 4
    # The newcomer is the largest, and the last of the old clusters grows past the others.
    rng, last = np.random.default_rng(1), problems.BLOB_CENTRES[before.argmax()]
    new = np.vstack([rng.normal(0, 1, (900, 2)), rng.normal(last, 1, (100, 2))])
    post, centres = update(post, new), np.vstack([problems.BLOB_CENTRES[before.argsort()], [0, 0]])
    nearest = np.linalg.norm(new[:, None] - centres, axis=2).argmin(axis=1)
    np.testing.assert_array_equal(post.on(problems.BLOB_CENTRES)["mix"].labels, before)
    np.testing.assert_array_equal(post["mix"].labels, nearest)
    np.testing.assert_allclose(post["mix"].weights, np.array([5, 5, 5, 6, 9]) / 30, atol=2e-3)


@pytest.mark.parametrize("rows", [1, 12_000])
def test_updates_reach_the_exact_posterior_of_separate_clusters(rows):
    y, labels = problems.four_blobs(rows=200 + 3 * rows)
    y = 5 * problems.BLOB_CENTRES[labels] + y
    model = observing(lambda: DPMixture("mix", families.Gaussian(np.zeros(2), 1e-3, 4.0, 4.0)))
    post = fit(model, y[:200])
    order = labels[[np.argmax(post["mix"].labels == k) for k in range(4)]]
    for start in range(200, len(y), rows):
        post = update(post, batched(y[start : start + rows]))
    expected = [y[labels == k].sum(axis=0) / (1e-3 + np.sum(labels == k)) for k in order]
    np.testing.assert_allclose(post["mix"].atoms["loc"], expected, rtol=1e-5)
    assert post.losses[-1] == pytest.approx(fit(model, y).losses[-1], rel=1e-4)


def test_updates_outgrow_the_capacity_and_respect_a_cap():
    rng = np.random.default_rng(0)
    y = rng.normal(np.repeat(100.0 * np.arange(30), 30))
    post = fit(models.mixture(y), y[:90])
    first = post["mix"].labels
    post = update(post, y[90:])
    assert post["mix"].num_clusters == 30
    np.testing.assert_array_equal(post.on(y[:90])["mix"].labels, first)
    with pytest.warns(TruncationWarning):
        post = update(fit(models.mixture(y, truncation=5), y[:90]), y[90:240])
    assert post["mix"].num_clusters == 5


@pytest.mark.parametrize("name", ["mix", "features"])
def test_a_loaded_posterior_continues_as_the_original_does(name, tmp_path):
    make = models.mixture if name == "mix" else models.latent_features
    y = feature_problems.planted(0, 12_300, 6, 2, 0.1)[0]
    old, new = mapped(tmp_path, y[:12_000]), y[12_000:]
    post = fit(make(old), old)
    post.save(tmp_path / "post")
    model = make(new)
    loaded = update(Posterior.load(tmp_path / "post", model), new, model=model)
    np.testing.assert_allclose(loaded[name].log_density, update(post, new)[name].log_density)
    loaded.save(tmp_path / "post")


def test_a_new_feature_appears_and_old_ones_keep_their_numbers():
    y, z, loadings = feature_problems.planted(0, 1500, 12, 4, 0.2, (0.2, 0.4))
    late = np.arange(1500) >= 500
    z = np.column_stack([z[:, :3], late & ~z[:, 3]])
    y = np.random.default_rng(1).normal(z @ loadings, 0.2)
    post = fit(models.latent_features(y[:500]), y[:500])
    before = post["features"].loadings
    for start in 500, 1000:
        post = update(post, problems.with_gaps(y[start : start + 500], 0.02))
    summary = post.on(y)["features"]
    assert_recovers(summary, z, loadings)
    np.testing.assert_allclose(summary.loadings[:3], before, atol=0.1)
    np.testing.assert_allclose(summary.chances, summary.probs.mean(axis=0), atol=0.01)
    assert summary.chances.argmax() == 3


def resumable(name):
    if name.startswith("features"):
        y = feature_problems.planted(0, 33_000 if "streamed" in name else 4500, 8, 3)[0]
        return models.latent_features(y), batched(y) if "streamed" in name else y
    y = problems.four_blobs(rows=12_000 if name == "large" else 400)[0]
    return models.mixture(y, truncation=5 if name == "capped" else None), y


@pytest.mark.parametrize("name", ["small", "capped", "large", "features", "features, streamed"])
def test_an_interrupted_fit_resumes_to_the_same_result(name, tmp_path):
    model, y = resumable(name)
    expected, steps = interrupt(lambda: fit(model, y), None)
    for step in steps // 2, steps:

        def run(path=tmp_path / str(step)):
            return StickVI(model, progress_bar=False, checkpoint=path).run(KEY, y)

        interrupt(run, step)
        post, remaining = interrupt(run, None)
        assert remaining == steps - step + 1
        np.testing.assert_array_equal(post.losses, expected.losses)
        jax.tree.map(np.testing.assert_array_equal, post.params, expected.params)
    assert interrupt(run, None)[1] == 0


def test_ctrl_c_loses_nothing_without_a_file():
    model, y = resumable("small")
    expected, steps = interrupt(lambda: fit(model, y), None)
    inference = StickVI(model, progress_bar=False)
    interrupt(lambda: inference.run(KEY, y), steps - 1)
    post, remaining = interrupt(lambda: inference.run(KEY, y), None)
    assert remaining == 2
    np.testing.assert_array_equal(post.losses, expected.losses)


def test_a_checkpoint_serves_only_its_own_fit(tmp_path):
    model, y = resumable("small")
    path = tmp_path / "fit"

    def run(y, key=KEY):
        return StickVI(model, progress_bar=False, checkpoint=path).run(key, y)

    interrupt(lambda: run(y), 4)
    shuffled = np.random.default_rng(0).permuted(y, axis=0)  # each column keeps its values
    for other in lambda: run(shuffled), lambda: run(y, jax.random.key(1)):
        with pytest.raises(ValueError, match="unfinished fit with other data"):
            other()
    run(y)
    np.testing.assert_array_equal(run(y[:300]).losses, fit(model, y[:300]).losses)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="cut short"):
        run(y)
    assert list(tmp_path.iterdir()) == [path]


def test_a_feature_checkpoint_notices_any_changed_row(tmp_path):
    model, y = resumable("features, streamed")
    table = y[np.arange(len(y))]
    inference = StickVI(model, progress_bar=False, checkpoint=tmp_path / "fit")
    loss = inference.run(KEY, y).losses[-1]
    for row in range(4):  # some are outside the sample
        table[row] += 1
        before, loss = loss, inference.run(KEY, batched(table)).losses[-1]
        assert loss != before
