# SPDX-License-Identifier: Apache-2.0

import numpy as np
import numpyro
import pandas as pd
import pytest

from numpyro_nonparam import HDP, families, models
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import fit
from tests.topic_helpers import (
    by_site,
    three_sites,
)


def test_sites_share_their_clusters():
    y, site = three_sites()
    summary = fit(by_site(families.Gaussian.from_data(y)), y, site)["mix"]
    order = np.argsort(summary.atoms["loc"])
    assert summary.num_clusters == 3
    assert summary.groups == ["east", "north", "west"]
    np.testing.assert_allclose(summary.atoms["loc"][order], [-6, 0, 6], atol=0.3)
    expected = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 1]]) / 2
    np.testing.assert_allclose(summary.proportions[:, order], expected, atol=0.03)
    assert np.mean(order[np.repeat([0, 1, 1, 2, 2, 0], 50)] == summary.labels) > 0.99


def test_groups_tell_apart_clusters_that_pooling_hides():
    y, site = np.random.default_rng(0).normal(np.repeat([0.0, 1.2] * 3, 100)), np.arange(600) // 100
    family = families.Gaussian.from_data(y)
    assert fit(models.mixture(y), y)["mix"].num_clusters == 1
    summary = fit(by_site(family), y, site)["mix"]
    np.testing.assert_allclose(np.sort(summary.atoms["loc"]), [0, 1.2], atol=0.2)


@pytest.mark.parametrize(("groups", "rows"), [(1000, 20), (50, 200)])
def test_clusters_that_overlap_within_groups_are_counted(groups, rows):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(rows, rng.dirichlet(np.full(4, 0.3), groups))
    y = rng.normal(np.tile([0, 1.2, 8, 16], groups).repeat(counts.ravel()))
    summary = fit(by_site(families.Gaussian.from_data(y)), y, np.arange(len(y)) // rows)["mix"]
    np.testing.assert_allclose(np.sort(summary.atoms["loc"]), [0, 1.2, 8, 16], atol=0.25)
    assert 1 / 2 < summary.group_concentration / 1.2 < 2


@pytest.mark.parametrize("family", [families.Gaussian, families.StudentT])
def test_sites_with_missing_cells(family):
    (y, site), rng = three_sites(), np.random.default_rng(1)
    table = np.where(rng.random((300, 2)) < 0.1, np.nan, np.c_[y, rng.normal(np.abs(y))])
    summary = fit(by_site(family.from_data(table)), table, pd.Series(site))["mix"]
    np.testing.assert_allclose(np.sort(summary.proportions), [[0, 0.5, 0.5]] * 3, atol=0.07)


def test_a_cap_on_sites_clusters_warns():
    y, site = three_sites()
    with pytest.warns(TruncationWarning, match="cap of 2"):
        post = fit(by_site(families.Gaussian.from_data(y), truncation=2), y, site)
    assert post["mix"].num_clusters == 2


@pytest.mark.parametrize("groups", [1, 5, 200])
def test_groups_that_are_alike_make_no_clusters(groups):
    y = np.random.default_rng(0).normal(size=(600, 2))
    summary = fit(by_site(families.Gaussian.from_data(y)), y, np.arange(600) % groups)["mix"]
    assert summary.num_clusters == 1


def test_new_rows_use_their_sites_proportions():
    y, site = three_sites()
    post = fit(by_site(families.Gaussian.from_data(y)), y, site)
    new = post.on(np.array([0.0, 0.0, 6.0, np.nan]), ["west", "north", "south", "north"])["mix"]
    assert new.groups == ["north", "south", "west"]
    np.testing.assert_allclose(new.proportions[[0, 2]], post["mix"].proportions[1:])
    assert new.proportions[1].argmax() == new.labels[2] == post["mix"].atoms["loc"].argmax()
    assert new.log_density[1] - new.log_density[0] > 4
    np.testing.assert_allclose(new.probs[3], new.proportions[0], atol=0.02)
    assert new.imputed[3] == pytest.approx(3, abs=0.3)
    grid = np.linspace(-60, 60, 4001)
    for name in "east", "south":
        density = np.exp(post.on(grid, [name] * len(grid))["mix"].log_density)
        assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.01)


def test_regressions_and_counts_are_shared_too():
    rng, site = np.random.default_rng(0), np.repeat([0, 1, 2], 100)
    x = rng.uniform(1, 3, 300)
    lines = np.repeat([2, -1, 2, 2, -1, -1], 50) * x + rng.normal(0, 0.2, 300)
    counts = rng.poisson(np.repeat([2, 30, 2, 2, 30, 30], 50) * x)
    regression = families.LinearRegression.from_data(x, lines)
    for y, family in (lines, regression), (counts, families.Poisson.from_data(counts, exposure=x)):

        def model(y, family=family):
            mix = HDP("mix", family, 3)
            with numpyro.plate("rows", len(y)):
                numpyro.sample("y", mix[site].given(x), obs=y)

        proportions = np.sort(fit(model, y)["mix"].proportions)
        np.testing.assert_allclose(proportions, [[0.5, 0.5], [0, 1], [0, 1]], atol=0.03)
