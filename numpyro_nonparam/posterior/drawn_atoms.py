# SPDX-License-Identifier: Apache-2.0
"""Atoms that are known only through draws."""

from typing import Any

import numpy as np


class DrawnAtoms:
    """Supplies a summary's atoms from ``_atom_draws``, whose arrays have the draws first."""

    _atom_draws: Any

    def atoms(self) -> dict[str, np.ndarray]:
        return {name: draws.mean(axis=0) for name, draws in self._atom_draws.items()}

    def atom_draws(self) -> dict[str, np.ndarray]:
        return self._atom_draws
