"""ONNX Runtime with a fault injected into each model by the function that `fault` names."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

sys.path.append(str(Path(__file__).parents[2] / "adapters"))
from ort_backend import OrtBackend


def change_softmax_axis(graph):
    """Set the axis of the last Softmax to 2."""
    node = [node for node in graph.node if node.op_type == "Softmax"][-1]
    node.attribute[0].i = 2


def remove_attention_mask(graph):
    """Bypass the Add that applies the mask before each Softmax."""
    for node in graph.node:
        if node.op_type == "Softmax":
            add = next(other for other in graph.node if node.input[0] in other.output)
            node.input[0] = add.input[0]


def change_attention_scale(graph):
    """Multiply the constant that scales the scores of the fourth Softmax by 1.01."""
    producers = {name: node for node in graph.node for name in node.output}
    softmax = [node for node in graph.node if node.op_type == "Softmax"][3]
    scale = producers[producers[producers[softmax.input[0]].input[0]].input[1]].attribute[0].t
    scale.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(scale) * np.float32(1.01))
    )


def replace_softmax_with_hardmax(graph):
    """Replace the Softmax of layer 3, selected by name since reduction changes its index."""
    for node in graph.node:
        if node.op_type == "Softmax" and "layer.3" in node.name:
            node.op_type = "Hardmax"


def replace_erf_with_neg(graph):
    """Replace each Erf with Neg."""
    for node in graph.node:
        node.op_type = "Neg" if node.op_type == "Erf" else node.op_type


def ignore_peepholes(graph):
    """Remove the input P of each LSTM."""
    for node in graph.node:
        if node.op_type == "LSTM":
            del node.input[7:]


def ignore_skip_bias(graph):
    """Remove the bias of each SkipLayerNormalization."""
    for node in graph.node:
        if node.op_type == "SkipLayerNormalization":
            del node.input[4:]


def replace_branch_mode(graph):
    """Make each BRANCH_GT of a tree ensemble a BRANCH_LT."""
    for attribute in (item for node in graph.node for item in node.attribute):
        attribute.strings[:] = [x.replace(b"BRANCH_GT", b"BRANCH_LT") for x in attribute.strings]


def swap_concatenated_strings(graph):
    """Exchange the operands of each StringConcat."""
    for node in graph.node:
        if node.op_type == "StringConcat":
            node.input.reverse()


def replace_erf_in_subgraphs(graph):
    """Replace each Erf with Neg, but only inside a subgraph."""
    for attribute in (item for node in graph.node for item in node.attribute):
        replace_erf_with_neg(attribute.g)


def add_faults_beside_known_ones(graph):
    """Break operators that have a known bug, on inputs that the known bug's case does not have."""
    for index, node in reversed(list(enumerate(graph.node))):
        attributes = {x.name: x for x in node.attribute}
        if node.op_type == "Col2Im" and "dilations" in attributes:
            if len(dilations := attributes["dilations"].ints) == 2 and max(dilations) > 1:
                _apply_to_output(graph, index, "Add", 1)
        elif node.op_type == "GlobalMaxPool":
            _apply_to_output(graph, index, "Min", 3e38)
        elif {"axes", "keep_aspect_ratio_policy"} <= attributes.keys():
            policy = attributes["keep_aspect_ratio_policy"]
            policy.s = b"stretch" if min(attributes["axes"].ints) >= 0 else policy.s


def _apply_to_output(graph, index, op, operand):
    """Pass the output of the node at `index` through `op` with the float32 scalar `operand`."""
    name = graph.node[index].output[0]
    graph.node[index].output[0] = f"{name}_original"
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(operand), f"{name}_operand"))
    node = onnx.helper.make_node(op, [f"{name}_original", f"{name}_operand"], [name])
    graph.node.insert(index + 1, node)


def abort_on_erf(graph):
    """Abort the process if `graph` contains Erf."""
    if any(node.op_type == "Erf" for node in graph.node):
        os.abort()


class InjectedFaultBackend(OrtBackend):
    """ONNX Runtime, with this module's function `fault` applied to each graph."""

    @classmethod
    def prepare(cls, model, device="CPU", fault=None):
        globals()[fault](model.graph)
        return super().prepare(model, device)
