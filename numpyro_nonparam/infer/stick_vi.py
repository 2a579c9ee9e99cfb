# SPDX-License-Identifier: Apache-2.0
"""Variational inference that finds the number of components."""

import warnings
from collections.abc import Callable
from typing import Any

from numpyro.util import is_prng_key
from tqdm.auto import tqdm

from numpyro_nonparam.engine.progress import Stopping
from numpyro_nonparam.infer.block import Settings
from numpyro_nonparam.infer.guide import AutoStickGuide
from numpyro_nonparam.infer.plan import Plan, seeded
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.posterior import Posterior
from numpyro_nonparam.processes.messages import Capacities


class StickVI:
    """
    Fits a model by variational inference, with moves that merge, delete, split and create
    components, each accepted only if it raises the bound.

    Processes with conjugate families take closed-form passes. Everything else takes quasi-Newton
    steps. Uncapped processes grow as they need to. There is no learning rate to choose.

    :param model: a NumPyro model.
    :param progress_bar: whether to show the bound and the number of components as the fit runs.
    :param tolerance: the fit has converged when no move helps and a pass raises the bound by less
        than this for each row.
    :param max_steps: the most passes and accepted moves. A fit that reaches it warns.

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
    ) -> None:
        if not tolerance >= 0 or max_steps < 1:
            raise ValueError(
                "`tolerance` must not be negative and `max_steps` must be at least 1; got "
                f"{tolerance} and {max_steps}."
            )
        self.model, self.progress_bar = model, progress_bar
        self.stopping = Stopping(tolerance, max_steps)

    def run(self, rng_key: Array, /, *args: Any, **kwargs: Any) -> Posterior:
        """
        Fit the model.

        :param rng_key: a JAX key, which fixes the starting point.
        :param args: the model's arguments.
        """
        if not is_prng_key(rng_key):
            raise TypeError("`run` takes a key first, as in `run(jax.random.key(0), y)`.")
        plan = Plan(self.model, args, kwargs)
        if plan.structure.call.is_batch:
            raise ValueError(
                "A plate stands for more rows than the arguments hold. StickVI chunks the data "
                "itself, so pass it all of them."
            )
        with tqdm(desc="StickVI", unit=" steps", disable=not self.progress_bar) as bar:

            def report(bound: float, size: int) -> None:
                bar.set_postfix_str(f"bound {bound:.6g}, {size} components", refresh=False)
                bar.update()

            stopping = self.stopping._replace(report=report)
            fit = plan.fit(Settings(seeded(rng_key), stopping, may_grow=True))
        if not fit.converged:
            warnings.warn(
                f"StickVI did not converge in {self.stopping.max_steps} steps. Raise `max_steps`.",
                stacklevel=2,
            )
        model = self.model
        if fit.sizes:
            model = Capacities(model, fit.sizes)
            plan = Plan(model, args, kwargs)
        guide = AutoStickGuide(model)
        guide._adopt(plan, fit)
        return guide._posterior(guide._initial_params(fit), plan)
