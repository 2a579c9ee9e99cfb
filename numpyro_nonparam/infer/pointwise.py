# SPDX-License-Identifier: Apache-2.0
"""From draws of the latent sites to every site's draws and each row's log-likelihood, by name."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Unit
from scipy.special import xlogy

from numpyro_nonparam.infer.crp_model import Shared, Values, evaluate
from numpyro_nonparam.infer.feature_sites import FeatureSites, vector_sites
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, Site, unwrap
from numpyro_nonparam.ops.inputs import column_names
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.special import logsumexp
from numpyro_nonparam.posterior.source import Draws
from numpyro_nonparam.processes.ibp import Buffet

_BATCH_CELLS = 2**17
_FEATURE_DRAWS = 8


def feature_sites(structure: Structure) -> list[FeatureSites]:
    return [
        FeatureSites(structure, name)
        for name, process in structure.run.processes.items()
        if isinstance(process, Buffet) and vector_sites(structure, name)
    ]


def tabulate(
    structure: Structure,
    samples: Values,
    params: Values,
    summaries: dict[str, Any],
    slots: dict[str, np.ndarray],
    stats: Values,
) -> Draws:
    """
    :param samples: by chain and draw, as are ``slots`` and ``stats``.
    :param params: the values of the model's own ``param`` sites.
    :param slots: for each IBP, where each of its summary's features lies, if that varies.
    """
    features, sites = feature_sites(structure), structure.run.sites
    for name in structure.samples.keys() & structure.shapes.keys() - {f.z for f in features}:
        if name not in samples or samples[name].shape[2:] != structure.shapes[name].shape:
            raise ValueError(f"{name!r} was fitted for other rows, so it has no draws for these.")
    observed = [
        name
        for name, site in structure.samples.items()
        if site["is_observed"] and not isinstance(unwrap(site["fn"]), Unit)
    ]
    proposals = [_propose(summaries[own.name].probs) for own in features]
    local = {frame.name for own in features for frame in sites[own.z]["cond_indep_stack"]}
    derived = [
        name
        for name, site in sites.items()
        if site["type"] == "deterministic" and not local & _plates(site).keys()
    ]

    def score(draw: Values, places: Values) -> tuple[Values, Values]:
        def run(**values: Any) -> Run:
            return evaluate(structure.call, Shared({}, params | draw | values)).run

        whole = run()
        terms = {name: _log_prob(whole.sites[name]) for name in observed}
        for own, proposal in zip(features, proposals, strict=True):
            readers = [name for name in observed if name in structure.readers(own.z)]
            terms = {name: term for name, term in terms.items() if name not in readers}
            slots = places.get(own.name, summaries[own.name]._order)
            terms[readers[0]] = _sum_out(own, readers, run, *proposal, slots)
        return {name: whole.sites[name]["value"] for name in derived}, terms

    lead = jax.tree.leaves(samples)[0].shape[:2]
    latents = {name: value for name, value in samples.items() if name in structure.shapes}
    flat = jax.tree.map(lambda a: a.reshape(math.prod(lead), *a.shape[2:]), (latents, slots))
    cells = sum(math.prod(sites[name]["fn"].batch_shape) for name in observed)
    refuse_large("The log-likelihoods", (*lead, cells), 8, "Take fewer rows, with `on`.")
    batch = math.gcd(math.prod(lead), 2 ** max(_BATCH_CELLS // cells, 1).bit_length())
    results = jax.jit(lambda xs: jax.lax.map(lambda x: score(*x), xs, batch_size=batch))(flat)
    values, terms = jax.tree.map(lambda a: np.asarray(a).reshape(*lead, *a.shape[1:]), results)

    names, given = _Names(structure, summaries), structure.data_run(observed).sites
    groups = {"posterior": samples | values, "log_likelihood": terms, "sample_stats": stats}
    groups["observed_data"] = {
        name: np.asarray(given[name]["value"])
        for name in observed
        if not scipy.sparse.issparse(given[name]["value"])
    }
    dims = {name: names.of(name, value.shape[2:]) for name, value in groups["posterior"].items()}
    for name, term in terms.items():
        dims[name] = names.of(name, term.shape[2:])
        data = groups["observed_data"].pop(name, None)
        if data is not None and data.shape[: term.ndim - 2] == term.shape[2:]:
            groups["observed_data"][name], dims[name] = data, names.of(name, data.shape)
    draws = Draws(groups, dims, names.coords)
    for name in terms:
        _drop_masked(draws, name)
    return draws


def _drop_masked(draws: Draws, name: str) -> None:
    """A masked row would count as an observation that is always certain."""
    (groups, dims, coords), terms = draws, draws.groups["log_likelihood"][name]
    if terms.ndim != 3 or len(seen := np.flatnonzero(terms.any(axis=(0, 1)))) == terms.shape[2]:
        return
    dim = f"{name}_{dims[name][0]}"
    coords[dim] = coords.get(dims[name][0], np.arange(terms.shape[2]))[seen]
    dims[name], groups["log_likelihood"][name] = [dim, *dims[name][1:]], terms[..., seen]
    if name in groups["observed_data"]:
        groups["observed_data"][name] = groups["observed_data"][name][seen]


def _log_prob(site: Site) -> Any:
    return site["fn"].log_prob(site["value"])


def _plates(site: Site) -> dict[str, Any]:
    return {frame.name: frame for frame in sorted(site["cond_indep_stack"], key=lambda f: f.dim)}


def _propose(probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Feature vectors for each row, and their log chances."""
    z = 1.0 * (np.random.default_rng(0).random((_FEATURE_DRAWS, *probs.shape)) < probs)
    return z, (xlogy(z, probs) + xlogy(1 - z, 1 - probs)).sum(axis=-1)


def _sum_out(
    features: FeatureSites, readers: list[str], run: Any, z: Any, log_chances: Any, places: Any
) -> Any:
    """
    Each row's log-likelihood with its features summed out, by importance sampling. Given its own
    features a row is fitted too well for leaving it out to be approximated.
    """

    def log_joint(own: Any) -> Any:
        value = jnp.zeros((features.num_rows, features.size)).at[:, places].max(own)
        sites = run(**{features.z: value.reshape(features.shape)}).sites
        terms = (
            jnp.moveaxis(_log_prob(sites[name]), _plates(sites[name])[features.plate].dim, 0)
            for name in [features.z, *readers]
            if features.plate in _plates(sites[name])
        )
        return sum(term.reshape(features.num_rows, -1).sum(axis=1) for term in terms)

    return logsumexp((jax.vmap(log_joint)(z) - log_chances).T) - np.log(len(z))


class _Names:
    """Names an axis after the first of a site's plates, or the data's columns, that fits it."""

    def __init__(self, structure: Structure, summaries: dict[str, Any]) -> None:
        call, self.sites, self.summaries = structure.call, structure.run.sites, summaries
        self.frames = [a for a in [*call.args, *call.kwargs.values()] if hasattr(a, "iloc")]
        families = [
            getattr(process, "family", None) for process in structure.run.processes.values()
        ]
        named = [getattr(f, "columns", None) for f in families] + [*map(column_names, self.frames)]
        self.columns = list(map(str, next(filter(None, named), ())))
        self.coords: dict[str, Any] = {}

    def of(self, name: str, shape: tuple[int, ...]) -> list[str]:
        site = self.sites.get(name, {"cond_indep_stack": []})
        options = {plate: frame.size for plate, frame in _plates(site).items()}
        process, _, own = name.rpartition("/")
        if own in ("weights", "counts") and (plate := f"{process}/components") in self.sites:
            options[plate] = self.sites[plate]["args"][0]
        if self.columns and own not in ("sticks", "atoms"):
            options |= dict.fromkeys(("columns", "columns_bis"), len(self.columns))
        dims = []
        for axis, size in enumerate(shape):
            dim = next((dim for dim in options if options[dim] == size), f"{name}_dim_{axis}")
            options.pop(dim, None)
            indexes = [f.index for f in self.frames if len(f) == size and f.index.is_unique]
            if dim in ("columns", "columns_bis") and len(self.columns) == size:
                self.coords[dim] = self.columns
            elif site.get("is_observed") and axis == 0 and indexes and indexes[0].nlevels == 1:
                self.coords[dim] = np.asarray(indexes[0])
            dims.append(dim)
        return dims
