"""The Markov recursions, against a sum over every path and against a plain loop in logs."""

from itertools import product

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

from numpyro_nonparam.engine.threads import spread
from numpyro_nonparam.ops.markov import forward, sample_backward, sample_path
from numpyro_nonparam.ops.smoothing import smooth


def problem(size, steps, firsts=(), sharpness=1.0, stickiness=0.0):
    rng = np.random.default_rng(steps)
    transitions = rng.dirichlet(np.ones(size), size) + stickiness * np.eye(size)
    return (
        sharpness * rng.normal(size=(size, steps)),
        rng.dirichlet(np.ones(size)),
        transitions / transitions.sum(axis=1, keepdims=True),
        np.isin(np.arange(steps), (0, *firsts)),
    )


def enumerated(log_likelihoods, initial, transitions, starts):
    """Every path, its posterior chance, and the log evidence."""
    size, steps = log_likelihoods.shape
    paths = np.array(list(product(range(size), repeat=steps)))
    chances = np.where(starts, initial[paths], transitions[np.roll(paths, 1, axis=1), paths])
    log_joint = (np.log(chances) + log_likelihoods[paths, np.arange(steps)]).sum(axis=1)
    return paths, np.exp(log_joint - logsumexp(log_joint)), logsumexp(log_joint)


@pytest.mark.parametrize(
    ("size", "steps", "firsts"),
    [(3, 1, ()), (1, 5, ()), (3, 8, ()), (3, 9, (4, 8)), (2, 17, (7, 8)), (2, 16, ())],
)
def test_smoothing_matches_enumeration(size, steps, firsts):
    log_likelihoods, initial, transitions, starts = problem(size, steps, firsts)
    # Variational weights sum to less than 1.
    arguments = log_likelihoods, 0.7 * initial, transitions**1.2, starts
    paths, chances, evidence = enumerated(*arguments)
    found = smooth(*arguments, differ=1 - np.eye(size))
    states = np.eye(size)[paths]
    pairs = np.einsum("p,ptj,ptk->tjk", chances, np.roll(states, 1, axis=1), states)
    pairs[starts] = 0
    np.testing.assert_allclose(found.log_evidence.sum(), evidence, 1e-12)
    np.testing.assert_allclose(found.probs, np.einsum("p,ptk->kt", chances, states), 1e-10)
    np.testing.assert_allclose(found.moves, pairs.sum(axis=0), 1e-10)
    np.testing.assert_allclose(found.changes, (pairs * (1 - np.eye(size))).sum((1, 2)), 1e-10)


@pytest.mark.parametrize(
    ("sharpness", "stickiness"), [(0.01, 1e4), (1.0, 10.0), (300.0, 1e9)], ids=str
)
def test_long_series_match_a_loop_in_logs(sharpness, stickiness):
    size, steps = 17, 3500
    log_likelihoods, initial, transitions, starts = problem(
        size, steps, (16, 1700), sharpness, stickiness
    )
    log_likelihoods[:, 500:900] = 0
    ahead, behind = np.zeros((2, steps, size))
    weights = np.where(starts[:, None, None], np.log(initial), np.log(transitions))
    ahead[0] = np.log(initial) + log_likelihoods[:, 0]
    for t in range(1, steps):
        ahead[t] = np.logaddexp.reduce(ahead[t - 1, :, None] + weights[t]) + log_likelihoods[:, t]
        behind[-t - 1] = np.logaddexp.reduce(weights[-t] + log_likelihoods[:, -t] + behind[-t], 1)
    evidence = logsumexp(ahead, axis=1)

    found = smooth(log_likelihoods, initial, transitions, starts, each=spread)
    np.testing.assert_allclose(found.log_evidence.cumsum(), evidence, 1e-9, 1e-9)
    np.testing.assert_allclose(found.probs.T, np.exp(ahead + behind - evidence[-1]), atol=1e-7)
    np.testing.assert_allclose(found.moves.sum(axis=0), found.probs[:, ~starts].sum(axis=1))


def test_filter_and_its_gradient_match_enumeration():
    log_likelihoods, *rest = problem(3, 7, (3,))
    log_likelihoods[1, 2] = -np.inf
    paths, chances, evidence = enumerated(log_likelihoods, *rest)
    total, gradient = jax.value_and_grad(lambda own: forward(own, *rest)[1].sum())(
        log_likelihoods.T
    )
    np.testing.assert_allclose(total, evidence, 1e-5)
    np.testing.assert_allclose(gradient, np.tensordot(chances, np.eye(3)[paths], 1), atol=1e-5)


def test_an_impossible_step_has_no_density():
    log_likelihoods, *rest = problem(3, 4)
    log_likelihoods[:, 1] = -np.inf
    assert np.isneginf(forward(log_likelihoods.T, *rest)[1]).tolist() == [False, True, False, False]


@pytest.mark.parametrize("posterior", [True, False])
def test_drawn_paths_match_enumeration(posterior):
    log_likelihoods, initial, transitions, starts = problem(2, 5, (3,))
    _, chances, _ = enumerated(log_likelihoods * posterior, initial, transitions, starts)
    filtered, count = forward(log_likelihoods.T, initial, transitions, starts)[0], 40_000
    draw, given = (sample_backward, filtered) if posterior else (sample_path, initial)
    keys = jax.random.split(jax.random.key(0), count)
    paths = np.asarray(jax.vmap(lambda key: draw(key, given, transitions, starts))(keys))
    shares = np.bincount(paths @ 2 ** np.arange(5)[::-1], minlength=32) / count
    assert np.all(np.abs(shares - chances) < 4 * np.sqrt(chances / count) + 1 / count)
