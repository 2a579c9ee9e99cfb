import jax
import pytest


# JAX keeps thousands of small programs, each in memory mappings of its own, and the whole suite
# would pass Linux's limit on those.
@pytest.fixture(autouse=True, scope="module")
def forget_compilations_after_module():
    yield
    jax.clear_caches()
