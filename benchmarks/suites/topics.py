# SPDX-License-Identifier: Apache-2.0
"""
Topic models of real text, beside tomotopy and gensim.

Documents whose index is a multiple of 10 are held out, and words unseen in training are dropped.
Every system is scored by :func:`quality`, from its topics and its corpus-level weights alone.
"""

import gzip
from functools import partial, partialmethod
from pathlib import Path

import numpy as np
import scipy.sparse

FILES = {"ap": ["ap.dat"], "20news": ["train.ldac.gz", "test.ldac.gz"]}


def load(data, corpus):
    """The training and the held-out documents."""
    rows = []
    for name in FILES[corpus]:
        with (gzip.open if name.endswith(".gz") else open)(Path(data, corpus, name), "rt") as lines:
            rows += [np.array(line.replace(":", " ").split()[1:], np.int32) for line in lines]
    words, counts = np.concatenate(rows).reshape(-1, 2).T
    starts = np.cumsum([0] + [len(row) // 2 for row in rows], dtype=np.int32)
    matrix = scipy.sparse.csr_array((counts.copy(), words.copy(), starts))
    is_held_out = np.arange(len(rows)) % 10 == 0
    matrix = matrix[:, np.flatnonzero(matrix[~is_held_out].sum(axis=0))]
    return matrix[~is_held_out], matrix[is_held_out]


def documents(matrix):
    """Each document's words and their counts."""
    return zip(
        *(np.split(a, matrix.indptr[1:-1]) for a in (matrix.indices, matrix.data)), strict=True
    )


def perplexity(topics, weights, held_out):
    """
    Each token is scored with chance 0.2, at proportions that 50 EM steps fit to the document's
    other tokens with pseudo-counts ``a * weights``. The best of a = 1, 10 and 30 counts.
    """
    rng, pulls, total, tokens = np.random.default_rng(0), np.outer([1, 10, 30], weights), 0, 0
    for words, counts in documents(held_out):
        chances, scored, shares = topics[:, words], rng.binomial(counts, 0.2), pulls
        for _ in range(50):
            shares = shares * ((counts - scored) / (shares @ chances) @ chances.T) + pulls
        total += np.log(shares @ chances / shares.sum(axis=1, keepdims=True)) @ scored
        tokens += scored.sum()
    return np.exp(-total.max() / tokens)


def coherence(topics, training):
    """Each topic's mean NPMI over pairs of its ten likeliest words, in training documents."""
    present, pairs, scores = (training > 0).tocsc().astype(float), np.triu_indices(10, 1), []
    for topic in topics:
        columns = present[:, np.argsort(-topic)[:10]]
        joint = (columns.T @ columns).toarray() / training.shape[0]
        apart, joint = np.outer(joint.diagonal(), joint.diagonal())[pairs], joint[pairs] + 1e-12
        scores.append(np.mean(np.log(joint / apart) / -np.log(joint)))
    return np.array(scores)


def quality(training, held_out, topics, weights):
    weights, npmi = weights / weights.sum(), coherence(topics, training)
    return (
        f"{len(topics)} topics, perplexity {perplexity(topics, weights, held_out):.0f}, "
        f"NPMI {npmi.mean():.3f} ({npmi @ weights:.3f} by weight)"
    )


def ours(corpus, data, **options):
    import jax

    from numpyro_nonparam import StickVI, models

    training, held_out = load(data, corpus)

    def run():
        model = models.topics(training)
        fitter = StickVI(model, progress_bar=False, **options)
        return fitter.run(jax.random.key(0), training)["topics"]

    return run, lambda summary: quality(training, held_out, summary.topics, summary.weights)


def from_size(size, data):
    """The starting size is no option of the package's, so this overrides its search."""
    from numpyro_nonparam.engine.topics.search import Search

    Search.run = partialmethod(Search.run, start=size)
    return ours("ap", data)


def tomotopy(corpus, sweeps, data):
    import tomotopy

    training, held_out = load(data, corpus)
    texts = [words.repeat(counts).astype(str).tolist() for words, counts in documents(training)]

    def run():
        model = tomotopy.HDPModel(initial_k=100, eta=0.05, seed=0)
        for text in texts:
            model.add_doc(text)
        model.train(sweeps)
        return model

    def describe(model):
        live = [k for k in range(model.k) if model.is_live_topic(k)]
        columns = np.argsort([int(word) for word in model.used_vocabs])
        topics = np.array([model.get_topic_word_dist(k) for k in live], float)[:, columns]
        return quality(
            training, held_out, topics, 1.0 * np.array(model.get_count_by_topics())[live]
        )

    return run, describe


def gensim(corpus, seconds, data):
    from gensim.models import HdpModel

    training, held_out = load(data, corpus)
    bags = [list(zip(w.tolist(), c.tolist(), strict=True)) for w, c in documents(training)]
    names = {column: str(column) for column in range(training.shape[1])}

    def describe(model):
        return quality(training, held_out, model.get_topics(), model.hdp_to_lda()[0])

    return lambda: HdpModel(bags, names, max_time=seconds, random_state=0), describe


PROBLEMS = {
    f"{corpus}-topics": {
        f"tomotopy, tuned, {sweeps} sweeps": partial(tomotopy, corpus, sweeps),
        "gensim, 30 s": partial(gensim, corpus, 30),
        "StickVI": partial(ours, corpus),
        "StickVI, stopped after 8 passes": partial(ours, corpus, max_steps=8),
    }
    for corpus, sweeps in [("ap", 600), ("20news", 200)]
}
PROBLEMS["ap-topics-starts"] = {
    f"StickVI, from {size} topics": partial(from_size, size) for size in (16, 64, 400)
}
