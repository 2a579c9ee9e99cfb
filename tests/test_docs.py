"""The Python blocks of the README and the manual run, in order, as written."""

import pytest

from docs import pages


@pytest.mark.slow
@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_page_runs_and_draws_its_pictures(page):
    assert pages.run(page) == page.read_text().count("\n![")
