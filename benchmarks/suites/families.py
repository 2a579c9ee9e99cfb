"""Each conjugate family on a million rows, beside stock NumPyro; and the cost of missing cells."""

import time
from functools import partial

import numpy as np

from benchmarks import problems
from benchmarks.suites.mixtures import clustering_quality, ours

ROWS, HELD_OUT, COMPONENTS = 1_000_000, 10_000, 10
# The peer stops once within this much of our held-out log density, or after this many of our times.
MARGIN, PATIENCE = 0.01, 30


def load(name):
    """Training covariates and rows, held-out ones, and a function that makes the family."""
    from numpyro_nonparam import families

    rows, x, options = ROWS + HELD_OUT, None, {}
    if name == "Gaussian":
        y, _ = problems.large_mixture(0, rows, columns=4, clusters=5)
    elif name == "LinearRegression":
        rng = np.random.default_rng(0)
        x, coefficients = (
            rng.normal(size=(rows, 3)),
            rng.normal(0, 2, (5, 4))[rng.integers(5, size=rows)],
        )
        y = rng.normal(coefficients[:, 0] + (x * coefficients[:, 1:]).sum(axis=1), 0.5)
    else:
        y, _, options = problems.discrete_rows(name, 0, rows)
    train, test = (
        (None if x is None else x[part], y[part]) for part in (slice(ROWS), slice(ROWS, None))
    )
    return train, test, partial(getattr(families, name).from_data, *train[x is None :], **options)


def fitter(train, make_family):
    import jax
    import numpyro

    from numpyro_nonparam import DPMixture, StickVI

    def run():
        family = make_family()

        def model(x, y):
            mix = DPMixture("mix", family)
            with numpyro.plate("rows", len(y)):
                numpyro.sample("y", mix if x is None else mix.given(x), obs=y)

        return StickVI(model, progress_bar=False).run(jax.random.key(0), *train)

    return run


def stick_vi(name, data):
    train, test, make_family = load(name)

    def describe(post):
        held_out = post.on(*test)["mix"]
        return f"held-out {held_out.log_density.mean():.3f}, {held_out.num_clusters} clusters"

    return fitter(train, make_family), describe


def stock_component(name, x, columns):
    """What a NumPyro user would write for each family."""
    import numpyro.distributions as dist
    from numpyro import sample

    def each(label, prior):
        return sample(label, prior.expand([COMPONENTS, columns]).to_event(2))

    if name == "Gaussian":
        shape = sample("shape", dist.LKJCholesky(columns).expand([COMPONENTS]).to_event(1))
        root = each("scale", dist.HalfNormal(3.0))[..., None] * shape
        return dist.MultivariateNormal(each("loc", dist.Normal(0.0, 5.0)), scale_tril=root)
    if name == "LinearRegression":
        coefficients = sample("b", dist.Normal(0.0, 3.0).expand([4, COMPONENTS]).to_event(2))
        scale = each("scale", dist.HalfNormal(3.0))[:, 0]
        return dist.Normal(coefficients[0] + x @ coefficients[1:], scale)
    if name == "Multinomial":
        return dist.Multinomial(
            30, sample("p", dist.Dirichlet(np.ones((COMPONENTS, columns))).to_event(1))
        )
    cells = {
        "Poisson": lambda: dist.Poisson(each("rate", dist.Gamma(0.5, 0.1))),
        "Exponential": lambda: dist.Exponential(each("rate", dist.Gamma(0.5, 0.1))),
        "Bernoulli": lambda: dist.Bernoulli(each("p", dist.Beta(1.0, 1.0))),
        "Binomial": lambda: dist.Binomial(10, each("p", dist.Beta(1.0, 1.0))),
        "Categorical": lambda: dist.Categorical(each("p", dist.Dirichlet(np.ones(4)))),
    }
    return cells[name]().to_event(1)


def stock(name, data):
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO, log_likelihood
    from numpyro.infer.autoguide import AutoNormal

    from benchmarks.handwritten import break_sticks

    train, test, make_family = load(name)
    start = time.perf_counter()
    post = fitter(train, make_family)()
    limit = PATIENCE * (time.perf_counter() - start)
    target = post.on(*test)["mix"].log_density.mean() - MARGIN
    jax.clear_caches()
    numpyro.enable_validation(False)
    if name == "Categorical":
        train, test = ((x, y.astype(int)) for x, y in (train, test))

    class AnySupport(dist.Distribution):
        """MixtureSameFamily refuses a support with bounds, such as a binomial's."""

        def __init__(self, base):
            self.log_prob = base.log_prob
            self._support = dist.constraints.independent(dist.constraints.real, base.event_dim)
            super().__init__(base.batch_shape, base.event_shape)

    def model(x, y):
        fractions = numpyro.sample(
            "sticks", dist.Beta(1.0, 1.0).expand([COMPONENTS - 1]).to_event(1)
        )
        component = stock_component(name, x, y.shape[-1] if y.ndim > 1 else 1)
        component = AnySupport(component) if component.support.is_discrete else component
        weights = jax.numpy.broadcast_to(break_sticks(fractions), component.batch_shape)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), component), obs=y)

    def run():
        start, guide = time.perf_counter(), AutoNormal(model)
        svi = SVI(model, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
        rows = jax.device_put(train)
        # It is set up on the held-out rows' worth of data, which spares it a slow eager step.
        state, update = (
            svi.init(jax.random.key(0), *jax.tree.map(lambda a: a[:HELD_OUT], rows)),
            jax.jit(svi.update),
        )

        @jax.jit
        def held_out(state):
            return log_likelihood(model, guide.median(svi.get_params(state)), *test, batch_ndims=0)[
                "y"
            ].mean()

        steps, score = 0, -np.inf
        while score < target and time.perf_counter() - start < limit:
            state, steps = update(state, *rows)[0], steps + 1
            score = float(held_out(state))
        return f"held-out {score:.3f} after {steps} steps" + (
            "" if score >= target else ", stopped"
        )

    return run, str


def with_gaps(share, data):
    def load(_):
        y, labels = problems.large_mixture(rows=ROWS)
        return [(problems.with_gaps(y, share), labels)]

    return ours(load, data)


def joined_student_t(data):
    import jax

    from numpyro_nonparam import StickVI, families, models

    tables, truths = zip(*problems.labelled_ten(data).values(), strict=True)

    def labels(y):
        post = StickVI(models.mixture(y, families.StudentT), progress_bar=False).run(
            jax.random.key(0), y
        )
        return post["mix"].join_overlapping().labels

    return lambda: [labels(y) for y in tables], partial(clustering_quality, truths)


NAMES = "Gaussian LinearRegression Poisson Exponential Bernoulli Binomial Categorical Multinomial"
PROBLEMS = {
    f"million-{name}": {
        "MixtureSameFamily, AutoNormal": partial(stock, name),
        "StickVI": partial(stick_vi, name),
    }
    for name in NAMES.split()
} | {
    "missing-cells": {"complete": partial(with_gaps, 0.0), "10% missing": partial(with_gaps, 0.1)},
    "labelled-ten-joined": {"StudentT, joined": joined_student_t},
}
