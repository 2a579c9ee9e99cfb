"""``DPMixture`` as a piece of an ordinary NumPyro model."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import Predictive
from numpyro.infer.util import log_density
from scipy import special, stats

from numpyro_nonparam import DPMixture, families
from tests.helpers import normal_component, observing


def test_log_joint_matches_scipy():
    model = observing(lambda: DPMixture("m", normal_component, concentration=2.0, truncation=3))
    y, v = np.array([0.3, -1.0]), np.array([0.2, 0.7])
    loc, scale = np.array([0.0, 1.0, -1.0]), np.array([1.0, 0.5, 0.2])
    weights = np.array([0.2, 0.8 * 0.7, 0.8 * 0.3])
    expected = (
        (stats.beta(1, 2).logpdf(v) + np.log(v * (1 - v))).sum()
        + (stats.norm.logpdf(loc) + stats.halfnorm.logpdf(scale)).sum()
        + np.log(stats.norm(loc, scale).pdf(y[:, None]) @ weights).sum()
    )
    values = {"m/sticks": special.logit(v), "m/loc": loc, "m/scale": scale}
    assert_allclose(jax.jit(lambda v: log_density(model, (y,), {}, v)[0])(values), expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "tie"),
    [
        ({"concentration": 2.0}, 1 / 3),
        ({"concentration": 1.0, "discount": 0.25}, 0.75 / 2),
        ({"concentration": 2.0, "prior": "dirichlet", "truncation": 5}, 1.4 / 3),
    ],
)
def test_simulated_rows_share_a_cluster_as_often_as_they_should(options, tie):
    family = families.Gaussian(0.0, 1e-8, covariance=1.0)
    model = observing(lambda: DPMixture("mix", family, **options))
    y = Predictive(model, num_samples=4000)(jax.random.key(0), None, rows=2)["y"]
    assert_allclose(np.mean(np.abs(y[:, 0] - y[:, 1]) < 8), tie, atol=4 * 0.5 / 4000**0.5)


def test_sites():
    family = families.Gaussian.from_data(np.eye(3))
    model = observing(lambda: DPMixture("mix", family, concentration=dist.Gamma(1.0, 1.0)))
    shapes = jax.eval_shape(Predictive(model, num_samples=1), jax.random.key(0), np.eye(3))
    assert {name: value.shape[1:] for name, value in shapes.items()} == {
        "mix/concentration": (),
        "mix/sticks": (19,),
        "mix/weights": (20,),
        "mix/log_hyper": (5,),
        "mix/atoms": (20, 9),
        "mix/loc": (20, 3),
        "mix/covariance": (20, 3, 3),
        "y": (3, 3),
    }


@pytest.mark.parametrize("dim", [-1, -2])
def test_inside_the_data_plate(dim):
    with (
        handlers.seed(rng_seed=0),
        numpyro.plate("rows", 5, dim=dim),
        pytest.raises(ValueError, match=r"inside the plate 'rows'.* Move it out"),
    ):
        DPMixture("mix", normal_component)


@pytest.mark.parametrize(
    ("component", "options", "message"),
    [
        (families.Gaussian, {}, "from_data"),
        (3, {}, "`component` must be"),
        (lambda: 3, {}, "must return a distribution"),
        (lambda: dist.Normal(), {}, "Sample its parameters inside"),
        (dist.Normal(), {}, "last batch dimension"),
        (dist.Normal(np.zeros(4)), {"truncation": 5}, "sets the cap"),
        (normal_component, {"concentration": 0}, "`concentration` must be"),
        (normal_component, {"concentration": dist.Normal()}, "positive real"),
        (normal_component, {"discount": 1}, "`discount` must be"),
        (normal_component, {"truncation": 0}, "`truncation` must be"),
        (normal_component, {"prior": "dirichlet"}, "needs a `truncation`"),
    ],
)
def test_bad_arguments(component, options, message):
    with handlers.seed(rng_seed=0), pytest.raises((ValueError, TypeError), match=message):
        DPMixture("mix", component, **options)
