# SPDX-License-Identifier: Apache-2.0
"""
NumPyro's generic tests, with our cases in place of theirs. ``run.py`` runs this file.

Every test that NumPyro parametrises over its table of distributions is taken, so one that a new
release adds is run too.
"""

import importlib.util
import os
import sys
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from numpyro_nonparam import distributions as ours
from numpyro_nonparam.distributions import constraints
from numpyro_nonparam.distributions.util import register_vmap_over

# Exempt cases still run, as expected failures. docs/upstream.md says what covers each instead.
AT_THE_EDGE = "its nearest-neighbour statistic rejects SciPy's exact draws from such laws too"
EXEMPTIONS = {
    ("test_gof", "DirichletGEM"): AT_THE_EDGE,
    ("test_gof", "SymmetricDirichlet"): AT_THE_EDGE,
    ("test_gof", "RelaxedBernoulliStraightThrough"): "its values are 0 and 1, so it has no density",
    ("test_sample_gradient", "RelaxedBernoulliStraightThrough"): (
        "its gradient is by design that of the unrounded draw, not of the value"
    ),
}


def load(name):
    path = Path(os.environ["NUMPYRO_TESTS"]) / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


distribution_tests = load("test_distributions")
transform_tests = load("test_transforms")
constraint_tests = load("test_constraints")


# The tests trace and perturb every constructor argument, and excuse NumPyro's own classes with
# integer sizes by name. Binding the sizes, and a mixture's component, lets them run in full.
@register_vmap_over
class DirichletGEM(ours.GEM):
    """The name tells NumPyro's `test_gof` that the density leaves out the last weight."""

    def __init__(self, concentration, discount, *, validate_args=None):
        super().__init__(concentration, 4, discount, validate_args=validate_args)


@register_vmap_over
class SymmetricDirichlet(ours.SymmetricDirichlet):
    def __init__(self, concentration, *, validate_args=None):
        super().__init__(concentration, 4, validate_args=validate_args)


@register_vmap_over
class ChineseRestaurantProcess(ours.ChineseRestaurantProcess):
    def __init__(self, concentration, discount, *, validate_args=None):
        super().__init__(concentration, 6, discount, validate_args=validate_args)


@register_vmap_over
class IndianBuffetProcess(ours.IndianBuffetProcess):
    def __init__(self, concentration, *, validate_args=None):
        super().__init__(concentration, 4, 6, validate_args=validate_args)


@register_vmap_over
class ScalarMixture(ours.StickMixture):
    def __init__(self, log_weights, *, validate_args=None):
        component = dist.Normal(np.array([-1.0, 0.0, 2.0]), 0.7)
        super().__init__(log_weights, component, validate_args=validate_args)


@register_vmap_over
class VectorMixture(ours.StickMixture):
    def __init__(self, log_weights, *, validate_args=None):
        component = dist.Normal(np.arange(6.0).reshape(3, 2), 1.0).to_event(1)
        super().__init__(log_weights, component, validate_args=validate_args)


@register_vmap_over
class BoundedMixture(ours.StickMixture):
    def __init__(self, log_weights, *, validate_args=None):
        component = dist.Uniform(np.array([-1.0, 0.0, 0.5]), np.array([1.0, 2.0, 3.0]))
        super().__init__(log_weights, component, validate_args=validate_args)


@register_vmap_over
class DiscreteMeasure(ours.DiscreteMeasure):
    def __init__(self, log_weights, *, validate_args=None):
        super().__init__(log_weights, np.array([-1.0, 0.0, 2.0]), validate_args=validate_args)


LOG_WEIGHTS = np.log([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
RELAXED = [(1.0, 0.3, None), (np.array([0.7, 2.0]), None, np.array([[-1.0], [0.5]]))]
CONTINUOUS = {
    ours.LogitBeta: [(0.7, 2.0), (np.array([1.0, 3.0]), np.array([[0.5], [4.0]]))],
    DirichletGEM: [(2.0, 0.1), (np.array([1.5, 3.0]), np.array([[0.05], [0.4]]))],
    SymmetricDirichlet: [(3.0,), (np.array([2.0, 8.0]),)],
    ours.GeneralizedDirichlet: [(np.array([1.0, 2.0]), np.array([[3.0, 0.8], [2.0, 5.0]]))],
    ScalarMixture: [(LOG_WEIGHTS[0],), (LOG_WEIGHTS,)],
    VectorMixture: [(LOG_WEIGHTS,)],
    BoundedMixture: [(LOG_WEIGHTS,)],
    ours.LogitRelaxedBernoulli: RELAXED,
    ours.RelaxedBernoulli: RELAXED,
    ours.RelaxedBernoulliStraightThrough: RELAXED,
}
DISCRETE = {
    ChineseRestaurantProcess: [(1.0, 0.2), (np.array([0.5, 3.0]), np.array([[0.1], [0.5]]))],
    IndianBuffetProcess: [(1.5,), (np.array([0.5, 2.0]),)],
    DiscreteMeasure: [(LOG_WEIGHTS,)],
}
TRANSFORMS = [
    ours.StickBreaking,
    ours.LogitStickBreaking,
    ours.LogStickBreaking,
    ours.RunningProduct,
    ours.LogRunningProduct,
]
CONSTRAINTS = {
    name: value
    for name, value in vars(constraints).items()
    if isinstance(value, dist.constraints.Constraint)
}
BIJECTABLE = [c for c in CONSTRAINTS.values() if not c.is_discrete and c != constraints.zero_or_one]


def teach(generator, values):
    """Let one of NumPyro's value generators serve the constraints that it does not know."""
    original = getattr(distribution_tests, generator)

    def generate(constraint, size, key=None):
        for known, value in values:
            if constraint is known:
                return jnp.full(size, value)
        return original(constraint, size, key)

    setattr(distribution_tests, generator, generate)


teach("gen_values_within_bounds", [(constraints.log_weights, -1.0)])
teach(
    "gen_values_outside_bounds",
    [
        (constraints.log_weights, np.nan),
        (constraints.stick_simplex, 0.9),
        (constraints.zero_or_one, 0.5),
        (constraints.partition, 1),
        (constraints.left_ordered, 2),
    ],
)


def adopt(test, cases):
    """Collect a copy of ``test`` here, with ``cases`` for the table that it is parametrised on."""
    marks = list(test.pytestmark)
    table = marks[0] if len(marks) == 1 else next(filter(is_table, marks))
    marks.remove(table)
    copy = types.FunctionType(test.__code__, test.__globals__, argdefs=test.__defaults__)
    copy.pytestmark = marks
    globals()[test.__name__] = pytest.mark.parametrize(table.args[0], cases)(copy)


def is_table(mark):
    return mark.name == "parametrize" and "sp_dist, params" in str(mark.args[:1])


def cases_for(test_name, table):
    for cls, settings in table.items():
        reason = EXEMPTIONS.get((test_name, cls.__name__))
        marks = [pytest.mark.xfail(reason=reason)] if reason else []
        for index, params in enumerate(settings):
            yield pytest.param(cls, None, params, id=f"{cls.__name__}{index}", marks=marks)


def adopt_distribution_tests():
    for name, test in (vars(distribution_tests) | vars(load("test_gof"))).items():
        if not name.startswith("test_"):
            continue
        for mark in filter(is_table, getattr(test, "pytestmark", [])):
            theirs = {getattr(case, "jax_dist", None) for case in mark.args[1]}
            if dist.Normal in theirs:
                table = CONTINUOUS | (DISCRETE if dist.BernoulliProbs in theirs else {})
                adopt(test, list(cases_for(name, table)))


adopt_distribution_tests()
for each in (
    transform_tests.test_parametrized_transform_pytree,
    transform_tests.test_parametrized_transform_eq,
):
    adopt(each, [pytest.param(cls, (), {}, id=cls.__name__) for cls in TRANSFORMS])
adopt(
    transform_tests.test_bijective_transforms,
    [pytest.param(cls(), (5,), id=cls.__name__) for cls in TRANSFORMS],
)
adopt(transform_tests.test_biject_to, [(constraint, (5,)) for constraint in BIJECTABLE])
for each in (
    constraint_tests.test_singleton_constraint_pytree,
    constraint_tests.test_singleton_constraint_eq,
):
    adopt(each, [pytest.param(value, id=name) for name, value in CONSTRAINTS.items()])
