"""
Files of every format still load, and predict what they did.

To add a format's files, run ``python -m tests.posterior.test_formats``. Never rewrite old ones.
"""

from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC

from numpyro_nonparam import CRPGibbs, Posterior, models
from numpyro_nonparam.posterior.saving import FORMAT
from tests.helpers import fit

FOLDER = Path(__file__).parent / "saved"
# This generator's stream never changes.
RNG, SIDE = np.random.RandomState(0), np.arange(80) >= 30
VALUES = RNG.normal(6.0 * SIDE)
FRAME = pd.DataFrame(
    {
        "size": VALUES,
        "mass": RNG.normal(size=80),
        "visits": RNG.poisson(1 + 9 * SIDE),
        "runs": SIDE,
        "kind": np.array(["a", "b", "c"])[SIDE + RNG.randint(2, size=80)],
    }
)
TABLE = RNG.normal((RNG.rand(80, 2) < 0.4) @ RNG.normal(0, 3, (2, 5)), 0.2)
COUNTS = RNG.poisson(6 * np.repeat(np.eye(2), 4, axis=1)[1 * SIDE])
CASES = {
    "mixture": (models.mixture, FRAME),
    "sampled": (models.mixture, VALUES),
    "features": (models.latent_features, TABLE),
    "topics": (models.topics, COUNTS),
    "segments": (models.change_points, VALUES),
    "regimes": (models.regimes, VALUES),
}


def predict(post, y):
    (summary,) = post.on(y[20:45]).values()
    return summary.log_density


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", CASES)
def test_an_old_file_predicts_as_it_did(name, version):
    factory, y = CASES[name]
    post = Posterior.load(FOLDER / f"{version}-{name}.npz", factory(y[20:45]))
    expected = np.loadtxt(FOLDER / f"{version}-{name}.txt")
    np.testing.assert_allclose(predict(post, y), expected, rtol=1e-4, atol=1e-4)
    assert ": 2 " in str(post)


def write(name):
    factory, y = CASES[name]
    if name == "sampled":
        mcmc = MCMC(CRPGibbs(factory(y)), num_warmup=50, num_samples=20, progress_bar=False)
        mcmc.run(jax.random.key(0), y)
        post = Posterior.from_mcmc(mcmc, y)
    else:
        post = fit(factory(y), y)
    post.save(FOLDER / f"{FORMAT}-{name}.npz")
    np.savetxt(FOLDER / f"{FORMAT}-{name}.txt", predict(post, y), "%.6f")


if __name__ == "__main__":
    for name in CASES:
        if not (FOLDER / f"{FORMAT}-{name}.npz").exists():
            write(name)
