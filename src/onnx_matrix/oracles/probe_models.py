"""Writes probes: copies of a quantized model that also output the tensors between its segments.

A further output can change how a runtime fuses the nodes around it. So there are several probes,
which differ in the tensors that they output and in how they read them.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from onnx_matrix.cases import model_files
from onnx_matrix.cases.content import Array, ModelFile
from onnx_matrix.cases.graphs import iterate_nodes, list_graphs
from onnx_matrix.oracles.cuts import CutForm
from onnx_matrix.oracles.streams import Stream, add_streams, get_stream_name
from onnx_matrix.reference.graph import Graph, Node

_FUSED_ACTIVATIONS = {
    *("Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu"),
    *("Sigmoid", "HardSigmoid", "Tanh", "Softplus", "Softsign"),
}


class Tap(NamedTuple):
    """The tensor `name` that a probe returns, from which the tensor `cut` is read."""

    cut: str
    name: str
    dtype: Any
    rank: int
    is_stream: bool  # Whether it is in a subgraph.
    is_ragged: bool  # As in `CutForm`.
    # If the output is `cut` dequantized: the node that does that, and its parameters.
    dequantizer: Node | None = None
    scale: float = 1
    zero_point: Any = None
    # Whether it is dequantized, negated for the output, and quantized again for its readers. No
    # tensor of a QuantizeLinear and DequantizeLinear pair then has a second reader.
    is_in_series: bool = False

    @property
    def output_name(self) -> str:
        return get_stream_name(self.name) if self.is_stream else self.name

    def read_value(self, output: Any) -> Any:
        """Return the value of `cut`, or `output` unchanged if that is not of the declared type."""
        if self.is_stream:
            output = np.ravel(output)
        if not self.dequantizer or not isinstance(output, np.ndarray) or output.dtype != self.dtype:
            return output
        limits = np.iinfo(self.zero_point.dtype)
        levels = np.rint(output.astype(float) / self.scale) + self.zero_point
        is_valid = ((limits.min <= levels) & (levels <= limits.max)).all()
        return np.asarray(levels).astype(limits.dtype) if is_valid else output


def list_probe_taps(graph: Graph, cuts: Mapping[str, CutForm]) -> list[list[Tap]]:
    """Return the taps of each probe of `graph`, in the order to try."""
    graphs = [graph, *(body for node in graph.iterate_nodes() for body in node.subgraphs)]
    readers: dict[str, list[Node]] = {}  # Those in the graph that computes the tensor.
    for scope in graphs:
        local_readers = {name: list[Node]() for node in scope.nodes for name in node.outputs}
        for node in scope.nodes:
            for name in local_readers.keys() & node.inputs:
                local_readers[name].append(node)
        readers |= local_readers
    parameters = dict(_iterate_scalar_constants(graphs))
    main_names = {name for node in graph.nodes for name in node.outputs}
    taps = [
        _read_dequantized(
            Tap(name, name, form.dtype, len(form.shape), name not in main_names, form.is_ragged),
            readers[name],
            parameters,
        )
        for name, form in cuts.items()
    ]
    # ONNX Runtime uses its uint8 kernels for an int8 pair only if that has a single reader.
    in_series = [
        tap._replace(name=f"{tap.cut}/probe", scale=-tap.scale, is_in_series=True)
        if tap.dequantizer
        else tap
        for tap in taps
    ]
    # So a pair that has several readers must keep them, or it would gain those kernels.
    same_readers = [
        tap if len(readers[tap.cut]) > 1 or len(readers[tap.name]) > 1 else series_tap
        for tap, series_tap in zip(taps, in_series, strict=True)
    ]
    # OpenVINO fuses a residual sum with the quantization and the convolution before it. ONNX
    # Runtime fuses an activation with the product before it, unless that is an output.
    activations = {
        node.outputs[0] for node in graph.iterate_nodes() if node.op in _FUSED_ACTIVATIONS
    }
    unfused = [
        tap
        for tap in taps
        if tap.cut not in activations
        if not tap.dequantizer
        or all(y.op != "Add" for x in readers[tap.cut] for y in readers.get(x.outputs[0], []))
    ]
    probes: dict[tuple[str, ...], list[Tap]] = {}
    # The last two leave any fusion across a single cut intact in one of them.
    for items in filter(None, (taps, same_readers, unfused, in_series, taps[::2], taps[1::2])):
        probes.setdefault(tuple(tap.name for tap in items), items)
    return list(probes.values())


def _read_dequantized(tap: Tap, readers: list[Node], parameters: Mapping[str, Array]) -> Tap:
    """Return `tap`, dequantized if one of `readers` is that. A runtime then keeps its kernels."""
    for node in readers:
        if node.op == "DequantizeLinear" and len(node.inputs) == 3 and node.inputs[0] == tap.cut:
            scale, zero_point = map(parameters.get, node.inputs[1:])
            is_invertible = scale is not None and scale.dtype == np.float32 and 0 < scale < np.inf
            if is_invertible and zero_point is not None and "output_dtype" not in node.attributes:
                assert scale is not None
                return tap._replace(
                    name=node.outputs[0],
                    dtype=scale.dtype,
                    dequantizer=node,
                    scale=scale.item(),
                    zero_point=zero_point.reshape(()),
                )
    return tap


def _iterate_scalar_constants(graphs: list[Graph]) -> Iterator[tuple[str, Array]]:
    """Yield each constant scale and zero point of a DequantizeLinear that has one element."""
    nodes = [node for graph in graphs for node in graph.nodes]
    values = {x.outputs[0]: x.attributes.get("value") for x in nodes if x.op == "Constant"}
    owners = {name: x for x in graphs for name in x.constants if name not in x.inputs}
    for name in {y for x in nodes if x.op == "DequantizeLinear" for y in x.inputs[1:]}:
        value = owners[name].constants[name] if name in owners else values.get(name)
        if value is not None and value.size == 1:
            yield name, value


def copy_external_data(source: bytes | ModelFile, directory: Path) -> bool:
    """Copy the external data of the model `source` to `directory`. Return whether it has any."""
    if not isinstance(source, ModelFile):
        return False
    for location in model_files.detach_external_data(model_files.load_graph(source)):
        (directory / location).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(source.path).parent / location, directory / location)
    return source.has_external_data


def write_probe(source: onnx.ModelProto, taps: Sequence[Tap], path: Path) -> list[str]:
    """Write the model `source` with the outputs of `taps` to `path`. Return all output names."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graphs = list_graphs(model.graph, iterate_nodes(model.graph.node))
    in_series = {tap.cut: tap for tap in taps if tap.is_in_series}
    for graph in graphs:
        for index, node in reversed(list(enumerate(graph.node))):
            if node.output and (found := in_series.get(node.output[0])):
                node.output[0] = f"{found.name}/quantized"
                for added in reversed(_make_series_nodes(found, node.output[0])):
                    graph.node.insert(index + 1, added)
    sources = {x.name: Stream(x.name, x.name, x.dtype, x.rank, x.is_ragged) for x in taps}
    own_names = {info.name for info in model.graph.output}
    streams = list(add_streams(model.graph, sources))
    model.graph.output.extend(x.make_info() for x in streams if x.name not in own_names)
    for graph in graphs:
        output_names = {info.name for info in graph.output}
        declared = [info for info in graph.value_info if info.name not in output_names]
        del graph.value_info[:]
        graph.value_info.extend(declared)
    path.write_bytes(model.SerializeToString())
    return [info.name for info in model.graph.output]


def _make_series_nodes(tap: Tap, source: str) -> list[onnx.NodeProto]:
    """Return the nodes that compute the output and the cut tensor of `tap` from `source`."""
    assert tap.dequantizer
    before, after, scale, zero_point = (
        f"{tap.name}/{part}" for part in ("before", "after", "scale", "zero_point")
    )
    constants = {scale: np.array(-tap.scale, tap.dtype), zero_point: tap.zero_point}
    domain = tap.dequantizer.domain
    return [
        *(
            helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))
            for name, value in constants.items()
        ),
        helper.make_node("DequantizeLinear", [source, *constants], [before], domain=domain),
        helper.make_node("Neg", [before], [tap.name]),
        helper.make_node("Neg", [tap.name], [after]),
        helper.make_node("QuantizeLinear", [after, *constants], [tap.cut], domain=domain),
    ]
