import re

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from numpyro_nonparam import StickVI, families, models
from tests.helpers import fit

RNG = np.random.default_rng(0)


def test_intervals_are_the_conjugate_ones():
    y = RNG.normal(3, 2, 40)
    post = fit(models.mixture(y, families.Gaussian(0.0, 0.1, 3.0, 2.0), truncation=1), y)
    kappa, df = 0.1 + 40, 3 + 40
    scale = 2 + 40 * y.var() + 0.1 * 40 / kappa * y.mean() ** 2
    loc = stats.t(df, y.sum() / kappa, np.sqrt(scale / df / kappa))
    table = post["mix"].table()
    np.testing.assert_allclose(np.ravel(table["loc"][1:]), loc.interval(0.9), atol=0.2 * loc.std())
    variance = stats.invgamma(df / 2, scale=scale / 2).interval(0.9)
    np.testing.assert_allclose(np.ravel(table["sd"][1:]), np.sqrt(variance), rtol=0.03)


def test_print_uses_the_users_names_and_units():
    frame = pd.DataFrame({"time": 1.7e9 + RNG.normal(np.repeat([0.0, 50.0], [300, 100]))})
    frame["<b>$cost$\n"] = 1e-9 * RNG.normal(size=400)
    post = fit(models.mixture(frame), frame)
    text, html = str(post), post._repr_html_()
    assert text.startswith(
        "Variational posterior, converged\n\nmix: 2 clusters, with 90% intervals"
    )
    assert "loc[time]" in text and r"loc[<b>$cost$\n]" in text
    weight, time = re.findall(r"(\S+) \((\S+), (\S+)\)", text.splitlines()[5])[:2]
    late = frame["time"][300:].mean()
    np.testing.assert_allclose(np.array(weight, float), [0.25, 0.215, 0.287], atol=0.005)
    np.testing.assert_allclose(np.array(time, float) - late, [0, -0.17, 0.17], atol=0.05)
    assert "<b>" not in html and "$cost$" not in html and "loc[time]" in html


def test_a_long_table_is_cut():
    y = RNG.normal(np.repeat(100 * RNG.normal(size=(15, 6)), 30, axis=0))
    post = fit(models.mixture(y), y)
    lines = str(post).splitlines()
    assert lines[-1] == "post['mix'].table() has 3 more clusters and 4 more columns."
    assert max(map(len, lines)) <= 100
    assert len(post["mix"].join_overlapping().table()["loc[5]"].low) == 15


def test_an_unconverged_fit_says_so():
    y = RNG.normal(size=200)
    with pytest.warns(UserWarning, match="did not converge"):
        post = StickVI(models.mixture(y), max_steps=1, progress_bar=False).run(jax.random.key(0), y)
    assert "NOT converged" in str(post)
