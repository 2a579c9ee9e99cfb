# SPDX-License-Identifier: Apache-2.0
import jax
import pytest


@pytest.fixture(params=["float32", "float64"])
def rtol(request):
    """Run the test in each float type, and give it a relative tolerance to match."""
    with jax.enable_x64(request.param == "float64"):
        yield 1e-9 if request.param == "float64" else 1e-4
