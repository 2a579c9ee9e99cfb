# SPDX-License-Identifier: Apache-2.0
"""Reading a model's structure, once for every kind of inference, without compiling anything."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.ops.provenance import eval_provenance

from numpyro_nonparam.infer.mixtures.uses import Use
from numpyro_nonparam.infer.tracing import (
    Call,
    Run,
    Site,
    execute,
    masks,
    owner,
    placeholder,
    site_log_prob,
    unwrap,
)
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.processes import DPMixture

T = TypeVar("T")


class Structure:
    """
    A model's sites and processes, and which latent values each site's density depends on.

    Dependence is read from the traced computation, so it misses nothing: an extra ``factor``, or
    an atom used elsewhere, always shows.
    """

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        self.call = Call(model, args, kwargs)
        try:
            self._read()
        except (ValueError, TypeError) as error:
            # A plate may stand for more rows than the arguments hold. Then they are a minibatch.
            self.call = self.call._replace(is_batch=True)
            try:
                self._read()
            except (ValueError, TypeError):
                raise error from None

    def _read(self) -> None:
        def read() -> dict[str, Any]:
            self.run = execute(self.call, lambda site: jax.tree.map(_traced, placeholder(site)))
            return {name: self.run.sites[name]["value"] for name in self.run.free}

        self.shapes = jax.eval_shape(read)
        processes = self.run.processes
        self.uses: dict[str, list[str]] = {name: [] for name in processes}
        """For each process, the sites that have it as their distribution."""
        for name, site in self.samples.items():
            if (process := owner(site["fn"], processes)) is not None:
                self.uses[process].append(name)

        def densities(**values: Any) -> Any:
            run = execute(self.call, lambda site: values[site["name"]])
            values = {
                name: [site["value"]] * _is_traced(site["value"])
                for name, site in run.sites.items()
                if name in self.samples
            }
            return {name: _density_inputs(run, name) for name in self.samples}, values

        found, values = eval_provenance(densities, **self.shapes)
        discrete = {
            name
            for name, shape in self.shapes.items()
            if name in self.samples and shape.dtype.kind == "i"
        }
        self._value_parents = {
            name: frozenset().union(*sets) - discrete for name, sets in values.items()
        }
        self.parents: dict[str, frozenset[str]] = {
            name: frozenset().union(*jax.tree.leaves(own)) for name, own in found.items()
        }
        """
        The latent and ``param`` sites that each sample site's density depends on. For a site that
        a process is the distribution of, these leave out the process's weights.
        """

    @property
    def samples(self) -> dict[str, Site]:
        """The sample sites. Their traced values are good only for their shapes."""
        return {name: site for name, site in self.run.sites.items() if site["type"] == "sample"}

    @property
    def streamed(self) -> set[str]:
        """The sites that observe :class:`Batches`."""
        return {name for name, site in self.samples.items() if isinstance(site["value"], Batches)}

    def readers(self, latent: str) -> set[str]:
        """The other sites whose densities depend on a latent site."""
        return {name for name, parents in self.parents.items() if latent in parents} - {latent}

    def constant(self, get: Callable[[Run], T]) -> T:
        """Something from the model, in concrete arrays. Latent values are placeholders."""
        return get(self._run_with_concrete(get))

    def family(self, name: str) -> Any:
        """That of a process, in NumPy and float64. Latent values in it are placeholders."""
        family = self.constant(lambda run: run.processes[name].family)
        return jax.tree.map(lambda array: np.asarray(array, float), family)

    def _run_with_concrete(self, get: Callable[[Run], Any]) -> Run:
        if not _is_traced(get(self.run)):
            return self.run
        if _is_traced(get(self._eager_run)):
            raise ValueError(
                "The fit reads the data, so it cannot start under `jit` or `vmap`. Call "
                "`svi.init` or `run` outside them; `svi.update` may then be transformed."
            )
        return self._eager_run

    def data_run(self, sites: list[str]) -> Run:
        """A run in which these sites' values, masks and scales are concrete arrays."""

        def get(run: Run) -> Any:
            return [_data(run, run.sites[name]) for name in sites]

        return self._run_with_concrete(get)

    def has_latent_data(self, sites: list[str]) -> bool:
        """Whether any of these sites' values is, or depends on, a continuous latent value."""
        return any(self._value_parents[name] for name in sites)

    @cached_property
    def _eager_run(self) -> Run:
        return execute(self.call, placeholder)


def _data(run: Run, site: Site) -> Any:
    if isinstance(run.processes.get(owner(site["fn"], run.processes) or ""), DPMixture):
        return Use(site).data()
    return site["value"], site["scale"], masks(site["fn"])


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _traced(value: Any) -> Any:
    """The value as a tracer, so that what follows from it is traced and not computed."""
    return jax.lax.optimization_barrier(jnp.asarray(value, jnp.result_type(value)))


def _density_inputs(run: Run, name: str) -> Any:
    site = run.sites[name]
    process = run.processes.get(owner(site["fn"], run.processes) or "")
    if isinstance(process, DPMixture):
        use = Use(site)
        # Constants depend on nothing, and data can be large.
        data = [leaf for leaf in jax.tree.leaves(use.data()) if isinstance(leaf, jax.core.Tracer)]
        if process.family is not None and not use.wrappers:
            return data, jax.tree.leaves(use.mixture.component)
        return data, use.log_likelihoods()
    if hasattr(unwrap(site["fn"]), "density_inputs"):
        # A process whose density is dear to trace, or takes sparse data, lists what it reads.
        return unwrap(site["fn"]).density_inputs(site["value"]), site["scale"], masks(site["fn"])
    if type(unwrap(site["fn"])).__module__.startswith(
        ("numpyro_nonparam.distributions", "numpyro_nonparam.families")
    ):
        # Our own distributions keep all their arrays in their pytrees, which is quicker to trace.
        return jax.tree.leaves((site["fn"], site["value"], site["scale"]))
    if isinstance(site["value"], Batches):
        site = site | {"value": jnp.zeros(site["value"].shape)}  # traced, so it takes no memory
    return site_log_prob(site)
