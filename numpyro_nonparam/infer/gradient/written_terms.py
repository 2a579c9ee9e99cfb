# SPDX-License-Identifier: Apache-2.0
"""The terms of mixtures that are written by hand, without a process."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import MixtureSameFamily

from numpyro_nonparam.distributions import LogitBeta, StickMixture, StickWeights
from numpyro_nonparam.infer.gradient.joint import Rerun
from numpyro_nonparam.infer.gradient.mixture_terms import Terms
from numpyro_nonparam.infer.mixtures.block import is_plain
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, rows_of, site_log_prob, unwrap
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.processes.conditional import check_support


class LabelTerms(Terms):
    """A mixture written by hand: a site of stick weights, and a discrete label for each row."""

    def __init__(self, structure: Structure, label: str) -> None:
        self.structure, self.labels = structure, (label,)
        site = structure.samples[label]
        priors = _stick_sites(structure, label)
        frames = site["cond_indep_stack"]
        self.sites = [
            label,
            *(name for name in structure.samples if name in structure.readers(label)),
        ]
        if not (
            priors
            and site["fn"].has_enumerate_support
            and len(site["fn"].shape()) == len(frames) == 1
        ):
            raise ValueError(
                f"The latent site {label!r} is discrete. Only labels drawn from stick-breaking "
                "weights, in one plate over the rows, can be summed out."
            )
        for name in self.sites[1:]:
            reader = structure.samples[name]
            if frames[0] not in reader["cond_indep_stack"] or not reader["is_observed"]:
                raise ValueError(
                    f"{name!r} depends on the label {label!r}, so it must be observed, and inside "
                    f"the plate {frames[0].name!r}."
                )
        self.name = min(priors).removesuffix("_logits")
        self.shape, sticks = site["fn"].shape(), min(priors)
        weights = structure.run.sites.get(self.name, {}).get("value")
        is_direct = weights is not None and vars(unwrap(site["fn"])).get("probs") is weights
        is_direct &= is_plain(structure, label) and is_plain(structure, sticks)
        # Weights that go straight to the labels, and nowhere else, can be integrated out.
        self.sticks = sticks if is_direct and structure.readers(sticks) == {label} else None
        self.size = self.truncation = len(
            jax.eval_shape(lambda: site["fn"].enumerate_support(False))
        )
        self.parents = frozenset().union(*(structure.parents[n] for n in self.sites[1:])) - {label}

    def rows(self, run: Run) -> tuple[Array, Array]:
        columns = []
        for name in self.sites[1:]:
            fn, value = run.sites[name]["fn"], run.sites[name]["value"]
            if not isinstance(value, jax.core.Tracer):
                value = check_support(fn, value, name)
            value = namespace(value).moveaxis(value, -1 - fn.event_dim, 0)
            columns.append(value.reshape(len(value), -1))
        return namespace(*columns).concatenate(columns, axis=1), np.ones(self.shape)

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        def given(label: Array) -> tuple[Array, Array]:
            sites = rerun({self.labels[0]: jnp.full(self.shape, label)}).sites
            log_weights, *rest = (
                site_log_prob(sites[name]).reshape(-1, *self.shape).sum(0) for name in self.sites
            )
            return sum(rest), log_weights

        rows = slice(None) if index is None else index
        return jax.tree.map(lambda terms: terms[:, rows], jax.vmap(given)(jnp.arange(self.size)))


class SummedTerms(Terms):
    """A mixture written by hand, from stick weights and a finite mixture distribution."""

    def __init__(self, structure: Structure, site: str) -> None:
        self.structure, self.sites, priors = structure, [site], _stick_sites(structure, site)
        self.name, self.parents = (
            min(priors).removesuffix("_logits"),
            structure.parents[site] - set(priors),
        )
        self.size = self.truncation = self._parts(structure.run)[1].batch_shape[-1]

    @staticmethod
    def matches(structure: Structure, site: str) -> bool:
        is_finite = type(unwrap(structure.samples[site]["fn"])) in (StickMixture, MixtureSameFamily)
        return is_finite and bool(_stick_sites(structure, site))

    def _parts(self, run: Run) -> tuple[Any, Any]:
        fn = unwrap(run.sites[self.sites[0]]["fn"])
        return fn, fn.component if isinstance(fn, StickMixture) else fn.component_distribution

    def rows(self, run: Run) -> tuple[Array, Array]:
        site = run.sites[self.sites[0]]
        values, weights = rows_of(
            site | {"value": check_support(self._parts(run)[1], site["value"], site["name"])}
        )
        return values.reshape(len(values), -1), weights

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        fn, component = self._parts(run)
        logits = fn.log_weights if isinstance(fn, StickMixture) else fn.mixing_distribution.logits
        log_likelihoods = StickMixture(logits, component, validate_args=False).component_log_probs(
            run.sites[self.sites[0]]["value"]
        )
        terms = jnp.broadcast_arrays(log_likelihoods, jax.nn.log_softmax(logits))
        first, second = (
            term.reshape(-1, self.size).T[:, slice(None) if index is None else index]
            for term in terms
        )
        return first, second


def _stick_sites(structure: Structure, site: str) -> list[str]:
    """The sites of stick-breaking weights that a site depends on."""
    names = structure.parents[site] & structure.samples.keys() - {site}
    return [
        name
        for name in names
        if isinstance(unwrap(structure.samples[name]["fn"]), StickWeights | LogitBeta)
    ]
