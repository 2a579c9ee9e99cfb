import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from numpyro_nonparam import estimators
from numpyro_nonparam.estimators import DPGaussianMixture, IBPFactorAnalysis

RNG = np.random.default_rng(0)
LABELS = np.repeat([0, 1, 2], [300, 200, 100])
X = RNG.normal(size=(600, 2)) @ [[1, 0.8], [0, 0.6]] + 12 * np.eye(3)[LABELS, :2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The cap of", "ignore:StickVI did not converge")
@parametrize_with_checks([getattr(estimators, name)() for name in estimators.__all__])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
def test_the_attributes_are_those_of_scikit_learns_mixture(covariance_type):
    rows = RNG.normal(12 * np.eye(3)[LABELS, :2])
    options = {"n_components": 6, "covariance_type": covariance_type, "random_state": 0}
    ours = DPGaussianMixture(**options).fit(rows)
    theirs = BayesianGaussianMixture(**options, max_iter=2000).fit(rows)
    for name in vars(theirs):
        if name.endswith("_") and name != "lower_bounds_":
            assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name)), name
    # Their own formulas, given our attributes, must reach our results.
    vars(theirs).update({name: value for name, value in vars(ours).items() if name.endswith("_")})
    np.testing.assert_allclose(theirs.predict_proba(rows), ours.predict_proba(rows), atol=1e-3)
    np.testing.assert_allclose(theirs.score(rows), ours.score(rows), atol=0.05)
    np.testing.assert_array_equal(ours.fit_predict(rows), LABELS)


def test_samples_and_precisions_follow_the_covariances():
    mixture = DPGaussianMixture(random_state=0).fit(X)
    rows, labels = mixture.sample(20_000)
    np.testing.assert_allclose(np.cov(rows[labels == 0].T), mixture.covariances_[0], atol=0.05)
    np.testing.assert_allclose(mixture.precisions_, np.linalg.inv(mixture.covariances_))
    first = multivariate_normal(mixture.means_[0], mixture.covariances_[0]).logpdf(X[:300])
    assert mixture.score(X[:300]) == pytest.approx(first.mean() + np.log(0.5), abs=0.02)


def test_a_grid_search_over_a_pipeline_finds_the_correlations_and_pickles():
    frame = pd.DataFrame(X, columns=["a", "b"]).sample(frac=1, random_state=0)
    pipeline = make_pipeline(StandardScaler(), DPGaussianMixture(random_state=0))
    grid = {"dpgaussianmixture__covariance_type": ["spherical", "full"]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(frame)
    assert search.best_estimator_[-1].covariance_type == "full"
    assert adjusted_rand_score(LABELS[frame.index], search.predict(frame)) == 1
    assert pickle.loads(pickle.dumps(search)).score(frame) == search.score(frame)


def test_features_feed_a_classifier_and_rebuild_the_rows():
    z = RNG.random((200, 3)) < 0.4
    clean = 5 + z @ RNG.normal(0, 3, (3, 8))
    rows = RNG.normal(clean, 0.2)
    pipeline = make_pipeline(IBPFactorAnalysis(random_state=0), LogisticRegression())
    assert pipeline.fit(rows[:150], z[:150, 0]).score(rows[150:], z[150:, 0]) == 1
    features = pipeline[0]
    assert features.components_.shape == (3, 8) and len(features.get_feature_names_out()) == 3
    np.testing.assert_allclose(
        features.inverse_transform(features.transform(rows)), clean, atol=0.2
    )
    np.testing.assert_allclose(features.noise_variance_**0.5, 0.2, rtol=0.2)
