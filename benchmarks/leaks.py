"""
Fit each model to new data a hundred times: ``python -m benchmarks.leaks [model ...]``. Linux only.

It prints the resident memory and the number of memory mappings after 20, 60 and 100 fits.
"""

import gc
import sys
from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC

from benchmarks.entry_points import MODELS
from numpyro_nonparam import CRPGibbs, Posterior
from tests.helpers import fit


def sample(model, y):
    mcmc = MCMC(CRPGibbs(model), num_warmup=20, num_samples=20, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    return Posterior.from_mcmc(mcmc, y)


def held():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return f"{pages / 256:.0f} MB, {len(Path('/proc/self/maps').read_text().splitlines())}"


def main():
    print("| Model | After 20 | After 60 | After 100 |\n|---|---|---|---|")
    for name in sys.argv[1:] or [*MODELS, "CRPGibbs"]:
        make, simulate, per_row, *_ = MODELS.get(name, MODELS["mixture"])
        rng, cells = np.random.default_rng(0), []
        for count in range(1, 101):
            y = simulate(rng, rng.integers(230, 330), 3, 3)
            (summary,) = (fit if name in MODELS else sample)(make(y), y).values()
            getattr(summary, per_row)
            cells += [held()] if count % 40 == 20 else []
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
