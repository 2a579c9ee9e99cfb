# SPDX-License-Identifier: Apache-2.0
"""The result of a fit."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np


class Posterior(Mapping[str, Any]):
    """
    A fitted model. ``post[name]`` is the summary of the process with that name.

    :meth:`StickVI.run` returns one, and :meth:`from_svi` and :meth:`from_mcmc` make one.

    :ivar model: the model, with every uncapped process at the size that the fit gave it.
    :ivar converged: whether the search for the structure, and its passes, came to rest. After
        MCMC, whether every R-hat in ``diagnostics`` is under 1.05.
    :ivar guide: a guide for ``model``.
    :ivar params: its parameters, for stock ``Predictive`` and ``SVI(...).run(init_params=)``.
    :ivar losses: the negative bound after each pass and each accepted move. It is not comparable
        with the losses of ``Trace_ELBO``, which sums out the labels within each draw.
    :ivar diagnostics: after MCMC, the R-hat and the effective sample size of each quantity that
        ignores the order of components.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        summarize: Callable[..., dict[str, Any]],
        summaries: dict[str, Any],
        *,
        converged: bool,
        guide: Any = None,
        params: dict[str, Any] | None = None,
        losses: np.ndarray | None = None,
        diagnostics: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.converged, self.diagnostics = model, converged, diagnostics
        self.guide, self.params, self.losses = guide, params, losses
        self._summarize, self._summaries = summarize, summaries

    @classmethod
    def from_svi(cls, guide: Any, params: dict[str, Any], /, *args: Any, **kwargs: Any) -> Self:
        """
        The posterior that stock ``SVI`` reached. Its ``converged`` and ``losses`` describe the fit
        that the guide made when SVI began; SVI's own losses are in its result.

        :param guide: the :class:`AutoStickGuide` that was fitted.
        :param params: the ``params`` of SVI's result.
        :param args: the model's arguments.
        """
        if not hasattr(guide, "posterior"):
            raise TypeError(f"`guide` must be an AutoStickGuide; got {type(guide).__name__}.")
        return guide.posterior(params, *args, **kwargs)

    @classmethod
    def from_mcmc(cls, mcmc: Any, /, *args: Any, **kwargs: Any) -> Self:
        """
        The posterior that :class:`CRPGibbs` sampled. If the run lacked room for its components, it
        is first repeated with more, and ``mcmc`` then holds the new draws.

        :param mcmc: an ``MCMC`` object that has run.
        :param args: the arguments that it ran with.
        """
        kernel = getattr(mcmc, "sampler", mcmc)
        if kernel is mcmc or not hasattr(kernel, "posterior"):
            raise TypeError(f"`mcmc` must be an MCMC of CRPGibbs; got {type(kernel).__name__}.")
        return kernel.posterior(mcmc, *args, **kwargs)

    def on(self, /, *args: Any, **kwargs: Any) -> Self:
        """The same posterior, with per-row results for these arguments. Nothing is refitted."""
        other = copy.copy(self)
        other._summaries = self._summarize(*args, **kwargs)
        return other

    def __getitem__(self, name: str) -> Any:
        if name not in self._summaries:
            raise KeyError(f"The model has no process {name!r}; it has {list(self._summaries)}.")
        return self._summaries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def __repr__(self) -> str:
        return f"Posterior({self._summaries}, converged={self.converged})"
