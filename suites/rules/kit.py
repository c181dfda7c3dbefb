"""Shared by the rules: the Case type, and builders for its model and its data."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_matrix_worker.protocol.model_backend import type_of as type_of
from onnx_matrix_worker.reference import stepwise
from onnx_matrix_worker.reference.evaluation import evaluate_graph
from onnx_matrix_worker.reference.graph import from_proto, read_opsets
from onnx_matrix_worker.reference.registry import get_element_type as get_element_type
from onnx_matrix_worker.reference.tensor import Tensor
from onnx_matrix_worker.worker.official import collect_node_cases

Array = np.ndarray[Any, np.dtype[Any]]
Data = tuple[list[Any], list[Any]]  # Inputs and expected outputs.
ML = "ai.onnx.ml"
evaluate = stepwise.compute_model_outputs


class Case(NamedTuple):
    """A generated test case."""

    name: str
    model: onnx.ModelProto
    data_sets: list[Data]
    settings: dict[str, Any]  # rtol and atol, or precision.


def make_rng(name: str) -> np.random.Generator:
    """Return a generator seeded by `name`, so that adding a case changes no other."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def make_model(graph: onnx.GraphProto, opset: int, domain: str = "") -> onnx.ModelProto:
    """Return `graph` as a model with the oldest possible IR version, for old backends to read."""
    opsets = [
        helper.make_opsetid(domain, opset),
        *([helper.make_opsetid("", 13)] if domain else []),
    ]
    ir_version = max(4, helper.find_min_ir_version_for(opsets))
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)


def one_node(
    name: str,
    op: str,
    opset: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    constants: int = 0,
    settings: dict[str, Any] | None = None,
    **attributes: Any,
) -> Case:
    """Return a case whose model is one `op` node, with the expected `outputs` for `inputs`.

    `op` may have a domain as its prefix. None omits an input, and the last `constants` inputs
    become initializers.
    """
    domain, _, op = op.rpartition(".")
    inputs, outputs = ([_to_array(item) for item in values] for values in (inputs, outputs))
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    pairs = list(zip(names, inputs, strict=True))
    feeds = [pair for pair in pairs[: len(pairs) - constants] if pair[0]]
    output_names = [f"y{index}" for index in range(len(outputs))]
    graph = helper.make_graph(
        [helper.make_node(op, names, output_names, domain=domain, **attributes)],
        name,
        [helper.make_value_info(key, type_of(value)) for key, value in feeds],
        [
            helper.make_value_info(key, type_of(y))
            for key, y in zip(output_names, outputs, strict=True)
        ],
        [numpy_helper.from_array(x, key) for key, x in pairs[len(pairs) - constants :] if key],
    )
    data = [value for _, value in feeds], list(outputs)
    return Case(name, make_model(graph, opset, domain), [data], settings or {})


def make_bounded_case(name: str, model: onnx.ModelProto, input_sets: Sequence[list[Any]]) -> Case:
    """Return a case with a data set for each of `input_sets`, and its error bound as tolerance."""
    graph, opset = from_proto(model.graph), read_opsets(model)[""]
    data_sets, tolerance = [], 0.0
    for inputs in input_sets:
        tensors = dict(zip(graph.inputs, map(Tensor.from_array, inputs), strict=True))
        values = evaluate_graph(graph, opset, tensors)
        data_sets.append((inputs, [values[y].array for y in graph.outputs]))
        tolerance = max(tolerance, *(values[y].tolerance for y in graph.outputs))
    return Case(name, model, data_sets, {"rtol": 0, "atol": tolerance})


def computed(op: str, opset: int, inputs: Sequence[Any], **attributes: Any) -> Any:
    """Return the first output of `op` for `inputs`, as the specification defines it."""
    names = [f"x{index}" for index in range(len(inputs))]
    return step(
        helper.make_node(op, names, ["y"], **attributes),
        dict(zip(names, inputs, strict=True)),
        opset,
    )["y"]


def step(node: onnx.NodeProto, values: dict[str, Any], opset: int) -> dict[str, Any]:
    """Return the outputs of `node` by name, reading its inputs from `values`."""
    return stepwise.compute_node_outputs(node, values, [helper.make_opsetid("", opset)])  # type: ignore[no-any-return]


def iterate_official_cases() -> Iterator[Case]:
    """Yield the official node cases that have one node, are not expanded and are deterministic."""
    for case in sorted(collect_node_cases(), key=lambda case: case.name):
        is_direct = len(case.model.graph.node) == 1 and "_expanded" not in case.name
        if is_direct and "bernoulli" not in case.name and "training_dropout" not in case.name:
            inputs, outputs = ([_to_array(item) for item in values] for values in case.data_sets[0])
            settings = {"rtol": case.rtol, "atol": case.atol}
            yield Case(case.name.removeprefix("test_"), case.model, [(inputs, outputs)], settings)


def is_valid_model(model: onnx.ModelProto) -> bool:
    """Return whether `model` passes onnx's full checker."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except onnx.checker.ValidationError, onnx.shape_inference.InferenceError:
        return False
    return True


def _to_array(item: Any) -> Any:
    """Return a TensorProto or numpy scalar as an array, and any other `item` unchanged."""
    if isinstance(item, onnx.TensorProto):
        return numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item
