"""Graphs of standard operators that reach the optimisers and kernels that other suites miss."""

from collections.abc import Iterator

from frozen import read_frozen_cases
from kit import Case


def cases() -> Iterator[Case]:
    return read_frozen_cases(__file__)
