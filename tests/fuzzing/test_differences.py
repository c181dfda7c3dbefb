"""Tests of which operators a difference from the baseline is attributed to."""

import numpy as np
from fuzzing_setup import FAULTY_ORT_ADAPTER, WRONG_TANH_FAULT
from msgspec.structs import replace
from support import ROOT

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.fuzzing.differences import compare_operators
from onnx_matrix.generation.graph_case import GraphCase
from onnx_matrix.reference.graph import Node
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler


def test_operator_is_cleared_by_an_identical_output(project):
    source = FAULTY_ORT_ADAPTER.format(directory=str(ROOT / "adapters"), fault=WRONG_TANH_FAULT)
    baseline = find_backend(find_project(), "ort-cpu")
    candidate = replace(baseline, adapter=f"{project.write('faulty.py', source)}:Faulty")
    nodes = [Node("Abs", ["x"], ["y"], {}), Node("Tanh", ["y"], ["z"], {})]
    graph_case = GraphCase(nodes, {}, [{"x": np.float32([1, -2])}], ["y", "z"], 13)
    graph_case = graph_case.prune_and_evaluate()
    with Scheduler(Plan(subject=candidate)) as new, Scheduler(Plan(subject=baseline)) as old:
        differences = compare_operators(new, old, graph_case, graph_case.make_case("graph"))
    assert differences == {"Abs": False, "Tanh": True}
