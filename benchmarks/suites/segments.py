"""Change points, beside the PELT of ruptures with a linear cost."""

from functools import partial

import numpy as np

from benchmarks import segment_problems as problems


def ours():
    import jax

    from numpyro_nonparam import StickVI, models

    def find(y):
        post = StickVI(models.change_points(y), progress_bar=False).run(jax.random.key(0), y)
        return post["segments"].change_points.tolist()

    return find


def pelt():
    """Lines in time, at BIC's penalty for a noise level that is taken from the differences."""
    import ruptures

    def find(y):
        steps, noise = len(y), np.diff(y).std() / 2**0.5
        table = np.c_[y / noise, np.ones(steps), np.linspace(-1, 1, steps)]
        return ruptures.Pelt(model="linear").fit(table).predict(pen=3 * np.log(steps))[:-1]

    return find


def annotated(method, data, irregular=False):
    series = problems.annotated(data)
    chosen = [own for name, own in series.items() if (name in problems.IRREGULAR) == irregular]
    find = method()

    def describe(found):
        scores = [
            (problems.covering(marks, own, len(y)), problems.f1(marks, own))
            for (y, marks), own in zip(chosen, found, strict=True)
        ]
        return "covering {:.3f}, F1 {:.3f}".format(*np.mean(scores, axis=0))

    return lambda: [find(y) for y, _ in chosen], describe


def long_series(steps, length, method, data):
    y, truth = problems.broken_lines(steps, length)

    def describe(found):
        return f"{len(found)} changes; {problems.matches(truth, found)} of the true {len(truth)}"

    return partial(method(), y), describe


def simulated(data):
    """The series on which the defaults were checked, with seeds that were not used for that."""
    find, seeds = ours(), range(1000, 1020)

    def count():
        return {
            name: sum(len(find(make(np.random.default_rng(seed)))) == changes for seed in seeds)
            for name, (make, changes) in problems.SIMULATED.items()
        }

    return count, lambda right: "; ".join(f"{name}: {own}" for name, own in right.items())


def _sized(steps, length, with_peer=True):
    methods = {"ruptures": pelt, "StickVI": ours} if with_peer else {"StickVI": ours}
    return {name: partial(long_series, steps, length, own) for name, own in methods.items()}


PROBLEMS = {
    "annotated-changes": {
        "ruptures": partial(annotated, pelt),
        "StickVI": partial(annotated, ours),
    },
    "annotated-irregular": {"StickVI": partial(annotated, ours, irregular=True)},
    "simulated-changes": {"StickVI": simulated},
    "lines-10k": _sized(10_000, 1000, with_peer=False),
    "lines-100k": _sized(100_000, 1000),
    "lines-1m": _sized(1_000_000, 1000, with_peer=False),
    "short-lines-10k": _sized(10_000, 100, with_peer=False),
    "short-lines-100k": _sized(100_000, 100),
    "one-line-10k": _sized(10_000, 10_000, with_peer=False),
    "one-line-100k": _sized(100_000, 100_000, with_peer=False),
}
