# SPDX-License-Identifier: Apache-2.0
"""Learning a Gaussian family's prior from the clusters themselves."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.families.covariance import Diagonal
from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.ops.arrays import Array, namespace

# Left free, the prior turns outliers and lumps within a cluster into clusters. Two limits say what
# a cluster is. One is ``least_rows`` below. The other is that the prior spreads the means over at
# least this squared distance, in cluster widths.
_LEAST_SPREAD = 200

_SPREAD_GRID = np.arange(-50, 5, 0.02)
_SPREADS = np.exp(_SPREAD_GRID)


@dataclass(frozen=True)
class LearnedScale:
    r"""
    A hyperprior on the normal-inverse-Wishart, in working units. One site, ``log_hyper``, holds
    the logs of independent unit exponentials :math:`(g, e, v_1, v_2, \ldots)`, and

    .. math:: \kappa = \frac{M}{200} \frac{g}{1 + g}, \qquad \nu = b + r + 10 D e, \qquad
        \Psi = \nu \, \mathrm{diag}(v),

    where :math:`b` is :math:`D` for full covariances and otherwise 1. So :math:`v` is the typical
    cluster's variance as a share of the data's, and can be as small as the clusters need. It counts
    as at least :math:`r`, ``least_rows``, rows of every cluster.
    """

    structure: Diagonal
    least_rows: int
    coefficients: int
    """How many numbers a component's mean has, :math:`M`."""

    def hyperpriors(self) -> dict[str, Distribution]:
        logs = LogGamma(np.ones(2 + self.structure.variances), validate_args=False)
        return {"log_hyper": logs.to_event(1)}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        logs = hyper["log_hyper"]
        return (logs - namespace(logs).exp(logs)).sum()

    def initial(self) -> Hyper:
        return {"log_hyper": np.log([1.0, 0.1] + [0.1] * self.structure.variances)}

    def _mean_precision(self, g: Array) -> Array:
        return self.coefficients / _LEAST_SPREAD * g / (1 + g)

    def prior(self, hyper: Hyper) -> tuple[Array, Array, Array]:
        """The mean precision, the degrees of freedom and the root of the scale."""
        structure, xp = self.structure, namespace(hyper["log_hyper"])
        values = xp.exp(hyper["log_hyper"])
        df = structure.block + self.least_rows + 10 * structure.columns * values[1]
        root = structure.from_diagonal(xp.sqrt(df * values[2:]))
        return self._mean_precision(values[0]), df, root

    def tune(self, family: Any, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        """One EM step on the spread and the variances, then a line search on ``df``."""
        structure, size, current = self.structure, len(statistics), hyper["log_hyper"]
        prior = family.prior(hyper)
        posterior = family.update(prior, statistics)
        df, precision = posterior.df, structure.expected(posterior.df, posterior.root)[0]

        def scored(values: np.ndarray) -> tuple[float, Any]:
            candidate = {"log_hyper": values}
            evidence = family.log_evidence(candidate, statistics).sum()
            return evidence + self.log_hyperprior(candidate), values

        def best(*candidates: tuple[float, Any]) -> tuple[float, Any]:
            return max(candidates, key=lambda candidate: candidate[0])

        spread = family.squared_means(posterior, precision)
        grid = self._mean_precision(_SPREADS)
        fit = (size * self.coefficients * np.log(grid) - spread * grid) / 2
        start = current.copy()
        start[0] = _SPREAD_GRID[np.argmax(fit + _SPREAD_GRID - _SPREADS)]

        weight = structure.shared_rows(prior.df) / 2
        variances = (1 + size * weight) / (1 + weight * structure.diagonal(precision).sum(axis=0))
        step = np.append([0, 0], np.log(variances) - current[2:])
        # EM creeps where the prior outweighs the clusters' rows, so a longer stride is tried too.
        stride = np.clip(size / np.sum(statistics[:, 0] / df), 1, 1 / (np.abs(step).max() + 1e-9))
        strides = (scored(start + length * step) for length in sorted({1.0, stride}))
        middle = best(scored(current), *strides)

        unit = np.eye(len(current))[1]
        below, above = (scored(middle[1] + sign * 0.3 * unit) for sign in (-1, 1))
        slope, bend = (above[0] - below[0]) / 0.6, (2 * middle[0] - above[0] - below[0]) / 0.09
        jump = np.clip(slope / max(bend, 1e-9), -1.5, 1.5)
        further = [scored(middle[1] + jump * unit)] if slope * jump > 1e-3 else []
        return {"log_hyper": best(middle, below, above, *further)[1]}
