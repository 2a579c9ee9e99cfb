# SPDX-License-Identifier: Apache-2.0
"""Inference for recurring regimes."""

from numpyro_nonparam.infer.kind import Kind
from numpyro_nonparam.infer.regimes.conjugate import ConjugateChain
from numpyro_nonparam.infer.regimes.parts import chain_part
from numpyro_nonparam.infer.regimes.sampled import regimes_from_draws
from numpyro_nonparam.processes.hmm import HDPHMM

KINDS: dict[type, Kind] = {HDPHMM: Kind(ConjugateChain, chain_part, regimes_from_draws)}
