# SPDX-License-Identifier: Apache-2.0
"""What a file keeps of a model, to restore its constants and to tell it from any other model."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.infer.results.probe import latent_value, made_up, outline, shape_of
from numpyro_nonparam.infer.tracing import Call, execute, placeholder, site_log_prob
from numpyro_nonparam.ops import programs
from numpyro_nonparam.posterior.encoding import decode, encode, is_traced
from numpyro_nonparam.processes.messages import announced_name


class WrongModel(ValueError):
    pass


def refuse_model(reason: str) -> NoReturn:
    raise WrongModel(f"This is not the model that was saved: {reason}.")


class Identity(NamedTuple):
    """
    A model cannot be run without arguments, and a file holds no rows. So it is run on a probe: a
    few made-up rows, in the form of the arguments that it was fitted to.
    """

    processes: dict[str, tuple[str, int]]
    """The class and the size of each."""
    constants: dict[str, Any]
    """What the model passed to ``remember``, encoded."""
    probe: tuple[tuple[Any, ...], dict[str, Any]]
    densities: dict[str, tuple[tuple[int, ...], float]] | None
    """Each site's shape and log density on the probe, unless the model refuses such rows."""

    @classmethod
    def of(cls, call: Call) -> Self:
        recorder = _Recorder(call.model)
        jax.eval_shape(lambda: execute(call._replace(model=recorder), placeholder) and None)
        identity = cls(
            recorder.processes, recorder.constants, outline(call.args, call.kwargs), None
        )
        try:
            return identity._replace(densities=identity._evaluate(_Restored(call.model, identity)))
        except Exception:  # any model may refuse made-up rows, in any way
            return identity

    def call(self, model: Callable[..., Any]) -> Call:
        """The model with the probe as its arguments."""
        return Call(model, *made_up(self.probe))

    def restore(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model with the saved sizes and constants, or an error if it is another model."""
        if not callable(model):
            raise TypeError(f"`model` must be the NumPyro model that was fitted; got {model!r}.")
        model = _Restored(model.fn if isinstance(model, _Restored) else model, self)
        try:
            found = self._evaluate(model)
        except WrongModel:
            raise
        except Exception as error:
            if self.densities is None:
                return model  # `on` will check its sites
            raise WrongModel(
                "This is not the model that was saved: it does not take the same arguments."
            ) from error
        for name in sorted(found.keys() ^ (self.densities or found).keys()):
            refuse_model(f"it {'has' if name in found else 'lacks'} the site {name!r}")
        for name, (shape, density) in (self.densities or {}).items():
            # A site of another shape holds rows that are not arguments, and these may change.
            if found[name][0] == shape and not np.isclose(
                found[name][1], density, rtol=1e-4, atol=1e-3, equal_nan=True
            ):
                refuse_model(
                    f"{name!r} has another distribution. If it is computed from the training data, "
                    "pass those constants through `remember`"
                )
        return model

    def _evaluate(self, model: Callable[..., Any]) -> dict[str, Any]:
        call, shapes = self.call(model), {}

        def densities() -> dict[str, Any]:
            sites = execute(call, latent_value).sites
            sites = {name: site for name, site in sites.items() if site["type"] == "sample"}
            shapes.update({name: tuple(np.shape(site["value"])) for name, site in sites.items()})
            is_fixed = not any(map(shape_of, [*call.args, *call.kwargs.values()]))
            return {
                name: 0.0 if is_fixed and site["is_observed"] else jnp.sum(site_log_prob(site))
                for name, site in sites.items()
            }

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the rows may lie outside a support
            found = programs.jit(densities, calls=1)()
        return {name: (shapes[name], float(value)) for name, value in found.items()}


class _Recorder(Messenger):
    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        self.processes: dict[str, tuple[str, int]] = {}
        self.constants: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "process":
            self.processes[announced_name(msg)] = type(msg["process"]).__name__, msg["size"]
        elif msg["type"] == "constants" and not is_traced(msg["constants"]):
            self.constants[msg["name"]] = encode(msg["constants"])


class _Restored(Messenger):
    """A model with a file's sizes and constants."""

    def __init__(self, fn: Callable[..., Any], identity: Identity) -> None:
        super().__init__(fn)
        self.identity = identity
        self.constants: dict[str, Any] = {}

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "process":
            name, kind = announced_name(msg), type(msg["process"]).__name__
            saved = self.identity.processes
            if saved.get(name, [None])[0] != kind:
                listed = ", ".join(f"the {own[0]} {key!r}" for key, own in saved.items())
                refuse_model(f"it has the {kind} {name!r}, and the file has {listed or 'none'}")
            msg["size"] = saved[name][1]
        elif msg["type"] == "constants" and (name := msg["name"]) in self.identity.constants:
            if name not in self.constants:
                self.constants[name] = self._decode(name, msg["constants"])
            msg["constants"] = self.constants[name]

    def _decode(self, name: str, own: Any) -> Any:
        foreign: dict[str, Any] = {}
        if not is_traced(own):
            encode(own, foreign)

        def find(text: str) -> Any:
            return foreign[text] if text in foreign else refuse_model(f"{name!r} lacks {text}")

        saved = decode(self.identity.constants[name], find)
        ours, theirs = list(_parts(own)), list(_parts(saved))
        is_alike = len(ours) == len(theirs) and all(map(_are_alike, ours, theirs))
        if not is_alike or (isinstance(own, Family) and not _are_akin(own, saved)):
            refuse_model(f"{name!r} holds {_text(ours)}, and the file has {_text(theirs)}")
        return saved


def _parts(constants: Any) -> list[Any]:
    """Those whose shapes must agree: the families if there are any, and otherwise the arrays."""
    leaves = jax.tree.leaves(constants, is_leaf=lambda node: isinstance(node, Family))
    return [leaf for leaf in leaves if isinstance(leaf, Family)] or list(filter(np.ndim, leaves))


def _are_alike(a: Any, b: Any) -> bool:
    if not (isinstance(a, Family) and isinstance(b, Family)):
        return getattr(a, "shape", None) == getattr(b, "shape", None)
    is_named = a.columns and b.columns
    return a.event_shape == b.event_shape and not (is_named and {*a.columns} != {*b.columns})  # type: ignore[misc]


def _are_akin(a: Family, b: Any) -> bool:
    """Which columns of a frame are counts is guessed from its rows, so a product matches any."""
    classes = {type(a).__name__, type(b).__name__}
    return len(classes) == 1 or Product.__name__ in classes


def _text(parts: list[Any]) -> str:
    return ", ".join(repr(p) if isinstance(p, Family) else f"shape {p.shape}" for p in parts)
