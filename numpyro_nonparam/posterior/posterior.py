# SPDX-License-Identifier: Apache-2.0
"""The result of a fit."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np


class Posterior(Mapping[str, Any]):
    """
    A fitted model. ``post[name]`` is the summary of the process with that name.

    :meth:`StickVI.run` returns one, and :meth:`from_svi` makes one.

    :ivar model: the model, with every uncapped process at the size that the fit gave it.
    :ivar converged: whether the search for the structure, and its passes, came to rest.
    :ivar guide: a guide for ``model``.
    :ivar params: its parameters, for stock ``Predictive`` and ``SVI(...).run(init_params=)``.
    :ivar losses: the negative bound after each pass and each accepted move. It is not comparable
        with the losses of ``Trace_ELBO``, which sums out the labels within each draw.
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
    ) -> None:
        self.model, self.converged = model, converged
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
