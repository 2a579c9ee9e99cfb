# SPDX-License-Identifier: Apache-2.0
import importlib
import os
import subprocess
import sys
import textwrap
import zipfile
from importlib.metadata import entry_points

import numpyro
import pytest

import numpyro_nonparam
from numpyro_nonparam import distributions, plugin

TOY = {
    "toy-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: toy\nVersion: 1\n",
    "toy-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "toy-1.dist-info/RECORD": "",
    "toy-1.dist-info/entry_points.txt": """
        [numpyro_nonparam]
        toy = toy.exports
        crashes = toy.crashes
        raises = toy.raises
        misspelt = toy.misspelt
        greedy = toy.greedy
    """,
    "toy/__init__.py": """
        from numpyro_nonparam import distributions, families, plugin
        class HalfSticks(distributions.GEM): ...
        class ToyFamily(families.Gaussian): ...
        plugin.register()
    """,
    "toy/exports.py": """
        from numpyro_nonparam.plugin import hookimpl
        from toy import HalfSticks, ToyFamily
        @hookimpl
        def nonparam_exports():
            return {
                "numpyro.distributions": {"HalfSticks": HalfSticks},
                "numpyro_nonparam.families": {"ToyFamily": ToyFamily},
            }
    """,
    "toy/crashes.py": "raise RuntimeError('on import')",
    "toy/raises.py": """
        from numpyro_nonparam.plugin import hookimpl
        @hookimpl
        def nonparam_exports():
            return 1 / 0
    """,
    "toy/misspelt.py": """
        from numpyro_nonparam.plugin import hookimpl
        @hookimpl
        def nonparam_export(): ...
    """,
    "toy/greedy.py": """
        from numpyro_nonparam.plugin import hookimpl
        @hookimpl
        def nonparam_exports():
            return {"numpyro.distributions": {"Normal": None}}
    """,
}


def run_python(source, path=None):
    env = {**os.environ, **({"PYTHONPATH": str(path)} if path else {})}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.fixture(scope="module")
def toy_site(tmp_path_factory):
    """A folder into which pip has installed a package with one good plugin and four bad ones."""
    root = tmp_path_factory.mktemp("toy")
    # A wheel is a zip file, and writing it directly needs no build backend and no network.
    with zipfile.ZipFile(root / "toy-1-py3-none-any.whl", "w") as wheel:
        for name, text in TOY.items():
            wheel.writestr(name, textwrap.dedent(text).lstrip())
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-compile"]
    subprocess.run([*pip, "--target", root / "site", wheel.filename], check=True)
    return root / "site"


def test_names_resolve_inside_numpyro():
    assert numpyro.distributions.GEM is distributions.GEM
    assert numpyro.distributions.transforms.StickBreaking is distributions.StickBreaking
    assert numpyro.infer.reparam.LogitReparam is distributions.LogitReparam
    assert numpyro.distributions.DPMixture is numpyro_nonparam.DPMixture
    assert numpyro.infer.autoguide.AutoStickGuide is numpyro_nonparam.AutoStickGuide
    assert numpyro.infer.StickVI is numpyro_nonparam.StickVI
    assert numpyro.infer.Posterior is numpyro_nonparam.Posterior
    assert "numpyro_nonparam.exports" in {found.value for found in entry_points(group=plugin.GROUP)}


def test_contrib_holds_everything_and_numpyro_keeps_its_own():
    for module in (distributions, numpyro_nonparam):
        for name in module.__all__:
            assert getattr(numpyro.contrib.nonparam, name) is getattr(module, name)
    assert numpyro.distributions.RelaxedBernoulli.__module__ == "numpyro.distributions.continuous"


def test_contrib_submodules_are_not_copies():
    module = importlib.import_module("numpyro.contrib.nonparam.distributions.stick_weights")
    assert module is distributions.stick_weights
    assert module.__spec__.name == "numpyro_nonparam.distributions.stick_weights"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("numpyro.contrib.nonparam.nothing")


def test_registration_is_idempotent_and_reversible():
    def names():
        modules = (numpyro.distributions, numpyro.infer, numpyro.infer.autoguide, numpyro.contrib)
        return {f"{module.__name__}.{name}" for module in modules for name in vars(module)}

    registered, finders = names(), list(sys.meta_path)
    plugin.register()
    assert (names(), sys.meta_path) == (registered, finders)
    try:
        plugin.unregister()
        plugin.unregister()
        assert {"numpyro.distributions.GEM", plugin.CONTRIB} <= registered - names()
        assert hasattr(numpyro.distributions, "RelaxedBernoulli")
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module(plugin.CONTRIB)
    finally:
        plugin.register()
    assert names() == registered


@pytest.mark.parametrize("first", ["numpyro_nonparam", "toy"])
def test_installed_plugins(toy_site, first):
    stderr = run_python(
        f"""
        import {first}
        import numpyro, numpyro_nonparam, toy
        assert numpyro.distributions.HalfSticks is toy.HalfSticks
        assert numpyro.contrib.nonparam.HalfSticks is toy.HalfSticks
        assert numpyro_nonparam.families.ToyFamily is toy.ToyFamily
        assert numpyro.distributions.Normal is not None
        numpyro_nonparam.plugin.unregister()
        assert not hasattr(numpyro_nonparam.families, "ToyFamily")
        """,
        toy_site,
    )
    assert "plugin 'greedy' (toy.greedy) cannot add numpyro.distributions.Normal" in stderr
    assert "plugin 'toy'" not in stderr
    for name in ("crashes", "raises", "misspelt"):
        assert f"plugin '{name}' (toy.{name}) was skipped" in stderr


def test_import_starts_no_backend_and_leaves_optional_packages_alone():
    run_python("""
        import sys, numpyro_nonparam
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        assert not {"tensorflow_probability", "funsor", "pandas", "scipy.stats"} & set(sys.modules)
    """)
