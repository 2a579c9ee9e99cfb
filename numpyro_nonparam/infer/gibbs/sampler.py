# SPDX-License-Identifier: Apache-2.0
"""One model with one set of arguments, divided into parts and shared sites; and its sweep."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpyro.infer.hmc import hmc
from numpyro.ops.provenance import eval_provenance

from numpyro_nonparam.engine.gibbs.slices import slice_step
from numpyro_nonparam.infer.gibbs.model import Layout, OneComponent, Shared, Values, evaluate
from numpyro_nonparam.infer.gibbs.part import Options, PartState, Phase
from numpyro_nonparam.infer.kinds import kind_of
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops import programs
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.processes.messages import Capacities

# Hyperparameters that no row depends on are cheap to evaluate. Up to this many are slice sampled,
# which spares most models the time that NUTS takes to compile.
_MOST_SLICED = 16
_SLICE_WIDTH = 3.0
_TRACED_STARTS = 8


class CRPState(NamedTuple):
    """
    Any field can be named in ``extra_fields``.

    - **z** - the model's latent and deterministic sites, and each process's number of components.
    - **labels** - by process, each unmasked row's cluster, numbered in no particular order.
    - **log_density** - the joint log density of the data and of what the sampler keeps.
    - **overflowed** - whether the capacity has bound since the warm-up ended.
    - **diverging** - whether NUTS diverged on the other sites.
    """

    z: Values
    labels: Values
    counts: Values
    parameters: dict[str, Any]
    free: Values
    hmc_state: Any
    log_density: Array
    overflowed: Array
    diverging: Array
    i: Array
    rng_key: Array


class Sampler:
    """
    :param given: the sites that other kernels sample.
    :ivar model: the model at the sizes that the draws report.
    """

    def __init__(self, structure: Structure, options: Options, given: list[str]) -> None:
        self.structure, self.one = structure, OneComponent(structure)
        self.parts = [
            kind_of(structure, name).part(structure, name, options)
            for name in structure.run.processes
        ]
        if not self.parts:
            raise ValueError("The model holds no process for CRPGibbs to sample. Use NUTS.")
        if structure.call.is_batch:
            raise ValueError("A plate stands for more rows than the arguments hold. Pass them all.")
        owned = {site for part in self.parts for site in part.latents}
        if taken := owned.intersection(given):
            raise ValueError(f"The block of CRPGibbs must own {sorted(taken)}.")
        latents = [n for n in structure.samples if n in structure.shapes and n not in owned]
        discrete = [n for n in latents if structure.samples[n]["fn"].support.is_discrete]
        if unsampled := set(discrete) - set(given):
            raise ValueError(
                f"The latent site {min(unsampled)!r} is discrete. Give it to another block of "
                "`numpyro.infer.Gibbs`."
            )
        self.others = [n for n in structure.samples if not any(n in p.sites for p in self.parts)]
        start, spreads = self._survey([name for name in latents if name not in discrete])
        self.start = {name: value for name, value in start.items() if name not in given}
        self.sliced = self._cheap(start)
        self.widths = {name: _SLICE_WIDTH * spreads[name] for name in self.sliced}
        self.by_nuts = [name for name in self.start if name not in self.sliced]
        self.init_hmc, self.step_hmc = hmc(potential_fn_gen=self._potential, algo="NUTS")

        self.model, call = structure.call.model, structure.call
        grown = {part.name: part.size for part in self.parts if part.size != part.model_size}
        if grown:
            self.model = Capacities(self.model, grown)
            structure = Structure(self.model, call.args, call.kwargs)
        self.reported = structure
        owned -= {site for part in self.parts for site in part.unreported}
        self.shapes = {
            name: jax.tree.map(jax.typeof, site["value"])
            for name, site in structure.run.sites.items()
            if site["type"] == "deterministic" or name in {*owned, *self.start}
        }
        for part in self.parts:
            self.shapes |= part.extras()

    def _survey(self, sites: list[str]) -> tuple[Values, Values]:
        def survey() -> Any:
            middles, spreads = self.one.survey(jax.random.key(0), sites)
            evaluation = self.one.evaluate(Shared(middles, {}))
            return middles, spreads, [part.prior_parameters(evaluation) for part in self.parts]

        middles, spreads, parameters = jax.device_get(programs.jit(survey, calls=1)())
        for part, own in zip(self.parts, parameters, strict=True):
            part.prepare(Shared(middles, {}), *map(float, own))
            middles |= _as_numpy(part.suggested)
        return middles, spreads

    def _cheap(self, start: Values) -> list[str]:
        """The shared sites on which no observation depends, if they are few."""
        structure = self.structure
        observed = {name for name, site in structure.samples.items() if site["is_observed"]}
        names = [name for name in self.start if not structure.readers(name) & observed]
        if not names:
            return []

        # An atom is held in unconstrained form, so a site that moves its bounds moves the rows too.
        def log_likelihood(**free: Array) -> Array:
            starts = [(part, _as_jax(part.start())) for part in self.parts]
            return sum(part.log_likelihood(Shared(free, {}), state) for part, state in starts)

        reaching = eval_provenance(log_likelihood, **start)
        names = [name for name in names if name not in reaching]
        return names if sum(math.prod(start[n].shape) for n in names) <= _MOST_SLICED else []

    def _log_density(self, shared: Shared, states: list[PartState], with_rows: bool) -> Array:
        evaluation = self.one.evaluate(shared)
        total = evaluation.log_density(self.others)
        # A latent site that a process is the distribution of has its density in that part.
        total += sum(v for name, v in evaluation.log_jacobians.items() if name not in self.others)
        for part, state in zip(self.parts, states, strict=True):
            total += part.log_prior(shared, evaluation, state)
            total += part.log_likelihood(shared, state) if with_rows else 0
        return total

    def _potential(self, shared: Shared, states: list[PartState]) -> Callable[[Values], Array]:
        return lambda own: -self._log_density(shared._replace(free=shared.free | own), states, True)

    def _own_starts(self, key: Array) -> list[PartState]:
        """The fits run in NumPy, so a traced key can only choose among a few of them."""

        def draw(seed: Any) -> list[PartState]:
            rng = np.random.default_rng(seed)
            return [_as_numpy(part.own_start(rng)) for part in self.parts]

        seed = jax.random.key_data(key)
        if not isinstance(seed, jax.core.Tracer):
            return draw(np.asarray(seed))
        with jax.core.eval_context():
            starts = list(map(draw, range(_TRACED_STARTS)))
        return jax.tree.map(lambda *own: jnp.stack(own)[seed[-1] % _TRACED_STARTS], *starts)

    def init(self, key: Array, num_warmup: int, given: Values, values: Values) -> CRPState:
        """:param values: unconstrained starting values for some of the shared sites."""
        states, hmc_state = self._own_starts(key), None
        free = self.start | {n: jnp.asarray(value, float) for n, value in values.items()}
        if self.by_nuts:

            def init_hmc(key: Array, shared: Shared, states: list[PartState]) -> Any:
                own = {name: shared.free[name] for name in self.by_nuts}
                key = jax.random.fold_in(key, 1)
                return self.init_hmc(own, num_warmup, model_args=(shared, states), rng_key=key)

            hmc_state = programs.jit(init_hmc, calls=1)(key, Shared(free, given), states)
        z = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), self.shapes)
        z, by_name = z | self._counted(states), self._by_name(states)
        rest = np.zeros((), jnp.result_type(float)), np.False_, np.False_, np.int32(0)
        return CRPState(z, *by_name, free, hmc_state, *rest, key)

    def _counted(self, states: list[PartState]) -> Values:
        return {
            f"{part.name}/{part.counted}": (state.counts > 0).sum(dtype=np.int32)
            for part, state in zip(self.parts, states, strict=True)
        }

    def _by_name(self, states: list[PartState]) -> tuple[Any, Any, Any]:
        names = [part.name for part in self.parts]
        labels, counts, parameters = (
            dict(zip(names, field, strict=True)) for field in zip(*states, strict=True)
        )
        return labels, counts, parameters

    def _update_shared(self, key: Array, shared: Shared, states: Any, hmc_state: Any) -> Any:
        if self.sliced:
            layout = Layout({name: self.start[name].shape for name in self.sliced})

            def log_density(points: Array) -> Array:
                free = shared.free | layout.unpack(points[0])
                return self._log_density(shared._replace(free=free), states, False)[None]

            point, widths = layout.pack(shared.free)[None], layout.pack(self.widths)
            moved = layout.unpack(slice_step(key, log_density, point, widths)[0])
            shared = shared._replace(free=shared.free | moved)
        if not self.by_nuts:
            return shared.free, hmc_state
        energy, gradient = jax.value_and_grad(self._potential(shared, states))(hmc_state.z)
        hmc_state = hmc_state._replace(
            potential_energy=energy, z_grad=gradient, rng_key=jax.random.fold_in(key, 2**31 - 1)
        )
        hmc_state = self.step_hmc(hmc_state, (shared, states))
        return shared.free | hmc_state.z, hmc_state

    def step(self, state: CRPState, num_warmup: int, given: Values) -> CRPState:
        key, shared_key, *keys = jax.random.split(state.rng_key, 2 + len(self.parts))
        fields = state.labels, state.counts, state.parameters
        states = [PartState(*(field[part.name] for field in fields)) for part in self.parts]
        free, hmc_state, is_first = state.free, state.hmc_state, state.i == 0
        if free:
            # The parts have not yet fitted their parameters to their first labels.
            free, hmc_state = lax.cond(
                is_first,
                lambda: (free, hmc_state),
                lambda: self._update_shared(shared_key, Shared(free, given), states, hmc_state),
            )
        shared = Shared(free, given)
        draws = [
            part.step(key, shared, own, Phase(is_first, state.i < 0.75 * num_warmup))
            for part, key, own in zip(self.parts, keys, states, strict=True)
        ]
        drawn = {name: value for draw in draws for name, value in draw.sites.items()}
        evaluation = evaluate(self.reported.call, Shared(free, given | drawn))
        states = [draw.state for draw in draws]
        z = {n: drawn[n] if n in drawn else evaluation.run.sites[n]["value"] for n in self.shapes}
        z = jax.tree.map(lambda value, shape: jnp.asarray(value, shape.dtype), z, self.shapes)
        is_full = jnp.array([draw.is_full for draw in draws]).any()
        return CRPState(
            z | self._counted(states),
            *self._by_name(states),
            free,
            hmc_state,
            evaluation.log_density(self.others) + sum(draw.log_density for draw in draws),
            state.overflowed | (is_full & (state.i >= num_warmup)),
            state.diverging if hmc_state is None else hmc_state.diverging,
            state.i + 1,
            key,
        )


def _as_numpy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.array(leaf, jnp.result_type(leaf)), tree)


def _as_jax(tree: Any) -> Any:
    return jax.tree.map(jnp.asarray, tree)
