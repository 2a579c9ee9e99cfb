# SPDX-License-Identifier: Apache-2.0
"""The table of the kinds of process."""

from numpyro_nonparam.infer import regimes, segments, topics
from numpyro_nonparam.infer.features.coupled import feature_block
from numpyro_nonparam.infer.gibbs.collapsed import CollapsedPart
from numpyro_nonparam.infer.gibbs.explicit import ExplicitPart
from numpyro_nonparam.infer.gibbs.features import FeaturePart, features_from_draws
from numpyro_nonparam.infer.gibbs.mixture import ClosedForm, mixture_from_draws
from numpyro_nonparam.infer.gibbs.part import Options, Part
from numpyro_nonparam.infer.kind import Kind
from numpyro_nonparam.infer.mixtures.block import ConjugateMixture
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.processes import DPMixture
from numpyro_nonparam.processes.ibp import Buffet


def _mixture_part(structure: Structure, name: str, options: Options) -> Part:
    closed = ClosedForm.of(structure, name)
    collapses = closed is not None and closed.collapses
    return (CollapsedPart if collapses else ExplicitPart)(structure, name, options, closed)


KINDS: dict[type, Kind] = {
    DPMixture: Kind(ConjugateMixture, _mixture_part, mixture_from_draws),
    Buffet: Kind(feature_block, FeaturePart, features_from_draws),
    **topics.KINDS,
    **segments.KINDS,
    **regimes.KINDS,
}


def kind_of(structure: Structure, name: str) -> Kind:
    return next(KINDS[cls] for cls in type(structure.run.processes[name]).__mro__ if cls in KINDS)
