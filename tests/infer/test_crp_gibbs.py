"""The kernel's draws against enumeration, and its place in NumPyro."""

import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from numpyro.infer import MCMC, NUTS, Gibbs, Predictive

from numpyro_nonparam import CRPGibbs, DPMixture, Posterior, families
from numpyro_nonparam.processes import Gate
from numpyro_nonparam.truncation import TruncationWarning
from tests.helpers import normal_component, observing
from tests.sampler_helpers import (
    NEAL,
    assert_mean,
    assert_partitions,
    exact_posterior,
    normal_evidence,
    normal_model,
    sample,
)

slow = pytest.mark.slow
FIVE = np.array([-1.0, -0.6, 0.1, 0.3, 1.2])


@pytest.mark.parametrize(
    ("conjugate", "parallel"),
    [(True, False), (False, False), (True, True), pytest.param(False, True, marks=slow)],
)
def test_neals_nine_points(conjugate, parallel):
    model = normal_model(conjugate, 0.1)
    mcmc = sample(model, NEAL, parallel=parallel)
    samples = jax.device_get(mcmc.get_samples())
    counts = samples["mix/num_clusters"]
    assert_mean(counts[:, None] == [3, 4, 5, 6], [0.063920, 0.492313, 0.358214, 0.077619])
    assert_mean(counts, 4.471451)
    # The sites alone, without the labels, give the first row's posterior mean.
    chances = samples["mix/weights"] * scipy.stats.norm.pdf(NEAL[0], samples["mix/loc"], 0.1)
    assert_mean((chances * samples["mix/loc"]).sum(axis=1) / chances.sum(axis=1), -1.398555)
    if not (conjugate or parallel):
        rows = Predictive(model, samples)(jax.random.key(1), None, 9)["y"]
        assert_mean(rows.mean(axis=1), (NEAL.sum() - 0.01 * np.mean(NEAL)) / 10)


@slow
@pytest.mark.parametrize("conjugate", [True, False])
def test_pitman_yor_with_a_cap_is_still_untruncated(conjugate):
    model = normal_model(conjugate, 0.5, concentration=2.0, discount=0.7, truncation=2)
    mcmc = sample(model, FIVE, parallel=conjugate)
    assert_partitions(mcmc, *exact_posterior(5, normal_evidence(FIVE, 0.5), 2.0, 0.7))
    with pytest.warns(TruncationWarning, match="only the first 2"):
        Posterior.from_mcmc(mcmc, FIVE)


def test_flat_likelihood_keeps_the_priors():
    def model(y):
        centre = numpyro.sample("centre", dist.Normal(3.0, 2.0))

        def component():
            loc = numpyro.sample("loc", dist.Normal(centre, 1.0))
            return dist.Normal(np.zeros(loc.shape), 1.0)

        observing(lambda: DPMixture("mix", component))(y)

    samples = sample(model, np.zeros(4), draws=6000).get_samples()
    assert_mean(
        samples["mix/num_clusters"][:, None] == np.arange(1, 5), np.array([6, 11, 6, 1]) / 24
    )
    assert_mean(samples["centre"], 3.0)
    assert_mean((samples["centre"] - 3) ** 2, 4.0)


def gamma_evidence(events, time):
    """For a rate with a Gamma(2, 1) prior."""
    shape = 2 + events
    return np.sum(scipy.special.gammaln(shape) - shape * np.log(1 + time))


def test_groups_exposures_missing_cells_and_masks():
    rng = np.random.default_rng(0)
    groups, exposure = np.repeat(np.arange(5), 3), rng.uniform(0.5, 2, 15)
    y = 1.0 * rng.poisson(exposure[:, None] * (1 + groups[:, None] // 2), (15, 2))
    y[1, 0] = y[7, 1] = np.nan
    kept = np.arange(15) != 4

    def model(y):
        mix = DPMixture("mix", families.Poisson(np.full(2, 2.0), 1.0))
        with numpyro.plate("rows", 15):
            numpyro.sample("y", mix.given(exposure).grouped(groups).mask(kept), obs=y)

    def log_evidence(mask):
        rows = mask[groups] & kept
        return gamma_evidence(np.nansum(y[rows], axis=0), exposure[rows] @ ~np.isnan(y[rows]))

    assert_partitions(sample(model, y), *exact_posterior(5, log_evidence))


@pytest.mark.parametrize("parallel", [False, pytest.param(True, marks=slow)])
def test_missing_real_cells(parallel):
    y = np.array([[-1, -0.8], [-0.7, np.nan], [np.nan, 0.9], [1.1, 1.0], [np.nan, np.nan]])
    rng, scale = np.random.default_rng(0), np.array([[1.0, 0.7], [0.7, 1.0]])
    covariances = scipy.stats.invwishart(5, scale).rvs(400_000, rng)
    means = np.einsum("sij,sj->si", np.linalg.cholesky(covariances), rng.normal(size=(400_000, 2)))

    def log_likelihood(row):
        seen = ~np.isnan(row)
        own, gaps = covariances[:, seen][:, :, seen], (row - means)[:, seen]
        distances = (np.linalg.solve(own, gaps[..., None])[..., 0] * gaps).sum(axis=1)
        return -(distances + np.linalg.slogdet(own)[1]) / 2

    terms = np.array([log_likelihood(row) for row in y])
    exact = exact_posterior(5, lambda mask: np.log(np.exp(mask @ terms).mean()))
    model = observing(lambda: DPMixture("mix", families.Gaussian(np.zeros(2), 1.0, 5.0, scale)))
    assert_partitions(sample(model, y, parallel=parallel), *exact)


@slow
def test_regression():
    x, family = (
        np.array([0.0, 1, -1, 2, 0.5]),
        families.LinearRegression(np.zeros(2), 0.5, 4.0, 1.0),
    )

    def model(y):
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", 5):
            numpyro.sample("y", mix.given(x), obs=y)

    def log_evidence(mask):
        shape = (np.eye(mask.sum()) + 2 * (1 + np.outer(x[mask], x[mask]))) / 4
        return scipy.stats.multivariate_t(shape=shape, df=4).logpdf(FIVE[mask])

    assert_partitions(sample(model, FIVE, parallel=True), *exact_posterior(5, log_evidence))


X = np.array([0.5, -1.0, 1.0, 0.0, 2.0])


def shared_slope(y):
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))

    def component():
        intercept = numpyro.sample("loc", dist.Normal(0.0, 1.0))
        return lambda x: dist.Normal(intercept + slope * x, 0.5)

    mix = DPMixture("mix", component)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", mix.given(X), obs=y)


def shared_slope_posterior():
    labels, prior = exact_posterior(5, lambda mask: 0.0)
    covariances = (labels[:, None] == labels[..., None]) + np.outer(X, X) + 0.25 * np.eye(5)
    chances = prior * [scipy.stats.multivariate_normal(cov=c).pdf(FIVE) for c in covariances]
    chances /= chances.sum()
    return labels, chances, chances @ np.linalg.solve(covariances, FIVE) @ X


def test_other_sites_take_nuts():
    mcmc, (labels, chances, slope) = sample(shared_slope, FIVE), shared_slope_posterior()
    assert_partitions(mcmc, labels, chances)
    assert_mean(mcmc.get_samples()["slope"], slope)


@slow
def test_as_a_block_of_gibbs():
    blocks = [(CRPGibbs(shared_slope), ["mix/sticks", "mix/loc"]), (NUTS(shared_slope), None)]
    mcmc = MCMC(Gibbs(blocks), num_warmup=200, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0), FIVE, extra_fields=("block_states.0.counts",))
    labels, chances, slope = shared_slope_posterior()
    assert_mean(mcmc.get_samples()["slope"], slope)
    counts = mcmc.get_extra_fields()["block_states.0.counts"]["mix"]
    assert_mean((counts > 0).sum(axis=1), chances @ (labels.max(axis=1) + 1))


@slow
def test_latent_values_drawn_from_the_mixture():
    def model(y):
        mix = DPMixture("mix", lambda: dist.Normal(numpyro.sample("loc", dist.Normal()), 0.4))
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("effect", mix), 0.3), obs=y)

    assert_partitions(sample(model, FIVE), *exact_posterior(5, normal_evidence(FIVE, 0.5)))


@slow
@pytest.mark.parametrize("conjugate", [True, False])
def test_learned_concentration(conjugate):
    labels, chances = exact_posterior(5, normal_evidence(FIVE, 0.5))
    grid = np.linspace(1e-3, 40, 4000)
    joint = chances[:, None] * grid ** labels.max(axis=1)[:, None]
    joint *= scipy.stats.gamma(2).pdf(grid) / scipy.special.poch(grid + 1, 4)
    joint /= joint.sum()
    mcmc = sample(normal_model(conjugate, 0.5, concentration=dist.Gamma(2.0, 1.0)), FIVE)
    assert_partitions(mcmc, labels, joint.sum(axis=1))
    assert_mean(mcmc.get_samples()["mix/concentration"], joint.sum(axis=0) @ grid)


def started(model, *args, **options):
    kernel = CRPGibbs(model, **options)
    return kernel, kernel.init(jax.random.key(0), 10, None, args, {})


def test_draws_do_not_grow_with_the_rows_and_the_kernel_pickles():
    kernel, state = started(normal_model(True, 1.0), np.random.default_rng(0).normal(size=5000))
    collected = [getattr(state, field) for field in kernel.default_fields]
    assert sum(np.size(leaf) for leaf in jax.tree.leaves(collected)) < 200
    assert pickle.loads(pickle.dumps(started(shared_slope, FIVE)[0])).model is shared_slope


def test_data_changed_in_place_are_read_again():
    y = np.repeat([-1.0, 1.0], 10)
    kernel, state = started(normal_model(True, 0.1), y)
    assert state.z["mix/num_clusters"] == 2
    y[:] = 1.0
    assert kernel.init(jax.random.key(0), 10, None, (y,), {}).z["mix/num_clusters"] == 1


@pytest.mark.parametrize("clusters", [3, 40])
def test_a_callables_draws_grow_only_if_the_data_need_it(clusters):
    y = np.random.default_rng(0).normal(10.0 * (np.arange(1000) % clusters))
    size = len(started(mixture_of(normal_component), y)[1].z["mix/loc"])
    assert size == 20 if clusters == 3 else size > clusters


def mixture_of(component, **options):
    return observing(lambda: DPMixture("mix", component, **options))


def ordered():
    return dist.Normal(numpyro.sample("step", dist.Exponential(1.0)).cumsum(), 1.0)


def penalised(y):
    mix = DPMixture("mix", normal_component)
    numpyro.factor("penalty", -mix.weights[0])
    numpyro.sample("y", mix, obs=y)


def gated(y):
    mix = DPMixture("mix", normal_component, gate=Gate(X))
    numpyro.sample("y", mix.given(X), obs=y)


def with_coin(y):
    numpyro.sample("coin", dist.Bernoulli(0.5))
    mixture_of(normal_component)(y)


def tempered(y):
    mix = DPMixture("mix", normal_component)
    with numpyro.handlers.scale(scale=0.5):
        numpyro.sample("y", mix, obs=y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mixture_of(ordered), "depend on each other"),
        (mixture_of(dist.Normal(np.arange(3.0), 1.0)), "must be a family, or a function"),
        (mixture_of(normal_component, prior="dirichlet", truncation=5), "not those of a Dirichlet"),
        (gated, "not those of a Dirichlet"),
        (penalised, "'penalty' depends on 'mix/sticks'"),
        (tempered, "scaled"),
        (with_coin, "'coin' is discrete"),
        (lambda y: numpyro.sample("y", dist.Normal(), obs=y), "no process"),
    ],
)
def test_other_models_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        started(model, FIVE)


def test_bad_options_are_refused():
    model = normal_model(True, 1.0)
    with pytest.raises(ValueError, match="`start` must be"):
        CRPGibbs(model, start="random")
    with pytest.raises(ValueError, match="there are 5 rows"):
        started(model, FIVE, start=[0, 1])
    with pytest.raises(MemoryError, match="GiB"):
        started(model, np.zeros(30_000), start="apart", parallel=False)
    mcmc = MCMC(CRPGibbs(model), num_warmup=1, num_samples=1, jit_model_args=True)
    with pytest.raises(ValueError, match="before `Posterior"):
        Posterior.from_mcmc(mcmc, FIVE)
    with pytest.raises(ValueError, match="jit_model_args"):
        mcmc.run(jax.random.key(0), FIVE)
    with pytest.raises(TypeError, match="MCMC of CRPGibbs"):
        Posterior.from_mcmc(MCMC(NUTS(model), num_warmup=1, num_samples=1), FIVE)


def test_a_chain_refuses_to_go_on_with_other_data():
    kernel = CRPGibbs(normal_model(True, 0.1))
    mcmc = MCMC(kernel, num_warmup=5, num_samples=20, progress_bar=False)
    mcmc.warmup(jax.random.key(0), FIVE)
    with pytest.raises(ValueError, match="not the arguments"):
        mcmc.run(jax.random.key(1), FIVE + 1)
    mcmc.run(jax.random.key(1), FIVE)
    for arguments in [(FIVE[:3],), ()]:
        with pytest.raises(ValueError, match="not the arguments"):
            Posterior.from_mcmc(mcmc, *arguments)


@slow
def test_a_callable_starts_with_its_large_clusters_whole():
    def component():
        loc = numpyro.sample("loc", dist.Normal(0.0, 10.0))
        return dist.Normal(loc, numpyro.sample("scale", dist.LogNormal(0.0, 1.0)))

    y = np.random.default_rng(0).normal(np.repeat([-10.0, 0.0, 10.0], 3000))
    kernel = CRPGibbs(observing(lambda: DPMixture("mix", component)))
    mcmc = MCMC(kernel, num_warmup=150, num_samples=100, progress_bar=False)
    mcmc.run(jax.random.key(0), y)
    atoms = Posterior.from_mcmc(mcmc, y)["mix"].atoms
    np.testing.assert_allclose(np.sort(atoms["loc"][:3]), [-10, 0, 10], atol=0.1)
    np.testing.assert_allclose(atoms["scale"][:3], 1, atol=0.06)
