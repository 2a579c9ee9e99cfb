# SPDX-License-Identifier: Apache-2.0
"""From draws of the latent sites to every site's draws and each row's log-likelihood, by name."""

import copy
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from numpyro.distributions import Unit
from numpyro.primitives import Messenger
from scipy.special import xlogy

from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.families.real import RealFamily
from numpyro_nonparam.infer.features.sites import FeatureSites
from numpyro_nonparam.infer.gibbs.model import Shared, Values, evaluate
from numpyro_nonparam.infer.plan import feature_sites
from numpyro_nonparam.infer.results.axis_names import AxisNames, plates_of
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.infer.tracing import Run, Site, unwrap
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.memory import refuse_large
from numpyro_nonparam.ops.special import logsumexp
from numpyro_nonparam.posterior.source import Draws
from numpyro_nonparam.processes import HDP, ChangePoints
from numpyro_nonparam.processes.conditional import Grouped

_BATCH_CELLS = 2**17
_FEATURE_DRAWS = 8


def local_site(structure: Structure) -> str | None:
    """A latent site, other than an IBP's, whose values belong to particular rows or groups."""
    for name, process in structure.run.processes.items():
        if isinstance(process, HDP | ChangePoints):
            return name
    sites, summed = structure.samples, {features.z for features in feature_sites(structure)}
    rows = {next(iter(plates_of(site)), None) for site in sites.values() if site["is_observed"]}
    latents = sorted(sites.keys() & structure.shapes.keys() - summed)
    return next((name for name in latents if rows & plates_of(sites[name]).keys()), None)


class Unrounded(Messenger):
    """
    A model whose families give densities. On rounded data they otherwise give a lower bound, which
    suits the fit but would count against them in a comparison.
    """

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "constants" and isinstance(msg["constants"], Family):
            msg["constants"] = _unrounded(msg["constants"])


def _unrounded(family: Any) -> Family:
    family = copy.copy(family)
    if isinstance(family, Product):
        family.parts = tuple(map(_unrounded, family.parts))
    elif isinstance(family, RealFamily):
        family.noise = 0 * family.noise
    return family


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
    :param slots: for each IBP, where each of its summary's features lies, if that varies. A slot
        that holds its complement is given as ``~slot``.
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
        if site["type"] == "deterministic" and not local & plates_of(site).keys()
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
    score_all = partial(jax.lax.map, lambda pair: score(*pair), batch_size=batch)
    results = programs.jit(score_all, calls=1)(flat)
    values, terms = jax.tree.map(lambda a: np.asarray(a).reshape(*lead, *a.shape[1:]), results)

    names, given = AxisNames(structure), structure.data_run(observed).sites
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
    """By row; or by group, if rows share labels and so must be left out together."""
    terms, fn = site["fn"].log_prob(site["value"]), unwrap(site["fn"])
    return fn.sum_by_group(terms) if isinstance(fn, Grouped) else terms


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
        own, slots = jnp.where(places < 0, 1 - own, own), jnp.where(places < 0, ~places, places)
        value = jnp.zeros((features.num_rows, features.size)).at[:, slots].max(own)
        sites = run(**{features.z: value.reshape(features.shape)}).sites
        terms = (
            jnp.moveaxis(_log_prob(sites[name]), plates_of(sites[name])[features.plate].dim, 0)
            for name in [features.z, *readers]
            if features.plate in plates_of(sites[name])
        )
        return sum(term.reshape(features.num_rows, -1).sum(axis=1) for term in terms)

    return logsumexp((jax.vmap(log_joint)(z) - log_chances).T) - np.log(len(z))
