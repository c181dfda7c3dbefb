"""Has a trusted backend compute a node that the reference lacks."""

from typing import Any

import onnx
from onnx import helper

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.graphs import iterate_nodes
from onnx_matrix.execution.client import Worker
from onnx_matrix.oracles.valid_outputs import compute_valid_outputs
from onnx_matrix.protocol.model_backend import type_of
from onnx_matrix.reference.conditions import UndefinedError
from onnx_matrix.reference.graph import Node


def compute_node(
    worker: Worker, case: Case, model: onnx.ModelProto, node: Node, input_rows: list[list[Any]]
) -> list[list[Any]]:
    """Return the outputs of `node`, of `model`, from `worker` for each of `input_rows`.

    A row has the inputs that are not omitted. Raise UndefinedError if the backend fails.
    """
    failure = UndefinedError(f"lacks {node.qualified_op}, and {worker.backend.name} fails on it")
    originals = [x for x in iterate_nodes(model.graph.node) if list(x.output) == list(node.outputs)]
    if not originals:  # It is in a function.
        raise failure
    by_name = [dict(zip(filter(None, node.inputs), row, strict=True)) for row in input_rows]
    inputs = [helper.make_value_info(name, type_of(value)) for name, value in by_name[0].items()]
    for dim in (dim for info in inputs for dim in info.type.tensor_type.shape.dim):
        dim.Clear()  # The rows may be of several data sets.
    declared = {info.name: info for info in (*model.graph.value_info, *model.graph.output)}
    names = list(filter(None, node.outputs))
    outputs = [declared.get(name) or helper.make_empty_tensor_value_info(name) for name in names]
    single = helper.make_model(
        helper.make_graph(originals[:1], "node", inputs, outputs),
        opset_imports=model.opset_import,
        ir_version=max(4, model.ir_version),
    )
    data_sets = [DataSet(list(row.values()), None, {}) for row in by_name]
    content = CaseData(single.SerializeToString(), names, data_sets)
    if not (rows := compute_valid_outputs(worker, case, content)):
        raise failure
    return [[dict(zip(names, row, strict=True)).get(name) for name in node.outputs] for row in rows]
