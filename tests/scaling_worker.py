"""One process of a fit over several devices or processes. It prints its results as JSON."""

import json
import os
import signal
import sys
from functools import partial

import jax
import numpy as np
import numpyro
import pandas as pd
import scipy.sparse
from numpyro.infer import MCMC, SVI, Trace_ELBO

from benchmarks import feature_problems, problems
from numpyro_nonparam import AutoStickGuide, CRPGibbs, StickVI, alone, families, models
from numpyro_nonparam.engine.progress import Progress
from tests.helpers import fit, three_normals_model
from tests.scaling_helpers import batched
from tests.topic_helpers import corpus


def own(table):
    """Of two processes, the first has 30% of the rows."""
    cut = table.shape[0] * 3 // 10
    share = [slice(cut), slice(cut, None)][RANK] if PROCESSES > 1 else slice(None)
    return getattr(table, "iloc", table)[share]


def mixture_rows():
    """In the order of their clusters, so that no share is like another. Ten lie far off."""
    y, labels = problems.large_mixture(0, 60_000, 4, 6)
    return np.vstack([y[np.argsort(labels)], np.random.default_rng(0).normal(40, 1, (10, 4))])


def report(post, name="mix"):
    summary = post[name]
    rows = summary.labels if name == "mix" else (summary.probs > 0.5).sum(axis=1)
    return {"loss": post.losses[-1], "steps": len(post.losses), "rows": rows.tolist()}


def fits():
    y = own(mixture_rows())
    found = {"mixture": report(post := fit(models.mixture(y), y))}
    found["streamed"] = report(fit(models.mixture(batched(y)), batched(y)))
    new = own(np.random.default_rng(1).normal(-40, 1, (300, 4)))
    found["updated"] = report(
        StickVI(post.model, progress_bar=False).update(jax.random.key(0), post, new)
    )

    y = own(feature_problems.planted(0, 40_000, 16, 9, 0.3)[0])
    found["features"] = report(fit(models.latent_features(y), y), "features")
    y = own(problems.with_gaps(feature_problems.planted(0, 40_000, 8, 3, 0.2)[0], 0.02))
    # This bound is only 0.13 nats a row, so the default tolerance stops 1e-4 of it short.
    closely = StickVI(models.latent_features(y), progress_bar=False, tolerance=1e-8)
    found["gaps"] = report(closely.run(jax.random.key(0), y), "features")

    y = own(scipy.sparse.csr_array(problems.discrete_rows("Multinomial", rows=12_000)[0]))
    found["sparse"] = report(fit(models.mixture(y, families.Multinomial), y))
    y, labels = problems.four_blobs()
    frame = pd.DataFrame({"a": y[:, 0], "b": y[:, 1], "kind": np.array([*"pqrs"])[labels]})
    frame = own(frame.assign(size=pd.Categorical(labels % 2), odd=labels > 1).sort_values("kind"))
    found["frame"] = report(fit(models.mixture(frame), frame))
    return found


def refusals():
    def error(run):
        try:
            run()
        except (ValueError, RuntimeError) as caught:
            return str(caught)

    whole = mixture_rows()
    y, values = own(whole), own(problems.three_normals()[0])
    model = models.mixture(y)
    svi = SVI(model, AutoStickGuide(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    with alone():
        separate = models.mixture(y)
        clusters = fit(models.mixture(values), values)["mix"].num_clusters
    return {
        "alone": clusters,
        "gradient": error(lambda: fit(three_normals_model, values)),
        "svi": error(lambda: svi.init(jax.random.key(0), y)),
        "mcmc": error(
            lambda: MCMC(CRPGibbs(model), num_warmup=1, num_samples=1).run(jax.random.key(0), y)
        ),
        "copies": error(lambda: fit(model, whole)),
        "priors": error(lambda: fit(separate, y)),
        "bad": error(lambda: fit(model, np.where(RANK, np.inf, y))),
        "after": report(fit(model, y))["loss"],
    }


def checkpointed(path, victim=-1, how="SIGKILL"):
    """The victim gets a signal at the second step on all the rows."""
    record = Progress.record

    def fatal(progress, bound, size):
        record(progress, bound, size)
        print("step", flush=True)
        if int(victim) == RANK and bound < -1e5 and len(progress.bounds) == 2:
            os.kill(os.getpid(), getattr(signal, how))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
    Progress.record, y = fatal, own(mixture_rows())
    return report(
        StickVI(models.mixture(y), progress_bar=False, checkpoint=path).run(jax.random.key(0), y)
    )


def topics(cut, path):
    counts = corpus()[slice(int(cut), None) if RANK else slice(int(cut))]
    fitter = StickVI(models.topics(counts), progress_bar=False, checkpoint=path)
    post = fitter.run(jax.random.key(0), counts)
    return {"loss": post.losses[-1], "topics": post["topics"].topics.tolist()}


if __name__ == "__main__":
    task, port, PROCESSES, RANK = sys.argv[1], *map(int, sys.argv[2:5])
    if PROCESSES > 1:
        from jax._src.lib import _jax

        # Left alone, Gloo listens at whatever address the machine's name has.
        address, gloo = f"127.0.0.1:{port}", _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = partial(gloo, hostname="127.0.0.1")
        jax.distributed.initialize(
            address, PROCESSES, RANK, heartbeat_timeout_seconds=10, coordinator_bind_address=address
        )
    print(json.dumps(globals()[task](*sys.argv[5:])))
