"""Users' own linear-Gaussian models: which get the closed form, and that its bound is one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import stats
from scipy.special import logsumexp

from benchmarks.feature_problems import five_features
from benchmarks.problems import four_blobs
from numpyro_nonparam import IBP, DPMixture, families, models
from numpyro_nonparam.infer.plan import Plan
from tests.feature_helpers import assert_recovers, feature_model, known_noise
from tests.helpers import fit

Y, Z, LOADINGS = five_features(1)


def learned_noise(prior, to_scale=lambda value: value):
    def likelihood(loadings):
        scale = to_scale(numpyro.sample("noise", prior))
        return lambda z: dist.Normal(z @ loadings, scale)

    return likelihood


def without_plates(y):
    ibp = IBP("features", concentration=numpyro.sample("alpha", dist.Exponential(0.2)))
    weights = numpyro.sample("weights", dist.Normal(jnp.zeros((10, ibp.size)), 3.0))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", ibp)
    numpyro.sample("y", dist.Normal(z @ weights.T, 0.1), obs=y)


def plate_for_columns(y):
    ibp = IBP("features")
    with numpyro.plate("k", ibp.size, dim=-2), numpyro.plate("columns", 10, dim=-1):
        loadings = numpyro.sample("loadings", dist.Normal(0.0, 3.0))
    with numpyro.plate("rows", len(y), dim=-2):
        z = numpyro.sample("z", ibp)[:, 0]
        with numpyro.plate("cells", 10, dim=-1):
            numpyro.sample("y", dist.Normal(z @ loadings, 0.1), obs=y)


LINEAR = {
    "known": feature_model(known_noise(0.1), concentration=5.0, truncation=10),
    "half-normal": feature_model(learned_noise(dist.HalfNormal(1.0).expand([10]).to_event(1))),
    "uniform": feature_model(learned_noise(dist.Uniform(0.0, 10.0))),
    "precision": feature_model(learned_noise(dist.Gamma(1.0, 0.01), jax.lax.rsqrt)),
    "subsampled": feature_model(known_noise(0.1), batch=10),
    "without plates": without_plates,
    "plate for columns": plate_for_columns,
}


@pytest.mark.parametrize("name", LINEAR)
def test_every_spelling_is_solved_exactly(name):
    post = fit(LINEAR[name], Y)
    assert "gradient" not in post.guide.explain()
    assert_recovers(post["features"], Z, LOADINGS)


def test_a_known_offset_and_a_scope():
    offset = np.linspace(-20, 20, 100)[:, None]
    model = feature_model(lambda loadings: lambda z: dist.Normal(z @ loadings + offset, 0.1))
    assert_recovers(fit(handlers.scope(model, "a"), Y + offset)["a/features"], Z, LOADINGS)


def with_factor(loadings):
    numpyro.factor("penalty", -jnp.abs(loadings).sum())
    return known_noise(0.1)(loadings)


def with_param(loadings):
    return known_noise(numpyro.param("sd", 1.0, constraint=dist.constraints.positive))(loadings)


def noise_is(function):
    return feature_model(learned_noise(dist.HalfNormal(1.0), function))


def mean_is(function):
    return feature_model(lambda loadings: lambda z: dist.Normal(function(z, loadings), 0.1))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (feature_model(with_factor), "'penalty'"),
        (mean_is(lambda z, a: jnp.clip(z @ a, -100, 100)), "not linear"),
        (mean_is(lambda z, a: 1.01 * z @ a), "not linear"),
        (feature_model(known_noise(np.linspace(1, 2, 100)[:, None])), "from row to row"),
        (mean_is(lambda z, a: jnp.where(z.any(-1, keepdims=True), z @ a, a[0])), "not linear"),
        (mean_is(lambda z, a: z @ a * (z.sum(-1, keepdims=True) > 1)), "not linear"),
        (noise_is(lambda sd: sd ** np.linspace(1, 2, 100)[:, None]), "from row to row"),
        (noise_is(lambda sd: jnp.maximum(sd, np.linspace(0, 0.2, 100)[:, None])), "row to row"),
        (feature_model(known_noise(0.1), dist.Laplace(0.0, 1.0)), "normal loadings"),
        (feature_model(learned_noise(dist.HalfNormal(np.ones(10)), jnp.flip)), "mixed"),
        (feature_model(with_param), "'sd' is a param"),
    ],
)
def test_any_other_model_goes_to_gradients(model, reason):
    (block,) = Plan(model, (Y,), {}).blocks
    assert block.method.startswith("relaxed") and reason in block.method


@pytest.mark.parametrize("signal", [0.0, 3.0])
def test_the_bound_lies_below_the_enumerated_evidence(signal):
    rng = np.random.default_rng(0)
    y = rng.normal(signal * np.outer([1, 1, 0, 1, 0], [1.0, -1.0, 1.0]), 0.5)
    nodes, weights = np.polynomial.legendre.leggauss(12)  # exact, as both sticks are uniform
    first, second = (nodes[:, None] + 1) / 2, np.outer(nodes + 1, nodes + 1) / 4
    terms = []
    for z in np.reshape(list(itertools.product([0, 1], repeat=10)), (-1, 5, 2)):
        m = z.sum(axis=0)
        mass = (
            first ** m[0] * (1 - first) ** (5 - m[0]) * second ** m[1] * (1 - second) ** (5 - m[1])
        )
        marginal = stats.multivariate_normal(cov=9.0 * z @ z.T + 0.25 * np.eye(5))
        terms.append(np.log(weights @ mass @ weights / 4) + marginal.logpdf(y.T).sum())
    bound = -fit(feature_model(known_noise(0.5), truncation=2), y).losses[-1]
    assert logsumexp(terms) - 1 < bound < logsumexp(terms)


def test_features_beside_a_mixture_both_keep_their_closed_forms():
    blobs = four_blobs()[0]
    family = families.Gaussian.from_data(blobs)

    def model(y, blobs):
        LINEAR["known"](y)
        mix = DPMixture("mix", family)
        with numpyro.plate("points", len(blobs)):
            numpyro.sample("blobs", mix, obs=blobs)

    post = fit(model, Y, blobs)
    assert "gradient" not in post.guide.explain() and post["mix"].num_clusters == 4
    assert_recovers(post["features"], Z, LOADINGS)


def test_mistakes_are_named():
    def no_plate(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", IBP("features")).sum()), obs=y)

    with pytest.raises(ValueError, match="'z' must be sampled inside exactly one plate"):
        fit(no_plate, Y)
    with pytest.raises(ValueError, match=r"may be under `handlers\.scale`"):
        fit(handlers.scale(LINEAR["known"], 0.5), Y)
    y = Y.copy()
    y[5, 1] = np.nan
    unchecked = feature_model(lambda a: lambda z: dist.Normal(z @ a, 0.1, validate_args=False))
    with pytest.raises(ValueError, match=r"row 5, column 1, but a missing cell must be masked"):
        fit(unchecked, y)
    with pytest.raises(ValueError, match="same columns"):
        fit(LINEAR["known"], Y).on(Y[:, 1:])


def test_a_cap_of_one_keeps_the_closed_form():
    (block,) = Plan(models.latent_features(Y, truncation=1), (Y,), {}).blocks
    assert block.form.normals["loadings"] == "loadings"


def test_as_many_columns_as_slots_are_not_taken_for_features():
    def model(y, with_intercept):
        ibp = IBP("features", truncation=10)
        weights = numpyro.sample("weights", dist.Normal(jnp.zeros((10, ibp.size)), 3.0))
        shift = numpyro.sample("shift", dist.Laplace(jnp.zeros(10))) if with_intercept else 0.0
        with numpyro.plate("rows", len(y)):
            mean = numpyro.sample("z", ibp) @ weights.T + shift
            numpyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    assert_recovers(fit(model, Y, False)["features"], Z, LOADINGS)
    (block,) = Plan(model, (Y, True), {}).blocks
    np.testing.assert_array_equal(block.joint.slots, block.joint.layout.coordinates["weights"].T)


def test_loadings_recorded_inside_the_plate_keep_their_axes():
    def model(y):
        ibp = IBP("features")
        with ibp.plate:
            raw = numpyro.sample("raw", dist.Normal().expand([10]).to_event(1))
            loadings = numpyro.deterministic("loadings", 3 * raw)
        with numpyro.plate("rows", len(y)):
            mean = numpyro.sample("z", ibp) @ loadings
            numpyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    assert_recovers(fit(model, Y)["features"], Z, LOADINGS)


def test_obs_mask_is_refused():
    def model(y):
        ibp = IBP("features")
        with ibp.plate:
            loadings = numpyro.sample("loadings", dist.Normal().expand([10]).to_event(1))
        with numpyro.plate("rows", len(y)):
            cells = dist.Normal(numpyro.sample("z", ibp) @ loadings, 0.1).to_event(1)
            numpyro.sample("y", cells, obs=y, obs_mask=np.arange(len(y)) > 5)

    with pytest.raises(ValueError, match="'y_unobserved' is masked"):
        fit(model, Y)
