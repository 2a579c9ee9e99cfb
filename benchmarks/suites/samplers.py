"""CRPGibbs, beside NIMBLE, NUTS, scikit-learn and salso."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import problems
from benchmarks.suites.mixtures import clustering_quality, scikit_learn

WARMUP, DRAWS = 2000, 20_000

NIMBLE = f"""
y <- scan(commandArgs(TRUE)[1], quiet = TRUE)
n <- length(y)
build <- system.time({{
  code <- nimbleCode({{
    z[1:n] ~ dCRP(1, size = n)
    for (k in 1:M) {{
      s2[k] ~ dinvgamma(2, scale = 0.2)
      mu[k] ~ dnorm(0, var = s2[k] / 0.05)
    }}
    for (i in 1:n) y[i] ~ dnorm(mu[z[i]], var = s2[z[i]])
  }})
  inits <- list(z = rep(1, n), mu = rep(0, 30), s2 = rep(1, 30))
  model <- nimbleModel(code, list(n = n, M = 30), list(y = y), inits)
  compileNimble(model)
  mcmc <- compileNimble(buildMCMC(configureMCMC(model, monitors = "z")), project = model)
}})[["elapsed"]]
run <- system.time(z <- runMCMC(mcmc, {WARMUP + DRAWS}, {WARMUP}, setSeed = 1))[["elapsed"]]
result <- c(build, run, apply(z, 1, function(labels) length(unique(labels))))
"""

SALSO = """
draws <- as.matrix(read.table(commandArgs(TRUE)[1]))
set.seed(1)
result <- c(salso(draws, loss = VI()), salso(draws, loss = binder()))
"""


def r_program(package, script):
    """A function from an array to the script's ``result``, by the first R on the path that can."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    for rscript in filter(None, (shutil.which("Rscript", path=folder) for folder in folders)):
        if not subprocess.run(
            [rscript, "-e", f"library({package})"], capture_output=True
        ).returncode:
            break
    else:
        raise ImportError(f"no Rscript with {package}")

    def run(array):
        with tempfile.TemporaryDirectory() as folder:
            source, data, output = (Path(folder) / name for name in ("run.R", "data", "output"))
            write = "cat('[', paste(result, collapse = ','), ']', file = commandArgs(TRUE)[2])"
            source.write_text(f"library({package})\n{script}\n{write}\n")
            np.savetxt(data, array)
            subprocess.run([rscript, source, data, output], check=True, capture_output=True)
            return np.array(json.loads(output.read_text()))

    return run


def galaxy(data):
    y = np.loadtxt(Path(data) / "galaxy" / "galaxy.csv", skiprows=1)
    return (y - y.mean()) / y.std(ddof=1)


def mixing(draws, running, cold):
    """For draws by chain, and the seconds that they took without and with compilation."""
    from numpyro_nonparam.posterior.diagnostics import diagnose

    r_hat, size = diagnose(draws)
    return (
        f"mean {np.mean(draws):.2f}, R-hat {r_hat:.3f}, {size:.0f} effective draws, "
        f"{size / running:.3g}/s running, {size / cold:.3g}/s cold"
    )


def nimble(data):
    def describe(result):
        return "clusters: " + mixing(result[None, 2:], result[1], result[:2].sum())

    return partial(r_program("nimble", NIMBLE), galaxy(data)), describe


def timed_chains(kernel, y, **options):
    """The run; its seconds without, then with, tracing and compiling."""
    import jax
    from numpyro.infer import MCMC

    spans = []

    def note(event, start, end, **_):
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    start, mcmc = time.perf_counter(), MCMC(kernel, progress_bar=False, **options)
    mcmc.run(jax.random.key(0), y)
    jax.block_until_ready(mcmc.get_samples())
    cold, compiling, reached = time.perf_counter() - start, 0.0, 0.0
    # Tracing nests, so the spans overlap.
    for first, last in sorted(spans):
        compiling, reached = compiling + max(last - max(first, reached), 0), max(reached, last)
    return mcmc, cold - compiling, cold


def mixture_model(component, **options):
    import numpyro

    from numpyro_nonparam import DPMixture

    def model(y):
        mix = DPMixture("mix", component, **options)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    return model


def galaxy_chain(y, draws=DRAWS):
    from numpyro_nonparam import CRPGibbs, families

    kernel = CRPGibbs(mixture_model(families.Gaussian(0.0, 0.05, 4.0, 0.4)))
    return timed_chains(kernel, y, num_warmup=draws * WARMUP // DRAWS, num_samples=draws)


def our_galaxy(data):
    import numpyro_nonparam  # noqa: F401

    def describe(result):
        return "clusters: " + mixing(result[0].get_samples(True)["mix/num_clusters"], *result[1:])

    return partial(galaxy_chain, galaxy(data)), describe


def three_normals(exact, data):
    """Both samplers are scored on the same functions of the weights and the atoms."""
    import numpyro
    import numpyro.distributions as dist
    import scipy.special
    import scipy.stats
    from numpyro.infer import NUTS

    from numpyro_nonparam import CRPGibbs

    def component():
        loc = numpyro.sample("loc", dist.Normal(0.0, 1.0))
        return dist.Normal(loc, numpyro.sample("scale", dist.HalfNormal(1.0)))

    y, rng = problems.three_normals()[0], np.random.default_rng(0)
    model = mixture_model(component, concentration=dist.Gamma(1.0, 1.0), truncation=10)

    def statistics(weights, loc, scale):
        with np.errstate(divide="ignore"):
            logits = np.log(weights) + scipy.stats.norm.logpdf(y[:, None], loc, scale)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return len(np.unique(labels)), scipy.special.logsumexp(logits, axis=1).sum()

    def describe(result):
        samples = result[0].get_samples(True)
        sites = [np.asarray(samples[f"mix/{name}"], float) for name in ("weights", "loc", "scale")]
        counts, densities = np.vectorize(statistics, signature="(k),(k),(k)->(),()")(*sites)
        counts = samples.get("mix/num_clusters", counts)
        lines = (mixing(draws, *result[1:]) for draws in (counts, densities))
        return "clusters: {}; log density: {}".format(*lines)

    # NUTS takes so much longer over a draw that it is given fewer.
    options = (
        {"num_warmup": 500, "num_samples": 2000}
        if exact
        else {"num_warmup": 300, "num_samples": 500}
    )
    kernel = CRPGibbs if exact else NUTS
    options |= {"num_chains": 4, "chain_method": "sequential"}
    return lambda: timed_chains(kernel(model), y, **options), describe


def our_large_mixture(data):
    from numpyro_nonparam import CRPGibbs, models

    y, truth = problems.large_mixture()

    def run():
        kernel = CRPGibbs(models.mixture(y), start="together")
        mcmc = timed_chains(kernel, y, num_warmup=16, num_samples=1)[0]
        return [np.asarray(mcmc.last_state.labels["mix"])]

    return run, partial(clustering_quality, [truth])


@cache
def galaxy_partitions(data):
    from numpyro_nonparam import Posterior

    y = galaxy(data)
    return Posterior.from_mcmc(galaxy_chain(y, 5000)[0], y)["mix"].partitions


def point_partition(by_salso, data):
    from numpyro_nonparam.posterior.partitions import PartitionDraws

    salso = r_program("salso", SALSO) if by_salso else None
    draws, losses = galaxy_partitions(data), ("vi", "binder")

    def run():
        if salso:
            return salso(draws).reshape(2, -1)
        return [PartitionDraws(draws, loss).best() for loss in losses]

    def describe(found):
        values = [
            PartitionDraws(draws, k).expected_loss(v) for k, v in zip(losses, found, strict=True)
        ]
        return "expected VI {:.6f}, Binder {:.6f}".format(*values)

    return run, describe


PROBLEMS = {
    "galaxy-sampler": {"NIMBLE": nimble, "CRPGibbs": our_galaxy},
    "three-normals-sampler": {
        "NUTS": partial(three_normals, False),
        "CRPGibbs": partial(three_normals, True),
    },
    "large-mixture-sampler": {
        "scikit-learn": partial(
            scikit_learn, lambda _: [problems.large_mixture()], lambda y: {"n_components": 40}
        ),
        "CRPGibbs": our_large_mixture,
    },
    "point-partition": {
        "salso": partial(point_partition, True),
        "ours": partial(point_partition, False),
    },
}
