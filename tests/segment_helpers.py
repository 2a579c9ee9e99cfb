"""For tests of change points: enumeration with evidence that SciPy computes, and short fits."""

from itertools import pairwise, product

import numpy as np
from scipy import signal, stats
from scipy.special import betaln, logsumexp

from numpyro_nonparam import models
from tests.helpers import fit


def regression_evidence(y, design, loc, precision, df, scale):
    """A normal-inverse-gamma regression's data are jointly Student-t."""
    seen = ~np.isnan(y)
    y, design = y[seen], design[seen]
    if not len(y):
        return 0.0
    shape = scale / df * (np.eye(len(y)) + design / precision @ design.T)
    return stats.multivariate_t(design @ loc, shape, df=df).logpdf(y)


class Enumeration:
    """:param evidence: from a segment's start and end to its log evidence."""

    def __init__(self, steps, evidence, hazard=None):
        table = {(s, e): evidence(s, e) for e in range(steps + 1) for s in range(e)}
        self.flags = np.array([(0, *rest) for rest in product([0, 1], repeat=steps - 1)])
        counts = self.flags.sum(axis=1)
        if hazard is None:
            logs = betaln(1 + counts, 2 * steps - 1 - counts) - betaln(1, steps)
        else:
            logs = counts * np.log(hazard) + (steps - 1 - counts) * np.log1p(-hazard)
        logs += [
            sum(table[ends] for ends in pairwise([0, *np.flatnonzero(flags), steps]))
            for flags in self.flags
        ]
        self.log_evidence = logsumexp(logs)
        self.probs = np.exp(logs - self.log_evidence)
        self.change_probs = self.probs @ self.flags
        self.count_probs = np.bincount(counts + 1, self.probs)
        self.best = np.flatnonzero(self.flags[logs.argmax()])


def segment(y, *x, **options):
    return fit(models.change_points(y, *x, **options), y, *x)["segments"]


def near(found, truth, margin=2):
    return len(found) == len(truth) and np.all(np.abs(np.subtract(found, truth)) <= margin)


def autoregressive(rng, steps, coefficient):
    noise = signal.lfilter([1], [1, -coefficient], rng.normal(size=steps + 100))[100:]
    return noise * np.sqrt(1 - coefficient**2)
