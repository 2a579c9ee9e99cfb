"""Mapped files, many columns and accelerators."""

import re
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import images, problems
from benchmarks.suites import mixtures


class PrivateMemory(threading.Thread):
    """Watches the memory that no file backs, which the peak resident size cannot tell apart."""

    status, peak = Path("/proc/self/status"), 0

    def run(self):
        while self.status.exists():
            self.peak = max(
                self.peak, int(re.search(r"RssAnon:\s*(\d+)", self.status.read_text())[1])
            )
            time.sleep(0.02)


def fit(y, **options):
    import jax

    from numpyro_nonparam import StickVI, models

    return StickVI(models.mixture(y), progress_bar=False, **options).run(jax.random.key(0), y)


def mapped(rows, data):
    import numpyro_nonparam  # noqa: F401

    y, labels = problems.large_mixture(rows=rows)
    with tempfile.TemporaryFile() as file:
        y.tofile(file)
        y = np.memmap(file, y.dtype, "r", shape=y.shape)
    labels, memory = labels.astype(np.int8), PrivateMemory(daemon=True)
    memory.start()

    def describe(found):
        peak = f", {memory.peak / 1024:.0f} MB beyond the mapping" if memory.peak else ""
        return mixtures.clustering_quality([labels], [found]) + peak

    return lambda: fit(y)["mix"].labels, describe


def our_images(columns, data):
    import numpyro_nonparam  # noqa: F401

    y, _, test = images.fashion_mnist(data, columns)

    def describe(post):
        density = post.on(test)["mix"].log_density.mean()
        return f"held-out log density {density:.2f}, {post['mix'].num_clusters} clusters"

    return partial(fit, y), describe


def scikit_learn_images(columns, data):
    from scipy.special import logsumexp
    from scipy.stats import multivariate_normal
    from sklearn.mixture import BayesianGaussianMixture

    warnings.simplefilter("ignore")
    y, _, test = images.fashion_mnist(data, columns)

    def describe(mixture):
        # Its own `score` is an expected log-likelihood, which is lower than this density.
        parts = zip(mixture.weights_, mixture.means_, mixture.covariances_, strict=True)
        terms = [np.log(w) + multivariate_normal(m, c).logpdf(test) for w, m, c in parts]
        density, state = logsumexp(terms, axis=0).mean(), "" if mixture.converged_ else "not "
        return f"held-out log density {density:.2f}, {state}converged in {mixture.n_iter_} steps"

    mixture = BayesianGaussianMixture(n_components=50, random_state=0)
    return partial(mixture.fit, y), describe


def hardware():
    import jax

    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


def device_pass(data):
    """The warm time is one round of coordinate ascent, with the rows already on the devices."""
    run, describe = mixtures.our_pass(2**23, 10, data)
    return run, lambda state: f"{describe(state)}, on {hardware()}"


def device_fit(on_cpu, data):
    import jax

    import numpyro_nonparam  # noqa: F401

    y, labels = problems.large_mixture(rows=10_000_000)
    devices = jax.local_devices(backend="cpu")[:1] if on_cpu else None

    def describe(post):
        quality = mixtures.clustering_quality([labels], [post["mix"].labels])
        return f"{quality}, bound {-post.losses[-1]:.7g}, on {'the CPU' if on_cpu else hardware()}"

    return partial(fit, y.astype(np.float32), devices=devices), describe


PROBLEMS = {
    "mapped-mixture": {
        "scikit-learn, 200,000 rows": mixtures.PROBLEMS["large-mixture"]["scikit-learn"],
        "StickVI, 1,000,000 rows": partial(mapped, 1_000_000),
        "StickVI, 10,000,000 rows": partial(mapped, 10_000_000),
    },
    "fashion-50": {
        "scikit-learn": partial(scikit_learn_images, 50),
        "StickVI": partial(our_images, 50),
    },
    "fashion-128": {
        "scikit-learn": partial(scikit_learn_images, 128),
        "StickVI": partial(our_images, 128),
    },
    "device-pass": {"ours": device_pass},
    "device-mixture": {
        "StickVI, CPU": partial(device_fit, True),
        "StickVI, default devices": partial(device_fit, False),
    },
}
