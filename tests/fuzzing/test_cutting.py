"""Tests of `fuzz --cases`: cutting seeds from models, and judging them."""

from random import Random

import numpy as np
import pytest
from fuzzing_setup import WRONG_TANH_FAULT, configure_fuzz_target
from onnx import numpy_helper
from sample_models import make_model, serialize_tensor

from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.fuzzing.cutting import cut_seeds
from onnx_matrix.fuzzing.proposal import BOUNDING_EVALUATOR
from onnx_matrix.system.errors import UsageError

LAYER_GRAPH = """(float[3, 40] x) => (float[3, 40] y)
    { a = Abs(x) p = MatMul(a, w) t = Tanh(p) y = Neg(t) }"""
# Sign has no error bound where its input may be rounded to either side of 0.
TIED_GRAPH = """(float[3, 40] x) => (float[3, 40] y, float[3, 40] z)
    { p = MatMul(x, w) y = Tanh(p) d = Sub(p, p) s = Sign(d) z = Add(s, y) }"""
X, WEIGHTS = (np.random.default_rng(1).standard_normal(n, "f") / 3 for n in ((3, 40), (40, 40)))


def write_model(project, graph):
    model = make_model(graph)
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    project.write("m/model.onnx", model.SerializeToString())
    project.write("m/test_data_set_0/input_0.pb", serialize_tensor(X))
    return select_cases(Selection(cases=(str(project.directory / "m"),))).cases


def find_seed(seeds, *ops):
    return next(seed for seed in seeds if tuple(x.op for x in seed.graph_case.nodes) == ops)


def test_seed_has_the_real_weights_and_intermediate_values(project):
    seed = find_seed(cut_seeds(write_model(project, LAYER_GRAPH), Random(1), ()), "MatMul", "Tanh")
    graph_case, evaluator = seed.evaluate_graph()
    (weights,), (x,) = graph_case.constants.values(), graph_case.feeds[0].values()
    assert np.array_equal(weights, WEIGHTS) and np.array_equal(x, np.abs(X))
    assert evaluator is BOUNDING_EVALUATOR
    (cropped,) = seed.crop_axes().graph_case.constants.values()
    assert np.array_equal(cropped, WEIGHTS[:12, :12])


def test_seed_with_no_error_bound_gets_simulated_rounding(project):
    seeds = cut_seeds(write_model(project, TIED_GRAPH), Random(1), ())
    graph_case, evaluator = find_seed(
        seeds, "MatMul", "Tanh", "Sub", "Sign", "Add"
    ).evaluate_graph()
    assert evaluator.make_case(graph_case, "graph").has_derived_tolerance


def test_model_without_the_requested_operator_is_a_usage_error(project, capsys):
    with pytest.raises(UsageError, match="no model of --cases gives a seed"):
        cut_seeds(write_model(project, LAYER_GRAPH), Random(1), ["Conv"])
    assert "no subgraph has Conv" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("graph", [LAYER_GRAPH, TIED_GRAPH], ids=["bounded", "simulated"])
@pytest.mark.longest
def test_fault_in_a_model_gives_a_finding_that_fails_only_on_the_faulty_backend(project, graph):
    write_model(project, graph)
    command = configure_fuzz_target(project, WRONG_TANH_FAULT, budget=3)
    project(*command, "--cases=m", "--out=f", status=1)
    (report,) = project.directory.glob("f/Culprit*/report.md")
    assert "cut from m" in report.read_text()
    project("run", "faulty", "ort-cpu", f"--cases={report.parent}", status=1)
    outcomes = [[*project.read_outcomes(name).values()] for name in ("faulty", "ort-cpu")]
    assert outcomes == [["mismatch"], ["pass"]]
