# SPDX-License-Identifier: Apache-2.0
"""Topics: distributions over a vocabulary, whose smoothing is learned."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import scipy.sparse
from numpyro.distributions import Distribution

from numpyro_nonparam.distributions.util import check_size
from numpyro_nonparam.families.base import Hyper
from numpyro_nonparam.families.log_gamma import LogGamma
from numpyro_nonparam.families.multinomial import Multinomial
from numpyro_nonparam.ops import distributed
from numpyro_nonparam.ops.arrays import Array, digamma, namespace
from numpyro_nonparam.ops.batches import Batches
from numpyro_nonparam.ops.inputs import as_numbers, as_parameter, column_names, select_columns


class _Documents(scipy.sparse.csr_array):
    """Counts that JAX hands on untouched, as ``Predictive`` asks of an observed site's value."""


jax.tree_util.register_pytree_node(
    _Documents, lambda counts: ((), lambda: counts), lambda give, _: give()
)


class Words(Multinomial):
    r"""
    Documents as rows of word counts, with topics :math:`\phi \sim \mathrm{Dirichlet}(\eta, \ldots,
    \eta)`. In an :class:`~numpyro_nonparam.HDP` each token has a topic of its own, and in a
    ``DPMixture`` each document has one. Rows are held as a sparse matrix. The atom is named
    ``probs``.

    :param num_words: the size of the vocabulary.
    :param smoothing: :math:`\eta`. By default it is learned, under a unit exponential prior, and
        the site ``log_smoothing`` holds its log.
    :param total_count: the length of simulated documents, unless ``given`` says otherwise.

    >>> Words.from_data([[2, 0, 1], [0, 5, 0]])
    Words(3)
    """

    def __init__(
        self, num_words: int, smoothing: float | None = None, total_count: int = 100
    ) -> None:
        self.is_learned = smoothing is None
        value = as_parameter(1.0 if smoothing is None else smoothing, "smoothing", above=0)
        if np.ndim(value):
            raise ValueError(f"`smoothing` must be one number; got {smoothing}.")
        super().__init__(np.ones(check_size("num_words", num_words)) * value, total_count)

    @classmethod
    def from_data(cls, y: Any, vocabulary: Any = None, smoothing: float | None = None) -> Self:
        """
        The family for a documents-by-words matrix.

        :param vocabulary: the word in each column: a sequence, such as a ``CountVectorizer``'s
            ``get_feature_names_out()``; or a mapping from columns to words, such as a gensim
            ``Dictionary``, or from words to columns. By default, a data frame's column names.
        """
        _refuse_other_forms(y, "counts")
        shape = y.shape if hasattr(y, "shape") else as_numbers(y, "counts").shape
        if len(shape) != 2 or 0 in shape:
            raise ValueError(
                "`counts` must be a matrix with a row for each document and a column for each "
                f"word; its shape is {shape}."
            )
        family = cls(shape[1], smoothing)
        with distributed.together():
            tokens, documents = distributed.total((family.check(y, "counts").sum(), shape[0]))
        family.total_count = max(round(tokens / documents), 1)
        family.columns = (
            column_names(y) if vocabulary is None else as_vocabulary(vocabulary, shape[1])
        )
        return family

    def __repr__(self) -> str:
        return f"Words({self.size})"

    def check(self, data: Any, name: str) -> scipy.sparse.csr_array:
        _refuse_other_forms(data, name)
        if not scipy.sparse.issparse(data):
            labels = column_names(data)
            if labels and labels != tuple(range(len(labels))):  # pandas' own labels name no words
                _refuse_absent_words(self.columns or (), labels, name)
                data = select_columns(data, self.columns, name)
            data = data.sparse.to_coo() if hasattr(data, "sparse") else as_numbers(data, name)
        if data.shape[1:] != self.event_shape:
            raise ValueError(
                f"`{name}` has shape {data.shape}, but the vocabulary has {self.size} words. Give "
                "each document a row, counted with the vocabulary of the training documents."
            )
        counts = super().check(scipy.sparse.csr_array(data), name)
        counts.eliminate_zeros()
        return _Documents(counts)

    def smoothing(self, hyper: Hyper) -> Array:
        if not self.is_learned:
            return self.concentration[0]
        return namespace(hyper["log_smoothing"]).exp(hyper["log_smoothing"])

    def hyper(self, smoothing: float) -> Hyper:
        """The inverse of :meth:`smoothing`."""
        return {"log_smoothing": np.log(smoothing)} if self.is_learned else {}

    def prior(self, hyper: Hyper) -> Array:
        return self.smoothing(hyper) * np.ones(self.size)

    def hyperpriors(self) -> dict[str, Distribution]:
        return {"log_smoothing": LogGamma(1.0, validate_args=False)} if self.is_learned else {}

    def log_hyperprior(self, hyper: Hyper) -> Array:
        return sum(fn.log_prob(hyper[key]) for key, fn in self.hyperpriors().items())

    def initial_hyper(self) -> Hyper:
        return self.hyper(0.05)

    def next_smoothing(self, smoothing: float, tables: float, sizes: np.ndarray) -> float:
        r"""
        One step of the fixed point that maximises the evidence.

        :param tables: :math:`\sum_{kw} \eta \, (\psi(\eta + n_{kw}) - \psi(\eta))`.
        :param sizes: each topic's number of tokens.
        """
        if not self.is_learned:
            return smoothing
        total = self.size * smoothing
        return float(
            (1 + tables) / (1 + self.size * (digamma(total + sizes) - digamma(total)).sum())
        )

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        smoothing, counts = float(self.smoothing(hyper)), statistics[:, 1:]
        tables = smoothing * (digamma(smoothing + counts) - digamma(smoothing)).sum()
        return self.hyper(self.next_smoothing(smoothing, tables, counts.sum(axis=1)))


def _refuse_other_forms(data: Any, name: str) -> None:
    if isinstance(data, Batches):
        raise TypeError(
            f"`{name}` is `Batches`, but a topic model needs its documents in memory. Stack them "
            "as a sparse matrix, or fit the first batch and add the others with `StickVI.update`."
        )
    if not isinstance(data, list | tuple):
        return
    first = next((row[0] for row in data if isinstance(row, str | list | tuple) and row), None)
    if isinstance(first, str | tuple):
        raise ValueError(
            f"`{name}` must be a documents-by-words matrix. Count texts with scikit-learn's "
            "`CountVectorizer`, and convert a gensim corpus with "
            "`gensim.matutils.corpus2csc(corpus, len(dictionary)).T`."
        )


def _refuse_absent_words(words: tuple[Any, ...], labels: tuple[Any, ...], name: str) -> None:
    present = set(labels)
    if absent := [word for word in words if word not in present]:
        raise ValueError(
            f"`{name}` has no column for {len(absent)} of the vocabulary's words, such as "
            f"{absent[:3]}. Add them with `frame.reindex(columns=vocabulary, fill_value=0)`, or "
            "pass an array to match columns by position."
        )


def as_vocabulary(vocabulary: Any, size: int) -> tuple[Any, ...]:
    """The word in each of ``size`` columns."""
    if isinstance(vocabulary, str | set | frozenset) or not hasattr(vocabulary, "__len__"):
        got = reprlib.repr(vocabulary)
        raise TypeError(f"`vocabulary` must list the word in each column, in order; got {got}.")
    if len(vocabulary) != size:
        raise ValueError(
            f"`vocabulary` has {len(vocabulary)} words, but the counts have {size} columns."
        )
    if hasattr(vocabulary, "to_dict") and np.asarray(vocabulary).dtype.kind in "iu":
        vocabulary = vocabulary.to_dict() if vocabulary.index.dtype.kind == "O" else vocabulary
    if not isinstance(vocabulary, Mapping):
        return tuple(vocabulary.tolist() if hasattr(vocabulary, "tolist") else vocabulary)
    words = dict(vocabulary.items())
    if not all(isinstance(key, numbers.Integral) for key in words):
        words = {column: word for word, column in words.items()}
    if words.keys() != set(range(size)):
        raise ValueError(f"`vocabulary` must pair a word with each column from 0 to {size - 1}.")
    return tuple(words[column] for column in range(size))
