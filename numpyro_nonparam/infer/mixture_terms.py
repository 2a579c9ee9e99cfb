# SPDX-License-Identifier: Apache-2.0
"""The rows-by-components terms of a mixture, read from runs of the model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import MixtureSameFamily

from numpyro_nonparam.distributions import LogitBeta, StickMixture, StickWeights
from numpyro_nonparam.infer.conjugate_mixture import is_plain
from numpyro_nonparam.infer.observed import observed, refuse_subsampled_groups
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, rows_of, site_log_prob, unwrap
from numpyro_nonparam.infer.uses import Use
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.posterior.mixture import Observed
from numpyro_nonparam.processes.conditional import check_support

Rerun = Callable[[dict[str, Array]], Run]
"""Runs the model again at the same latent values, with these label sites set."""


class ProcessTerms:
    """A ``DPMixture``, whose labels are already summed out."""

    labels: tuple[str, ...] = ()

    def __init__(self, structure: Structure, name: str) -> None:
        self.structure, self.name = structure, name
        self.process = process = structure.run.processes[name]
        self.size, self.truncation = process.num_components, process.truncation
        self.sites = structure.uses[name]
        self.family, self.is_gated, sticks = (
            process.family,
            process.gate is not None,
            f"{name}/sticks",
        )
        # Sticks that only weigh the components can be integrated out, given the counts.
        is_conjugate = is_plain(structure, sticks) and not (
            structure.readers(sticks) or self.is_gated
        )
        self.sticks = sticks if is_conjugate else None
        self.parents = frozenset().union(*(structure.parents[site] for site in self.sites))
        refuse_subsampled_groups(structure, name)

    def rows(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """Numbers that place each row, and the rows' weights. The run's data must be concrete."""
        uses = [Use(run.sites[site]) for site in self.sites]
        return np.vstack([use.table() for use in uses]), np.hstack([use.weights() for use in uses])

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        """The log-likelihoods ``(K, rows)`` of the rows in ``index``, and their log weights."""
        process, uses = run.processes[self.name], [Use(run.sites[site]) for site in self.sites]
        log_weights, rows = process.log_weights[:, None], slice(None) if index is None else index
        if (
            all(use.mixture is process and not (use.wrappers or use.grouped) for use in uses)
            and not process.batch_shape
        ):
            values = [rows_of(use.site)[0] for use in uses]
            values = values[0] if len(uses) == 1 else namespace(*values).concatenate(values)
            return process.component_log_probs(values[rows]).T, log_weights
        if self.is_gated:
            log_weights = jnp.concatenate([use.mixture.log_weights for use in uses]).T[:, rows]
        return jnp.concatenate([use.log_likelihoods() for use in uses], axis=1)[
            :, rows
        ], log_weights

    def observed(self) -> Observed:
        return observed(self.structure, self.name)

    def atoms(self, run: Run) -> dict[str, Array]:
        """The component's own sites; or, if it came ready, its arguments."""
        plate = f"{self.name}/components"
        own = {
            name.removeprefix(f"{self.name}/"): site["value"]
            for name, site in run.sites.items()
            if site["type"] in ("sample", "deterministic")
            and name.startswith(f"{self.name}/")
            and name != f"{self.name}/atoms"
            and any(frame.name == plate for frame in site["cond_indep_stack"])
        }
        if own:
            return own
        arguments = unwrap(run.processes[self.name].component).get_args()
        return _by_component(
            arguments | {n: run.sites[n]["value"] for n in self.parents}, self.size
        )


class LabelTerms:
    """A mixture written by hand: a site of stick weights, and a discrete label for each row."""

    family, process, is_gated = None, None, False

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

    def observed(self) -> Observed:
        return Observed(np.asarray(self.rows(self.structure.data_run(self.sites))[0], float))

    def terms(self, run: Run, rerun: Rerun, index: Array | None) -> tuple[Array, Array]:
        def given(label: Array) -> tuple[Array, Array]:
            sites = rerun({self.labels[0]: jnp.full(self.shape, label)}).sites
            log_weights, *rest = (
                site_log_prob(sites[name]).reshape(-1, *self.shape).sum(0) for name in self.sites
            )
            return sum(rest), log_weights

        rows = slice(None) if index is None else index
        return jax.tree.map(lambda terms: terms[:, rows], jax.vmap(given)(jnp.arange(self.size)))

    def atoms(self, run: Run) -> dict[str, Array]:
        return _by_component({name: run.sites[name]["value"] for name in self.parents}, self.size)


class SummedTerms:
    """A mixture written by hand, from stick weights and a finite mixture distribution."""

    labels: tuple[str, ...] = ()
    family, process, is_gated, sticks = None, None, False, None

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

    def observed(self) -> Observed:
        return Observed(np.asarray(self.rows(self.structure.data_run(self.sites))[0], float))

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

    def atoms(self, run: Run) -> dict[str, Array]:
        return _by_component({name: run.sites[name]["value"] for name in self.parents}, self.size)


def _stick_sites(structure: Structure, site: str) -> list[str]:
    """The sites of stick-breaking weights that a site depends on."""
    names = structure.parents[site] & structure.samples.keys() - {site}
    return [
        name
        for name in names
        if isinstance(unwrap(structure.samples[name]["fn"]), StickWeights | LogitBeta)
    ]


def _by_component(values: dict[str, Any], size: int) -> dict[str, Array]:
    return {name: value for name, value in values.items() if np.shape(value)[:1] == (size,)}
