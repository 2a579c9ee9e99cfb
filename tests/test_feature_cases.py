"""The ready-made feature model, on the reference problems and on data as users hold it."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpyro.infer import Predictive

from benchmarks.feature_problems import five_features, four_shapes, matched, planted
from numpyro_nonparam import Posterior, StickVI, models
from numpyro_nonparam.truncation import TruncationWarning
from tests.feature_helpers import assert_recovers, features_of
from tests.helpers import compilations, fit, fit_svi

Y, Z, LOADINGS = five_features()


@pytest.fixture(scope="module")
def post():
    return fit(models.latent_features(Y), Y)


def test_five_features(post):
    assert_recovers(post["features"], Z, LOADINGS)
    assert post.converged and np.all(np.diff(post.losses) <= 0)
    assert np.all(np.diff(post["features"].probs.sum(axis=0)) <= 1e-6)
    np.testing.assert_allclose(post["features"].chances, np.sort(Z.mean(axis=0))[::-1], atol=0.06)


def test_stock_svi_keeps_the_fit_and_agrees_on_its_bound(post):
    trained, result = fit_svi(models.latent_features(Y), Y, rate=0.01, steps=1000)
    assert_recovers(trained["features"], Z, LOADINGS)
    first = np.asarray(result.losses[:200], float)
    assert first.mean() == pytest.approx(post.losses[-1], abs=4 * first.std() / 200**0.5 + 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 20))
def test_five_features_on_other_seeds(seed):
    y, z, loadings = five_features(seed)
    assert_recovers(features_of(y, seed), z, loadings)


def test_four_overlapping_shapes():
    y, z, loadings = four_shapes()
    assert_recovers(features_of(y), z, loadings, wrong=0.02, error=0.1)


def test_features_too_weak_to_show_in_any_one_row():
    y, z, loadings = planted(0, 1000, 30, 6, noise=2.0, chances=(0.2, 0.5))
    assert_recovers(features_of(y), z, loadings, wrong=0.15, error=0.3)


@pytest.mark.parametrize("options", [{}, {"noise": "shared", "intercept": False}])
def test_four_blocks_under_a_cap_of_eight(options):
    rng = np.random.default_rng(0)
    z, loadings = rng.random((200, 4)) < 0.5, np.kron(np.eye(4), np.ones(3))
    summary = features_of(rng.normal(z @ loadings, 0.2), truncation=8, **options)
    assert_recovers(summary, z, loadings, error=0.1)


@pytest.mark.parametrize("shape", [(100, 10), (20, 60), (3000, 2), (200,), (2, 3), (1, 4)])
def test_pure_noise_has_no_features(shape):
    y = np.random.default_rng(0).normal(7.0, 2.0, shape)
    summary = features_of(y)
    assert summary.probs.shape == (len(y), 0) and summary.loadings.shape == (0, y[0].size)
    np.testing.assert_array_equal(summary.imputed, y.reshape(len(y), -1))


@pytest.mark.parametrize("units", [1e-9, 1e9, 10.0 ** np.arange(-5, 5)])
def test_units_do_not_matter(units, post):
    summary = features_of(Y * units)
    np.testing.assert_allclose(summary.probs, post["features"].probs, atol=1e-6)
    np.testing.assert_allclose(summary.loadings / units, post["features"].loadings, atol=1e-3)


def test_a_far_origin_goes_to_the_intercept():
    y, z, loadings = planted(0, 300, 12, 4, noise=0.1, chances=(0.1, 0.4))
    y = y + np.append(1.7e9, np.full(11, 50.0))
    assert_recovers(features_of(y), z, loadings, error=0.03)
    with pytest.raises(ValueError, match="Centre the data"):
        fit_svi(models.latent_features(y), y)


def test_constant_and_empty_columns_change_nothing():
    y = np.column_stack([Y, np.full(100, 0.1), np.zeros(100), np.full(100, np.nan)])
    assert_recovers(features_of(y), Z, np.pad(LOADINGS, ((0, 0), (0, 3))))


@pytest.mark.parametrize("noise", ["columns", "shared"])
def test_copied_columns_add_no_features(noise):
    y = np.column_stack([Y, Y[:, 0], 32 + 1.8 * Y[:, 1]])
    y[::17, -1] = np.nan
    summary = fit(models.latent_features(y, noise=noise), y)["features"]
    assert summary.num_features == 5
    np.testing.assert_allclose(summary.loadings[:, -2], summary.loadings[:, 0], atol=0.4)


@pytest.mark.parametrize("place", [0, 12])
def test_a_total_of_columns_has_no_say(place):
    y, z, loadings = planted(0, 300, 12, 4, noise=0.3)
    summary = features_of(np.insert(y, place, y[:, :3].sum(axis=1), axis=1))
    assert_recovers(summary, z, np.insert(loadings, place, loadings[:, :3].sum(1), 1), 0.002, 0.1)
    assert np.flatnonzero(summary._scores.precision < 1).tolist() == [place]


@pytest.mark.parametrize("kind", ["from the first", "to the first", "in a ring", "an index"])
def test_columns_computed_from_others_have_no_say(kind):
    y, z, _ = planted(0, 300, 12, 4, noise=0.3)
    derived = {
        "from the first": y[:, 1:4] - y[:, :1],
        "to the first": y[:, :1] - y[:, 1:4],
        "in a ring": y[:, [1, 2, 0]] - y[:, :3],
        "an index": y @ np.arange(1.0, 13),
    }
    y = np.column_stack([y, derived[kind]])
    summary = features_of(y)
    assert_recovers(summary, z, wrong=0.002)
    assert np.sum(summary._scores.precision * y.var(axis=0) < 1.05) == y.shape[1] - 12


@pytest.mark.parametrize(("size", "columns", "noise"), [(6, 7, 1e-4), (6, 9, 0.0), (10, 16, 1e-3)])
def test_columns_with_little_noise_are_not_taken_for_totals(size, columns, noise):
    y, z, loadings = planted(0, 300, columns, size, noise=noise)
    summary = features_of(y)
    assert_recovers(summary, z, loadings)
    assert np.all(summary._scores.precision * y.var(axis=0) > 50)


def test_a_column_that_is_constant_in_the_complete_rows_is_no_total():
    y, z, _ = planted(0, 300, 12, 4, noise=0.3)
    y = np.column_stack([y, z[:, 0] * np.linspace(2.9, 3.1, 300)])
    y[z[:, 0] > 0, 0] = np.nan
    assert features_of(y)._scores.precision[-1] * y[:, -1].var() > 2


COVARIANCES = {
    "common": 1 + np.eye(12),
    "neighbours": 0.7 ** np.abs(np.subtract.outer(range(12), range(12))),
}


@pytest.mark.parametrize("kind", COVARIANCES)
def test_correlated_noise_is_not_features(kind, tmp_path):
    rng, (signal, z, _) = np.random.default_rng(5), planted(5, 1000, 12, 4, noise=0.0)
    whole = signal + 0.3 * rng.multivariate_normal(np.zeros(12), COVARIANCES[kind], 1000)
    y, new = whole[:500], whole[500:].copy()
    model = models.latent_features(y)
    post = fit(model, y)
    assert_recovers(post["features"], z[:500], wrong=0.005)
    new[:, 5] = np.nan
    post.save(tmp_path / "fit")
    errors = Posterior.load(tmp_path / "fit", model).on(new)["features"].imputed - whole[500:]
    assert errors[:, 5].std() < 0.9 * (signal - whole)[500:, 5].std()
    updated = StickVI(model, progress_bar=False).update(jax.random.key(0), post, whole[500:])
    assert_recovers(updated["features"], z[500:], wrong=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_features_that_occur_together_are_not_taken_for_noise(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(600, 1)) + 0.6 * rng.normal(size=(600, 6)) > 0
    summary = features_of(rng.normal(z @ rng.normal(0, 0.7, (6, 30))))
    assert summary.num_features == len(summary._scores.used) >= 5  # two may be fitted as one


def test_similar_rows_compile_nothing(post):
    with compilations() as compiled:
        assert fit(models.latent_features(Y[:93]), Y[:93]).on(Y[:7])["features"].probs.size == 35
    assert not compiled


@pytest.mark.parametrize("seed", range(3))
def test_outlying_cells_are_not_features(seed):
    rng = np.random.default_rng(seed)
    z = rng.random((500, 4)) < 0.3
    z[:, -1] = np.arange(500) < 3  # a true feature, as rare as the outliers
    y = z @ rng.normal(0, 3, (4, 20)) + 0.3 * rng.standard_t(3, (500, 20))
    summary = fit(models.latent_features(y), y)["features"]
    assert summary.num_features == 4
    np.testing.assert_array_equal(summary.probs[:, -1] > 0.5, z[:, -1])


def test_data_without_noise():
    assert_recovers(features_of(Z @ LOADINGS), Z, LOADINGS)


def test_missing_cells_are_imputed_and_an_empty_row_gets_the_prior():
    y, z, loadings = planted(0, 300, 20, 5, noise=0.1)
    hidden = np.random.default_rng(1).random(y.shape) < 0.2
    hidden[0] = True
    summary = features_of(np.where(hidden, np.nan, y))
    assert summary.num_features == 5 and matched(summary.probs[1:], z[1:])[1] == 0
    np.testing.assert_allclose(summary.probs[0], summary.chances)
    np.testing.assert_array_equal(summary.imputed[~hidden], y[~hidden])
    assert np.std((summary.imputed - z @ loadings)[1:][hidden[1:]]) < 0.05


def test_any_container_gives_the_same_fit():
    whole = np.rint(10 * Y).astype(int)
    frame = pd.DataFrame(whole, columns=list("abcdefghij")).astype("Int64")
    expected = features_of(whole.astype(float)).loadings
    for y in (whole.tolist(), scipy.sparse.csr_array(whole), frame):
        np.testing.assert_array_equal(features_of(y).loadings, expected)
    frame.iloc[3, 2] = pd.NA
    post = fit(models.latent_features(frame), frame)
    again = post.on(frame[frame.columns[::-1]])["features"]
    np.testing.assert_array_equal(again.imputed, post["features"].imputed)
    assert again.imputed[3, 2] == pytest.approx(whole[3, 2], abs=4)


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_new_rows_get_their_own_features(rows, post):
    rng = np.random.default_rng(1)
    z = rng.random((rows, 5)) < 0.5
    probs = post.on(rng.normal(z @ LOADINGS, 0.1))["features"].probs
    np.testing.assert_array_equal(probs[:, matched(post["features"].probs, Z)[0]] > 0.5, z)


def test_predictive_reproduces_the_rows_from_binary_vectors(post):
    predictive = Predictive(
        post.model, guide=post.guide, params=post.params, num_samples=50, return_sites=["y", "z"]
    )
    draws = predictive(jax.random.key(0))
    assert set(np.unique(draws["z"])) == {0, 1}
    assert np.std(np.mean(draws["y"], axis=0) - Y) < 0.11


def test_capacity_grows_or_svi_names_a_size():
    y, z, loadings = planted(0, 1000, 60, 24)
    post = fit(models.latent_features(y), y)
    assert_recovers(post["features"], z, loadings, wrong=1e-3, error=0.06)
    assert post.on(y[:3])["features"].probs.shape == (3, 24)
    with pytest.raises(ValueError, match="Pass truncation=40"):
        fit_svi(models.latent_features(y), y)


def test_a_cap_warns_only_if_it_binds():
    assert_recovers(features_of(Y, truncation=5), Z, LOADINGS)
    with pytest.warns(TruncationWarning, match="binds"):
        assert features_of(Y, truncation=3).num_features <= 3


@pytest.mark.slow
def test_a_hundred_thousand_rows_with_a_rare_feature():
    y, z, loadings = planted()
    rare = np.arange(len(y)) < 15
    y[rare] += (extra := np.random.default_rng(1).normal(size=50))
    assert_recovers(features_of(y), np.c_[z, rare], np.vstack([loadings, extra]), 1e-4, 0.05)


def test_bad_input_is_named(post):
    y = Y.copy()
    y[4, 2] = np.inf
    with pytest.raises(ValueError, match="`y` holds inf at row 4, column 2"):
        models.latent_features(y)
    with pytest.raises(ValueError, match=r"shape \(100, 9\).*10 columns"):
        post.on(Y[:, 1:])
    with pytest.raises(ValueError, match="no rows"):
        post.on(Y[:0])
    with pytest.raises(ValueError, match="`noise` must be"):
        models.latent_features(Y, noise="rows")
    with pytest.raises(ValueError, match="Every cell of 'y' is missing"):
        features_of(np.full((5, 2), np.nan))
