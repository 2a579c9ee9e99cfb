"""A saved posterior predicts as it did, and a wrong file or model is refused."""

import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, Predictive
from numpyro.infer.autoguide import AutoNormal

from numpyro_nonparam import (
    AutoStickGuide,
    CRPGibbs,
    DPMixture,
    Gate,
    Posterior,
    families,
    models,
    remember,
)
from numpyro_nonparam.ops.files import read_arrays, write_arrays
from tests.helpers import fit, fit_svi, normal_component, observing

RNG = np.random.default_rng(0)
Y = RNG.normal(np.repeat([[-5.0, 0.0], [5.0, 40.0]], 150, axis=0))
NEW = RNG.normal([0.0, 20.0], 20, (7, 2))
VALUES = RNG.normal(np.repeat([-2.0, 2.0], 100), 0.3)


def assert_same(first, second, *names):
    for name in names:
        np.testing.assert_equal(getattr(first, name), getattr(second, name))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    post, path = fit(models.mixture(Y), Y), tmp_path_factory.mktemp("saved") / "post.npz"
    post.save(path)
    return post, path


def test_a_new_process_predicts_identically_without_the_training_rows(saved, tmp_path):
    post, path = saved
    np.save(tmp_path / "new.npy", NEW)
    script = f"""
import numpy as np
from numpyro_nonparam import Posterior, models
new = np.load("new.npy")
mix = Posterior.load({str(path)!r}, models.mixture(new)).on(new)["mix"]
np.save("found.npy", np.column_stack([mix.log_density, mix.probs]))
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    mix = post.on(NEW)["mix"]
    expected = np.column_stack([mix.log_density, mix.probs])
    np.testing.assert_array_equal(np.load(tmp_path / "found.npy"), expected)


def test_a_loaded_posterior_describes_its_components_and_asks_for_rows(saved):
    post, path = saved
    loaded = Posterior.load(path, models.mixture(NEW[:1]))
    assert_same(post["mix"], loaded["mix"], "num_clusters", "weights", "atoms")
    assert_same(post, loaded, "converged", "losses", "params")
    assert str(loaded) == str(post)
    with pytest.raises(AttributeError, match=r"post\.on"):
        _ = loaded["mix"].labels
    with pytest.raises(ValueError, match=r"post\.on"):
        loaded.to_arviz()
    draws = Predictive(loaded.model, guide=loaded.guide, params=loaded.params, num_samples=1)
    rows = draws(jax.random.key(0), num_rows=200)["y"][0]
    assert np.mean(np.minimum(abs(rows[:, 1]), abs(rows[:, 1] - 40)) < 4) > 0.95


def test_saving_again_loses_nothing(saved, tmp_path):
    post, path = saved
    Posterior.load(path, models.mixture(NEW)).on(NEW).save(tmp_path / "again")
    again = Posterior.load(tmp_path / "again", models.mixture(2 * NEW))
    assert_same(post.on(NEW)["mix"], again.on(NEW)["mix"], "log_density", "atoms")


def test_the_file_holds_no_rows_and_no_pickle(saved, tmp_path):
    many = RNG.normal(np.repeat([[-5.0, 0.0], [5.0, 40.0]], 1500, axis=0))
    fit(models.mixture(many), many).save(tmp_path / "many")
    assert (tmp_path / "many").stat().st_size < 1.1 * saved[1].stat().st_size
    with np.load(saved[1], allow_pickle=False) as file:
        assert all(len(Y) not in array.shape for array in file.values())


def test_a_frame_keeps_its_families_and_levels(tmp_path):
    group = np.repeat([0, 1], 100)
    frame = pd.DataFrame(
        {
            "size": RNG.normal(10 * group),
            "visits": RNG.poisson(1 + 8 * group),
            "kind": np.array(["a", "b", "c"])[group + RNG.integers(2, size=200)],
            "band": pd.cut(RNG.random(200) + group, 3),
        }
    )
    post, new = fit(models.mixture(frame), frame), frame.iloc[-3:, ::-1]
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.mixture(new))
    assert_same(post.on(new)["mix"], loaded.on(new)["mix"], "log_density", "probs")


def test_a_grown_capacity_is_restored(tmp_path):
    y = RNG.normal(np.repeat(100.0 * np.arange(30), 20))
    post = fit(models.mixture(y), y)
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.mixture(y[:5]))
    assert loaded["mix"].num_clusters == 30
    assert_same(post["mix"], loaded.on(y)["mix"], "labels")


def test_features_are_saved_without_the_rows_own(tmp_path):
    y = RNG.normal((RNG.random((157, 3)) < 0.4) @ RNG.normal(0, 3, (3, 8)), 0.1)
    post = fit(models.latent_features(y), y)
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.latent_features(y[:4]))
    assert_same(
        post.on(y)["features"], loaded.on(y)["features"], "probs", "loadings", "log_density"
    )
    with np.load(tmp_path / "post") as file:
        assert all(len(y) not in array.shape for array in file.values())


def test_a_sampled_posterior(tmp_path):
    y = np.where(RNG.random(Y.shape) < 0.03, np.nan, Y)[::3]
    mcmc = MCMC(CRPGibbs(models.mixture(y)), num_warmup=30, num_samples=40, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    post = Posterior.from_mcmc(mcmc, y)
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.mixture(NEW))
    assert str(loaded) == str(post)
    assert_same(post["mix"], loaded["mix"], "num_clusters_probs")
    assert_same(post.on(y[:30])["mix"], loaded.on(y[:30])["mix"], "log_density", "probs", "imputed")


def regression(x, y):
    family, gate, centre = families.LinearRegression.from_data(x, y), Gate(x), x.mean()

    def model(x, y):
        mix = DPMixture("mix", family, gate=gate, truncation=4)
        numpyro.sample("level", dist.Normal(remember("centre", centre), 1))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", mix.given(x), obs=y)

    return model


@pytest.mark.slow
def test_gates_and_remembered_constants_under_svi_with_another_guide(tmp_path):
    x = RNG.uniform(-3, 3, 200)
    y = RNG.normal(np.where(x < 0, 2 * x, 5 - x), 0.2)
    model = regression(x, y)
    post = fit_svi(model, x, y, steps=5, guide=AutoStickGuide(model, other_guide=AutoNormal))[0]
    post.save(tmp_path / "post")
    x, y = x[:5], y[:5]
    loaded = Posterior.load(tmp_path / "post", regression(x, y))
    assert_same(post.on(x, y)["mix"], loaded.on(x, y)["mix"], "log_density")


@pytest.mark.parametrize(
    "model, reason",
    [
        (models.latent_features(Y), "the file has the DPMixture 'mix'"),
        (models.mixture(Y[:, :1]), r"Gaussian\(\(1,\)\)"),
        (models.mixture(Y, families.StudentT), "StudentT"),
        (models.mixture(Y, concentration=2.0), "'mix/sticks' has another distribution"),
        (models.mixture(Y, concentration=dist.Gamma(1, 1)), "has the site 'mix/concentration'"),
        (lambda x, y: None, "the same arguments"),
        (lambda y: None, "lacks the site"),
    ],
)
def test_another_model_is_refused(saved, model, reason):
    with pytest.raises(ValueError, match=f"not the model that was saved.*{reason}"):
        Posterior.load(saved[1], model)


def test_another_likelihood_at_the_same_sites_is_refused(tmp_path):
    def wider():
        component = normal_component()
        return dist.Normal(component.loc, 2 * component.scale)

    model = observing(lambda: DPMixture("mix", normal_component, truncation=4))
    post = fit(model, VALUES)
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", model)
    assert_same(post.on(VALUES[:5])["mix"], loaded.on(VALUES[:5])["mix"], "log_density")
    with pytest.raises(ValueError, match="'y' has another distribution"):
        Posterior.load(tmp_path / "post", observing(lambda: DPMixture("mix", wider, truncation=4)))


def test_a_forgotten_constant_is_refused(tmp_path):
    def make(training):
        def line():
            slope = numpyro.sample("slope", dist.Normal(0.0, 3.0))
            return lambda x: dist.Normal(slope * x, 0.3)

        def model(frame):
            mix = DPMixture("mix", line, truncation=3)
            with numpyro.plate("rows", len(frame)):
                numpyro.sample("y", mix.given(frame["x"] - training["x"].mean()), obs=frame["y"])

        return model

    frame = pd.DataFrame({"x": VALUES, "y": RNG.normal(2 * VALUES, 0.3)})
    fit(make(frame), frame).save(tmp_path / "post")
    assert Posterior.load(tmp_path / "post", make(frame))["mix"].num_clusters == 1
    with pytest.raises(ValueError, match="through `remember`"):
        Posterior.load(tmp_path / "post", make(frame[:5]))


def test_a_prior_that_changed_after_the_fit_is_not_saved(tmp_path):
    family = families.Gaussian.from_data(Y)
    post = fit(observing(lambda: DPMixture("mix", family)), Y)
    family = families.Gaussian.from_data(NEW)
    with pytest.raises(ValueError, match="not the one that was fitted"):
        post.save(tmp_path / "post")
    assert not list(tmp_path.iterdir())


def test_a_choice_that_the_rows_made_is_restored(tmp_path):
    post, line = fit(models.change_points(VALUES), VALUES), RNG.normal(np.arange(60.0))
    assert type(models.change_points(line).family) is not type(post.model.family)
    post.save(tmp_path / "post")
    loaded = Posterior.load(tmp_path / "post", models.change_points(line))
    assert_same(post["segments"], loaded.on(VALUES)["segments"], "change_probs")


def test_a_model_that_refuses_made_up_rows_is_checked_by_on(tmp_path):
    inner = models.mixture(Y)

    def model(frame):
        assert len(frame) > 20
        inner(frame[["a", "b"]])

    def extended(frame):
        model(frame)
        numpyro.sample("extra", dist.Normal())

    frame = pd.DataFrame(Y, columns=["a", "b"])
    post = fit(model, frame)
    post.save(tmp_path / "post")
    assert_same(post["mix"], Posterior.load(tmp_path / "post", model).on(frame)["mix"], "probs")
    with pytest.raises(ValueError, match="no values for 'extra'"):
        Posterior.load(tmp_path / "post", extended).on(frame)


def test_bad_files_are_refused(saved, tmp_path):
    path, model = tmp_path / "bad", models.mixture(Y)
    path.write_bytes(saved[1].read_bytes()[:-50])
    with pytest.raises(ValueError, match="cut short"):
        Posterior.load(path, model)
    tree, meta = read_arrays(saved[1])
    write_arrays(path, tree, meta | {"format": meta["format"] + 1})
    with pytest.raises(ValueError, match="Upgrade"):
        Posterior.load(path, model)
    write_arrays(path, tree, {})
    with pytest.raises(ValueError, match="not written by"):
        Posterior.load(path, model)
    tree["fit"] = {"__type__": "pathlib.Path", "fields": {}}
    write_arrays(path, tree, meta)
    with pytest.raises(ValueError, match="holds a Path"):
        Posterior.load(path, model)
