import numpy as np
import pytest

from benchmarks.entry_points import MODELS
from tests.helpers import compilations, fit


@pytest.mark.parametrize("name", MODELS)
def test_a_second_fit_with_similar_rows_compiles_nothing(name):
    make, simulate, per_row, *_ = MODELS[name]
    for rows in 240, 270:
        y = simulate(np.random.default_rng(rows), rows, 2, 3)
        with compilations() as compiled:
            (summary,) = fit(make(y), y).values()
            assert len(getattr(summary, per_row)) == rows
    assert not compiled
