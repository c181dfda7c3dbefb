"""Outputs for which ONNX allows more than one value."""

import numpy as np
from case_directories import write_case

ARGMAX_GRAPH = """(float[n, 2] x) => (int64[n] y) <float[2, 3] w = {0.3, 0.3, -0.9, 0.7, 0.7, 0.2}>
    { s = MatMul(x, w) y = ArgMax<axis = 1, keepdims = 0>(s) }"""


def test_tied_indices_may_differ_but_untied_indices_may_not(project):
    x = np.float32([[1.1, 2.3], [-3.1, 0.1], [-4.7, 0.3]])
    for name, labels in {"tie": [1, 2, 2], "clear": [0, 2, 0]}.items():
        write_case(project, f"tree/{name}", ARGMAX_GRAPH, x=x, y=np.int64(labels))
    top_k_graph = """(float[4] x) => (float[2] v, int64[2] i) <int64[1] k = {2}>
        { v, i = TopK<sorted = 0>(x, k) }"""
    for name, order in {"up": [1, 3], "down": [3, 1]}.items():
        write_case(
            project,
            f"tree/{name}",
            top_k_graph,
            x=np.float32([0, 5, 1, 9]),
            v=np.float32([0, 5, 1, 9])[order],
            i=np.int64(order),
        )
    write_case(
        project,
        "tree/unpaired",
        top_k_graph,
        x=np.float32([0, 5, 1, 9]),
        v=np.float32([5, 9]),
        i=np.int64([3, 1]),
    )
    project("run", "ort-cpu", "--cases=tree", status=1)
    mismatches = dict.fromkeys(["clear", "unpaired"], "invalid")
    assert project.read_outcomes() == mismatches | dict.fromkeys(["tie", "up", "down"], "pass")
