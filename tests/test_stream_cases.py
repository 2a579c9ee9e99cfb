"""Streams that no first batch or sample describes, and sources and files that mislead."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import betaln, gammaln
from sklearn.metrics import adjusted_rand_score

from benchmarks import problems
from numpyro_nonparam import Batches, DPMixture, Posterior, StickVI, families, models
from numpyro_nonparam.engine.mixtures import recent
from numpyro_nonparam.engine.mixtures.members import Members
from tests.helpers import fit, observing
from tests.scaling_helpers import interrupt, mapped

KEY = jax.random.key(0)


def update(post, y):
    return StickVI(post.model, progress_bar=False).update(KEY, post, y)


def test_updates_split_what_the_first_batch_could_not():
    y, labels = problems.large_mixture(0, 8000, 4, 20)
    first = post = fit(models.mixture(y[:500]), y[:500])
    batch = np.empty((500, 4))
    for start in range(500, len(y), 500):
        batch[:] = y[start : start + 500]
        post = update(post, batch)
    whole, found = fit(first.model, y), post.on(y)["mix"]
    assert first["mix"].num_clusters < 19 <= found.num_clusters <= 20
    score = adjusted_rand_score(labels, whole["mix"].labels)
    assert adjusted_rand_score(labels, found.labels) > score - 0.01
    assert post.losses[-1] == pytest.approx(whole.losses[-1], rel=1e-3)
    shared = pd.crosstab(first["mix"].labels, found.labels[:500])
    assert np.mean(shared.to_numpy().argmax(axis=1) == shared.index) > 0.9


@pytest.mark.parametrize("saved", [False, True])
def test_the_bound_of_updates_is_the_evidence_of_all_the_rows(saved, monkeypatch, tmp_path):
    """The labels are certain, so the evidence has a closed form."""
    monkeypatch.setattr(recent, "RECENT_ROWS", 70)
    rng = np.random.default_rng(0)
    labels = np.append(rng.integers(2, size=100), rng.choice(3, 200, p=[0.1, 0.2, 0.7]))
    y = rng.poisson(np.array([3.0, 200.0, 900.0])[labels])
    model = observing(lambda: DPMixture("mix", families.Poisson(1.0, 0.005), concentration=0.01))
    post = fit(model, y[:50])
    for start in range(50, len(y), 50):
        if saved:
            post.save(tmp_path / "post")
            post = Posterior.load(tmp_path / "post", model)
        post = update(post, y[start : start + 50])
    counts, sums = np.bincount(labels), np.bincount(labels, y)
    evidence = np.sum(np.log(0.005) + gammaln(1 + sums) - (1 + sums) * np.log(0.005 + counts))
    counts = np.sort(counts)[::-1]
    evidence += np.sum(betaln(1 + counts, 0.01 + len(y) - counts.cumsum()) - betaln(1, 0.01))
    assert -post.losses[-1] == pytest.approx(evidence - gammaln(y + 1).sum(), abs=1e-3)


@pytest.mark.parametrize("form", ["sparse", "gaps"])
def test_remembered_rows_join_new_ones_of_any_form(form):
    y = problems.four_blobs()[0]
    family = families.Gaussian
    if form == "gaps":
        y[400::9, 0] = np.nan
    else:
        y = problems.discrete_rows("Multinomial", rows=800)[0]
        y, family = scipy.sparse.csr_array(y), families.Multinomial
    model = models.mixture(y, family)
    post = update(update(fit(model, y[:30]), y[30:400]), y[400:])
    assert post.losses[-1] == pytest.approx(fit(model, y).losses[-1], rel=1e-4)


@pytest.mark.parametrize("rows", [1000, 20_000])
def test_copies_of_rows_add_no_clusters(rows):
    y = problems.large_mixture(1, rows, 5, 4)[0]
    y = np.vstack([y, np.random.default_rng(0).normal(30, 1, (10, 5))])
    labels = fit(models.mixture(y), y)["mix"].labels
    copies = np.tile(y, (15, 1))
    post = StickVI(models.mixture(copies), progress_bar=False, max_steps=60).run(KEY, copies)
    assert post["mix"].num_clusters == 5
    assert adjusted_rand_score(labels, post["mix"].labels[: len(y)]) > 0.99


def test_rows_that_are_equal_by_chance_are_not_copies(monkeypatch):
    found, create = [], Members.__init__

    def spy(members, rng, ascent, state):
        create(members, rng, ascent, state)
        found.append(members.copies)

    monkeypatch.setattr(Members, "__init__", spy)
    y = np.random.default_rng(0).poisson(3.0, (100_000, 3))
    fit(models.mixture(y, families.Poisson), y)
    y = np.random.default_rng(0).poisson(3.0, (100_000, 2))
    fit(models.mixture(y, families.Poisson), y)
    assert set(found) == {1}


@pytest.mark.parametrize("value", [1e15, 1e20, 9.97e36])
def test_a_vast_code_for_missing_values_is_named(value, tmp_path):
    y = problems.four_blobs(rows=12_000)[0]
    model = models.mixture(y)
    y[11_111] = value
    with pytest.raises(ValueError, match="row 11111, column 0, which is too far"):
        models.mixture(y)
    with pytest.raises(ValueError, match="Row 11111 lies"):
        fit(model, mapped(tmp_path, y))


def test_a_checkpoint_or_posterior_of_another_family_is_not_taken(tmp_path):
    y = problems.four_blobs()[0]

    def run(family):
        model = models.mixture(y, family)
        return StickVI(model, progress_bar=False, checkpoint=tmp_path / "fit").run(KEY, y)

    interrupt(lambda: run(families.Gaussian), 3)
    with pytest.raises(ValueError, match="unfinished fit with other data"):
        run(families.StudentT)
    post = run(families.Gaussian)
    other = models.mixture(y, families.StudentT)
    np.testing.assert_array_equal(run(families.StudentT).losses, fit(other, y).losses)
    with pytest.raises(ValueError, match="another family"):
        StickVI(other, progress_bar=False).update(KEY, post, y)


def test_batches_must_be_alike_and_repeatable():
    y = problems.four_blobs()[0]
    frame, rng = pd.DataFrame(y, columns=["a", "b"]), np.random.default_rng(0)
    pieces = Batches([frame[:400], frame[400:][["b", "a"]]]).pieces(400)
    np.testing.assert_array_equal(np.vstack([read() for read in pieces]), y)
    once = iter([y])
    for source, message in (
        ([frame[:400], frame[400:].rename(columns={"a": "c"})], "row 400 has the columns"),
        ([frame[:400], y[400:]], "row 400 is of type ndarray"),
        (lambda: [y[:10], rng.permutation(y[10:])], "other rows from row 10"),
        (lambda: once, "a new iterator on each call"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(models.mixture(rows := Batches(source)), rows)


def test_small_clusters_far_from_the_large_ones_are_listed():
    """Each far row would merge cheaply with its partner, but not with the large cluster."""
    y = np.append(np.random.default_rng(0).normal(size=200), [100.0, 105.6])
    family = families.Gaussian(0.0, 1e-4, covariance=1.0)
    labels = fit(observing(lambda: DPMixture("mix", family, concentration=1.0)), y)["mix"].labels
    assert not np.isin(labels[200:], labels[:200]).any()
