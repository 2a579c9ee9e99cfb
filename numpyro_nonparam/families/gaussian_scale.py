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
_FRACTIONS = _SPREADS / (1 + _SPREADS)
_SPREAD_TERMS = np.stack([np.log(_FRACTIONS), -_FRACTIONS, _SPREAD_GRID - _SPREADS])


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

    If ``is_correlated``, there is a last exponential :math:`t`, and :math:`\Psi / \nu` also has
    :math:`t` times the family's ``within``. So the evidence decides how far to trust that.
    """

    structure: Diagonal
    least_rows: int
    coefficients: int
    """How many numbers a component's mean has, :math:`M`."""
    is_correlated: bool = False

    @property
    def _scales(self) -> int:
        return self.structure.variances + self.is_correlated

    def hyperpriors(self) -> dict[str, Distribution]:
        logs = LogGamma(np.ones(2 + self._scales), validate_args=False)
        return {"log_hyper": logs.to_event(1)}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        logs = hyper["log_hyper"]
        return (logs - namespace(logs).exp(logs)).sum()

    def initial(self) -> Hyper:
        return {"log_hyper": np.log([1.0, 0.1] + [0.1] * self._scales)}

    def prior(self, hyper: Hyper, within: Array = None) -> tuple[Array, Array, Array]:
        """The mean precision, the degrees of freedom and the root of the scale."""
        structure, xp = self.structure, namespace(hyper["log_hyper"], within)
        values = xp.exp(hyper["log_hyper"])
        df = structure.block + self.least_rows + 10 * structure.columns * values[1]
        if within is None:
            root = structure.from_diagonal(xp.sqrt(df * values[2:]))
        else:
            root = structure.root(df * (xp.diag(values[2:-1]) + values[-1] * within))
        return self.coefficients / _LEAST_SPREAD * values[0] / (1 + values[0]), df, root

    def tune(self, family: Any, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        """
        One step of Fisher scoring. If that overshoots, a shorter one; and last an EM step, which
        cannot, but creeps where the prior outweighs the clusters' rows.
        """
        current, prior = hyper["log_hyper"], family.prior(hyper)
        posterior = family.update(prior, statistics)
        evidence = family.log_normalizer(posterior) - family.log_normalizer(prior)
        value = evidence.sum() + self.log_hyperprior(hyper)
        safe, bold = self._steps(family, current, prior, posterior)
        for step in (bold, (2 * safe + bold) / 3, safe) if np.abs(bold).max() > 1e-4 else ():
            trial = {"log_hyper": current + step}
            if family.log_evidence(trial, statistics).sum() + self.log_hyperprior(trial) > value:
                return trial
        return hyper

    def _steps(self, family: Any, logs: np.ndarray, prior: Any, posterior: Any) -> tuple[Any, Any]:
        """The EM step, which leaves ``df`` alone, and the scoring step."""
        structure, size, values = self.structure, len(posterior.df), np.exp(logs)
        precision, log_determinant = structure.expected(posterior.df, posterior.root)
        typical, typical_log_determinant = structure.expected(prior.df, prior.root)
        safe, total = np.zeros(len(logs)), precision.sum(axis=0)

        spread = family.squared_means(posterior, precision) / _LEAST_SPREAD
        fit = [size * self.coefficients / 2, spread * self.coefficients / 2, 1] @ _SPREAD_TERMS
        safe[0] = _SPREAD_GRID[fit.argmax()] - logs[0]

        def traces(matrix: np.ndarray) -> np.ndarray:
            """Of its product with each term of the typical covariance."""
            last = [np.vdot(matrix, family.within)] if self.is_correlated else []
            return values[2:] * np.append(structure.diagonal(matrix), last)

        weight, found, expected = (
            structure.shared_rows(prior.df) / 2,
            traces(total),
            traces(typical),
        )
        safe[2:] = np.log((1 + size * weight * expected) / (values[2:] + weight * found))

        slopes = 1 - values[2:] + weight * (size * expected - found)
        bold, shares = safe.copy(), 1 - prior.df / posterior.df
        if self.is_correlated:
            # The terms of the typical covariance overlap, so their steps depend on each other.
            own, shared = values[2:-1, None] * typical, values[-1] * family.within @ typical
            cross = (own * shared.T).sum(axis=1)
            overlaps = np.block([[own * own.T, cross[:, None]], [cross, np.vdot(shared, shared.T)]])
            curvature = weight * shares.sum() * overlaps + np.diag(1 + np.abs(slopes) / 2)
            bold[2:] = np.linalg.solve(curvature, slopes).clip(-2, 2)
        else:
            bold[2:] *= np.clip(
                size / (shares.sum() + 1e-9), 1, 1 / (np.abs(safe[2:]).max() + 1e-9)
            )
        # The slope in `df` is taken after the EM step, or wrong scales would pass for unlike ones.
        misfit = found @ np.exp(safe[2:]) - size * expected @ (1 + safe[2:])
        slope = np.sum(log_determinant - typical_log_determinant) - structure.group * misfit
        # In many columns the variances that suit the rows rise with `df`, and must follow it.
        excess, spent = 10 * structure.columns * values[1], structure.block - 1
        df = posterior.df.mean()
        slope = slope / 2 * bool(structure.free) + slopes.sum() * spent / df / (df - spent)
        slope *= excess
        information = structure.free / 2 * (shares @ shares) * (excess / (prior.df - spent)) ** 2
        bold[1] = (slope + 1 - values[1]) / (information + values[1] + abs(slope) / 2)
        bold[2:] += np.log((1 - spent / (df + excess * np.expm1(bold[1]))) / (1 - spent / df))
        return safe, bold

    def rescaled(self, hyper: Hyper, rows: float, precisions: float) -> tuple[Hyper, float]:
        """
        For Student-t noise: a factor for every covariance and every row's latent precision, which
        only their priors see, and the hyperparameters after it. EM would creep along that ridge.

        :param rows: the total shape of those precisions' gamma priors.
        :param precisions: their sum, times the priors' rate.
        """
        logs = hyper["log_hyper"].copy()
        g, _, *scales = np.exp(logs)
        slope = rows - precisions + len(scales) - sum(scales) + 1 - g**2
        step = slope / (max(rows, precisions) + sum(scales) + 2 * g**2 * (1 + g))
        step = min(step, np.log1p(1 / g) / 2)  # the mean precision, which scales too, is bounded
        logs[0] += step - np.log1p(-g * np.expm1(step))
        logs[2:] += step
        return {"log_hyper": logs}, np.exp(step)
