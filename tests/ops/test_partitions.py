# SPDX-License-Identifier: Apache-2.0
import numpy as np

from numpyro_nonparam.ops.partitions import canonical_labels, left_order


def test_canonical_labels_count_first_appearances():
    labels = np.random.default_rng(0).integers(-3, 9, (20, 15))
    for row, actual in zip(labels.tolist(), canonical_labels(labels).tolist(), strict=True):
        seen = list(dict.fromkeys(row))
        assert actual == [seen.index(label) for label in row]


def test_left_order_sorts_columns_too_long_for_one_integer():
    matrices = (np.random.default_rng(0).random((10, 80, 7)) < 0.02).astype(int)
    for matrix, actual in zip(matrices, np.asarray(left_order(matrices)), strict=True):
        assert actual.T.tolist() == sorted(matrix.T.tolist(), reverse=True)
