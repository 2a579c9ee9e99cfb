import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive
from scipy.stats import bernoulli

from numpyro_nonparam import IBP


def buffet(rows=20, **options):
    ibp = IBP("features", **options)
    with numpyro.plate("rows", rows):
        return ibp, numpyro.sample("z", ibp)


def test_simulation_is_binary_and_has_the_buffets_moments():
    draws = Predictive(buffet, num_samples=4000)(
        jax.random.key(0), concentration=3.0, truncation=50
    )
    z = np.asarray(draws["z"])
    assert set(np.unique(z)) == {0, 1}
    for sample, expected in [
        (np.asarray(draws["features/chances"])[:, :5], 0.75 ** np.arange(1, 6)),
        (z.sum(axis=2).mean(axis=1), 3.0),
        (z.any(axis=1).sum(axis=1), 10.793),
    ]:
        assert np.all(abs(sample.mean(axis=0) - expected) < 4 * sample.std(axis=0) / 4000**0.5)


def test_log_mass_and_logits_are_bernoulli():
    ibp, z = handlers.seed(buffet, 0)(concentration=dist.Gamma(5.0, 1.0))
    chances = np.asarray(ibp.mean, float)
    np.testing.assert_allclose(ibp.log_prob(z), bernoulli.logpmf(z, chances).sum(1), rtol=1e-4)
    np.testing.assert_allclose(jax.nn.sigmoid(ibp.logits), chances, rtol=1e-5)


@pytest.mark.parametrize("concentration", [0.01, 1e6])
def test_extreme_concentrations_keep_the_log_mass_finite(concentration):
    ibp, z = handlers.seed(buffet, 0)(concentration=concentration, truncation=20)
    assert np.isfinite(ibp.log_prob(z)).all() and np.isfinite(ibp.log_prob(1 - z)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"concentration": -1.0}, "`concentration`"), ({"truncation": 0}, "`truncation`")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        handlers.seed(buffet, 0)(**options)


def test_it_must_be_called_outside_the_data_plate():
    with pytest.raises(ValueError, match="Move it out"), numpyro.plate("data", 3):
        handlers.seed(buffet, 0)()


def test_nuts_refuses_to_sample_fractions():
    mcmc = MCMC(NUTS(buffet), num_warmup=1, num_samples=1, progress_bar=False)
    with pytest.raises(ValueError, match="rows are binary"):
        mcmc.run(jax.random.key(0))
