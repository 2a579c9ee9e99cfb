# SPDX-License-Identifier: Apache-2.0
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from numpyro_nonparam import truncation

DRAWS = 100_000


@pytest.mark.parametrize("size", [1, 2, 30, 100_000])
@pytest.mark.parametrize("concentration", [0.01, 1.0, 1e5])
@pytest.mark.parametrize("discount", [0.0, 1e-13, 1e-4, 0.5, 0.99])
def test_tail_mass_is_the_product_of_the_sticks_means(size, concentration, discount):
    left = concentration + discount * np.arange(1, size)
    expected = np.prod(left / (left + 1 - discount))
    assert_allclose(truncation.tail_mass(size, concentration, discount), expected, 1e-8, 1e-300)


@pytest.mark.parametrize(
    ("size", "concentration", "discount"), [(3, 0.1, 0.0), (10, 1.0, 0.0), (30, 1.0, 0.3)]
)
@pytest.mark.parametrize("num_rows", [1, 20])
def test_mixture_bound_covers_the_simulated_chance(size, concentration, discount, num_rows):
    left = concentration + discount * np.arange(1, size)
    tail = np.random.default_rng(0).beta(left, 1 - discount, (DRAWS, size - 1)).prod(1)
    chances = 1 - (1 - tail) ** num_rows
    bound = truncation.mixture_error_bound(size, concentration, discount, num_rows=num_rows)
    error = 5 * stats.sem(chances)
    assert chances.mean() - error < bound < (1 if num_rows == 1 else 3) * (chances.mean() + error)


@pytest.mark.parametrize(("size", "concentration"), [(5, 0.5), (25, 3.0)])
def test_feature_bound_covers_the_simulated_chance(size, concentration):
    fractions = np.random.default_rng(0).beta(concentration, 1, (20_000, 120))
    chances = 1 - np.prod((1 - fractions.cumprod(1)[:, size:]) ** 20, axis=1)
    bound = truncation.feature_error_bound(size, concentration, num_rows=20)
    assert chances.mean() - 5 * stats.sem(chances) < bound < 2 * chances.mean()


@pytest.mark.parametrize("concentration", [0.01, 1.0, 200.0])
@pytest.mark.parametrize("num_rows", [1, 10_000])
def test_sizes_are_the_smallest_that_will_do(concentration, num_rows):
    for discount in (0.0, 0.3):
        size = truncation.components_needed(concentration, discount, num_rows=num_rows)
        enough, too_few = (
            truncation.mixture_error_bound(k, concentration, discount, num_rows=num_rows)
            for k in (size, size - 1)
        )
        assert enough <= 1e-3 < too_few
    size = truncation.features_needed(concentration, tolerance=1e-5, num_rows=num_rows)
    enough, too_few = (
        truncation.feature_error_bound(k, concentration, num_rows=num_rows)
        for k in (size, size - 1)
    )
    assert enough <= 1e-5 < too_few


def test_a_heavy_tail_needs_a_huge_size():
    # At discount 1/2 and concentration 1 the product telescopes to 3 / (K + 2).
    assert_allclose(truncation.components_needed(1.0, 0.5, tolerance=1e-15), 3e15, rtol=1e-9)


@pytest.mark.parametrize(("concentration", "discount"), [(0.01, 0.0), (5.0, 0.0), (2.0, 0.6)])
def test_prior_on_the_number_of_clusters(concentration, discount):
    n = 3000
    if discount:
        ratio = special.poch(concentration + n, discount) / special.poch(concentration, discount)
        mean = concentration / discount * (ratio - 1)
    else:
        mean = concentration * (special.psi(concentration + n) - special.psi(concentration))
    probs = truncation.num_clusters_probs(n, concentration, discount)
    assert_allclose([probs.sum(), probs @ np.arange(n + 1)], [1, mean], rtol=1e-9)
    assert_allclose(truncation.expected_num_clusters(n, concentration, discount), mean, rtol=1e-9)
    assert_allclose(truncation.concentration_for(mean, n, discount), concentration, rtol=1e-7)


def test_small_priors_on_the_number_of_clusters():
    assert_allclose(truncation.num_clusters_probs(4, 1.0) * 24, [0, 6, 11, 6, 1])
    assert_allclose(truncation.num_clusters_probs(1, 1.0), [0, 1])


def test_check_warns_only_when_no_component_is_spare():
    assert truncation.check([[5, 0, 3], [0, 8, 0]]) == (False, 0.0, 2)
    with pytest.warns(truncation.TruncationWarning, match="truncation of 6"):
        assert truncation.check([[5, 1, 2], [0, 8, 0]]) == (True, 0.5, 3)


def test_prune_keeps_weights_and_atoms_together():
    atoms = {"loc": np.arange(8.0).reshape(4, 2), "scale": np.arange(4.0)}
    pruned = truncation.prune([30, 0.5, 60, 9.5], atoms, min_weight=0.1)
    assert_allclose(pruned.weights, [2 / 3, 1 / 3])
    assert_allclose(pruned.atoms["loc"], [[4, 5], [0, 1]])
    assert_allclose(pruned.dropped_mass, 0.1)
    assert truncation.prune([0.4, 0.6], min_weight=0.9).indices.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: truncation.tail_mass(0, 1.0), "truncation"),
        (lambda: truncation.components_needed(-1.0), "concentration"),
        (lambda: truncation.components_needed(1.0, 1.0), "discount"),
        (lambda: truncation.components_needed(1.0, 0.999), "discount"),
        (lambda: truncation.features_needed(1.0, tolerance=0), "tolerance"),
        (lambda: truncation.concentration_for(10, 10), "num_clusters"),
        (lambda: truncation.concentration_for(2, 1000, 0.5), "num_clusters"),
        (lambda: truncation.check([1.0, np.nan]), "counts"),
        (lambda: truncation.prune([0.0, 0.0]), "weights"),
        (lambda: truncation.prune([0.5, 0.5], np.zeros(3)), "atoms"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        call()


@pytest.mark.parametrize("discount", [0.0, 1e-4, 0.5])
@pytest.mark.parametrize("concentration", [0.01, 3.0, 1e5])
def test_the_mean_count_for_many_rows_follows_the_seating_rule(concentration, discount):
    before, after = (
        truncation.expected_num_clusters(n, concentration, discount) for n in (10_000, 10_001)
    )
    opened = (concentration + discount * before) / (concentration + 10_000)
    assert after == pytest.approx(before + opened, rel=1e-6)
    assert before < truncation.expected_num_clusters(10**9, concentration, discount) < 10**9
