# SPDX-License-Identifier: Apache-2.0
"""The sampler of a conjugate mixture whose atoms are integrated out."""

import numpy as np
import scipy.sparse
from jax import lax

from numpyro_nonparam.engine.gibbs.missing import MissingCells
from numpyro_nonparam.engine.gibbs.precision import exactly
from numpyro_nonparam.engine.gibbs.restaurant import count
from numpyro_nonparam.engine.gibbs.schedule import Encoded, Schedule, sweep
from numpyro_nonparam.families.grouped import GroupSums
from numpyro_nonparam.infer.gibbs.mixture import ClosedForm, MixturePart
from numpyro_nonparam.infer.gibbs.model import Shared
from numpyro_nonparam.infer.gibbs.part import Draw, Options, PartState, Phase, fills_slots
from numpyro_nonparam.infer.structure import Structure
from numpyro_nonparam.ops.arrays import Array
from numpyro_nonparam.ops.memory import refuse_large


class CollapsedPart(MixturePart):
    """Its sweep sees only the family and the encoded rows."""

    closed: ClosedForm

    def __init__(
        self, structure: Structure, name: str, options: Options, closed: ClosedForm | None
    ) -> None:
        super().__init__(structure, name, options, closed)
        self.latents += self.closed.hyper.values()
        self.sites |= set(self.latents)

    def prepare(self, shared: Shared, concentration: float, discount: float) -> None:
        super().prepare(shared, concentration, discount)
        rows = self.closed.rows
        refuse_large(f"The rows of {self.name!r}", rows.x.shape, 8, "Use StickVI.")
        x = scipy.sparse.csr_array(rows.x).toarray() if scipy.sparse.issparse(rows.x) else rows.x
        self.missing = None
        if isinstance(rows.family, GroupSums):
            x = x[rows.family.positions + 1 :]
        elif not rows.is_linear:
            self.missing, x = MissingCells.of(rows.family, x)
        self.extended = x if self.missing else np.zeros(0)
        self.encoded = exactly(Encoded(self.closed.family, x, rows.log_base, self.missing))

    def start(self) -> PartState:
        fills = self.missing and self.missing.start(self.extended, self.labels)
        return self._start((self.hyper, fills))

    def step(self, key: Array, shared: Shared, state: PartState, phase: Phase) -> Draw:
        evaluation = self.model.evaluate(shared)
        schedule = Schedule(
            self.capacity,
            self.usual,
            self.size,
            self.parallel,
            merges_greedily=self.parallel and self.options.start is not None,
            is_summed=isinstance(self.closed.rows.family, GroupSums),
        )
        restaurant, (labels, _, parameters) = evaluation.restaurant(self.name), state
        # The barrier stops the compiler from computing with the data as constants.
        rows = self.encoded._replace(x=lax.optimization_barrier(self.encoded.x))
        labels, parameters, reported, (counts, evidence), overflows = sweep(
            key, schedule, rows, restaurant, labels, parameters, phase.is_early
        )
        is_full = overflows | fills_slots(counts, self.rows)
        sites = {site: parameters[0][key] for key, site in self.closed.hyper.items()}
        sites[self.sticks], sites[self.closed.atoms] = reported
        state = PartState(labels, count(labels, self.capacity), parameters)
        return Draw(state, sites, evidence + self._log_partition(evaluation, counts), is_full)
