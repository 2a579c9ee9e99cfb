"""
Run this package beside its peers: ``python -m benchmarks [problem ...] [--data FOLDER]``.

Every module in ``suites`` has a dict ``PROBLEMS``, from a problem's name to its contenders, the
peer first. A contender is a function of the data folder. It does its imports and loads its data,
then returns a function to time and a function from that one's result to a line about quality.
Each contender runs in a new process.
"""

import argparse
import importlib
import json
import os
import pkgutil
import resource
import subprocess
import sys
import time

from benchmarks import suites

# Anything slower than this is not timed a second time.
PATIENCE = 20


def all_problems():
    problems = {}
    for module in pkgutil.iter_modules(suites.__path__):
        problems |= importlib.import_module(f"{suites.__name__}.{module.name}").PROBLEMS
    return problems


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure(contender, data):
    try:
        run, describe = contender(data)
    except (ImportError, FileNotFoundError) as error:
        return {"skipped": str(error)}
    cold, result = timed(run)
    quality = describe(result)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        20 if sys.platform == "darwin" else 10
    )
    repeats = min(int(3 / cold) + 1, 25) if cold < PATIENCE else 0
    warm = sorted(timed(run)[0] for _ in range(repeats))
    return {
        "cold": cold,
        "warm": warm[len(warm) // 2] if warm else None,
        "memory": megabytes,
        "quality": quality,
    }


def report(name, contenders, data):
    # These settings hold OpenBLAS to an old kernel, which would slow a peer unfairly.
    env = {
        k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    peer = None
    for index, contender in enumerate(contenders):
        command = [sys.executable, "-m", "benchmarks", name, "--data", data, "--only", contender]
        output = subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True)
        row = json.loads(output.stdout.splitlines()[-1])
        if "skipped" in row:
            print(f"| {name} | {contender} | skipped: {row['skipped']} | | | | | |", flush=True)
            continue
        peer = row if index == 0 else peer
        cells = [name, contender, row["quality"], f"{row['cold']:.3g}"]
        cells += [f"{row['warm']:.3g}" if row["warm"] else "", f"{row['memory']:.0f}", "", ""]
        if peer and index:
            cells[-2] = f"{peer['cold'] / row['cold']:.1f}x"
            cells[-1] = (
                f"{(peer['warm'] or peer['cold']) / row['warm']:.1f}x" if row["warm"] else ""
            )
        print("| " + " | ".join(cells) + " |", flush=True)


def main():
    problems = all_problems()
    parser = argparse.ArgumentParser(description="Run this package beside its peers.")
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(problems)}; default all")
    parser.add_argument("--data", default="data", help="the folder of public data sets")
    parser.add_argument("--only", help="run one contender in this process, and print JSON")
    options = parser.parse_args()
    if unknown := set(options.problems) - problems.keys():
        parser.error(f"unknown problems: {', '.join(sorted(unknown))}")
    if options.only:
        print(json.dumps(measure(problems[options.problems[0]][options.only], options.data)))
        return
    print(
        "| Problem | Contender | Quality | Cold, s | Warm, s | Peak MB | Cold ratio | Warm ratio |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for name in options.problems or problems:
        report(name, problems[name], options.data)


if __name__ == "__main__":
    main()
