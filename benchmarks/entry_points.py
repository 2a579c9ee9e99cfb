"""
Time all that a user does with a fit: ``python -m benchmarks.entry_points [model ...]``.

Each model runs in a new process, first on one simulated data set and then on another with slightly
fewer rows. A cell gives both times in seconds, and a star if the second compiled anything.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import arviz  # noqa: F401
import jax
import numpy as np
from matplotlib.figure import Figure
from numpyro.handlers import uncondition
from numpyro.infer import Predictive

from numpyro_nonparam import DPMixture, Posterior, estimators, models, plots
from tests.helpers import compilations, fit, normal_component, observing


def clusters(rng, rows, columns, size):
    return rng.normal(0, 6, (size, columns))[rng.integers(size, size=rows)] + rng.normal(
        size=(rows, columns)
    )


def values(rng, rows, columns, size):
    return rng.normal(4 * (rng.integers(size, size=rows) + 0.5) / size - 2, 0.4 / size)


def features(rng, rows, columns, size):
    loadings = rng.normal(0, 2, (size, 4 * columns))
    return rng.normal((rng.random((rows, size)) < 1.2 / size) @ loadings, 0.3)


def documents(rng, rows, columns, size):
    topics = rng.dirichlet(np.full(100 * columns, 0.05), size)
    return rng.multinomial(60, rng.dirichlet(np.full(size, 0.8 / size), rows) @ topics)


def segments(rng, rows, columns, size):
    return rng.normal(rng.normal(0, 3, (size, columns))[np.arange(rows) * size // rows])


def regimes(rng, rows, columns, size):
    states = rng.integers(size, size=rows)[np.cumsum(rng.random(rows) < 0.1)]
    return rng.normal(rng.normal(0, 4, (size, columns))[states])


def function_mixture(y):
    return observing(lambda: DPMixture("mix", normal_component))


MODELS = {
    "mixture": (models.mixture, clusters, "labels", plots.clusters, "DPGaussianMixture"),
    "function": (function_mixture, values, "labels", plots.density, None),
    "latent_features": (
        models.latent_features,
        features,
        "probs",
        plots.features,
        "IBPFactorAnalysis",
    ),
    "topics": (models.topics, documents, "proportions", plots.top_words, "HDPTopicModel"),
    "change_points": (models.change_points, segments, "change_probs", plots.segments, None),
    "regimes": (models.regimes, regimes, "labels", plots.segments, None),
}


def steps(name, y, path):
    """Does each step, and then yields its name."""
    make, _, per_row, plot, estimator = MODELS[name]
    post = fit(model := make(y), y)
    (process,) = post
    yield "factory and fit"
    getattr(post[process], per_row)
    yield "per-row results"
    getattr(post[process], "log_density")  # noqa: B009
    yield "`log_density`"
    getattr(post.on(y[: len(y) // 2])[process], per_row)
    yield "`on`"
    str(post)
    yield "`print`"
    plot(post, ax=Figure().subplots())
    yield "plot"
    post.save(path)
    yield "`save`"
    Posterior.load(path, model)
    yield "`load`"
    post.to_arviz(num_samples=200)
    yield "`to_arviz`, 200 draws"
    jax.block_until_ready(post.guide.sample_posterior(KEY, post.params, sample_shape=(100,)))
    yield "`sample_posterior`"
    simulate = Predictive(
        uncondition(post.model), guide=post.guide, params=post.params, num_samples=10
    )
    jax.block_until_ready(simulate(KEY, y))
    yield "stock `Predictive`, 10 draws"
    if name in ("mixture", "function"):
        post[process].predictive().sample(KEY, 1000)
        yield "`predictive().sample`"
    if estimator:
        getattr(estimators, estimator)(random_state=0).fit(y)
        yield "estimator"


def measure(name, rows, columns, size):
    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed, count in enumerate([rows, rows * 97 // 100]):
            y = MODELS[name][1](np.random.default_rng(seed), count, columns, size)
            with compilations() as compiled:
                start = time.perf_counter()
                for step in steps(name, y, f"{folder}/post"):
                    seconds, star = time.perf_counter() - start, "*" * bool(seed and compiled)
                    cells.setdefault(step, []).append(f"{seconds:.2f}{star}")
                    compiled.clear()
                    start = time.perf_counter()
    return {step: " / ".join(times) for step, times in cells.items()}


def main():
    parser = argparse.ArgumentParser(description="Time all that a user does with a fit.")
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--size", nargs=3, type=int, default=[1000, 4, 4], metavar=("N", "D", "K"))
    parser.add_argument("--here", action="store_true", help="run one model in this process")
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.models[0], *options.size)))
        return
    command = [sys.executable, "-m", __spec__.name, "--size", *map(str, options.size), "--here"]
    columns = [json.loads(subprocess.check_output([*command, name])) for name in options.models]
    print("| Step |", " | ".join(options.models), "|\n|---|" + "---|" * len(columns))
    for step in dict.fromkeys(step for column in columns for step in column):
        print(f"| {step} |", " | ".join(column.get(step, "") for column in columns), "|")


KEY = jax.random.key(0)

if __name__ == "__main__":
    main()
