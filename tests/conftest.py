import itertools

import jax
import pytest

_SLOW_TESTS = itertools.count(1)


# JAX keeps thousands of compiled programs, each in memory mappings of its own, and the whole suite
# would pass Linux's limit on those.
@pytest.fixture(autouse=True)
def forget_compilations(request):
    yield
    if request.node.get_closest_marker("slow") and next(_SLOW_TESTS) % 20 == 0:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def forget_compilations_after_module():
    yield
    jax.clear_caches()
