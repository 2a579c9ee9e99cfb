# SPDX-License-Identifier: Apache-2.0
"""The ready-made topic model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro

from numpyro_nonparam import families
from numpyro_nonparam.processes import HDP, remember


def topics(
    counts: Any, vocabulary: Any = None, *, smoothing: float | None = None, **options: Any
) -> Callable[..., Any]:
    """
    A hierarchical Dirichlet process named ``"topics"``, observed at the site ``"counts"``.

    The model takes a documents-by-words matrix. Called without one it simulates ``num_documents``
    documents of ``length`` tokens, by default as many as ``counts`` has, of their mean length.

    :param counts: the training documents: a SciPy sparse matrix, an array or a data frame.
    :param vocabulary: the word in each column, as for :meth:`.Words.from_data`.
    :param smoothing: the topics' Dirichlet concentration. By default it is learned.
    :param options: passed to :class:`~numpyro_nonparam.HDP`.
    """
    constants = families.Words.from_data(counts, vocabulary, smoothing), np.shape(counts)[0]

    def model(counts: Any = None, *, num_documents: int | None = None, length: Any = None) -> None:
        family, training_documents = remember("topics/corpus", constants)
        if counts is not None:
            if not (isinstance(counts, np.ndarray | jax.Array) and counts.ndim == 2):
                counts = family.check(counts, "counts")
            num_documents = counts.shape[0]
        elif num_documents is None:
            num_documents = len(length) if np.ndim(length) else training_documents
        hdp = HDP("topics", family, num_documents, **options)
        fn = hdp if length is None else hdp.given(np.broadcast_to(length, num_documents))
        with numpyro.plate("documents", num_documents):
            numpyro.sample("counts", fn, obs=counts)

    model.family = constants[0]  # type: ignore[attr-defined]
    return model
