"""Graphs with ONNX Runtime's operators, of the domain com.microsoft."""

from collections.abc import Iterator

from frozen import read_frozen_cases
from kit import Case


def cases() -> Iterator[Case]:
    return read_frozen_cases(__file__)
