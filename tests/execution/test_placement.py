"""Detection of nodes that fall back from the requested device to the CPU."""

import pytest
from class_token_graph import CLASS_TOKEN_GRAPH
from sample_models import make_model
from support import select_node_cases

from onnx_matrix.execution.placement import find_cpu_fallback_ops


@pytest.mark.slow
def test_node_that_falls_back_gives_unsupported(project):
    project(
        "run",
        "ort-openvino",
        *select_node_cases("test_abs", "test_det_2d", "test_constant"),
        status=0,
    )

    results = project.read_results()
    assert results["test_abs"]["outcome"] == "pass"
    assert results["test_det_2d"]["outcome"] == results["test_constant"]["outcome"] == "unsupported"
    assert results["test_det_2d"]["fallback"] == ["Det y"]


@pytest.mark.slow
def test_model_may_fall_back_only_for_shape_arithmetic(project):
    signature = "(float[n, 2, 2] x) => (float[n] y) <int64[2] axes = {1, 2}>"
    graphs = {
        "computation": "a = Abs(x) y = Det(a)",
        "shapes": "s = Size(x) f = Cast<to = 1>(s) a = Div(x, f) "
        "y = ReduceSum<keepdims = 0>(a, axes)",
    }
    for name, nodes in graphs.items():
        project.write(
            f"nets/{name}.onnx", make_model(f"{signature} {{ {nodes} }}").SerializeToString()
        )
    project("run", "ort-openvino", "--cases", "nets", "--against", "ort-cpu", status=1)

    assert {
        name: (result["outcome"], result["fallback"][0])
        for name, result in project.read_results().items()
    } == {
        "computation": ("unsupported", "Det y"),
        "shapes": ("pass", "Size s"),
    }


def test_only_shape_arithmetic_may_run_on_cpu():
    proto = make_model(CLASS_TOKEN_GRAPH)

    def find_fallback_ops(*cpu_node_names):
        nodes = proto.graph.node
        return find_cpu_fallback_ops(
            proto, [(node.name, node.op_type, node.name not in cpu_node_names) for node in nodes]
        )

    assert find_fallback_ops("minus", "same", "pick") == set()
    assert find_fallback_ops("same", "scale") == {"Mul"} and find_fallback_ops("grow") == {"Expand"}
    # Nodes that the runtime created or renamed are matched by their count on each device.
    assert find_cpu_fallback_ops(proto, [("", "Mul", False), ("", "Mul", True)]) == set()
    assert find_cpu_fallback_ops(proto, [("", "Mul", False), ("", "Expand", True)]) == {"Mul"}


def test_value_name_in_one_branch_does_not_affect_other_branch():
    proto = make_model("""(bool c, float[9] x) => (float[?] y) { y = If(c) <
        else_branch = a () => (float[?] p) { v = Shape(x) p = Cast<to = 1>(v) },
        then_branch = b () => (float[?] q) { v = Relu(x) [work] q = Max(v, v) }> }""")
    assert find_cpu_fallback_ops(proto, [("", "Relu", True), ("work", "Max", False)]) == {"Max"}


def test_mask_computed_from_shape_is_not_shape_arithmetic():
    proto = make_model(
        "(float[n] x) => (float[n] y) {s=Shape(x) z=ConstantOfShape(s) m=Neg(z) y=Add(m, x)}"
    )
    assert find_cpu_fallback_ops(proto, [("", "Neg", False), ("", "Add", True)]) == {"Neg"}
