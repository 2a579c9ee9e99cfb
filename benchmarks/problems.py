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
