# SPDX-License-Identifier: Apache-2.0
"""The summary of a topic model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from numpyro_nonparam.engine.topics import local
from numpyro_nonparam.families.words import as_vocabulary
from numpyro_nonparam.posterior.estimates import shares
from numpyro_nonparam.posterior.summary import Summary, Table


class TopicSummary(Summary):
    r"""
    The topics that are in use, largest first. Results for documents are computed when first read,
    with the topics held still.

    :ivar weights: each topic's share of a new document, of shape ``(num_topics,)``. They sum to 1.
    :ivar topics: each topic's chance of each word, of shape ``(num_topics, words)``.
    :ivar group_concentration: :math:`\alpha`. The lower it is, the fewer topics a document has.
    :ivar smoothing: :math:`\eta`. The lower it is, the fewer words a topic has.
    :ivar vocabulary: the word in each column, if the model was told.
    :ivar num_topics_probs: after MCMC, the chance of each number of topics from 0 up.
    """

    noun = "topic"
    stored = ("weights", "topics", "group_concentration", "smoothing", "vocabulary")

    def __init__(
        self,
        tables: np.ndarray,
        topics: np.ndarray,
        group_concentration: float,
        smoothing: float,
        vocabulary: tuple[Any, ...] | None,
        documents: Callable[[], scipy.sparse.csr_array],
    ) -> None:
        self.weights, self.topics, self.vocabulary = tables / tables.sum(), topics, vocabulary
        self.group_concentration, self.smoothing = group_concentration, smoothing
        self._tables, self._read = tables, documents

    @property
    def num_topics(self) -> int:
        return len(self.weights)

    @cached_property
    def _counts(self) -> scipy.sparse.csr_array:
        return self._read()

    @cached_property
    def proportions(self) -> np.ndarray:
        """
        Each document's share of each topic, of shape ``(documents, num_topics)``. An empty document
        gets the ``weights``.
        """
        return local.proportions(self._counts, self.topics, self.group_concentration * self.weights)

    @cached_property
    def log_density(self) -> np.ndarray:
        """
        For each document, the sum of its tokens' log chances, by document completion: the tokens
        are dealt at random into five parts, and each part is scored at the proportions that the
        other four give.
        """
        return local.completion(self._counts, self.topics, self.group_concentration * self.weights)

    @property
    def perplexity(self) -> float:
        """
        ``exp(-log_density.sum() / tokens)``. Lower is better. For a held-out figure, read it from
        ``post.on(new_documents)``.
        """
        if not self._counts.nnz:
            raise ValueError("The documents hold no words, so they have no perplexity.")
        return float(np.exp(-self.log_density.sum() / self._counts.sum()))

    def top_words(self, vocabulary: Any = None, n: int = 10) -> list[list[Any]]:
        """
        Each topic's ``n`` likeliest words, likeliest first.

        :param vocabulary: as for :meth:`.Words.from_data`. By default the model's own, and failing
            that the columns' numbers.
        """
        size = self.topics.shape[1]
        words = self.vocabulary if vocabulary is None else as_vocabulary(vocabulary, size)
        if n < 1:
            raise ValueError(f"`n` must be at least 1; got {n}.")
        tops = (np.argsort(-topic, kind="stable")[:n].tolist() for topic in self.topics)
        return [[words[column] for column in top] if words else top for top in tops]

    def table(self) -> Table:
        """Each topic's weight, with its interval, and its likeliest words."""
        words = [", ".join(map(str, top)) for top in self.top_words(n=8)]
        return {"weight": shares(self._tables), "top words": words}

    def __repr__(self) -> str:
        weights = np.array2string(self.weights, precision=3, threshold=12)
        return f"TopicSummary(num_topics={self.num_topics}, weights={weights})"
