# SPDX-License-Identifier: Apache-2.0
"""The MCMC kernel for models that hold nonparametric processes."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import numpy as np
from jax import lax
from numpyro.infer import MCMC
from numpyro.infer.gibbs import GIBBS_SITES_KWARG
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.infer.block import roomy_size
from numpyro_nonparam.infer.gibbs.part import Options
from numpyro_nonparam.infer.gibbs.release import release_earlier_loops
from numpyro_nonparam.infer.gibbs.sampler import CRPState, Sampler
from numpyro_nonparam.infer.results.sources import Sampled
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.batches import refuse_batches
from numpyro_nonparam.ops.digests import digests
from numpyro_nonparam.ops.distributed import refuse_shares
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.posterior.diagnostics import diagnose
from numpyro_nonparam.posterior.source import Arguments
from numpyro_nonparam.truncation import TruncationWarning

# The usual limit under which chains are taken to agree.
_R_HAT = 1.05


class CRPGibbs(MCMCKernel):
    r"""
    Samples the untruncated posterior of a model that holds processes, in the form of the Chinese
    restaurant: row :math:`i` joins a cluster of :math:`n_k` others, or opens a new one, with
    chances

    .. math:: (n_k - d) \, p(y_i \mid \text{cluster } k), \qquad (\alpha + K d) \, p(y_i).

    A conjugate family's atoms are integrated out, and any other component takes Neal's algorithm 8.
    Every sweep also has split-merge moves, and updates the concentration, the base measure's
    hyperparameters and, by NUTS, the model's other continuous sites.

    The draws hold the model's own sites, as the first components of the untruncated measure, and
    ``<name>/num_clusters``. A ``truncation`` sets how many components they hold, not the chain's.
    Labels are kept only if ``extra_fields`` names ``"labels"``.

    :param model: a NumPyro model.
    :param parallel: whether to move all rows at once, which is as exact, and faster on large data.
        By default they do if there are more than 2,000.
    :param start: the first partition: ``"together"``, ``"apart"``, or a label for each row. By
        default each chain has its own, from a quick fit to some of the rows.
    :param capacity: how many clusters to make room for. By default it is well above what the quick
        fit and the prior expect. A run that fills it warns, and :meth:`Posterior.from_mcmc` repeats
        that run with more.

    >>> from numpyro_nonparam import models
    >>> y = np.random.default_rng(0).normal(np.repeat([-5.0, 5.0], 50))
    >>> kernel = CRPGibbs(models.mixture(y))
    >>> mcmc = MCMC(kernel, num_warmup=100, num_samples=200, progress_bar=False)
    >>> mcmc.run(jax.random.key(0), y)
    >>> Posterior.from_mcmc(mcmc, y)["mix"].num_clusters
    2
    """

    sample_field = "z"

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        parallel: bool | None = None,
        start: Any = None,
        capacity: int | None = None,
    ) -> None:
        if not callable(model):
            raise TypeError(f"`model` must be a NumPyro model; got {model!r}.")
        if isinstance(start, str) and start not in ("together", "apart"):
            raise ValueError(f'`start` must be "together", "apart" or labels; got {start!r}.')
        if parallel not in (None, True, False):
            raise ValueError(f"`parallel` must be True, False or None; got {parallel!r}.")
        start = start if start is None or isinstance(start, str) else np.asarray(start)
        capacity = None if capacity is None else check_size("capacity", capacity)
        self._model, self._options = model, Options(parallel, start, capacity, {})
        self._data: dict[Any, Any] | None = None
        self._forget()

    def _forget(self) -> None:
        self._sampler: Any = None
        self._digest: list[Any] = []
        self._sample_fn: Any = None

    @property
    def model(self) -> Callable[..., Any]:
        """The model. After a run, its uncapped processes have the sizes that the draws have."""
        return self._model if self._sampler is None else self._sampler.model

    @property
    def default_fields(self) -> tuple[str, ...]:
        return "z", "log_density", "overflowed", "diverging"

    def get_diagnostics_str(self, state: CRPState) -> str:
        return ", ".join(f"{np.count_nonzero(c)} in {name}" for name, c in state.counts.items())

    def _read(self, args: Any, kwargs: Any, given: list[str], is_block: bool) -> None:
        """Chains that run one after another, and their summary, share what is read here."""
        _refuse_traced(args, kwargs)
        self._data = digests(args, kwargs)
        digest = [self._data, given]
        if self._sampler is None or digest != self._digest:
            options = self._options._replace(may_grow=not is_block)
            with jax.core.eval_context():
                self._sampler = Sampler(Structure(self._model, args, kwargs), options, given)
            self._digest = digest

    def _refuse_other_data(self, args: Any, kwargs: Any) -> None:
        """A chain holds a label for each row that it began with, so it cannot go on with others."""
        known, data = self._data, digests(args, kwargs)
        if known is not None and (
            len(known) != len(data)
            or any(isinstance(a, bytes) and a not in data.values() for a in known.values())
        ):
            raise ValueError(
                "These are not the arguments that the sampler ran with. To fit other data, start a "
                "new run with `mcmc.post_warmup_state = None`. To score it, use `post.on`."
            )

    def init(
        self, rng_key: Array, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> CRPState:
        kwargs = dict(model_kwargs or {})
        refuse_batches(*model_args, *kwargs.values())
        refuse_shares("CRPGibbs")
        is_block, given = GIBBS_SITES_KWARG in kwargs, kwargs.pop(GIBBS_SITES_KWARG, {})
        self._read(model_args, kwargs, list(given), is_block)
        sampler, values = self._sampler, init_params or {}
        if not is_block and (unknown := values.keys() - sampler.start.keys()):
            raise ValueError(
                f"`init_params` can hold only the sites {list(sampler.start)}; got "
                f"{sorted(unknown)}. Use `start` to choose the first partition."
            )

        def init(key: Array, values: Any) -> CRPState:
            state = sampler.init(key, num_warmup, given, {} if is_block else values)
            return state._replace(z=state.z | values) if is_block else state

        release_earlier_loops()
        self._sample_fn = partial(sampler.step, num_warmup=num_warmup)
        return (init if is_prng_key(rng_key) else jax.vmap(init))(rng_key, values)

    def sample(self, state: CRPState, model_args: Any, model_kwargs: Any) -> CRPState:
        kwargs = dict(model_kwargs or {})
        step = partial(self._sample_fn, given=kwargs.pop(GIBBS_SITES_KWARG, {}))
        _refuse_traced(model_args, kwargs)
        self._refuse_other_data(model_args, kwargs)
        following = (step if is_prng_key(state.rng_key) else jax.vmap(step))(state)
        is_news = following.overflowed.any() & ~state.overflowed.any()
        shape = jax.ShapeDtypeStruct(following.overflowed.shape, bool)
        warn = partial(jax.pure_callback, _warn_full, shape, vmap_method="sequential")
        overflowed = lax.cond(is_news, warn, lambda flags: flags, following.overflowed)
        return following._replace(overflowed=overflowed)

    def refresh(self, state: CRPState, model_args: Any, model_kwargs: Any) -> CRPState:
        """The state caches nothing that depends on other kernels' sites."""
        return state

    def wrap_model(self, wrapper: Callable[..., Any]) -> Self:
        kernel = copy.copy(self)
        kernel._model = wrapper(self._model)
        kernel._forget()
        return kernel

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None, "_digest": [], "_sample_fn": None}

    def _enlarge(self, mcmc: MCMC) -> bool:
        """Make more room if the run lacked any. Returns whether it did."""
        samples, parts, sizes = mcmc.get_samples(), self._sampler.parts, {}
        for part in parts:
            typical = int(np.quantile(samples[f"{part.name}/{part.counted}"], 0.9))
            if typical > part.size and part.process.truncation is None:
                sizes[part.name] = roomy_size(typical + 2 * int(typical**0.5))
            elif typical > part.size:
                warnings.warn(
                    f"The sampler often has {typical} components in {part.name!r}, but its draws "
                    f"hold only the first {part.size}. Raise `truncation`, or leave it out.",
                    TruncationWarning,
                    stacklevel=4,
                )
        overflowed = bool(np.any(mcmc.get_extra_fields()["overflowed"]))
        if sizes or overflowed:
            capacity = max(part.capacity for part in parts) * (2 if overflowed else 1)
            capacity = max([capacity, *(3 * size // 2 for size in sizes.values())])
            self._options = self._options._replace(
                capacity=capacity, sizes=self._options.sizes | sizes
            )
            self._forget()
        return self._sampler is None

    def posterior(self, mcmc: MCMC, /, *args: Any, **kwargs: Any) -> Posterior:
        """The summary of a run of this kernel. See :meth:`Posterior.from_mcmc`."""
        if mcmc.last_state is None:
            raise ValueError("Call `mcmc.run` before `Posterior.from_mcmc`.")
        self._refuse_other_data(args, kwargs)
        self._read(args, kwargs, [], False)
        while self._enlarge(mcmc):
            mcmc.post_warmup_state, fields = None, tuple(mcmc.get_extra_fields())
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TruncationWarning)
                mcmc.run(mcmc.last_state.rng_key, *args, extra_fields=fields, **kwargs)
                jax.block_until_ready(mcmc.last_state)
        sampler, extra = self._sampler, jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
        samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
        summarized = {
            part.name: part.summarize(
                sampler.reported, samples, extra.get("labels", {}).get(part.name)
            )
            for part in sampler.parts
        }

        names = [f"{part.name}/{part.counted}" for part in sampler.parts] + list(sampler.start)
        watched = {name: samples[name] for name in names} | {"log_density": extra["log_density"]}
        diagnostics = {name: diagnose(v) for name, v in watched.items()}
        kept = samples.keys() - {
            name for name, site in sampler.reported.run.sites.items() if site["type"] != "sample"
        }
        source = Sampled(
            sampler.model,
            {name: value for name, value in samples.items() if name in kept},
            {"lp": extra["log_density"], "diverging": extra["diverging"]},
            lambda: {name: own.condense() for name, own in summarized.items()},
            sampler.reported.call,
        )
        return Posterior(
            source,
            {name: own.training for name, own in summarized.items()},
            Arguments(sampler.reported.call.args, sampler.reported.call.kwargs),
            converged=all(np.all(own.r_hat < _R_HAT) for own in diagnostics.values()),
            diagnostics=diagnostics,
        )


def _refuse_traced(args: Any, kwargs: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((args, kwargs))):
        raise ValueError(
            "CRPGibbs reads the data before it starts, so they cannot be traced. Leave out "
            "`jit_model_args`, and call `run` outside `jit` and `vmap`."
        )


def _warn_full(flags: np.ndarray) -> np.ndarray:
    if np.any(flags):
        warnings.warn(
            "CRPGibbs ran out of room for clusters, so these draws are biased. "
            "`Posterior.from_mcmc` will repeat the run with more; or pass a larger `capacity`.",
            TruncationWarning,
            stacklevel=1,
        )
    return flags
