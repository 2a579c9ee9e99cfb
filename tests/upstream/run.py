# SPDX-License-Identifier: Apache-2.0
"""
Run NumPyro's own generic tests on this package's classes: ``python tests/upstream/run.py``.

The tests come from the sdist of the installed NumPyro, which is fetched once into ``build/``.
Further arguments go to pytest. Set ``JAX_ENABLE_X64=1`` for float64.
"""

import os
import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "upstream"


def fetch_tests():
    release = version("numpyro")
    tests = BUILD / f"numpyro-{release}" / "test"
    if not tests.is_dir():
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", BUILD]
        subprocess.run([*pip, "--no-binary", "numpyro", f"numpyro=={release}"], check=True)
        with tarfile.open(BUILD / f"numpyro-{release}.tar.gz") as archive:
            archive.extractall(BUILD, filter="data")
    return tests


if __name__ == "__main__":
    env = {**os.environ, "NUMPYRO_TESTS": str(fetch_tests())}
    pytest = [sys.executable, "-m", "pytest", "-q", "-rx", HERE / "generic.py", *sys.argv[1:]]
    sys.exit(subprocess.run(pytest, env=env, cwd=HERE.parents[1]).returncode)
