import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from numpyro_nonparam import Batches, families
from numpyro_nonparam.ops.batches import lazily
from numpyro_nonparam.ops.samples import sampled
from tests.scaling_helpers import batched, mapped

TABLE = np.arange(200.0).reshape(100, 2)


def dense(rows):
    return rows.toarray() if scipy.sparse.issparse(rows) else np.asarray(rows)


class OnDisk:
    """Like an HDF5 data set, it reads only slices."""

    shape = TABLE.shape

    def __getitem__(self, index):
        return TABLE[index.start : index.stop]


def refilled():
    buffer = np.empty((10, 2))
    for start in range(0, 100, 10):
        buffer[:] = TABLE[start : start + 10]
        yield buffer


@pytest.mark.parametrize(
    "source",
    [
        TABLE,
        OnDisk(),
        refilled,
        [TABLE[:1], TABLE[:0], TABLE[1:98].tolist(), TABLE[98:]],
        [pd.DataFrame(TABLE[:33]), pd.DataFrame(TABLE[33:])],
        [scipy.sparse.coo_array(TABLE[:33]), scipy.sparse.csc_matrix(TABLE[33:])],
    ],
    ids=["array", "slices", "one buffer", "uneven", "frames", "sparse"],
)
def test_any_source_gives_the_same_rows(source):
    rows = Batches(source).map(lambda piece: 2 * piece)
    assert rows.shape == (100, 2)
    pieces = [dense(read()) for read in list(rows.pieces(30))]
    assert [len(piece) for piece in pieces] == [30, 30, 30, 10]
    np.testing.assert_array_equal(np.vstack(pieces), 2 * TABLE)
    index = np.array([99, 0, 33, 32, 33])
    np.testing.assert_array_equal(dense(rows[index]), 2 * TABLE[index])


def test_sources_that_cannot_be_read_again_are_refused():
    with pytest.raises(TypeError, match="several times"):
        Batches(iter([TABLE]))
    with pytest.raises(ValueError, match="no rows"):
        Batches([])
    spent, rng = iter([TABLE, TABLE]), np.random.default_rng(0)
    with pytest.raises(ValueError, match="gave 0 of its 100 rows"):
        list(Batches(lambda: spent).pieces(30))
    with pytest.raises(ValueError, match="same order"):
        list(Batches(lambda: [rng.permutation(TABLE)]).pieces(30))
    with pytest.raises(ValueError, match="more than its 150 rows"):
        list(Batches([TABLE, TABLE], num_rows=150).pieces(30))
    with pytest.raises(ValueError, match=r"batch at row 100 has shape \(100, 1\)"):
        list(Batches([TABLE, TABLE[:, :1]]).pieces(30))
    with pytest.raises(ValueError, match="wrap a source of batches"):
        families.Gaussian.from_data(piece for piece in [TABLE])


def test_only_mapped_or_large_arrays_are_read_lazily(tmp_path):
    y = mapped(tmp_path, np.zeros((20_000, 3), np.float32))
    assert not lazily(np.asarray(y)[:, :2]).in_memory
    assert lazily(np.broadcast_to(0.0, (2**22, 3))).in_memory
    assert isinstance(lazily(np.array(y)), np.ndarray)


def test_a_sample_is_spread_evenly_and_keeps_tables_in_step():
    y = np.arange(200_000.0)
    with sampled(batched(y), -y) as (first, second):
        assert len(first) < len(y) / 4
        np.testing.assert_array_equal(first, -second)
        assert abs(first.mean() - y.mean()) < 4 * y.std() / len(first) ** 0.5


def test_a_prior_knows_every_level_of_a_stream():
    y = np.zeros(400_000, int)
    y[[7, 123_456, 399_999]] = 5, 6, 7
    assert families.Categorical.from_data(batched(y, 50_000)).levels == ((0, 5, 6, 7),)
