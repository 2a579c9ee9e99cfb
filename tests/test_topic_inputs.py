# SPDX-License-Identifier: Apache-2.0

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from numpyro_nonparam import Batches, models
from tests.helpers import fit
from tests.topic_helpers import (
    corpus,
    fit_topics,
)

WORDS = [f"w{column}" for column in range(100)]
COUNTS = corpus(documents=30)


@pytest.fixture(scope="module")
def post():
    return fit_topics(COUNTS)


def _scrambled(counts):
    """Unsorted, with repeated and explicitly zero entries."""
    entries = counts.tocoo()
    rows, columns = (np.tile(own, 2)[::-1] for own in entries.coords)
    values = np.append(entries.data - 1, np.ones(entries.nnz))[::-1]
    return scipy.sparse.coo_matrix((values, (rows, columns)), counts.shape)


@pytest.mark.parametrize(
    "convert",
    [
        _scrambled,
        scipy.sparse.csc_matrix,
        lambda counts: counts.toarray().astype(np.uint8),
        lambda counts: counts.toarray().tolist(),
        lambda counts: jax.device_put(counts.toarray()),
        lambda counts: pd.DataFrame(counts.toarray(), columns=WORDS, dtype="Int64"),
        lambda counts: pd.DataFrame(counts.toarray(), dtype=pd.SparseDtype(int, 0)),
    ],
)
def test_any_container_gives_the_same_fit(post, convert):
    found = fit_topics(convert(COUNTS))["topics"].topics
    np.testing.assert_array_equal(found, post["topics"].topics)


def test_a_frame_is_matched_by_name():
    frame = pd.DataFrame(COUNTS.toarray(), columns=WORDS)
    post = fit_topics(frame)
    shuffled = post.on(frame[WORDS[::-1]])["topics"]
    np.testing.assert_array_equal(shuffled.proportions, post["topics"].proportions)


def test_a_frame_without_names_is_matched_by_position(post):
    named = fit_topics(pd.DataFrame(COUNTS.toarray()), vocabulary=WORDS)
    np.testing.assert_array_equal(named["topics"].topics, post["topics"].topics)
    with pytest.raises(ValueError, match="no column for 98 of the vocabulary's words"):
        named.on(pd.DataFrame({"w0": [1], "w1": [2]}))


def test_other_forms_of_a_corpus_are_told_how_to_convert(post):
    for use in models.topics, post.on:
        for documents in [[], [(0, 1), (2, 3)]], ["a b", "c"], [["a", "b"], ["c"]]:
            with pytest.raises(ValueError, match="corpus2csc"):
                use(documents)
    batches = Batches([COUNTS])
    with pytest.raises(TypeError, match="Stack them as a sparse matrix"):
        models.topics(batches)
    with pytest.raises(TypeError, match="Stack them as a sparse matrix"):
        fit(post.model, batches)


@pytest.mark.parametrize("convert", [np.array, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("value", [-1.0, 2.5, np.nan, np.inf])
def test_what_is_not_a_count_is_refused(post, convert, value):
    counts = np.ones((3, 100))
    counts[1, 7] = value
    for use in models.topics, post.on:
        with pytest.raises(ValueError, match=f"`counts` holds {value} at row 1, column 7"):
            use(convert(counts))


def test_wrong_shapes_are_refused(post):
    for wrong in COUNTS[:, :99], np.ones((2, 101)), np.ones(100):
        with pytest.raises(ValueError, match="the vocabulary has 100 words"):
            post.on(wrong)
    with pytest.raises(ValueError, match="a row for each document"):
        models.topics(np.ones(4))
    with pytest.raises(ValueError, match="hold no words"):
        fit_topics(np.zeros((3, 4)))
