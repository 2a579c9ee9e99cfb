"""Recurring regimes, beside hmmlearn."""

from functools import partial
from pathlib import Path

import numpy as np


def share_wrong(truth, labels):
    """After the best one-to-one matching of states."""
    from scipy.optimize import linear_sum_assignment

    table = np.zeros((labels.max() + 1, truth.max() + 1))
    np.add.at(table, (labels, truth), 1)
    wrong = 1 - table[linear_sum_assignment(-table)].sum() / len(truth)
    return f"{wrong:.3f} of steps wrong, {len(np.unique(labels))} states"


def mocap(data):
    folder = Path(data) / "mocap6"
    table = np.loadtxt(folder / "sensor_data_per_tstep.csv", delimiter=",", skiprows=1)
    actions = np.loadtxt(folder / "actions_per_tstep.csv", str, delimiter=",", skiprows=1)[:, 2]
    series = [table[table[:, 0] == own, 2:] for own in np.unique(table[:, 0])]
    return series, np.unique(actions, return_inverse=True)[1]


def switching(steps, states, columns=2):
    """Unit normals around centres that lie 4 apart or more, with visits of about 50 steps."""
    rng = np.random.default_rng(0)
    centres = 4.0 * np.array([rng.permutation(states) for _ in range(columns)]).T
    truth = rng.integers(states, size=steps)[np.cumsum(rng.random(steps) < 0.02)]
    return rng.normal(centres[truth]), truth, centres


def one_series(steps, states, data):
    y, truth, _ = switching(steps, states)
    return [y], truth


def peer_fit(generate, states, data, differences=False):
    from hmmlearn.vhmm import VariationalGaussianHMM

    series, truth = generate(data)
    if differences:
        series = [np.diff(own, axis=0, prepend=own[:1]) for own in series]
    y, lengths = np.vstack(series), list(map(len, series))

    def run():
        peer = VariationalGaussianHMM(states, random_state=0, implementation="scaling")
        return peer.fit(y, lengths).predict(y, lengths)

    return run, partial(share_wrong, truth)


def our_fit(generate, data):
    import jax

    from numpyro_nonparam import StickVI, models

    series, truth = generate(data)

    def run():
        post = StickVI(models.regimes(series), progress_bar=False).run(jax.random.key(0), series)
        return np.hstack(post["regimes"].labels)

    return run, partial(share_wrong, truth)


def peer_pass(steps, states, implementation, data):
    """One EM iteration: likelihoods, forward-backward, statistics and the update."""
    from hmmlearn.hmm import GaussianHMM

    y, truth, centres = switching(steps, states)
    peer = GaussianHMM(states, "diag", n_iter=1, init_params="", implementation=implementation)
    peer.startprob_ = np.full(states, 1 / states)
    peer.transmat_ = 0.98 * np.eye(states) + 0.02 / states
    peer.means_, peer.covars_ = centres, np.ones_like(centres)
    peer._init(y)

    def run():
        peer._do_mstep(peer._do_estep(y, None)[0])

    return run, lambda _: share_wrong(truth, peer.predict(y))


def our_pass(steps, states, data):
    """The same work, with the bound and the update of the shared weights besides."""
    from numpyro_nonparam.allocations.chain import Chain, Concentrations
    from numpyro_nonparam.engine.regimes.ascent import Ascent, Steps
    from numpyro_nonparam.engine.threads import serial_blas
    from numpyro_nonparam.families import Gaussian

    y, truth, _ = switching(steps, states)
    family = Gaussian.from_data(y, covariance="diagonal")
    x, chain = family.encode(y), Chain(Concentrations(1.0, 1.0, 50.0))
    ascent = Ascent(Steps(family, x, np.ones(steps, bool), np.arange(steps) == 0), chain)
    statistics = np.eye(states)[:, truth[::10]] @ family.features(x[:, ::10]).T
    counts = chain.fit(np.diag(statistics[:, 0]), np.ones(states))
    hyper = family.tune(family.initial_hyper(), statistics)
    with serial_blas():
        start = ascent.restart(statistics, counts, hyper, tune=True)
    run = serial_blas()(lambda: ascent.step(start))
    return run, lambda state: share_wrong(truth, state.smoothed.probs.argmax(axis=0))


def passes(steps, states, implementations=("scaling",)):
    peers = {f"hmmlearn, {own}": partial(peer_pass, steps, states, own) for own in implementations}
    return peers | {"one pass": partial(our_pass, steps, states)}


def fits(generate, states, **options):
    return {
        f"hmmlearn, told {states} states": partial(peer_fit, generate, states, **options),
        "StickVI": partial(our_fit, generate),
    }


PROBLEMS = {
    "mocap-regimes": fits(mocap, 12, differences=True),
    "regimes-1k": fits(partial(one_series, 1000, 4), 4),
    "regimes-100k": fits(partial(one_series, 100_000, 10), 10),
    "hmm-pass": passes(100_000, 10, ("scaling", "log")),
    "hmm-pass-4-states": passes(100_000, 4),
    "hmm-pass-32-states": passes(100_000, 32),
    "hmm-pass-10k": passes(10_000, 10),
    "hmm-pass-1m": passes(1_000_000, 10),
}
