"""Makes a model return the values of a tensor in a subgraph, and keeps its control flow.

They form a stream, as `cuts.py` describes.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_matrix.cases.graphs import iterate_subgraphs


class Stream(NamedTuple):
    """The tensor `name` of some graph, which has values of the tensor `source`."""

    source: str
    name: str
    dtype: Any
    rank: int
    is_ragged: bool  # Whether its shape may differ between evaluations of that graph.

    def make_info(self) -> onnx.ValueInfoProto:
        """Return its declaration as an input or an output."""
        element_type = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(self.name, element_type, [None] * self.rank)


def get_stream_name(source: str, depth: int = 0) -> str:
    """Return the name of the stream of `source` in a graph that `depth` others enclose."""
    return f"{source}/stream" + f"/{depth}" * bool(depth)


def add_streams(
    graph: onnx.GraphProto, sources: Mapping[str, Stream], depth: int = 0
) -> Iterator[Stream]:
    """Yield a tensor of `graph` for each of `sources` in it or in a subgraph, after adding it."""
    for node in list(graph.node):
        yield from (sources[name] for name in node.output if name in sources)
        found = [
            (body, stream)
            for body in iterate_subgraphs(node)
            for stream in add_streams(body, sources, depth + 1)
        ]
        for body, stream in found:
            result = stream._replace(
                name=get_stream_name(stream.source, depth), rank=1, is_ragged=True
            )
            if node.op_type == "If":
                _add_branch_output(node, body, stream, result)
            elif node.op_type == "SequenceMap":
                _add_mapped_output(graph, node, body, stream, result)
            # After no iterations, OpenVINO returns the scan output of the previous evaluation.
            elif node.op_type == "Loop" and (stream.is_ragged or depth):
                _add_accumulator(graph, node, body, stream, result)
            else:
                result = result._replace(rank=stream.rank + 1)
                _add_scan_output(node, body, stream, result)
            yield result


def _add_scan_output(
    node: onnx.NodeProto, body: onnx.GraphProto, stream: Stream, result: Stream
) -> None:
    """Make the Loop or Scan `node` stack the values of `stream` of its `body` into `result`."""
    if any(info.name == stream.name for info in body.output):
        source, stream = stream.name, stream._replace(name=f"{result.name}/copy")
        body.node.append(helper.make_node("Identity", [source], [stream.name]))
    body.output.append(stream.make_info())
    node.output.append(result.name)
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)


def _add_accumulator(
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    body: onnx.GraphProto,
    stream: Stream,
    result: Stream,
) -> None:
    """Make the Loop `node` carry `result`, and append `stream` to it: no scan output is ragged."""
    initial, before, after = (
        result._replace(name=f"{result.name}/{part}") for part in ("initial", "before", "after")
    )
    flat = _flatten_stream(body, stream, result)
    body.node.append(helper.make_node("Concat", [before.name, flat.name], [after.name], axis=0))
    _add_empty_tensor(graph, initial.name, stream.dtype)
    node.input.extend([""] * (2 - len(node.input)))
    state_count = len(node.input) - 2
    node.input.append(initial.name)
    node.output.insert(state_count, result.name)
    body.input.insert(2 + state_count, before.make_info())
    body.output.insert(1 + state_count, after.make_info())


def _add_branch_output(
    node: onnx.NodeProto, body: onnx.GraphProto, stream: Stream, result: Stream
) -> None:
    """Make the If `node` return `result`: `stream` in the branch `body`, and else no elements."""
    flat = _flatten_stream(body, stream, result)
    empty = flat._replace(name=f"{result.name}/empty")
    for branch in iterate_subgraphs(node):
        if branch is not body:
            _add_empty_tensor(branch, empty.name, stream.dtype)
        branch.output.append((flat if branch is body else empty).make_info())
    node.output.append(result.name)


def _add_mapped_output(
    graph: onnx.GraphProto,
    node: onnx.NodeProto,
    body: onnx.GraphProto,
    stream: Stream,
    result: Stream,
) -> None:
    """Make the SequenceMap `node` return the values of `stream`, and join them into `result`."""
    body.output.append(_flatten_stream(body, stream, result).make_info())
    node.output.append(sequence := f"{result.name}/sequence")
    # ConcatFromSequence rejects an empty sequence.
    empty, padded = f"{result.name}/empty", f"{result.name}/padded"
    _add_empty_tensor(graph, empty, stream.dtype)
    graph.node.append(helper.make_node("SequenceInsert", [sequence, empty], [padded]))
    graph.node.append(helper.make_node("ConcatFromSequence", [padded], [result.name], axis=0))


def _flatten_stream(body: onnx.GraphProto, stream: Stream, result: Stream) -> Stream:
    """Return a copy of `stream` with one axis, which is added to `body` on the way to `result`."""
    flat, shape = stream._replace(name=f"{result.name}/flat", rank=1), f"{result.name}/shape"
    body.node.append(_make_constant(shape, np.array([-1], np.int64)))
    body.node.append(helper.make_node("Reshape", [stream.name, shape], [flat.name]))
    return flat


def _add_empty_tensor(graph: onnx.GraphProto, name: str, dtype: Any) -> None:
    """Add a vector of no elements to `graph`. OpenVINO reads such a Constant as a scalar."""
    shape, value = f"{name}/shape", numpy_helper.from_array(np.zeros(1, dtype))
    graph.node.insert(0, helper.make_node("ConstantOfShape", [shape], [name], value=value))
    graph.node.insert(0, _make_constant(shape, np.zeros(1, np.int64)))


def _make_constant(name: str, value: Any) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
