# SPDX-License-Identifier: Apache-2.0
"""The result of a fit."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.ops.extras import require
from numpyro_nonparam.ops.files import PathLike, read_arrays, write_arrays
from numpyro_nonparam.posterior import saving, views
from numpyro_nonparam.posterior.arviz import to_arviz
from numpyro_nonparam.posterior.source import Arguments, Source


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
        source: Source,
        summaries: dict[str, Any],
        arguments: Arguments | None,
        *,
        converged: bool,
        losses: np.ndarray | None = None,
        diagnostics: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.guide, self.params = source.model, source.guide, source.params
        self.converged, self.losses, self.diagnostics = converged, losses, diagnostics
        self._source, self._arguments = source, arguments
        self._summaries = self._fitted_summaries = summaries

    @classmethod
    def from_svi(cls, guide: Any, params: dict[str, Any], /, *args: Any, **kwargs: Any) -> Self:
        """
        The posterior that stock ``SVI`` reached. Its ``converged`` and ``losses`` describe the fit
        that the guide made when SVI began; SVI's own losses are in its result.

        If SVI began with one minibatch and these are all the rows, they are searched for clusters
        that the minibatch lacked. If there are any, that search's result replaces SVI's.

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
        other._arguments = Arguments(args, kwargs)
        other._summaries = self._source.summaries(other._arguments)
        return other

    def save(self, path: PathLike) -> None:
        """
        Write the posterior to one file, whole or not at all. The file holds no pickle, and no table
        of the training rows.
        """
        write_arrays(path, *self._contents())

    def _contents(self) -> tuple[Any, Any]:
        fit = {"converged": self.converged, "losses": self.losses, "diagnostics": self.diagnostics}
        return saving.pack(self._source.method, self._source.state(), fit, self._fitted_summaries)

    @classmethod
    def load(cls, path: PathLike, model: Callable[..., Any]) -> Self:
        """
        Read a file that :meth:`save` wrote. The result describes the components, and :meth:`on`
        applies it to rows.

        :param model: the model that was fitted. The file's priors replace those that ``from_data``
            and ``models`` make, so these may be given any rows with the same columns.
        :raises ValueError: if the file is damaged, has a newer format, or is of another model.
        """
        return cls._from_contents(*read_arrays(path), model)

    @classmethod
    def _from_contents(cls, tree: Any, meta: Any, model: Callable[..., Any]) -> Self:
        method, state, fit, summaries = saving.unpack(tree, meta)
        return cls(Source.methods[method].restore(state, model), summaries, None, **fit)

    def to_arviz(self, rng_key: Any = None, *, num_samples: int = 1000) -> Any:
        """
        The draws, the rows and their pointwise log-likelihoods, as ArviZ holds them: an
        ``InferenceData`` in 0.23, and a ``DataTree`` in 1.x. Slashes in names become dots.

        :param rng_key: for a variational fit, the key of its draws. By default it is fixed.
        :param num_samples: for a variational fit, the number of draws.
        """
        require("arviz", "arviz")
        if self._arguments is None:
            raise ValueError("A loaded posterior holds no rows. Use `post.on(y).to_arviz()`.")
        key = jax.random.key(0) if rng_key is None else rng_key
        count = check_size("num_samples", num_samples)
        return to_arviz(self._source.draws(self._arguments, self._summaries, key, count))

    def __getitem__(self, name: str) -> Any:
        if name not in self._summaries:
            raise KeyError(f"The model has no process {name!r}; it has {list(self._summaries)}.")
        return self._summaries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def _status(self) -> str:
        status = f"{self._source.title}, {'converged' if self.converged else 'NOT converged'}"
        if not self.diagnostics:
            return status
        r_hat, size = (
            np.hstack([np.ravel(v) for v in own])
            for own in zip(*self.diagnostics.values(), strict=True)
        )
        return f"{status} (largest R-hat {r_hat.max():.3f}, least effective size {size.min():.0f})"

    def __str__(self) -> str:
        return views.as_text(self._status(), self._summaries)

    def _repr_html_(self) -> str:
        return views.as_html(self._status(), self._summaries)

    def __repr__(self) -> str:
        return f"Posterior({self._summaries}, converged={self.converged})"
