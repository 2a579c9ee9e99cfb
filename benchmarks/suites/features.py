"""Latent features, beside the hand-written relaxed guide and scikit-learn's imputers."""

import warnings
from functools import partial

import numpy as np

from benchmarks import feature_problems as problems


def recovery(z, loadings, found):
    probs, estimate = found
    order, wrong = problems.matched(probs, z)
    estimate = np.pad(estimate, ((0, len(z.T)), (0, 0)))[order]
    error = np.linalg.norm(estimate - loadings) / np.linalg.norm(loadings)
    return f"{probs.shape[1]} features, {wrong:.1%} of entries wrong, loadings {error:.1%} out"


def hand_written(data):
    from benchmarks import handwritten_features

    y, z, loadings = problems.five_features()
    return partial(handwritten_features.fit, y), partial(recovery, z, loadings)


def bernoulli_model(y):
    import numpyro
    import numpyro.distributions as dist

    from numpyro_nonparam import IBP

    ibp = IBP("features")
    with ibp.plate:
        loadings = numpyro.sample("loadings", dist.Normal(np.zeros(y.shape[1]), 3.0).to_event(1))
    with numpyro.plate("rows", len(y)):
        z = numpyro.sample("z", ibp)
        numpyro.sample("y", dist.Bernoulli(logits=z @ loadings).to_event(1), obs=y)


def fitter(stock_svi=False, model=None):
    """A function from the rows to their summary, under the ready-made model unless given one."""
    import jax
    import numpyro
    from numpyro.infer import SVI, Trace_ELBO

    from numpyro_nonparam import AutoStickGuide, Posterior, StickVI, models

    def fit(y):
        chosen = model or models.latent_features(y)
        if not stock_svi:
            return StickVI(chosen, progress_bar=False).run(jax.random.key(0), y)["features"]
        guide = AutoStickGuide(chosen)
        svi = SVI(chosen, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
        params = svi.run(jax.random.key(0), 1000, y, progress_bar=False).params
        return Posterior.from_svi(guide, params, y)["features"]

    return fit


def ours(generate, data, **options):
    fit, (y, z, loadings) = fitter(**options), generate()

    def run():
        summary = fit(y)
        return summary.probs, summary.loadings

    return run, partial(recovery, z, loadings)


def both(generate, **options):
    return {
        "StickVI": partial(ours, generate, **options),
        "SVI, 1,000 steps": partial(ours, generate, stock_svi=True, **options),
    }


def imputation(impute):
    y, whole = problems.hidden_digits()

    def describe(filled):
        return f"RMSE {np.sqrt(np.mean((filled - whole)[np.isnan(y)] ** 2)):.2f}"

    return partial(impute, y), describe


def our_imputer(data):
    fit = fitter()
    return imputation(lambda y: fit(y).imputed)


def scikit_learn_imputer(name, data):
    from sklearn import impute
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401

    warnings.simplefilter("ignore")
    return imputation(getattr(impute, name)().fit_transform)


PROBLEMS = {
    "five-features": {"hand-written guide": hand_written} | both(problems.five_features),
    "four-shapes": {"StickVI": partial(ours, problems.four_shapes)},
    "bernoulli-features": both(problems.planted_bernoulli, model=bernoulli_model),
    "many-rows-of-features": {
        f"StickVI, {rows:,} rows": partial(ours, partial(problems.planted, rows=rows))
        for rows in (25_000, 100_000, 400_000)
    },
    "hidden-digits": {
        name: partial(scikit_learn_imputer, name)
        for name in ("IterativeImputer", "KNNImputer", "SimpleImputer")
    }
    | {"StickVI": our_imputer},
}
