"""What a record keeps to explain a failure: a part of the graph, and a map of the error.

Both have a bounded size. docs/report.md says which values they hold.
"""

from typing import Literal

import msgspec

# A level is 0 for no error, and otherwise `TOLERANCE_LEVEL + LEVELS_PER_OCTAVE * log2(ratio)`,
# rounded up. `ratio` is the error divided by its tolerance.
TOLERANCE_LEVEL, LEVELS_PER_OCTAVE, INFINITE_LEVEL = 64, 4, 255


class TensorSummary(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A value in a graph. Without a `role` or a producer, it is computed outside the summary."""

    name: str
    type: str = ""  # As in "float32[2,3]", or empty if it is unknown.
    role: Literal["", "input", "constant", "output"] = ""
    values: str = ""  # Its first elements, unless they are private.


class NodeSummary(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A node. `inputs` and `outputs` are indices into `tensors`, and None for an omitted input."""

    op: str
    inputs: tuple[int | None, ...] = ()
    outputs: tuple[int, ...] = ()
    name: str = ""
    attributes: tuple[str, ...] = ()  # Each as "name = value".
    bodies: tuple[GraphSummary, ...] = ()


class GraphSummary(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Some or all of a graph's `node_count` nodes, in topological order, without Constant nodes."""

    title: str = ""  # Which nodes these are, if not all. For a body, the name of its attribute.
    node_count: int = 0
    nodes: tuple[NodeSummary, ...] = ()
    tensors: tuple[TensorSummary, ...] = ()
    marked_nodes: tuple[int, ...] = ()  # Those that the backend's message names.
    marked_tensors: tuple[int, ...] = ()  # Those that are wrong.


class ValueWindow(msgspec.Struct, frozen=True, gc=False):
    """The values around the worst one, by row and column of the map's `plane`."""

    start: tuple[int, ...]  # The tensor's index of the first value.
    actual: tuple[tuple[str, ...], ...]
    expected: tuple[tuple[str, ...], ...]
    levels: bytes  # Of each value, row by row.


class ErrorMap(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Where one tensor is wrong. See docs/reference/records.md."""

    output: str
    part: str = ""
    data_set: int = 0
    call: str = ""
    is_segment: bool = False
    actual_type: str
    expected_type: str

    shape: tuple[int, ...] = ()  # Of the values that were compared.
    steps: tuple[int, ...] = ()  # For each axis, how many indices one cell covers.
    plane: tuple[int, ...] = ()  # The axes of the rows and the columns. A vector has one.
    levels: bytes = b""  # The largest level in each cell, in row-major order.
    max_ratio: float = 0  # The largest finite ratio, to three digits. Records of 0.10.0 have none.
    has_tolerance: bool = True  # Otherwise each ratio is to the expected values' root mean square.
    profiles: tuple[bytes, ...] = ()  # For each axis, 255 times the wrong fraction of its slices.

    location_patterns: tuple[str, ...] = ()
    value_patterns: tuple[str, ...] = ()
    window: ValueWindow | None = None
