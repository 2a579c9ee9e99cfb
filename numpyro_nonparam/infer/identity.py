# SPDX-License-Identifier: Apache-2.0
"""What a file keeps of a model, to restore its constants and to tell it from any other model."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from numpyro_nonparam.families import Family, Product
from numpyro_nonparam.infer.tracing import Call, execute, placeholder, site_log_prob
from numpyro_nonparam.posterior.encoding import decode, encode, is_traced
from numpyro_nonparam.processes.messages import announced_name

_PROBE_ROWS = 8


class WrongModel(ValueError):
    pass


def refuse_model(reason: str) -> NoReturn:
    raise WrongModel(f"This is not the model that was saved: {reason}.")


class Identity(NamedTuple):
    """
    A model cannot be run without arguments, and a file holds no rows. So it is run on a probe: a
    few rows of ones, in the shape of the arguments that it was fitted to.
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
        arguments = [*call.args, *call.kwargs.values()]
        rows = max([_shape(value)[0] for value in arguments if _shape(value)], default=0)
        args = tuple(_stand_in(value, rows) for value in call.args)
        kwargs = {key: _stand_in(value, rows) for key, value in call.kwargs.items()}
        identity = cls(recorder.processes, recorder.constants, (args, kwargs), None)
        try:
            return identity._replace(densities=identity._evaluate(_Restored(call.model, identity)))
        except Exception:  # any model may refuse made-up rows, in any way
            return identity

    def call(self, model: Callable[..., Any]) -> Call:
        """The model with the probe as its arguments."""
        return Call(model, *_filled(self.probe))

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
                found[name][1], density, rtol=1e-3, atol=1e-3, equal_nan=True
            ):
                refuse_model(
                    f"{name!r} has another distribution. If it is computed from the training data, "
                    "pass those constants through `remember`"
                )
        return model

    def _evaluate(self, model: Callable[..., Any]) -> dict[str, Any]:
        call, shapes = self.call(model), {}

        def densities() -> dict[str, Any]:
            sites = execute(call, placeholder).sites
            sites = {name: site for name, site in sites.items() if site["type"] == "sample"}
            shapes.update({name: tuple(np.shape(site["value"])) for name, site in sites.items()})
            is_fixed = not any(map(_shape, [*call.args, *call.kwargs.values()]))
            return {
                name: 0.0 if is_fixed and site["is_observed"] else jnp.sum(site_log_prob(site))
                for name, site in sites.items()
            }

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # ones may lie outside a support
            return {name: (shapes[name], float(v)) for name, v in jax.jit(densities)().items()}


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return (len(value), *_shape(value[0])) if value else (0,)
    return tuple(getattr(value, "shape", ()))


def _stand_in(value: Any, rows: int) -> Any:
    """The shape and type of an array; or a setting, such as a number of groups, as it is."""
    if not (shape := _shape(value)):
        return value if isinstance(value, bool | int | float | str) else None
    if isinstance(value, list | tuple) and hasattr(value[0] if value else None, "shape"):
        return [_stand_in(value[0], shape[1] if len(shape) > 1 else 0)] * min(shape[0], 2)
    is_whole = getattr(getattr(value, "dtype", None), "kind", "f") in "iu"
    length = min(rows, _PROBE_ROWS) if shape[0] == rows else shape[0]
    return {"shape": (length, *shape[1:]), "is_whole": is_whole}


def _filled(probe: Any) -> Any:
    def fill(value: Any) -> Any:
        if isinstance(value, dict):
            return np.ones(value["shape"], int if value["is_whole"] else float)
        return list(map(fill, value)) if isinstance(value, list) else value

    return tuple(map(fill, probe[0])), {key: fill(value) for key, value in probe[1].items()}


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
        if len(ours) != len(theirs) or not all(map(_are_alike, ours, theirs)):
            refuse_model(f"{name!r} holds {_text(ours)}, and the file has {_text(theirs)}")
        return saved


def _parts(constants: Any) -> Iterator[Any]:
    leaves = jax.tree.leaves(constants, is_leaf=lambda node: isinstance(node, Family))
    return (leaf for leaf in leaves if isinstance(leaf, Family) or np.ndim(leaf))


def _are_alike(a: Any, b: Any) -> bool:
    if not (isinstance(a, Family) and isinstance(b, Family)):
        return getattr(a, "shape", None) == getattr(b, "shape", None)
    # Which columns of a frame are counts is guessed from its rows, so a product matches any class.
    classes = {type(a).__name__, type(b).__name__}
    return (
        (len(classes) == 1 or Product.__name__ in classes)
        and a.event_shape == b.event_shape
        and (not (a.columns and b.columns) or set(a.columns) == set(b.columns))
    )


def _text(parts: list[Any]) -> str:
    return ", ".join(repr(p) if isinstance(p, Family) else f"shape {p.shape}" for p in parts)
