# SPDX-License-Identifier: Apache-2.0

import jax
import numpy as np
import pytest

from numpyro_nonparam import StickVI, models
from tests.scaling_helpers import interrupt, launch, results
from tests.topic_helpers import (
    DISJOINT,
    corpus,
    distances,
    fit_topics,
)

KEY = jax.random.key(0)


def test_new_documents_continue_a_fit():
    first = corpus(DISJOINT[:4], 200)
    fitter = StickVI(models.topics(first), progress_bar=False)
    post = fitter.run(KEY, first)
    places = distances(DISJOINT[:4], post["topics"].topics).argmin(axis=1)
    # Two of the topics are absent from the second batch, and the third is mostly a new one.
    for size, topics in (4, DISJOINT[:2]), (5, DISJOINT[[3, 4, 4, 4]]), (5, DISJOINT):
        post = fitter.update(KEY, post, corpus(topics, 300, seed=size))
        apart = distances(DISJOINT[:size], post["topics"].topics)
        assert post["topics"].num_topics == size
        assert apart.argmin(axis=1).tolist() == [*places, 4][:size]
        assert apart.min(axis=1).max() < 0.1


def test_an_update_learns_the_smoothing_of_all_the_documents():
    topics = np.random.default_rng(1).dirichlet(np.full(300, 0.05), 8)
    first = corpus(topics[:2], 50, 60, 0.3)
    fitter = StickVI(models.topics(first), progress_bar=False)
    post = fitter.update(KEY, fitter.run(KEY, first), corpus(topics, 400, 60, 0.3))
    assert post["topics"].num_topics == 8
    # It rests on about 500 occupied cells, so its standard error is about 5%.
    assert post["topics"].smoothing == pytest.approx(0.05, rel=0.15)


@pytest.mark.parametrize("share", [0.1, 0.6, 1.0])
def test_an_interrupted_fit_resumes_to_the_same_result(tmp_path, share):
    model = models.topics(counts := corpus())

    def run(path=tmp_path / "checkpoint"):
        return StickVI(model, progress_bar=False, checkpoint=path).run(KEY, counts)

    whole, steps = interrupt(lambda: run(None), None)
    interrupt(run, int(share * steps))
    resumed, left = interrupt(run, None)
    assert left < steps or share < 0.5
    np.testing.assert_array_equal(resumed.losses, whole.losses)
    np.testing.assert_array_equal(resumed["topics"].topics, whole["topics"].topics)


@pytest.mark.slow
def test_two_processes_reach_the_fit_of_one(tmp_path):
    post = fit_topics(corpus())
    # The second run finds the first one's checkpoint, and shares the documents out otherwise.
    for cut in 100, 250:
        for found in results(launch("topics", cut, tmp_path / "checkpoint", processes=2)):
            np.testing.assert_allclose(found["topics"], post["topics"].topics, atol=1e-4)
            np.testing.assert_allclose(found["loss"], post.losses[-1], rtol=1e-5)
