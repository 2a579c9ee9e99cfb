"""Rows on disk, in batches, and in other processes."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from numpyro_nonparam import Batches
from numpyro_nonparam.engine.progress import Progress

ROOT = Path(__file__).parent.parent


def mapped(folder, array, name="y"):
    np.save(folder / f"{name}.npy", array)
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def batched(table, size=3001):
    rows = getattr(table, "iloc", table)
    return Batches(lambda: (rows[i : i + size] for i in range(0, table.shape[0], size)))


def interrupt(run, step):
    """Press Ctrl-C as the fit records that step. Returns how many steps a whole run records."""
    record, calls = Progress.record, []

    def counted(progress, bound, size):
        if progress.stopping.report:  # a silent search is part of another's step
            calls.append(bound)
            if len(calls) == step:
                raise KeyboardInterrupt
        record(progress, bound, size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "record", counted)
        if step is None:
            return run(), len(calls)
        with pytest.raises(KeyboardInterrupt):
            run()


def launch(task, *arguments, processes=1, devices=1):
    """Start ``tests/scaling_worker.py`` once for each process. They talk over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}",
    }
    command = [sys.executable, "-m", "tests.scaling_worker", task, port, processes]
    return [
        subprocess.Popen(
            list(map(str, [*command, rank, *arguments])),
            cwd=ROOT,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for rank in range(processes)
    ]


def outputs(workers):
    """Each worker's exit status, output and errors."""
    try:
        # Read side by side: a worker whose pipe is full would keep the others from ending.
        with ThreadPoolExecutor(len(workers)) as pool:
            streams = list(pool.map(lambda worker: worker.communicate(timeout=200), workers))
    finally:
        for worker in workers:
            worker.kill()
    return [(worker.returncode, *own) for worker, own in zip(workers, streams, strict=True)]


def results(workers):
    found = outputs(workers)
    assert [status for status, *_ in found] == [0] * len(found), [own[2][-3000:] for own in found]
    return [json.loads(text.splitlines()[-1]) for _, text, _ in found]
