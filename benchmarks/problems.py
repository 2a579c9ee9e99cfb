"""The reference problems. Each generator returns the rows and their true labels."""

from pathlib import Path

import numpy as np

CLUSTERING = ("r15", "d31", "s1", "s3", "a1", "a3", "unbalance")
MEASUREMENTS = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g"]
BLOB_CENTRES = np.array([[-8.0, -8.0], [8.0, 8.0], [-5.0, 5.0], [6.0, -5.0]])
NORMAL_MEANS = np.array([-2.0, 0.0, 2.0])


def three_normals(seed=0, rows=1000):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) % 3)
    return rng.normal(NORMAL_MEANS[labels], np.array([0.25, 0.2, 0.3])[labels]), labels


def four_blobs(seed=0, rows=800):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(rows) % 4)
    return rng.normal(BLOB_CENTRES[labels]), labels


def large_mixture(seed=0, rows=200_000, columns=10, clusters=20):
    rng = np.random.default_rng(seed)
    labels = rng.choice(clusters, rows, p=rng.dirichlet(np.full(clusters, 2.0)))
    y = rng.normal(size=(rows, columns))
    for cluster in range(clusters):
        shape = np.eye(columns) + 0.25 * rng.normal(size=(columns, columns))
        y[labels == cluster] = y[labels == cluster] @ shape.T + rng.normal(0, 3, columns)
    return y, labels


def labelled_ten(data):
    """The ten labelled data sets by name. ``data`` is the folder that holds the public ones."""
    import pandas as pd
    from sklearn.datasets import load_iris, load_wine

    folder = Path(data) / "clustering"
    sets = {
        name: (np.loadtxt(folder / f"{name}.data.gz"), np.loadtxt(folder / f"{name}.labels0.gz"))
        for name in CLUSTERING
    }
    sets["iris"], sets["wine"] = load_iris(return_X_y=True), load_wine(return_X_y=True)
    penguins = pd.read_csv(Path(data) / "penguins" / "penguins.csv").dropna(subset=MEASUREMENTS)
    sets["penguins"] = penguins[MEASUREMENTS].to_numpy(), pd.factorize(penguins["species"])[0]
    return sets


def with_gaps(y, share=0.1, seed=0):
    """A copy with that share of its cells missing at random."""
    return np.where(np.random.default_rng(seed).random(y.shape) < share, np.nan, y)


def discrete_rows(family, seed=0, rows=1000, clusters=5):
    """
    Rows from a mixture of the named family, their labels, and the options of its ``from_data``.
    """
    rng = np.random.default_rng(seed)
    labels = rng.choice(clusters, rows, p=rng.dirichlet(np.full(clusters, 10.0)))

    def chances(columns, *levels):
        return rng.dirichlet(np.full(levels or 2, 0.5), (clusters, columns))[labels]

    if family == "Poisson":
        y = rng.poisson(rng.lognormal(1.5, 1.0, (clusters, 8))[labels])
    elif family == "Exponential":
        y = rng.exponential(rng.lognormal(0.0, 2.0, (clusters, 10))[labels])
    elif family == "Bernoulli":
        y = rng.binomial(1, chances(24)[..., 0])
    elif family == "Binomial":
        y = rng.binomial(10, chances(6)[..., 0])
    elif family == "Categorical":
        y = (chances(12, 4).cumsum(axis=-1) < rng.random((rows, 12, 1))).sum(axis=-1)
    else:
        y = rng.multinomial(30, chances(1, 20)[:, 0])
    return y.astype(float), labels, {"total_count": 10} if family == "Binomial" else {}
