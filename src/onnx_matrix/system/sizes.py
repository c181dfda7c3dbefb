"""Parses and formats requested sizes, each of which is a number or an inclusive range."""

import re
from collections.abc import Sequence


def parse_size(text: str) -> int | tuple[int, int]:
    """Parse a size such as 4, or a range such as 1:512. Raise ValueError for anything else."""
    match = re.fullmatch(r"\s*(\d+)\s*(?::\s*(\d+)\s*)?", text)
    if not match or (low := int(match[1])) > (high := int(match[2] or low)):
        raise ValueError(f'"{text}" is neither a size such as 4 nor a range such as 1:512')
    return low if low == high else (low, high)


def get_bounds(size: int | tuple[int, int]) -> tuple[int, int]:
    """Return the lowest and the highest size that `size` allows."""
    return (size, size) if isinstance(size, int) else size


def format_shape(shape: Sequence[int | str | tuple[int, int]], separator: str = ", ") -> str:
    """Return the sizes in `shape`, as in "1:8, 3, 224"."""
    return separator.join(f"{x[0]}:{x[1]}" if isinstance(x, tuple) else str(x) for x in shape)
