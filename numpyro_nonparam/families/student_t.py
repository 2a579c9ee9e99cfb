# SPDX-License-Identifier: Apache-2.0
"""Student-t components, for clusters with heavy tails or outliers."""

from typing import Any, Self

import numpy as np

from numpyro_nonparam.families import moments
from numpyro_nonparam.families.base import Hyper, Scorer
from numpyro_nonparam.families.gaussian import Gaussian
from numpyro_nonparam.families.predictive import log_kernel
from numpyro_nonparam.families.real import RealFamily, one_number
from numpyro_nonparam.families.real_sites import NormalWishart
from numpyro_nonparam.ops.arrays import Array, namespace

_TAILS = 8.0


class HeavyTails(RealFamily):
    """
    Student-t noise for a family of normal ones. The statistics are the count, then the moments
    weighted by each row's latent precision :math:`u`. The first natural parameter is half the log
    determinant, and the others give minus half the squared distance.
    """

    tails: float

    def features(self, x: Array) -> Array:
        """The statistics at :math:`u = 1`."""
        features = super().features(x)
        return namespace(x).concatenate([features[:1], features])

    def scorer(self, x: Array) -> Scorer:
        xp, (structure, noise) = namespace(x), self._moment_structure()
        step, data = moments.local_step(structure, x, noise), x[-self.size :]
        cells = self.size if xp is not np or self.compiles(x) else (~np.isnan(data)).sum(axis=0)

        def score(natural: Array) -> Any:
            quadratic, log_volume, summarize = step(natural[:, 1:])
            distances = xp.maximum(-2 * quadratic, 0)

            def statistics(shares: Array) -> Array:
                weights = shares * (self.tails + cells) / (self.tails + distances)
                return xp.concatenate([shares.sum(1, keepdims=True), summarize(weights, shares)], 1)

            kernel = log_kernel(self.tails, cells, distances).astype(natural.dtype)
            return natural[:, :1] + log_volume + kernel, statistics

        return score

    def expand(self, hyper: Hyper, statistics: np.ndarray) -> tuple[Hyper, np.ndarray]:
        if self.learned is None or not self.structure.free:
            return hyper, statistics
        hyper, factor = self.learned.rescaled(
            hyper, *self.tails / 2 * statistics[:, :2].sum(axis=0)
        )
        return hyper, np.hstack([statistics[:, :1], factor * statistics[:, 1:]])


class StudentT(HeavyTails, Gaussian):
    r"""
    Student-t components with :math:`\tau` degrees of freedom, under the prior of
    :class:`Gaussian`:

    .. math:: u \sim \mathrm{Gamma}(\tau / 2, \tau / 2), \qquad y \sim N(\mu, \Sigma / u).

    Each row's :math:`u` has a closed-form update, so the passes are a Gaussian's with far rows
    counting for less. The statistics are the count, then the moments weighted by :math:`u`. The
    predictive has no closed form, and is taken to be the Student-t at the posterior's centre,
    widened for the doubt about :math:`\mu`. The atoms are named ``loc`` and ``scale_matrix``.

    :param tails: :math:`\tau`. Smaller is heavier.
    :param args: the arguments of :class:`Gaussian`.
    """

    scale_name = "scale_matrix"

    def __init__(self, *args: Any, tails: float = _TAILS, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.tails = float(one_number(tails, "tails", 0))

    @classmethod
    def from_data(cls, y: Any, *, covariance: str | Array = "full", tails: float = _TAILS) -> Self:
        """A prior for data like ``y``, as in :meth:`Gaussian.from_data`."""
        family = super().from_data(y, covariance=covariance)
        family.tails = float(one_number(tails, "tails", 0))
        return family

    def update(self, prior: NormalWishart, statistics: Array) -> NormalWishart:
        return self._update(prior, statistics[..., 0], statistics[..., 1:])

    def natural(self, parameters: NormalWishart) -> Array:
        parts = self._natural(parameters)
        return namespace(*parts).concatenate(parts, axis=-1)
