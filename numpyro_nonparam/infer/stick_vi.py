# SPDX-License-Identifier: Apache-2.0
"""Variational inference that finds the number of components."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger
from numpyro.util import is_prng_key
from tqdm.auto import tqdm

from numpyro_nonparam.engine.checkpoint import Checkpoint, Store
from numpyro_nonparam.engine.devices import Devices
from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.infer.block import Settings
from numpyro_nonparam.infer.guide import AutoStickGuide
from numpyro_nonparam.infer.plan import Fit, Plan, seeded
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.files import PathLike
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.processes.messages import Capacities


class StickVI:
    """
    Fits a model by variational inference, with moves that merge, delete, split and create
    components, each accepted only if it raises the bound.

    Processes with conjugate families take closed-form passes. Everything else takes quasi-Newton
    steps. Uncapped processes grow as they need to. There is no learning rate to choose.

    Closed-form fits read memory-mapped arrays and :class:`Batches` a piece at a time. After
    ``jax.distributed.initialize``, each process passes its own share of the rows, and all get the
    posterior of the whole. A fit that Ctrl-C stopped resumes when it is run again.

    :param model: a NumPyro model.
    :param progress_bar: whether to show the bound and the number of components as the fit runs.
    :param tolerance: the fit has converged when no move helps and a pass raises the bound by less
        than this for each row.
    :param max_steps: the most passes and accepted moves. A fit that reaches it warns.
    :param checkpoint: a file that keeps the fit's latest step. If it exists, the fit resumes from
        it, and reaches the result that it would have reached without the break.
    :param devices: the devices to share large passes among. By default, ``jax.local_devices()``.

    >>> import jax, numpy as np
    >>> from numpyro_nonparam import models
    >>> y = np.random.default_rng(0).normal(np.repeat([-5.0, 5.0], 50))
    >>> post = StickVI(models.mixture(y), progress_bar=False).run(jax.random.key(0), y)
    >>> post["mix"].num_clusters
    2
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        progress_bar: bool = True,
        tolerance: float = 1e-6,
        max_steps: int = 5000,
        checkpoint: PathLike | None = None,
        devices: Sequence[Any] | None = None,
    ) -> None:
        if not tolerance >= 0 or max_steps < 1:
            raise ValueError(
                "`tolerance` must not be negative and `max_steps` must be at least 1; got "
                f"{tolerance} and {max_steps}."
            )
        if devices is not None and not (
            0 < len(devices) == len(set(devices))
            and all(getattr(d, "process_index", None) == jax.process_index() for d in devices)
        ):
            raise ValueError(f"`devices` must list distinct local devices; got {devices}.")
        self.checkpoint, self.devices = checkpoint, devices
        self._interrupted: dict[str, Any] = {}
        self.model, self.progress_bar = model, progress_bar
        self.stopping = Stopping(tolerance, max_steps)

    def run(self, rng_key: Array, /, *args: Any, **kwargs: Any) -> Posterior:
        """
        Fit the model.

        :param rng_key: a JAX key, which fixes the starting point.
        :param args: the model's arguments.
        """
        return self._run(rng_key, None, args, kwargs)

    def update(
        self, rng_key: Array, posterior: Posterior, /, *args: Any, **kwargs: Any
    ) -> Posterior:
        """
        Continue a fit with new rows. The earlier rows are not needed, and must not be passed again.

        The earlier components keep their numbers, and are never merged or dropped. New ones are
        numbered after them. A mixture's posterior remembers its latest 5,000 rows until it is
        saved, so that a cluster can still be split when more rows show it to be two.

        :param posterior: from :meth:`run` or :meth:`update`, or a saved one. It is not changed.
        :param args: the model's arguments, with only the new rows.
        """
        if not isinstance(posterior, Posterior) or posterior.params is None:
            raise TypeError("`update` takes a key, a posterior from StickVI, then the new rows.")
        return self._run(rng_key, posterior, args, kwargs)

    def _run(self, rng_key: Array, earlier: Posterior | None, args: Any, kwargs: Any) -> Posterior:
        if not is_prng_key(rng_key):
            raise TypeError("`run` takes a key first, as in `run(jax.random.key(0), y)`.")
        # A posterior's own model has the sizes, and if it was loaded the prior, of its fit.
        model = (
            earlier.model
            if earlier is not None and _wraps(earlier.model, self.model)
            else self.model
        )
        with distributed.together():
            plan = Plan(model, args, kwargs)
            if plan.structure.call.is_batch:
                raise ValueError(
                    "A plate stands for more rows than the arguments hold. StickVI chunks the data "
                    "itself, so pass it all of them."
                )
            if distributed.count() > 1:
                plan.require("processes")
            if self.checkpoint is not None:
                plan.require("checkpoint")
            fit = self._fit(rng_key, plan, earlier)
        if not fit.converged:
            warnings.warn(
                f"StickVI did not converge in {self.stopping.max_steps} steps. Raise `max_steps`.",
                stacklevel=3,
            )
        if fit.sizes:
            if isinstance(model, Capacities):
                model = Capacities(model.fn, model.sizes | fit.sizes)
            else:
                model = Capacities(model, fit.sizes)
            plan = Plan(model, args, kwargs)
        guide = AutoStickGuide(model)
        guide._adopt(plan, fit)
        return guide._posterior(guide._initial_params(fit), plan)

    def _fit(self, rng_key: Array, plan: Plan, posterior: Posterior | None) -> Fit:
        earlier, memory = (None, {}) if posterior is None else _found(posterior, plan)
        # Every process must make the same random choices, so all follow the first one's key.
        seed = distributed.gather(seeded(rng_key).bit_generator.seed_seq.entropy)[0]  # type: ignore[attr-defined]
        distributed.agree(np.array(self.stopping[:2]), "`tolerance` and `max_steps`")
        rng, store = np.random.default_rng(seed), Store(self.checkpoint)
        if distributed.count() == 1:
            store.entries, self._interrupted = self._interrupted, {}
        store.read()
        past = [np.arcsinh(start).sum() for _, start in sorted((earlier or {}).items())]
        checkpoint = Checkpoint(store, rng).within("fit", seed, self.stopping.tolerance, past)
        is_silent = not self.progress_bar or distributed.rank() > 0
        with tqdm(desc="StickVI", unit=" steps", disable=is_silent) as bar:

            def report(bound: float, size: int) -> None:
                bar.set_postfix_str(f"bound {bound:.6g}, {size} components", refresh=False)
                bar.update()

            stopping, devices = self.stopping._replace(report=report), Devices.local(self.devices)
            try:
                fit = plan.fit(Settings(rng, stopping, True, devices, checkpoint, earlier, memory))
            except BaseException:
                self._interrupted = store.entries
                store.write()
                raise
        store.write(finished=True)
        return fit


def _wraps(outer: Any, model: Any) -> bool:
    return outer is model or (isinstance(outer, Messenger) and _wraps(outer.fn, model))


def _found(posterior: Posterior, plan: Plan) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """What an earlier fit found, by site, and its memory if the guide still has that."""
    plan.require("update")
    params, starts = posterior.params or {}, {}
    for site in plan.factors:
        start, step = posterior.guide._names(site)
        if start not in params:
            raise ValueError(f"The posterior has nothing for {site!r}, so it is of another model.")
        if np.any(params[step]):
            raise ValueError(
                "SVI has moved this posterior's parameters, so they no longer sum up its rows. "
                "Continue a posterior from StickVI."
            )
        starts[site] = np.asarray(params[start], float)
    fit = posterior.guide._fit
    if fit and all(np.array_equal(fit.starts.get(site), starts[site]) for site in starts):
        return starts, fit.memory
    return starts, {}
