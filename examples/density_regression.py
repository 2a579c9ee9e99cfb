"""
Density regression with covariate-dependent sticks, cross-validated beside a Gaussian process.

    python examples/density_regression.py DATA

``DATA`` holds ``mcycle/mcycle.csv`` (Silverman 1985) and ``lidar/lidar.txt.gz`` (Sigrist 1994).
"""

import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.model_selection import KFold

from numpyro_nonparam import DPMixture, Gate, StickVI, families


def mixture(x, y, new_x, new_y):
    """The log density of each new row, and whether it lies in the central 90% band."""
    family, gate = families.LinearRegression.from_data(x, y), Gate(x)

    def model(x, y):
        mix = DPMixture("mix", family, gate=gate)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", mix.given(x), obs=y)

    post = StickVI(model, progress_bar=False).run(jax.random.key(0), x, y)
    forecast = post["mix"].predictive(new_x)
    return forecast.log_density(new_y), np.abs(forecast.cdf(new_y) - 0.5) < 0.45


def gaussian_process(x, y, new_x, new_y):
    process = GaussianProcessRegressor(1.0 * RBF(x.std() / 2) + WhiteKernel(0.1), normalize_y=True)
    forecast = stats.norm(*process.fit(x[:, None], y).predict(new_x[:, None], return_std=True))
    return forecast.logpdf(new_y), np.abs(forecast.cdf(new_y) - 0.5) < 0.45


def main(data):
    tables = {
        "mcycle": pd.read_csv(Path(data) / "mcycle" / "mcycle.csv"),
        "lidar": pd.read_csv(Path(data) / "lidar" / "lidar.txt.gz", sep=r"\s+"),
    }
    for name, table in tables.items():
        x, y = table.to_numpy(float).T
        for method in mixture, gaussian_process:
            folds = KFold(5, shuffle=True, random_state=0).split(x)
            log_density, covered = np.hstack([method(x[a], y[a], x[b], y[b]) for a, b in folds])
            print(
                f"{name}, {method.__name__}: held-out log density {log_density.mean():.3f}, "
                f"90% bands cover {covered.mean():.1%}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
