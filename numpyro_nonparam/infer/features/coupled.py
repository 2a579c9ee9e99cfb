# SPDX-License-Identifier: Apache-2.0
"""The block for features that share latent values, or data, with mixtures."""

from typing import Any

import numpy as np
from numpyro import handlers

from numpyro_nonparam.allocations.mixture import stick_posterior
from numpyro_nonparam.infer import factors
from numpyro_nonparam.infer.block import Block, BlockFit, Settings
from numpyro_nonparam.infer.factors import Fitted
from numpyro_nonparam.infer.features.form import NotLinear
from numpyro_nonparam.infer.features.gradient import RelaxedFeatureBlock
from numpyro_nonparam.infer.features.linear import LinearFeatureBlock
from numpyro_nonparam.infer.features.sites import FeatureSites
from numpyro_nonparam.infer.gradient.block import GradientBlock
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.processes import DPMixture
from numpyro_nonparam.processes.messages import Capacities


class CoupledBlock(Block):
    """
    First the features are found, with a mixture of what they explain as one more density. Then the
    clusters are, with the binary matrix held, which refits every continuous site.

    :param mixtures: the names of the mixtures that are tied to the features.
    """

    def __init__(self, features: FeatureSites, mixtures: list[str]) -> None:
        self.features, self.sites = features, features.connected
        self.obstacles = dict.fromkeys(mixtures, f"it is tied to {features.name!r}")
        # A mixture's own data wait for the second fit. In the first, its components would jump
        # between modes during a feature's move, and their gain would pass for the move's.
        structure = features.structure
        own = {site for name in mixtures for site in structure.uses[name]} & {*features.observed}
        own -= structure.readers(features.z)
        self.first = RelaxedFeatureBlock(features, f"it is tied to {mixtures[0]!r}", own)
        second = self._given(np.zeros(features.shape), {})
        self.factors = self.first.factors | {
            name: factor
            for name, factor in second.factors.items()
            if factor.build is not factors.normal
        }
        self.method = self.first.method

    def _given(self, z: np.ndarray, sizes: dict[str, int]) -> GradientBlock:
        call = self.features.structure.call
        model = handlers.condition(Capacities(call.model, sizes), {self.features.z: z})
        structure = Structure(model, call.args, call.kwargs)
        return GradientBlock(structure, structure.run.sites.keys() - self.sites, self.obstacles)

    def fit(self, settings: Settings) -> BlockFit:
        first = self.first.fit(settings)
        second = self._given(1.0 * (first.starts[self.features.z] > 0), first.sizes).fit(settings)
        second.progress.converged &= first.progress.converged
        return second._replace(
            starts=first.starts | second.starts, sizes=first.sizes | second.sizes
        )

    def summaries(self, fitted: dict[str, Fitted], params: dict[str, Any]) -> dict[str, Any]:
        plain = dict(fitted)
        for name, factor in self.factors.items():
            if factor.build is factors.sticks:
                # A row's features hardly depend on the weights, so a uniform prior will do here.
                ones = np.ones(self.features.structure.shapes[name].shape)
                taken, left = stick_posterior(ones, ones, factors.counts(fitted[name]))
                start = np.stack([np.log(taken / left), np.sqrt(1 / taken + 1 / left)])
                plain[name] = Fitted(start, np.zeros_like(start))
        summaries = self.first.summaries(plain, params)
        on = summaries[self.features.name].probs > 0.5
        z = np.pad(1.0 * on, ((0, 0), (0, self.features.size - on.shape[1])))
        return summaries | self._given(z.reshape(self.features.shape), {}).summaries(fitted, params)


def feature_block(structure: Structure, name: str) -> Block:
    """The quickest block that is valid for an IBP."""
    features, processes = FeatureSites(structure, name), structure.run.processes
    tied = [n for n in processes if n != features.name and f"{n}/sticks" in features.connected]
    if others := [n for n in tied if not isinstance(processes[n], DPMixture)]:
        raise ValueError(
            f"{features.name!r} and {others[0]!r} share latent values or data, which an IBP can do "
            "only with a DPMixture."
        )
    if tied:
        return CoupledBlock(features, tied)
    try:
        return LinearFeatureBlock(features)
    except NotLinear as obstacle:
        return RelaxedFeatureBlock(features, str(obstacle))
