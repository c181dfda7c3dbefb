"""The interface of a comparison rule, which measures a tensor's errors against its limits.

A repro.py embeds this file and the rules if no single element shows the failure. They must
therefore need nothing but Python 3.9 and numpy.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]


class ErrorRatios(NamedTuple):
    """A tensor's errors as multiples of their limits. A ratio above 1 is a mismatch."""

    elements: Array  # Flat.
    overall: float = 0  # Of the tensor or the slice that has the largest error as a whole.
    pass_ratio: float = 0  # As a multiple of the limit for a pass, if the rule has a lower one.
    is_below_noise_floor: bool = False  # Whether that limit is as large as the values themselves.

    @property
    def worst(self) -> float:
        return max(self.overall, float(self.elements.max(initial=0)))


class Rule(Protocol):
    """Decides how far one tensor may be from the expected one. `str` describes it for reports."""

    def measure_errors(self, actual: Array, expected: Array) -> ErrorRatios:
        """Return the errors of `actual`, which has the shape of `expected`."""
