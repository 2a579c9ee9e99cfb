"""
Three mixtures that are not Gaussian: counts, successes out of trials, and censored times.

    python examples/real_data.py DATA

``DATA`` holds ``sunspots/sunspots.csv`` (National Geophysical Data Center), ``rats/rats.csv``
(Tarone 1982) and ``veteran/veteran.csv`` (Kalbfleisch and Prentice 1980).
"""

import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from numpyro_nonparam import DPMixture, StickVI, families, models


def fit(model, *args):
    return StickVI(model, progress_bar=False).run(jax.random.key(0), *args)["mix"]


def sunspots(table):
    """Yearly sunspot numbers vary far more than one Poisson could, and a mixture follows them."""
    counts = table["SUNACTIVITY"].round()
    found = fit(models.mixture(counts, families.Poisson), counts)
    print(f"Sunspots: {found.num_clusters} rates, {np.sort(found.atoms['rate']).round()}")
    levels = [0.1, 0.5, 0.9]
    print(f"  quantiles {levels}: {found.predictive().quantile(levels).round()}", end="")
    print(f" predicted, {np.quantile(counts, levels).round()} seen")


def rats(table):
    """Do the control groups of 71 experiments share one tumour rate?"""
    family = families.Binomial.from_data(table["y"], table["N"])

    def model(trials, tumours):
        mix = DPMixture("mix", family)
        with numpyro.plate("experiments", len(trials)):
            numpyro.sample("tumours", mix.given(trials), obs=tumours)

    found = fit(model, table["N"], table["y"])
    print(f"Rats: tumour rates {found.atoms['probs'].round(3)}, weights {found.weights.round(2)}")


def veterans(table):
    """Survival with lung cancer, where some patients outlived the trial."""
    days, censored = table["stime"].to_numpy(), table["status"].to_numpy() == 0
    family = families.Exponential.from_data(days)

    def model(days, censored):
        mix = DPMixture("mix", family)
        with numpyro.plate("patients", len(days)):
            numpyro.sample("days", dist.RightCensoredDistribution(mix, censored), obs=days)

    found, times = fit(model, days, censored), [30, 90, 365]
    order = np.lexsort((censored, days))
    steps = 1 - ~censored[order] / np.arange(len(days), 0, -1)
    kaplan_meier = np.round([steps[days[order] <= time].prod() for time in times], 2)
    print(
        f"Veterans: mean days {(1 / found.atoms['rate']).round()}, weights {found.weights.round(2)}"
    )
    print(f"  survival at {times} days: {(1 - found.predictive().cdf(times)).round(2)}", end="")
    print(f" predicted, {kaplan_meier} by Kaplan-Meier")


if __name__ == "__main__":
    for name, example in {"sunspots": sunspots, "rats": rats, "veteran": veterans}.items():
        example(pd.read_csv(Path(sys.argv[1]) / name / f"{name}.csv"))
