# SPDX-License-Identifier: Apache-2.0
"""Importing what only an optional extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.partition('.')[0]}, which comes with the extra "
            f"`numpyro-nonparam[{extra}]`. In a clone, run `pip install '.[{extra}]'`.",
            name=error.name,
        ) from error
