# SPDX-License-Identifier: Apache-2.0
"""Add this package's names, and those of its plugins, to NumPyro's namespaces."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

import pluggy

__all__ = ["PluginWarning", "hookimpl", "register", "unregister"]

GROUP = "numpyro_nonparam"
CONTRIB = "numpyro.contrib.nonparam"
_PACKAGE = "numpyro_nonparam"
_OWN = EntryPoint(_PACKAGE, f"{_PACKAGE}.exports", GROUP)

hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)

Exports = Mapping[str, Mapping[str, Any]]

_added: list[tuple[ModuleType, str, Any]] = []


class PluginWarning(UserWarning):
    """A plugin, or one of its names, was left out."""


class MissingHookError(Exception):
    """A plugin does not implement the hook."""


class _Hooks:
    @_hookspec
    def nonparam_exports(self) -> Any:
        """Return ``{module name: {attribute name: object}}``: the names to add, and where."""


def register() -> None:
    """
    Load every plugin and add its names. Importing the package calls this; a second call adds only
    what is missing. A name that a module already has is never replaced.
    """
    contrib = _contrib_module()
    # Ours goes first, so that it wins any clash, and is loaded even from an uninstalled checkout.
    for module, name, value in _load(_OWN):
        _add(module, name, value)
        _add(contrib, name, value)
    for entry_point in sorted(entry_points(group=GROUP), key=lambda found: found.name):
        if entry_point.value != _OWN.value:
            _register_third_party(entry_point, contrib)


def unregister() -> None:
    """Take away every name that :func:`register` added, and ``numpyro.contrib.nonparam``."""
    while _added:
        module, name, value = _added.pop()
        if vars(module).get(name) is value:
            delattr(module, name)
    if _aliases in sys.meta_path:
        sys.meta_path.remove(_aliases)
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{CONTRIB}.")]:
            del sys.modules[name]


def _load(entry_point: EntryPoint) -> list[tuple[ModuleType, str, Any]]:
    # Each plugin gets its own manager, so that a failure has one owner and spoils nothing else.
    manager = pluggy.PluginManager(GROUP)
    manager.add_hookspecs(_Hooks)
    manager.register(entry_point.load(), entry_point.name)
    manager.check_pending()
    if not manager.hook.nonparam_exports.get_hookimpls():
        raise MissingHookError("it has no function `nonparam_exports` marked with `hookimpl`")
    found = []
    for exports in manager.hook.nonparam_exports():
        for module_name, names in exports.items():
            module = importlib.import_module(module_name)
            for name, value in names.items():
                if not (isinstance(name, str) and name.isidentifier()):
                    raise TypeError(f"{name!r} is not a valid name")
                found.append((module, name, value))
    return found


def _register_third_party(entry_point: EntryPoint, contrib: ModuleType) -> None:
    label = f"The {GROUP} plugin {entry_point.name!r} ({entry_point.value})"
    try:
        found = _load(entry_point)
    except Exception as error:
        # A plugin that is itself importing us has not defined its names yet. It calls `register`
        # again when it has.
        unfinished = isinstance(error, ImportError | AttributeError | MissingHookError)
        if not (unfinished and _is_being_imported(entry_point.module)):
            message = f"{label} was skipped. {type(error).__name__}: {error}"
            warnings.warn(message, PluginWarning, stacklevel=3)
        return
    for module, name, value in found:
        if _add(module, name, value):
            _add(contrib, name, value)
        else:
            message = f"{label} cannot add {module.__name__}.{name}, because that name is taken."
            warnings.warn(message, PluginWarning, stacklevel=3)


def _is_being_imported(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    modules = (sys.modules.get(name) for name in (package, module_name))
    return any(getattr(getattr(m, "__spec__", None), "_initializing", False) for m in modules)


def _add(module: ModuleType, name: str, value: Any) -> bool:
    """Set the attribute if it is free. Return whether it now holds ``value``."""
    if not hasattr(module, name):
        setattr(module, name, value)
        _added.append((module, name, value))
    return getattr(module, name) is value


def _contrib_module() -> ModuleType:
    """``numpyro.contrib.nonparam``: a view of this package that also takes the plugins' names."""
    if _aliases not in sys.meta_path:
        package = sys.modules[_PACKAGE]
        contrib = ModuleType(CONTRIB, package.__doc__)

        def public_names() -> list[str]:
            names = {*vars(contrib), *getattr(package, "__all__", ())}
            return sorted(name for name in names if not name.startswith("_"))

        def look_up(name: str) -> Any:
            if name == "__all__":
                return [name for name in public_names() if name in vars(contrib) | vars(package)]
            if name.startswith("_"):
                raise AttributeError(f"module {CONTRIB!r} has no attribute {name!r}")
            return getattr(package, name)

        spec = ModuleSpec(CONTRIB, None, is_package=True)
        vars(contrib).update(__spec__=spec, __path__=[], __getattr__=look_up, __dir__=public_names)
        sys.modules[CONTRIB] = contrib
        sys.meta_path.insert(0, _aliases)
        _add(importlib.import_module("numpyro.contrib"), "nonparam", contrib)
    return sys.modules[CONTRIB]


class _Aliases:
    """
    Resolve ``numpyro.contrib.nonparam.x`` to the module ``numpyro_nonparam.x`` itself. Left to
    search a path, Python would run the file again and make a second copy of each class.
    """

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(f"{CONTRIB}.") and importlib.util.find_spec(self._real(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(self._real(module.__name__))

    @staticmethod
    def _real(name: str) -> str:
        return _PACKAGE + name.removeprefix(CONTRIB)


_aliases = _Aliases()
