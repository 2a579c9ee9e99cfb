# SPDX-License-Identifier: Apache-2.0
"""How a process talks to inference, through NumPyro's handler stack."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpyro
from numpyro.primitives import Messenger, apply_stack

T = TypeVar("T")


def announce(process: Any, name: str, site: str, size: int) -> int:
    """
    Tell the handlers about a process, and learn how many components it should have.

    The message bears the name of the process's site ``<name>/<site>``, so ``scope`` renames it and
    ``block`` hides it just as they do that site. It drops the name before a trace could record it.

    :param size: the number of components unless a :class:`Capacities` handler says otherwise.
    """
    return _send(type="process", name=f"{name}/{site}", process=process, size=size)["size"]


def remember(name: str, constants: T) -> T:
    """
    Mark constants that were computed from the training data, so that :meth:`Posterior.save` keeps
    them. Processes do this for their families. Call it inside the model.

    :param name: unique within the model.
    :param constants: a family; or NumPy arrays, numbers and text, in tuples, lists and dicts.
    :return: ``constants``; or, in the model of a loaded posterior, the saved ones.

    >>> remember("centre", 3.5)
    3.5
    """
    return _send(type="constants", name=name, constants=constants)["constants"]


def _send(**message: Any) -> dict[str, Any]:
    message |= {"fn": lambda: message.pop("name"), "args": (), "kwargs": {}, "value": None}
    return apply_stack(message)


def announced_name(message: dict[str, Any]) -> str:
    """The name of the process that a message announces, with the scopes that it has passed."""
    return message["name"].rpartition("/")[0]


class Capacities(Messenger):
    """A model whose uncapped processes have the given numbers of components, by name."""

    def __init__(self, fn: Callable[..., Any], sizes: Mapping[str, int]) -> None:
        super().__init__(fn)
        self.sizes = dict(sizes)

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "process":
            msg["size"] = self.sizes.get(announced_name(msg), msg["size"])


def component_plate(name: str, size: int, process: str) -> numpyro.plate:
    """The plate over a process's components, which no other plate may enclose."""
    with _RefuseNesting(process):
        return numpyro.plate(name, size)


class _RefuseNesting(Messenger):
    def __init__(self, process: str) -> None:
        super().__init__()
        self.process = process

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["cond_indep_stack"]:
            raise ValueError(
                f"{self.process} was called inside the plate "
                f"{msg['cond_indep_stack'][0].name!r}, which would give each row components of "
                "its own. Move it out of the plate, and keep only the `numpyro.sample` that uses "
                "it inside."
            )
