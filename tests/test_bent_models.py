"""
Models that bend what the fast path assumes. Each gives its own posterior or a clear error.

Two groups lie so far apart that their labels are certain. The prior on each centre is worth
``KAPPA`` rows at 0, so its posterior mean is a weighted average, which any lost term would change.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from numpyro.infer.reparam import LocScaleReparam

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families
from tests.helpers import fit

KAPPA, N = 2.0, 20
Y = np.random.default_rng(0).normal(np.repeat([-5.0, 6.0], N), 0.7)
ODD = np.arange(2 * N) % 2 == 1
FAMILY = families.Gaussian(0.0, KAPPA, covariance=1.0)
CASES = {}


def centres(weights=1.0, precision=KAPPA, pull=0.0, y=Y):
    weights = np.broadcast_to(weights, y.shape).reshape(2, N)
    return ((weights * y.reshape(2, N)).sum(1) + pull) / (weights.sum(1) + precision)


def case(expected, sampler=None):
    """`expected` is the centres, or part of the error. `sampler` is CRPGibbs's error, if any."""

    def register(model):
        CASES[model.__name__] = model, expected, sampler
        return model

    return register


def mixture(component=FAMILY, **options):
    return DPMixture("mix", component, truncation=6, **options)


def component():
    return dist.Normal(sample("loc", dist.Normal(0.0, KAPPA**-0.5)), 1.0)


def observe(fn, y, name="y", **options):
    with plate(f"rows of {name}", len(y)):
        return sample(name, fn, obs=y, **options)


@case(centres())
def a_constant_factor(y):
    observe(mixture(), y)
    numpyro.factor("extra", -3.0)


@case(centres(precision=KAPPA + 3), sampler="'extra' depends on")
def a_factor_on_the_atoms(y):
    mix = mixture()
    observe(mix, y)
    numpyro.factor("extra", -1.5 * jnp.sum(mix.component.mean**2))


@case("No site has 'mix'", sampler="no site has it")
def the_likelihood_as_a_factor(y):
    numpyro.factor("y", mixture().log_prob(y).sum())


@case(centres(2.0), sampler="'again' depends on")
def the_likelihood_twice(y):
    mix = mixture()
    observe(mix, y)
    numpyro.factor("again", mix.log_prob(y).sum())


@case(centres(ODD))
def a_mask_handler(y):
    mix = mixture()
    with handlers.mask(mask=ODD):
        observe(mix, np.where(ODD, y, 99.0))


@case(centres(ODD))
def a_masked_distribution(y):
    observe(mixture().mask(ODD), np.where(ODD, y, np.nan))


@case(centres(ODD), sampler="scaled")
def two_halves_of_masked_rows(y):
    mix = mixture()
    with handlers.scale(scale=0.5), handlers.mask(mask=ODD):
        observe(mix, y, "first")
        observe(mix, y, "second")


@case(centres(1 + 2.0 * ODD), sampler="scaled")
def a_scale_for_each_row(y):
    mix = mixture()
    with handlers.scale(scale=1 + 2.0 * ODD):
        observe(mix, y)


@case(centres(), sampler="scaled")
def a_scale_on_everything(y):
    with handlers.scale(scale=3.0):
        observe(mixture(), y)


@case(centres(precision=3 * KAPPA), sampler="scaled")
def a_scale_on_the_prior(y):
    with handlers.scale(scale=3.0):
        mix = mixture()
    observe(mix, y)


@case(centres())
def data_by_condition(y):
    mix = mixture()
    with handlers.condition(data={"y": y}), plate("rows", len(y)):
        sample("y", mix)


@case(centres(), sampler="observed")
def conditioned_sticks(y):
    with handlers.condition(data={"mix/sticks": np.zeros(5)}):
        observe(mixture(), y)


@case(centres())
def a_conditioned_concentration(y):
    with handlers.condition(data={"mix/concentration": 0.5}):
        observe(mixture(concentration=dist.Gamma(1.0, 1.0)), y)


@case(centres())
def a_reparameterised_atom(y):
    with handlers.reparam(config={"mix/loc": LocScaleReparam(0)}):
        observe(mixture(component), y)


@case(centres())
def nested_plates(y):
    mix = mixture()
    with plate("outer", 4, dim=-2), plate("inner", 10, dim=-1):
        sample("y", mix, obs=y.reshape(4, 10))


@case(centres())
def rows_as_one_event(y):
    sample("y", mixture().expand([len(y)]).to_event(1), obs=y)


@case(centres(precision=KAPPA + 4, pull=4.0), sampler="'reading' depends on")
def an_atom_used_twice(y):
    mix = mixture(component)
    observe(mix, y)
    sample("reading", dist.Normal(mix.component.loc, 0.5).to_event(1), obs=np.ones(6))


@case(centres())
def a_transformed_mixture(y):
    observe(dist.TransformedDistribution(mixture(), dist.transforms.ExpTransform()), np.exp(y))


@case(centres(y=Y + 2))
def data_shifted_by_a_latent(y):
    observe(mixture(), y + sample("shift", dist.Normal(2.0, 0.001)))


@case(centres(pull=KAPPA * 3))
def a_hyperprior_on_the_family(y):
    loc = sample("loc", dist.Normal(3.0, 0.001))
    observe(mixture(families.Gaussian(loc, KAPPA, covariance=1.0)), y)


@case(centres())
def two_observed_sites(y):
    mix = mixture()
    observe(mix, y[:25], "first")
    observe(mix, y[25:], "second")


@case(centres())
def data_in_a_closure(_):
    observe(mixture(), Y)


@case(centres())
def subsampled_rows(y):
    mix = mixture()
    with plate("rows", len(y), subsample_size=5):
        sample("y", mix, obs=numpyro.subsample(jnp.asarray(y), 0))


@case(centres(0.5))
def latent_rows_seen_through_noise(y):
    mix = mixture()
    with plate("rows", len(y)):
        sample("y", dist.Normal(sample("true", mix), 1.0), obs=y)


@case(centres(ODD))
def partly_observed_rows(y):
    observe(mixture(), y, obs_mask=ODD)


@case(centres())
def rows_in_a_scan(y):
    mix = mixture()
    scan(lambda _, row: (None, sample("y", mix, obs=row)), None, y)


@case(centres())
def a_second_mixture_under_a_scope(y):
    observe(mixture(), y)
    with handlers.scope(prefix="other"):
        observe(mixture(), 2 * y)


def sampled(model, y):
    mcmc = MCMC(CRPGibbs(model), num_warmup=200, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    return Posterior.from_mcmc(mcmc, y)


def check(method, model, expected, tolerance):
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            method(model, Y)
    else:
        found = np.sort(method(model, Y)["mix"].atoms["loc"])
        np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_stick_vi(name):
    check(fit, *CASES[name][:2], 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_sampler(name):
    model, expected, refusal = CASES[name]
    check(sampled, model, refusal or expected, 0.06)


def test_keyword_arguments():
    def model(*, precision, y):
        observe(mixture(families.Gaussian(0.0, precision, covariance=1.0)), y)

    post = fit(model, y=Y, precision=4.0)
    np.testing.assert_allclose(np.sort(post["mix"].atoms["loc"]), centres(precision=4), atol=1e-6)
