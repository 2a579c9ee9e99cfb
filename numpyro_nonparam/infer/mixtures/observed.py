# SPDX-License-Identifier: Apache-2.0
"""The data of a mixture, gathered from the sites that use it."""

from typing import Any

import numpy as np
from numpyro.distributions import TransformedDistribution, constraints

from numpyro_nonparam.infer.mixtures.uses import Use
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.batches import stacked
from numpyro_nonparam.posterior.mixture import Observed


def uses_with_data(structure: Structure, name: str) -> list[Use]:
    run = structure.data_run(structure.uses[name])
    return [Use(run.sites[site]) for site in structure.uses[name]]


def observed(structure: Structure, name: str) -> Observed:
    uses, process = uses_with_data(structure, name), structure.run.processes[name]
    values: Any
    covariates: Any = None
    groups = None
    if tables := uses[0].batches():
        values, covariates = [*tables, None][:2]
    else:
        values = stacked([use.values() for use in uses])
        if all(use.mixture.covariates is not None for use in uses):
            covariates = stacked([np.asarray(use.mixture.covariates, float) for use in uses])
    if any(use.grouped for use in uses):
        own = [
            np.asarray(u.grouped.groups) if u.grouped else np.arange(len(u.weights())) for u in uses
        ]
        starts = np.cumsum([0] + [codes.max() + 1 for codes in own])
        groups = stacked([codes + start for codes, start in zip(own, starts, strict=False)])
    arguments = [*structure.call.args, *structure.call.kwargs.values()]
    frame = next(
        (a for a in arguments if hasattr(a, "columns") and len(a) == values.shape[0]), None
    )
    support = getattr(process.component.support, "base_constraint", process.component.support)
    is_transformed = any(
        isinstance(w, TransformedDistribution) for use in uses for w in use.wrappers
    )
    is_real = process.is_ready and support is constraints.real
    return Observed(values, covariates, groups, frame, is_real, is_transformed)


def refuse_subsampled_groups(structure: Structure, name: str) -> None:
    for site in structure.uses[name]:
        message = structure.samples[site]
        plates = {frame.name for frame in message["cond_indep_stack"]}
        if Use(message).grouped and plates & structure.run.subsampled:
            raise ValueError(
                f"{site!r} is grouped, and subsampling its rows would cut groups apart."
            )
