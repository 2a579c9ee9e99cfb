# SPDX-License-Identifier: Apache-2.0

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro import handlers
from numpyro.infer import Predictive, log_likelihood

from numpyro_nonparam import HDP, CRPGibbs, DPMixture, families, models
from tests.helpers import fit
from tests.topic_helpers import by_site, corpus, fit_topics, three_sites

KEY = jax.random.key(0)
COUNTS = corpus(documents=100)
WORDS = families.Words.from_data(COUNTS)


def test_the_prior_has_the_moments_of_an_hdp():
    options = {"concentration": 2.0, "group_concentration": 3.0, "smoothing": 0.5}
    model = models.topics(np.ones((2, 4)), **options)
    draws = jax.jit(lambda key: Predictive(model, num_samples=4000)(key, length=[6, 9]))(KEY)
    shares, counts = np.asarray(draws["topics/proportions"]), np.asarray(draws["counts"])
    assert (counts.sum(axis=-1) == [6, 9]).all()
    # Two tokens share a topic with chance 1 / (1 + gamma), or sooner if they share a table.
    apart, within = 1 / 3, 1 / 4 + 3 / 4 / 3
    assert (shares[:, 0] * shares[:, 1]).sum(-1).mean() == pytest.approx(apart, abs=0.015)
    assert (shares[:, 0] ** 2).sum(-1).mean() == pytest.approx(within, abs=0.015)
    same_word = (counts[:, 1] * (counts[:, 1] - 1)).sum(-1).mean() / 72
    assert same_word == pytest.approx(within * 1.5 / 3 + (1 - within) / 4, abs=0.015)

    some = {name: value[:3] for name, value in draws.items() if name != "counts"}
    chances = np.asarray(shares[:3] @ some["topics/probs"], float)
    chances /= chances.sum(axis=-1, keepdims=True)
    expected = scipy.stats.multinomial.logpmf(counts[0], [6, 9], chances)
    score = jax.jit(lambda counts: log_likelihood(model, some, counts)["counts"])
    sparse = jax.jit(lambda: log_likelihood(model, some, scipy.sparse.csr_array(counts[0])))
    np.testing.assert_allclose(score(counts[0]), expected, rtol=1e-4)
    np.testing.assert_allclose(sparse()["counts"], expected, rtol=1e-4)


def test_rows_are_mixtures_in_their_groups_proportions():
    y, site = np.array([0.3, -1.0, 2.0]), ["b", "a", "b"]
    model = by_site(families.Gaussian(0.0, 0.5, covariance=1.0), truncation=4)

    @jax.jit
    def run():
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(y, site)
        return (
            trace["y"]["fn"].log_prob(y),
            trace["mix/loc"]["value"],
            trace["mix/proportions"]["value"],
        )

    found, loc, shares = run()
    expected = np.log((shares[np.array([1, 0, 1])] * scipy.stats.norm.pdf(y[:, None], loc)).sum(1))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def documents(extra=lambda hdp: hdp, context=handlers.scope, **options):
    def model(counts):
        hdp = HDP("topics", WORDS, counts.shape[0], **{k: v() for k, v in options.items()})
        fn = extra(hdp)
        with numpyro.plate("documents", counts.shape[0]), context():
            numpyro.sample("counts", fn, obs=counts)

    return model


def _factor(hdp):
    numpyro.factor("pull", hdp.atoms.sum())
    return hdp


def _read(hdp):
    numpyro.sample("rating", dist.Normal(hdp.log_proportions[0, 0]), obs=1.0)
    return hdp


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (documents(_factor), "'pull' depends on 'topics/atoms'"),
        (documents(_read), "'rating' depends on 'topics/group_sticks'"),
        (documents(context=lambda: handlers.scale(scale=2.0)), "scaled"),
        (handlers.condition(documents(), {"topics/sticks": np.zeros(19)}), "conditioned"),
    ],
)
def test_a_bent_model_is_refused(model, reason):
    with pytest.raises(ValueError, match=reason):
        fit(model, COUNTS)
    with pytest.raises(ValueError, match=reason):
        CRPGibbs(model).init(KEY, 1, None, (COUNTS,), {})


def test_a_concentration_may_be_sampled_but_not_computed():
    def sampled():
        return numpyro.sample("alpha", dist.LogNormal(np.log(7.0), 0.001))

    summary = fit(documents(group_concentration=sampled), COUNTS)["topics"]
    assert summary.group_concentration == pytest.approx(7, rel=0.01)
    with pytest.raises(ValueError, match="depends on the latent 'alpha'"):
        fit(documents(group_concentration=lambda: 2 * sampled()), COUNTS)


def test_masked_documents_are_left_out():
    kept = np.arange(100) < 60
    masked = fit(documents(context=lambda: handlers.mask(mask=kept)), COUNTS)["topics"]
    np.testing.assert_allclose(masked.topics, fit_topics(COUNTS[:60])["topics"].topics, atol=1e-4)


def test_masked_rows_are_left_out():
    y, site = three_sites()
    kept, model = y < 3, by_site(families.Gaussian.from_data(y))

    def masking(y, site):
        mix = HDP("mix", families.Gaussian.from_data(three_sites()[0]), site)
        with numpyro.plate("rows", len(site)):
            numpyro.sample("y", mix.mask(kept), obs=y)

    masked, dropped = fit(masking, y, site)["mix"], fit(model, y[kept], site[kept])["mix"]
    np.testing.assert_allclose(masked.proportions, dropped.proportions)
    assert masked.labels.shape == y.shape


def test_rows_of_one_group_add_up():
    first = COUNTS.copy()
    first.data //= 2

    def model(first, second):
        hdp = HDP("topics", WORDS, 100)
        with numpyro.plate("documents", 100):
            numpyro.sample("titles", hdp, obs=first)
            numpyro.sample("bodies", hdp[::-1], obs=second)

    found = fit(model, first, (COUNTS - first)[::-1])["topics"]
    np.testing.assert_array_equal(found.topics, fit_topics(COUNTS)["topics"].topics)


def test_an_hdp_may_be_scoped_beside_another_process():
    y = three_sites()[0]
    family = families.Gaussian.from_data(y)

    def model(counts, y):
        with handlers.scope(prefix="text"):
            documents()(counts)
        mix = DPMixture("mix", family)
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", mix, obs=y)

    post = fit(model, COUNTS, y)
    assert (post["text/topics"].num_topics, post["mix"].num_clusters) == (5, 3)


def _inside_plate():
    with numpyro.plate("rows", 3):
        HDP("h", WORDS, 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: HDP(WORDS, WORDS, 3), TypeError, "name first"),
        (lambda: HDP("h", lambda: dist.Normal(), 3), TypeError, "must be a family"),
        (lambda: HDP("h", WORDS, 0), ValueError, "groups"),
        (lambda: HDP("h", WORDS, [1.0, np.nan]), ValueError, "missing at row 1"),
        (lambda: HDP("h", WORDS, np.zeros((2, 2))), ValueError, "a group for each row"),
        (lambda: HDP("h", WORDS, 3, group_concentration=0), ValueError, "group_concentration"),
        (lambda: HDP("h", WORDS, 3)[[0, 3]], ValueError, "from 0 to 2"),
        (lambda: HDP("h", WORDS, 3)[["a"]], ValueError, "pass the names"),
        (lambda: HDP("h", WORDS, 3).grouped([0, 0, 1]), ValueError, "one label"),
        (_inside_plate, ValueError, "Move it out"),
    ],
)
def test_wrong_arguments_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(handlers.seed(make, 0))


def test_a_multinomial_is_not_mistaken_for_a_topic():
    model = by_site(families.Multinomial.from_data(COUNTS))
    with pytest.raises(ValueError, match=r"families\.Words"):
        fit(model, COUNTS, np.arange(100))
