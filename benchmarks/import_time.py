# SPDX-License-Identifier: Apache-2.0
"""What importing the package adds to importing NumPyro. Exits with 1 if that is 10% or more."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

# Both imports are timed in one process, so that a busy machine slows them alike.
PROBE = """
import json, time
start = time.perf_counter()
import numpyro
middle = time.perf_counter()
import numpyro_nonparam
end = time.perf_counter()
from jax._src import xla_bridge
print(json.dumps([middle - start, end - middle, xla_bridge.backends_are_initialized()]))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats

    with tempfile.TemporaryDirectory() as cache:
        # An installed package has its bytecode. A first, untimed run gives a checkout the same.
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROBE]
        runs = [json.loads(subprocess.check_output(command, env=env)) for _ in range(repeats + 1)]
    base, added, started = zip(*runs[1:], strict=True)
    share = statistics.median(extra / whole for whole, extra in zip(base, added, strict=True))
    print(f"import numpyro           {1000 * statistics.median(base):6.0f} ms")
    print(f"import numpyro_nonparam  {1000 * statistics.median(added):6.0f} ms more ({share:.1%})")
    print(f"JAX backend started      {any(started)}")
    return int(share >= 0.1 or any(started))


if __name__ == "__main__":
    sys.exit(main())
