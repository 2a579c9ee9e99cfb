# SPDX-License-Identifier: Apache-2.0
"""Running a model at chosen latent values, unseen by the caller's handlers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.sparse
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    constraints,
)
from numpyro.distributions.transforms import biject_to
from numpyro.primitives import Messenger

from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.batches import Batches, as_rows
from numpyro_nonparam.processes.conditional import NeedsCovariates
from numpyro_nonparam.processes.messages import announced_name

Site = dict[str, Any]

_RESHAPING = (dist.TransformedDistribution, dist.IntervalCensoredDistribution)
_WRAPPERS = (*_RESHAPING, dist.LeftCensoredDistribution, dist.RightCensoredDistribution)


class Call(NamedTuple):
    """A model with its arguments."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_batch: bool = False
    """Whether the arguments hold one minibatch, which is then read as if it were all the data."""


class Run(NamedTuple):
    """One execution of a model."""

    sites: dict[str, Site]
    processes: dict[str, Any]
    free: list[str]
    """The latent and ``param`` sites whose values were chosen, in order."""
    subsampled: set[str]
    """The plates that would have been subsampled."""


def execute(call: Call, choose: Callable[[Site], Any]) -> Run:
    """Run the model on all its rows, with ``choose(site)`` at each latent and ``param`` site."""
    with jax.core.eval_context():
        key = jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl="threefry2x32")
    chooser = _Chooser(choose, call.is_batch)
    with handlers.block(), handlers.trace() as sites, handlers.seed(rng_seed=key), chooser:
        call.model(*call.args, **call.kwargs)
    return Run(dict(sites), chooser.processes, chooser.free, set(chooser.scales))


class AllRows(Messenger):
    """Turns subsampling off. For a minibatch, it drops the plates' scale instead."""

    def __init__(self, is_batch: bool = False) -> None:
        super().__init__()
        self.is_batch = is_batch
        self.scales: dict[str, float] = {}

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["value"] is None:
            size, batch = msg["args"]
            self.scales[msg["name"]] = size / batch
            if not self.is_batch:
                msg["args"], batch = (size, None), size
            with jax.core.eval_context():
                msg["value"] = jax.device_put(np.arange(batch, dtype=np.int32))
        elif msg["type"] == "sample" and self.is_batch and msg["scale"] is not None:
            frames = msg["cond_indep_stack"]
            msg["scale"] = msg["scale"] / math.prod(self.scales.get(f.name, 1) for f in frames)


class _Chooser(AllRows):
    def __init__(self, choose: Callable[[Site], Any], is_batch: bool) -> None:
        super().__init__(is_batch)
        self.choose = choose
        self.processes: dict[str, Any] = {}
        self.free: list[str] = []

    def process_message(self, msg: Site) -> None:
        super().process_message(msg)
        if msg["type"] == "process":
            if announced_name(msg) in self.processes:
                raise ValueError(
                    f"Two processes are named {announced_name(msg)!r}. Rename one, or put it "
                    "under `numpyro.handlers.scope`."
                )
            self.processes[announced_name(msg)] = msg["process"]
        elif msg["type"] in ("sample", "param") and msg["value"] is None:
            msg["value"] = self.choose(msg)
            if msg["name"] not in self.free:
                self.free.append(msg["name"])
        elif msg["type"] == "sample" and not isinstance(msg["value"], jax.core.Tracer):
            is_row = owner(msg["fn"], self.processes) is not None
            msg["value"] = _check_rows(msg) if is_row else msg["value"]


def _check_rows(site: Site) -> Any:
    values, fn = site["value"], site["fn"]
    for mask, _ in [] if scipy.sparse.issparse(values) else masks(fn):
        if isinstance(mask, jax.core.Tracer):
            return np.asarray(values)  # the run that reads the data has the mask, and checks them
        kept = np.asarray(mask)
        if kept.ndim and kept.any() and np.shape(values)[: kept.ndim] == kept.shape:
            # Masked rows often hold placeholders, such as NaN, so a real row stands in for them.
            values = np.array(values)
            values[~kept] = values[kept][0]
    wrappers, core = peel(fn)
    mixture = getattr(core, "mixture", core)
    if isinstance(getattr(mixture, "component", None), NeedsCovariates):
        raise ValueError(NeedsCovariates.MESSAGE)
    if any(isinstance(wrapper, _RESHAPING) for wrapper in wrappers):
        values = np.asarray(values, float)  # these are not values of the mixture itself
    elif getattr(mixture, "family", None) and Batches in map(type, (values, mixture.covariates)):
        values = values if isinstance(values, Batches) else Batches(as_rows(values))
        values = values.map(partial(mixture.family.check, name=site["name"]))
    else:
        values = mixture.check(values, site["name"])
    rows = values.shape[: max(values.ndim - fn.event_dim, 0)]
    plates = fn.batch_shape
    if len(plates) > len(rows) or any(
        size not in (1, length) for size, length in zip(plates[::-1], rows[::-1], strict=False)
    ):
        raise ValueError(
            f"`{site['name']}` has shape {values.shape}, but its plates and components expect "
            f"{fn.shape()}."
        )
    return values


def _layers(fn: Distribution) -> list[Distribution]:
    wraps = isinstance(fn, ExpandedDistribution | MaskedDistribution | Independent)
    return [fn, *_layers(fn.base_dist)] if wraps else [fn]


def unwrap(fn: Distribution) -> Any:
    """The distribution that lies under plates, masks and ``to_event``."""
    return _layers(fn)[-1]


def masks(fn: Distribution) -> list[tuple[Array, int]]:
    """Each mask on ``fn``, with the number of event dimensions that it covers."""
    return [(d._mask, d.event_dim) for d in _layers(fn) if isinstance(d, MaskedDistribution)]


def _spread(array: Array, event_dim: int, base: Distribution) -> Array:
    """Align an array over some layer's batch with the batch of the distribution under it."""
    return namespace(array).reshape(array, np.shape(array) + (1,) * (event_dim - base.event_dim))


def peel(fn: Distribution) -> tuple[list[Any], Any]:
    """The wrappers that censor or transform a distribution, outermost first, and what they wrap."""
    fn = unwrap(fn)
    if not isinstance(fn, _WRAPPERS):
        return [], fn
    wrappers, core = peel(fn.base_dist)
    return [fn, *wrappers], core


def owner(fn: Distribution, processes: dict[str, Any]) -> str | None:
    """The name of the process that ``fn`` is, or is made from, if any."""
    core = peel(fn)[1]
    origin = getattr(getattr(core, "mixture", core), "origin", core)
    return next((name for name, process in processes.items() if process is origin), None)


def rows_of(site: Site) -> tuple[Array, Array]:
    """A site's value as a list of rows, and how many times each counts after masks and scales."""
    fn, base, value = site["fn"], unwrap(site["fn"]), site["value"]
    factors = [(1.0 if site["scale"] is None else site["scale"], fn.event_dim), *masks(fn)]
    weights = math.prod(_spread(*factor, base) for factor in factors)
    weights = namespace(weights).broadcast_to(weights, value.shape[: value.ndim - base.event_dim])
    return value.reshape(-1, *base.event_shape) if weights.ndim != 1 else value, weights.reshape(-1)


def site_log_prob(site: Site) -> Array:
    """A sample site's scaled log density, by element of its batch."""
    log_prob = site["fn"].log_prob(site["value"])
    return log_prob if site["scale"] is None else log_prob * site["scale"]


def support_of(site: Site) -> constraints.Constraint:
    if site["type"] == "param":
        return site["kwargs"].get("constraint", constraints.real)
    return site["fn"].support


def placeholder(site: Site) -> Any:
    """A value that the site could take. For a ``param``, its initial value."""
    if site["type"] == "param":
        return site["fn"](*site["args"], **site["kwargs"])
    support, shape = support_of(site), site["fn"].shape(site["kwargs"]["sample_shape"])
    if support is None or support.is_discrete:
        return np.zeros(shape, np.int32)
    # Under a trace JAX's zeros take no memory, which matters for a site with a value for each row.
    zeros = (jnp if math.prod(shape) > 2**20 else np).zeros(shape, jnp.result_type(float))
    is_real = getattr(support, "base_constraint", support) is constraints.real
    if is_real or constraints.is_dependent(support):
        return zeros
    return biject_to(support)(np.zeros(biject_to(support).inverse_shape(shape), zeros.dtype))
