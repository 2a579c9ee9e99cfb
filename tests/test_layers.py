"""A module imports only from the layers below it."""

import ast
from pathlib import Path

import pytest

import numpyro_nonparam

LAYERS = [
    {"ops"},
    {"distributions"},
    {"truncation"},
    {"families"},
    {"allocations"},
    {"engine"},
    {"processes"},
    {"posterior"},
    {"infer"},
    {"models", "plugin"},
    {"plots", "estimators", "exports", "__init__"},
]
ROOT = Path(numpyro_nonparam.__file__).parent


def rank(part):
    return next(index for index, layer in enumerate(LAYERS) if part in layer)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *rest = (prefix + alias.name).split(".")
                if package == "numpyro_nonparam":
                    yield rest[0] if rest else "__init__"


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.py")), ids=lambda p: str(p.relative_to(ROOT)))
def test_imports_point_down(path):
    own = rank(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    assert [part for part in imported_parts(path) if rank(part) > own] == []
