"""Each move alone leaves an enumerated posterior invariant."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax import lax
from jax.scipy.stats import norm

from numpyro_nonparam import families
from numpyro_nonparam.engine.gibbs import collapsed
from numpyro_nonparam.engine.gibbs.collapsed import Collapsed, natural_at, of_leading
from numpyro_nonparam.engine.gibbs.explicit import Explicit
from numpyro_nonparam.engine.gibbs.restaurant import Restaurant, count, reassign
from numpyro_nonparam.engine.gibbs.schedule import sequential_sweep
from numpyro_nonparam.ops.partitions import canonical_labels
from tests.sampler_helpers import exact_posterior, normal_evidence

Y, SD, CAPACITY, CHAINS = np.array([-1.0, -0.6, 0.1, 0.3, 1.2]), 0.5, 6, 10_000
PRIORS = [(1.5, 0.0), (0.4, 0.6)]
FAMILY = families.Gaussian(0.0, SD**2, covariance=SD**2)


def conjugate():
    return Collapsed(FAMILY, jnp.asarray(FAMILY.encode(Y)), FAMILY.features, CAPACITY)


def own(atoms, labels):
    return norm.logpdf(Y, atoms[labels, 0], SD)


EXPLICIT = Explicit(lambda atoms: norm.logpdf(atoms[:, 0]), own, np.ones(1))


def collapsed_seat(key, restaurant, atoms, labels):
    return atoms, conjugate().seat(key, restaurant, {}, labels, conjugate().statistics(labels))[0]


def collapsed_split_merge(key, restaurant, atoms, labels):
    return atoms, conjugate().split_merge(key, restaurant, {}, labels)[0]


def all_at_once(key, restaurant, atoms, labels):
    # So few leading components leave many rows in later ones, where a truncation would show.
    moves, keys = conjugate(), jax.random.split(key, 3)
    leading = restaurant.leading(keys[0], count(labels, CAPACITY), 3)
    statistics = of_leading(moves.statistics(labels), leading)
    natural = natural_at(FAMILY, {}, statistics, moves.draw_atoms(keys[1], {}, statistics))
    return atoms, reassign(labels, leading, CAPACITY, moves.choose(keys[2], leading, natural))[0]


def sweep_in_few_slots(key, restaurant, atoms, labels):
    return atoms, sequential_sweep(key, conjugate(), 2, restaurant, {}, labels)


def auxiliary_seat(key, restaurant, atoms, labels):
    return atoms, restaurant.seat(key, labels, norm.logpdf(Y, atoms, SD))


def update_atoms(key, restaurant, atoms, labels):
    return EXPLICIT.update_atoms(key, atoms, labels), labels


def atom_posteriors(labels):
    members = labels[:, None] == np.arange(CAPACITY)[:, None]
    precision = 1 + members.sum(axis=2) / SD**2
    return members @ Y / SD**2 / precision, precision**-0.5


def check(move, prior, moves_labels=True, keeps_atoms=False):
    rng, (known, chances) = (
        np.random.default_rng(0),
        exact_posterior(len(Y), normal_evidence(Y, SD), *prior),
    )
    start = rng.choice(known, CHAINS, p=chances)
    # Slots in random order, with a draw from the base measure in each empty one.
    slots = rng.permuted(np.tile(np.arange(CAPACITY, dtype=np.int32), (CHAINS, 1)), axis=1)
    labels = np.take_along_axis(slots, start, axis=1)
    atoms = rng.normal(*atom_posteriors(labels))[..., None].astype(np.float32)

    def chain(key, *state):
        restaurant = Restaurant(*map(jnp.asarray, prior))
        keys = jax.random.split(key, 6)
        return lax.scan(lambda state, key: (move(key, restaurant, *state), None), state, keys)[0]

    keys = jax.random.split(jax.random.key(0), CHAINS)
    new_atoms, labels = jax.device_get(jax.jit(jax.vmap(chain))(keys, atoms, labels))
    ends = np.asarray(canonical_labels(labels))
    changed = (ends != start).any(axis=1) if moves_labels else (new_atoms != atoms).any(axis=(1, 2))
    assert changed.mean() > 0.4
    counts = (ends[:, None] == known).all(axis=2).sum(axis=0)
    assert scipy.stats.chisquare(counts, CHAINS * chances).pvalue > 1e-4
    sizes = known.max(axis=1)
    by_size = np.bincount(sizes, counts), CHAINS * np.bincount(sizes, chances)
    assert scipy.stats.chisquare(*by_size).pvalue > 1e-4
    if keeps_atoms:
        mean, sd = atom_posteriors(labels)
        scores = ((new_atoms[..., 0] - mean) / sd)[np.arange(CHAINS), labels[:, 0]]
        assert scipy.stats.kstest(scores, "norm").pvalue > 1e-4


@pytest.mark.parametrize("prior", [pytest.param(PRIORS[0], marks=pytest.mark.slow), PRIORS[1]])
@pytest.mark.parametrize("move", [collapsed_seat, collapsed_split_merge, all_at_once])
def test_conjugate_moves(move, prior):
    check(move, prior)


@pytest.mark.parametrize("prior", [pytest.param(PRIORS[0], marks=pytest.mark.slow), PRIORS[1]])
@pytest.mark.parametrize(
    "move", [auxiliary_seat, EXPLICIT.split_merge], ids=["seat", "split_merge"]
)
def test_explicit_moves(move, prior):
    check(move, prior, keeps_atoms=True)


@pytest.mark.slow
def test_a_sweep_whose_rounds_often_lack_slots():
    check(sweep_in_few_slots, PRIORS[0])


def test_atom_updates():
    check(update_atoms, PRIORS[0], moves_labels=False, keeps_atoms=True)


@pytest.mark.slow
@pytest.mark.parametrize("move", [collapsed_split_merge, all_at_once])
def test_moves_by_chunks_and_planned_on_a_subsample(move, monkeypatch):
    monkeypatch.setattr(collapsed, "_CHUNK", 2)
    monkeypatch.setattr(collapsed, "_PLANNING_ROWS", 3)
    check(move, PRIORS[1])


def test_log_prob_is_the_seating_probability_less_its_constant():
    counts, (concentration, discount) = np.array([3, 0, 200_000, 1]), PRIORS[1]
    sizes, gammaln = counts[counts > 0], scipy.special.gammaln
    expected = np.log(concentration + discount * np.arange(1, 3)).sum()
    expected += (gammaln(sizes - discount) - gammaln(1 - discount) - gammaln(sizes)).sum()
    total = counts.sum()
    expected += gammaln(concentration + 1) - gammaln(concentration + total) + gammaln(total)
    found = jax.jit(Restaurant.log_prob)(Restaurant(concentration, discount), counts)
    assert found == pytest.approx(expected, abs=1e-4)
