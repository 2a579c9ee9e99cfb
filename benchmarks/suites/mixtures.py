"""Gaussian mixtures, beside scikit-learn and the hand-written guide."""

import warnings
from functools import partial

import numpy as np

from benchmarks import problems


def clustering_quality(truths, found):
    from sklearn.metrics import adjusted_rand_score

    scores = [adjusted_rand_score(*pair) for pair in zip(truths, found, strict=True)]
    counts = " ".join(str(len(np.unique(labels))) for labels in found)
    return f"ARI {np.mean(scores):.3f}, clusters {counts}"


def ours(load, data):
    import jax

    from numpyro_nonparam import StickVI, models

    tables, truths = zip(*load(data), strict=True)

    def run():
        fits = (
            StickVI(models.mixture(y), progress_bar=False).run(jax.random.key(0), y) for y in tables
        )
        return [post["mix"].labels for post in fits]

    return run, partial(clustering_quality, truths)


def scikit_learn(load, options, data):
    from sklearn.mixture import BayesianGaussianMixture

    warnings.simplefilter("ignore")
    tables, truths = zip(*load(data), strict=True)

    def run():
        return [
            BayesianGaussianMixture(random_state=0, **options(y)).fit_predict(y) for y in tables
        ]

    return run, partial(clustering_quality, truths)


def clustering(load, options):
    return {"scikit-learn": partial(scikit_learn, load, options), "StickVI": partial(ours, load)}


def hand_written(data):
    from benchmarks import handwritten

    y, _ = problems.three_normals()
    return partial(handwritten.fit, y), lambda weights: f"{np.sum(weights > 0.01)} clusters"


def three_normals(stock_svi, data):
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import SVI, Trace_ELBO

    from numpyro_nonparam import AutoStickGuide, DPMixture, Posterior, StickVI

    y, _ = problems.three_normals()

    def component():
        loc = numpyro.sample("loc", dist.Normal(0.0, 1.0))
        return dist.Normal(loc, numpyro.sample("scale", dist.HalfNormal(1.0)))

    def model(y):
        mix = DPMixture("mix", component, concentration=dist.Gamma(1.0, 1.0), truncation=10)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    def run():
        if stock_svi:
            guide = AutoStickGuide(model)
            svi = SVI(model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
            result = svi.run(jax.random.key(0), 1000, y, progress_bar=False)
            post = Posterior.from_svi(guide, result.params, y)
        else:
            post = StickVI(model, progress_bar=False).run(jax.random.key(0), y)
        return np.sort(post["mix"].atoms["loc"])

    return run, lambda means: f"{len(means)} clusters, means {np.round(means, 2).tolist()}"


def pass_rows(rows, columns):
    return problems.large_mixture(0, rows, columns, clusters=32)


def our_pass(rows, columns, data):
    """A whole round of coordinate ascent: the global step, the pass and the bound."""
    from numpyro_nonparam import families
    from numpyro_nonparam.allocations.mixture import Sticks
    from numpyro_nonparam.engine.mixtures.ascent import Ascent
    from numpyro_nonparam.engine.mixtures.passes import Rows

    y, labels = pass_rows(rows, columns)
    family = families.Gaussian.from_data(y)
    ascent = Ascent(Rows(family, family.encode(y)), Sticks.fixed(1.0))
    statistics = np.array(
        [family.features(family.encode(y[labels == k])).sum(1) for k in np.unique(labels)]
    )
    run = partial(ascent.evaluate, statistics, family.initial_hyper())
    return run, lambda state: f"{state.size} components"


def scikit_learn_pass(rows, columns, data):
    from sklearn.mixture import BayesianGaussianMixture

    warnings.simplefilter("ignore")
    y, _ = pass_rows(rows, columns)
    mixture = BayesianGaussianMixture(n_components=32, max_iter=1, random_state=0).fit(y)

    def run():
        log_evidence, log_responsibilities = mixture._e_step(y)
        mixture._m_step(y, log_responsibilities)
        return mixture._compute_lower_bound(log_responsibilities, log_evidence)

    return run, lambda _: "32 components"


PROBLEMS = {
    "three-normals": {
        "hand-written guide": hand_written,
        "StickVI": partial(three_normals, False),
        "SVI, 1,000 steps": partial(three_normals, True),
    },
    "four-blobs": clustering(lambda _: [problems.four_blobs()], lambda y: {"n_components": 10}),
    "labelled-ten": clustering(
        lambda data: problems.labelled_ten(data).values(),
        lambda y: {"n_components": 80 if len(y) >= 500 else 20, "max_iter": 500},
    ),
    "large-mixture": clustering(
        lambda _: [problems.large_mixture()], lambda y: {"n_components": 40}
    ),
} | {
    f"pass-{columns}-columns": {
        "scikit-learn": partial(scikit_learn_pass, rows, columns),
        "ours": partial(our_pass, rows, columns),
    }
    for rows, columns in [(262_144, 2), (131_072, 10), (32_768, 50)]
}
