# SPDX-License-Identifier: Apache-2.0
"""A product of families over the columns of a table."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpyro.distributions import Distribution

from numpyro_nonparam.families.base import Family, Hyper, Incomplete, Parameters, Scorer
from numpyro_nonparam.families.choice import choose_families
from numpyro_nonparam.families.concatenated import Concatenated
from numpyro_nonparam.families.gaussian import Gaussian
from numpyro_nonparam.ops.arrays import Array, namespace
from numpyro_nonparam.ops.inputs import column_names, select_columns
from numpyro_nonparam.ops.samples import from_sample


class Product(Family):
    """
    Families for different columns, independent given the component.

    Atoms and hyperparameters are named ``<part>/<name>``. Covariates go to every part that takes
    them. In arrays, the columns are in the order of ``columns``.

    :param parts: each a family that was made from a data frame, and so knows its columns; or a pair
        of a family and its columns' names.

    >>> from numpyro_nonparam.families import Bernoulli, Poisson
    >>> Product(visits=(Poisson(1.0, 0.1), "n"), habits=(Bernoulli([1, 1]), ["runs", "swims"]))
    Product(visits=Poisson(['n']), habits=Bernoulli(['runs', 'swims']))
    """

    pytree_data_fields = ("parts",)

    def __init__(self, **parts: Family | tuple[Family, Any]) -> None:
        families, names = [], []
        for label, part in parts.items():
            family, columns = part if isinstance(part, tuple) else (part, part.columns)
            columns = columns if isinstance(columns, list | tuple) else [columns]
            if columns == [None] or len(columns) != family.size:
                raise ValueError(
                    f"The part {label!r} needs a name for each of its {family.size} columns."
                )
            families.append(family)
            names.append(tuple(columns))
        self.columns: tuple[Any, ...] = sum(names, ())
        if not parts or len(set(self.columns)) < len(self.columns):
            raise ValueError(f"Each column must be in exactly one part; got {list(self.columns)}.")
        self.parts, self.labels, self.names = tuple(families), tuple(parts), tuple(names)
        self.event_shape = (len(self.columns),)
        self.takes_covariates = any(part.takes_covariates for part in families)
        self.needs_covariates = any(part.needs_covariates for part in families)
        priors = [part.prior(part.initial_hyper()) for part in families]
        self.lengths = tuple(f.natural(p).shape[-1] for f, p in zip(families, priors, strict=True))
        self.atom_sizes = tuple(
            f.atoms(p).event_shape[0] for f, p in zip(families, priors, strict=True)
        )

    @classmethod
    @from_sample("frame", levels=True)
    def from_data(cls, frame: Any, *, real: Any = Gaussian) -> Self:
        """
        A family for each column of a data frame, chosen by its dtype. Print the result to see
        which.

        :param real: the family for the measurements, which share one covariance.
        """
        product = cls(**choose_families(frame, real))
        product.columns = tuple(frame.columns)
        return product

    def __repr__(self) -> str:
        parts = zip(self.labels, self.parts, self.names, strict=True)
        return f"Product({', '.join(f'{k}={type(f).__name__}({list(n)})' for k, f, n in parts)})"

    @property
    def _places(self) -> list[np.ndarray]:
        return [
            np.array([self.columns.index(name) for name in names], np.int32) for names in self.names
        ]

    def _by_columns(self, values: Any, covariates: Any = None) -> Iterator[tuple[Family, Any, Any]]:
        for part, places in zip(self.parts, self._places, strict=True):
            own = values[:, places if part.event_shape else places[0]]
            yield part, own, covariates if part.takes_covariates else None

    def _by_width(self, x: Array) -> Iterator[tuple[Family, Array]]:
        return (
            (part, x[own])
            for part, own in zip(self.parts, _slices([p.width for p in self.parts]), strict=True)
        )

    def _by_length(self, vectors: Array) -> list[Array]:
        return [vectors[..., own] for own in _slices(self.lengths, 1)]

    def _own(self, hyper: Hyper) -> list[Hyper]:
        return [
            {key: hyper[f"{label}/{key}"] for key in part.initial_hyper()}
            for label, part in zip(self.labels, self.parts, strict=True)
        ]

    def _prefixed(self, dicts: Any) -> dict[str, Any]:
        return {
            f"{label}/{k}": v
            for label, own in zip(self.labels, dicts, strict=True)
            for k, v in own.items()
        }

    def _assemble(self, tables: list[np.ndarray], dtype: Any = float) -> np.ndarray:
        joined = np.hstack([table.reshape(len(table), -1) for table in tables], dtype=dtype)
        return joined[:, np.argsort(np.concatenate(self._places))]

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        return [
            getattr(part, method)(*own) for part, *own in zip(self.parts, *arguments, strict=True)
        ]

    def check(self, data: Any, name: str) -> np.ndarray:
        if column_names(data) is None:
            table = np.asarray(data, dtype=object if isinstance(data, list | tuple) else None)
            if table.shape[1:] != self.event_shape:
                raise ValueError(
                    f"`{name}` has shape {table.shape}, but the family expects the columns "
                    f"{list(self.columns)}."
                )
            return self._assemble(
                [part.check(own, name) for part, own, _ in self._by_columns(table)]
            )
        frame = select_columns(data, self.columns, name)
        own = [
            frame[list(n) if f.event_shape else n[0]]
            for f, n in zip(self.parts, self.names, strict=True)
        ]
        return self._assemble(self._each("check", own, [name] * len(own)))

    def check_covariates(self, covariates: Any) -> np.ndarray:
        checked = [
            part.check_covariates(covariates) for part in self.parts if part.takes_covariates
        ]
        return checked[0] if checked else super().check_covariates(covariates)

    def present(self, values: np.ndarray) -> Any:
        tables = [part.present(own) for part, own, _ in self._by_columns(values)]
        return self._assemble(tables, np.result_type(*tables))

    @property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    def encode(self, values: np.ndarray, covariates: np.ndarray | None = None) -> np.ndarray:
        return np.vstack([part.encode(*own) for part, *own in self._by_columns(values, covariates)])

    def is_linear(self, x: np.ndarray) -> bool:
        return all(part.is_linear(own) for part, own in self._by_width(x))

    def compiles(self, x: np.ndarray) -> bool:
        return all(part.compiles(own) for part, own in self._by_width(x))

    def has_dear_gaps(self, x: np.ndarray) -> bool:
        return any(part.has_dear_gaps(own) for part, own in self._by_width(x))

    def filled(self, parameters: Parameters, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        parts = zip(self._by_width(x), parameters, strict=True)
        return np.vstack([part.filled(posterior, own, rng) for (part, own), posterior in parts])

    def coordinates(self, x: np.ndarray) -> np.ndarray:
        return np.vstack([part.coordinates(own) for part, own in self._by_width(x)])

    def log_base(self, x: Array) -> Array:
        return sum(part.log_base(own) for part, own in self._by_width(x))

    def features(self, x: Array) -> Array:
        features = [part.features(own) for part, own in self._by_width(x)]
        return namespace(x).concatenate([features[0][:1], *features])

    def sums(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        parts = [part.sums(own, weights) for part, own in self._by_width(x)]
        return np.hstack([parts[0][:, :1], *parts])

    def scorer(self, x: Array) -> Scorer:
        scorers = [part.scorer(own) for part, own in self._by_width(x)]

        def score(natural: Array) -> Any:
            steps = [own(part) for own, part in zip(scorers, self._by_length(natural), strict=True)]

            def summarize(weights: Array) -> Array:
                statistics = [own(weights) for _, own in steps]
                return namespace(weights).concatenate([statistics[0][:, :1], *statistics], axis=1)

            return sum(log_likelihoods for log_likelihoods, _ in steps), summarize

        return score

    def prior(self, hyper: Hyper) -> Parameters:
        return self._each("prior", self._own(hyper))

    def update(self, prior: Parameters, statistics: Array) -> Parameters:
        return self._each("update", prior, self._by_length(statistics))

    def log_normalizer(self, parameters: Parameters) -> Array:
        return sum(self._each("log_normalizer", parameters))

    def natural(self, parameters: Parameters) -> Array:
        parts = self._each("natural", parameters)
        return namespace(*parts).concatenate([0 * parts[0][..., :1], *parts], axis=-1)

    def log_predictive(self, parameters: Parameters, x: np.ndarray) -> np.ndarray:
        return np.sum(
            self._each("log_predictive", parameters, [own for _, own in self._by_width(x)]), axis=0
        )

    def impute(
        self, parameters: Parameters, rows: Incomplete, rng: np.random.Generator | None
    ) -> np.ndarray:
        own = [
            Incomplete(values, given, rows.probs)
            for _, values, given in self._by_columns(rows.values, rows.covariates)
        ]
        return self._assemble(self._each("impute", parameters, own, [rng] * len(own)))

    def hyperpriors(self) -> dict[str, Distribution]:
        return self._prefixed(self._each("hyperpriors"))

    def log_hyperprior(self, hyper: Hyper) -> Array:
        return sum(self._each("log_hyperprior", self._own(hyper)))

    def initial_hyper(self) -> Hyper:
        return self._prefixed(self._each("initial_hyper"))

    def tune(self, hyper: Hyper, statistics: np.ndarray) -> Hyper:
        return self._prefixed(self._each("tune", self._own(hyper), self._by_length(statistics)))

    def expand(self, hyper: Hyper, statistics: np.ndarray) -> tuple[Hyper, np.ndarray]:
        each = self._each("expand", self._own(hyper), self._by_length(statistics))
        hypers, parts = zip(*each, strict=True)
        return self._prefixed(hypers), np.hstack([statistics[:, :1], *parts])

    def atoms(self, parameters: Parameters) -> Distribution:
        places = [np.arange(own.start, own.stop) for own in _slices(self.atom_sizes)]
        return Concatenated(self._each("atoms", parameters), places, is_real=True)

    def _split(self, atoms: Array) -> list[Array]:
        return [atoms[..., own] for own in _slices(self.atom_sizes)]

    def component(self, atoms: Array, covariates: Array = None) -> Distribution:
        given = [covariates if part.takes_covariates else None for part in self.parts]
        return Concatenated(self._each("component", self._split(atoms), given), self._places)

    def describe(self, atoms: Array) -> dict[str, Array]:
        return self._prefixed(self._each("describe", self._split(atoms)))

    def estimate(self, parameters: Parameters) -> dict[str, Array]:
        return self._prefixed(self._each("estimate", parameters))

    def shift(self, parameters: Parameters, step: Parameters) -> Parameters:
        return self._each("shift", parameters, step)


def _slices(sizes: Any, start: int = 0) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=start))]
