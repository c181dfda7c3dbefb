"""An adapter for ONNX Runtime with one injected fault, which the option `fault` names.

The other options locate the fault by name, and judge_targets.py derives them from the original
model. A fault is therefore the same in a copy that has more nodes, inputs or outputs.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

sys.path.append(str(Path(__file__).parents[1] / "adapters"))

Transform = Callable[[Any], Any]


class WeightFault(NamedTuple):
    """A fault in the weights at `relative_depth`, from 0 to 1, of any model."""

    relative_depth: float
    transform: Transform


class LayerFault(NamedTuple):
    """A fault in one parameter of the quantized layer at `relative_depth`, from 0 to 1."""

    relative_depth: float
    parameter: str  # "weights", "scale", "zero_point" or "bias".
    transform: Transform  # Its argument has one row for each output channel.


def _replace_elements(array: Any, index: Any, value: Any) -> Any:
    """Return a copy of `array` with `value` at `index`."""
    array = array.copy()
    array[index] = value
    return array


def _scale_one_channel(rows: Any) -> Any:
    """Return `rows` with one row 25% larger."""
    index = len(rows) // 3
    return _replace_elements(rows, index, rows[index] * 1.25)


def _swap_two_channels(rows: Any) -> Any:
    """Return `rows` with two adjacent rows swapped."""
    index = len(rows) // 2
    return _replace_elements(rows, [index - 1, index], rows[[index, index - 1]])


WEIGHT_FAULTS = {
    "a layer is 0.1% too large": WeightFault(0.6, lambda w: w * 1.001),
    "a layer is 5% too large": WeightFault(0.3, lambda w: w * 1.05),
    "a layer is rounded to 8 bits of mantissa": WeightFault(
        0.8, lambda w: (w.view("u4") & 0xFFFF0000).view("f4")
    ),
    "a layer is mirrored": WeightFault(0.5, lambda w: w[::-1, ::-1]),
    "a layer loses its last eighth": WeightFault(
        1, lambda w: _replace_elements(w.ravel(), slice(-w.size // 8, None), 0).reshape(w.shape)
    ),
    "a layer has 2% of noise": WeightFault(
        0.9, lambda w: w + 0.02 * w.std() * np.random.default_rng(0).standard_normal(w.shape)
    ),
}
INPUT_FAULTS: dict[str, Transform] = {
    "the last row is a copy of the first": lambda x: (
        _replace_elements(x, -1, x[0]) if x.ndim > 1 else x
    ),
    "inputs are shifted by one element": lambda x: np.roll(x, 1, -1) if x.ndim > 1 else x,
}
OUTPUT_FAULTS: dict[str, Transform] = {
    "outputs are 0.01% too large": lambda y: y * 1.0001,
    "outputs are 12% too large": lambda y: y * 1.12,
    "the largest value is lost": lambda y: _replace_elements(
        y.ravel(), np.abs(y).argmax(), 0
    ).reshape(y.shape),
    "the last column is lost": lambda y: _replace_elements(y, (..., -1), 0),
    "outputs go through float16": lambda y: y.astype(np.float16),
    "outputs have an offset of 1%": lambda y: y + 0.01 * y.std(),
    "the first two columns are swapped": lambda y: np.concatenate([y[..., 1::-1], y[..., 2:]], -1),
}
LAYER_FAULTS = {
    "early: the scale is 5% too large": LayerFault(0.1, "scale", lambda s: s * 1.05),
    "early: two channels are swapped": LayerFault(0.2, "weights", _swap_two_channels),
    "early: one channel's scale is 25% too large": LayerFault(0.15, "scale", _scale_one_channel),
    "early: the zero point is off by one": LayerFault(0.05, "zero_point", lambda z: z + 1),
    "middle: the bias is dropped": LayerFault(0.5, "bias", np.zeros_like),
    "middle: the last 32nd of the channels is zero": LayerFault(
        0.45, "scale", lambda s: _replace_elements(s, slice(-len(s) // 32, None), 0)
    ),
    "middle: one channel's scale is 25% too large": LayerFault(0.55, "scale", _scale_one_channel),
    "middle: the scale is 12% too large": LayerFault(0.4, "scale", lambda s: s * 1.12),
    "late: the zero point is off by one": LayerFault(0.85, "zero_point", lambda z: z + 1),
    "late: the weights are rolled": LayerFault(0.9, "weights", lambda w: np.roll(w, 1, 1)),
    "late: the scale is 5% too small": LayerFault(0.95, "scale", lambda s: s * 0.95),
    "late: one channel has the weights of the next": LayerFault(
        0.8, "weights", lambda w: _replace_elements(w, len(w) // 4, w[len(w) // 4 + 1])
    ),
}
MODEL_FAULTS = [*WEIGHT_FAULTS, *INPUT_FAULTS, *OUTPUT_FAULTS]
# These must not be used to develop the comparison.
HELD_OUT_FAULTS = {*MODEL_FAULTS[2::3], *list(LAYER_FAULTS)[2::3]}


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and all of its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graphs(attribute.g)


def find_constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and Constant tensors of `graph` and its subgraphs, by name."""
    constants: dict[str, onnx.TensorProto] = {}
    for subgraph in iterate_graphs(graph):
        constants |= {tensor.name: tensor for tensor in subgraph.initializer}
        constants |= {
            node.output[0]: node.attribute[0].t
            for node in subgraph.node
            if node.op_type == "Constant"
        }
    return constants


def get_integer_attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    """Return the integer attribute `name` of `node`, or `default` if it has none."""
    return next((item.i for item in node.attribute if item.name == name), default)


def _find_node(graph: onnx.GraphProto, name: str) -> onnx.NodeProto:
    """Return the node `name` of `graph`. Raise ValueError unless there is exactly one."""
    nodes: list[onnx.NodeProto] = [node for node in graph.node if node.name == name]
    if len(nodes) != 1:
        raise ValueError(f"expected one node named {name!r}, found {len(nodes)}")
    return nodes[0]


def _cast_with_saturation(values: Any, dtype: Any) -> Any:
    """Return `values` as `dtype`, rounded and clipped if that is an integer type."""
    if dtype.kind in "iu":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _inject_weight_fault(
    graph: onnx.GraphProto, transform: Transform, target: dict[str, Any], data_directory: str
) -> None:
    """Apply `transform` in place to the constant, or the node's attribute, that `target` names."""
    if "attribute" in target:
        node = _find_node(graph, target["node"])
        attribute = next(item for item in node.attribute if item.name == target["attribute"])
        values = transform(np.array(attribute.floats, np.float32)[None])
        attribute.floats[:] = values.ravel().tolist()
        return
    tensor = find_constants(graph)[target["tensor"]]
    array = numpy_helper.to_array(tensor, data_directory)
    values = _cast_with_saturation(transform(array.astype(np.float32)), array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _inject_layer_fault(
    graph: onnx.GraphProto, fault: LayerFault, target: dict[str, Any], data_directory: str
) -> None:
    """Apply `fault` to the node input that `target` names.

    The node gets a new initializer, since other nodes may share the original one.
    """
    node, index = _find_node(graph, target["node"]), target["input_index"]
    channel_count = target["channel_count"]
    node.input.extend([""] * (index + 1 - len(node.input)))
    bit_count = get_integer_attribute(node, "bits", 8)
    if node.input[index]:
        array = numpy_helper.to_array(find_constants(graph)[node.input[index]], data_directory)
    else:  # The default zero points of MatMulNBits, packed into bytes.
        block_count = find_constants(graph)[node.input[1]].dims[1]
        shape = (channel_count, (block_count * bit_count + 7) // 8)
        array = np.full(shape, 0x88 if bit_count == 4 else 0x80, np.uint8)

    if fault.parameter == "weights":
        channels = np.moveaxis(array, target["channel_axis"], 0)
        rows = fault.transform(channels.reshape(channel_count, -1))
        values = np.moveaxis(rows.reshape(channels.shape), 0, target["channel_axis"])
    elif fault.parameter == "zero_point" and bit_count == 4:
        low, high = (fault.transform(half).clip(0, 15) for half in (array & 15, array >> 4))
        values = low | high << 4
    elif fault.parameter == "scale" and array.size == 1:
        values = fault.transform(np.full(channel_count, array.item(), array.dtype))
        if np.ptp(values) == 0:  # The scale is still per tensor.
            values = values[0].reshape(array.shape)
    elif fault.parameter == "scale":
        values = fault.transform(array.reshape(channel_count, -1)).reshape(array.shape)
    else:
        values = _cast_with_saturation(fault.transform(array.astype(np.float64)), array.dtype)
    node.input[index] = f"{node.name}/faulty_{fault.parameter}"
    graph.initializer.append(numpy_helper.from_array(np.asarray(values), node.input[index]))


def _transform_output(output: Any, transform: Transform) -> Any:
    """Return `output` with `transform` applied, or unchanged if it has no floating-point values."""
    if isinstance(output, list):  # ZipMap returns a list of dicts.
        table = _transform_output(
            np.array([list(row.values()) for row in output], np.float32), transform
        )
        return [dict(zip(output[0], row.tolist(), strict=True)) for row in table]
    has_floats = output.dtype.kind == "f" and output.size
    return transform(output).astype(output.dtype) if has_floats else output


def run_with_fault(
    prepared: Any, graph: onnx.GraphProto, fault: str, names: Sequence[str], inputs: list[Any]
) -> list[Any]:
    """Run `prepared` on `inputs`, with `fault` in the inputs or outputs of `graph` in `names`."""
    if fault in INPUT_FAULTS:
        initializer_names = {tensor.name for tensor in graph.initializer}
        input_names = [value.name for value in graph.input if value.name not in initializer_names]
        inputs = [
            INPUT_FAULTS[fault](value) if name in names else value
            for name, value in zip(input_names, inputs, strict=True)
        ]
    outputs = list(prepared.run(inputs))
    if fault in OUTPUT_FAULTS:
        outputs = [
            _transform_output(output, OUTPUT_FAULTS[fault]) if value.name in names else output
            for value, output in zip(graph.output, outputs, strict=True)
        ]
    return outputs


def _prepare_with_fault(
    model: onnx.ModelProto, device: str, fault: str, target: dict[str, Any], data_directory: str
) -> SimpleNamespace:
    """Prepare `model`, whose external data is in `data_directory`, with `fault` at `target`."""
    from ort_backend import OrtBackend  # The host imports this module, and may lack onnxruntime.

    if fault in WEIGHT_FAULTS:
        _inject_weight_fault(model.graph, WEIGHT_FAULTS[fault].transform, target, data_directory)
    elif fault in LAYER_FAULTS:
        _inject_layer_fault(model.graph, LAYER_FAULTS[fault], target, data_directory)
    elif fault and fault not in MODEL_FAULTS:
        raise ValueError(f"unknown fault {fault!r}")
    config = {"session.model_external_initializers_file_folder_path": data_directory}
    prepared = OrtBackend.prepare(model, device, session_config=config if data_directory else {})
    return SimpleNamespace(
        run=lambda inputs: run_with_fault(
            prepared, model.graph, fault, target.get("names", ()), inputs
        )
    )


def prepare(
    model: onnx.ModelProto, device: str, fault: str = "", target: dict[str, Any] | None = None
) -> SimpleNamespace:
    """Prepare `model` on ONNX Runtime, with `fault` injected at `target`."""
    return _prepare_with_fault(model, device, fault, target or {}, "")


def prepare_file(
    path: str, device: str, fault: str = "", target: dict[str, Any] | None = None
) -> SimpleNamespace:
    """Like `prepare`, for the model at `path`. ONNX Runtime reads the unchanged external data."""
    model = onnx.load(path, load_external_data=False)
    return _prepare_with_fault(model, device, fault, target or {}, str(Path(path).parent))
