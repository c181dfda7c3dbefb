"""Tests of matching a failure to a case that the expectations hold as failing."""

import ml_dtypes
import numpy as np
import pytest
from fuzzing_setup import make_fuzz_job
from msgspec.structs import replace
from reduction_setup import make_graph_case, make_ort_backend, shrink_and_diagnose, start_scheduler
from support import FAKES_DIRECTORY

from onnx_matrix.cases.selection import Selection
from onnx_matrix.config.project import find_project
from onnx_matrix.expectations.file import load_effective_expectations
from onnx_matrix.fuzzing.expected import ExpectedFailures

DIVISION = "({0}[2] x, {0}[2] z) => ({0}[?] y) <{0}{1} c = {{1}}> {{ t = Div(c, x) y = Mul(t, z) }}"
POOL = "(float[1, 1, 1, 2] x) => (float[1, 1, 1, 1] y) { y = MaxPool<kernel_shape = [1, 2]>(x) }"


def find_expected_case(scheduler, graph_case, edit_entry=lambda entry: entry, suite="found"):
    """Return the id of the case of `suite` that `graph_case` duplicates, or None."""
    entries = [
        edit_entry(entry)
        for entry in load_effective_expectations(find_project(), "ort-cpu").expect
        if all(case.startswith(f"{suite}/") for case in entry.cases)
    ]
    job = make_fuzz_job(make_ort_backend(), entries)
    context = scheduler.provenance.environment.get_run_context(Selection())
    diagnosis = shrink_and_diagnose(scheduler, graph_case)
    result = ExpectedFailures(job, context, scheduler).find_same_failure(diagnosis)
    return result and result.case


def test_failure_is_known_only_if_a_pinned_case_needs_the_same_traits():
    operands = {"x": np.int32([4, 5]), "z": np.int32([8, -15])}
    integer_case = make_graph_case(DIVISION.format("int32", ""), **operands)
    floats = {name: np.float32(x) for name, x in operands.items()}
    rank_case = make_graph_case(DIVISION.format("float", "[1, 1]"), **floats)

    def change_pins(entry):
        return replace(entry, pins=tuple(replace(x, pin="0a 0000000b") for x in entry.pins))

    with start_scheduler(make_ort_backend()) as scheduler:
        assert find_expected_case(scheduler, integer_case) == "found/test_reciprocal_times"
        assert not find_expected_case(scheduler, rank_case)
        assert not find_expected_case(scheduler, integer_case, change_pins)
        assert not find_expected_case(scheduler, integer_case, lambda x: replace(x, pins=()))


@pytest.mark.parametrize(
    ("output", "x", "expected"),
    [
        ("y", [-np.inf, -np.inf], "found/test_max_pool_of_minus_infinity"),
        ("np.minimum(y, 2)", [1, 3], None),
    ],
)
def test_new_fault_in_an_operator_with_a_known_one_is_not_known(output, x, expected):
    backend = replace(
        make_ort_backend(),
        adapter=str(FAKES_DIRECTORY / "faulty_ort.py"),
        options={"output": output},
        levels={},
        lossy={},
    )
    graph_case = make_graph_case(POOL, x=np.float32([[[x]]]))
    with start_scheduler(backend) as scheduler:
        # The known case keeps its pin, and shrinking its values would end at the new fault.
        assert find_expected_case(scheduler, graph_case) == expected


def make_col2im_case(rank):
    graph = {
        2: """(float[1, 4, 9] x) => (float[1, 1, 3, 3] y) <int64[2] i = {3, 3}, int64[2] b = {2, 2}>
            { y = Col2Im<dilations = [2, 2], pads = [2, 2, 0, 0]>(x, i, b) }""",
        3: """(float[1, 4, 36] x) => (float[1, 1, 3, 3, 3] y)
            <int64[3] i = {3, 3, 3}, int64[3] b = {2, 2, 1}>
            { y = Col2Im<dilations = [2, 2, 2], pads = [2, 2, 1, 0, 0, 0]>(x, i, b) }""",
    }[rank]
    x = np.resize(np.float32([1, 2, 3, 4, 5]), (1, 4, 9 if rank == 2 else 36))
    return make_graph_case(graph, 18, x=x)


def make_global_pool_case(value):
    graph = "(float[1, 1, 1] x) => (float[1, 1, 1] y) { y = GlobalMaxPool(x) }"
    return make_graph_case(graph, x=np.float32([[[value]]]))


def make_aspect_ratio_case(axis):
    graph = """(float[1, 1] x) => (float[?, ?] y) <int64[2] sizes = {2, 3}>
        { y = Resize<axes = [%d, 1], keep_aspect_ratio_policy = "not_larger">(x, "", "", sizes) }"""
    return make_graph_case(graph % axis, 18, x=np.float32([[1]]))


@pytest.mark.slow
def test_fault_with_another_rank_sign_or_axis_than_the_known_one_is_not_known():
    pairs = [
        (make_col2im_case(2), None),
        (make_col2im_case(3), "found/test_col2im_3d_dilated"),
        (make_global_pool_case(np.inf), None),
        (make_aspect_ratio_case(0), None),
        (make_aspect_ratio_case(-2), "found/test_resize_aspect_negative_axes"),
    ]
    with start_scheduler(make_ort_backend("add_faults_beside_known_ones")) as scheduler:
        actual = [find_expected_case(scheduler, graph_case) for graph_case, _ in pairs]
    assert actual == [expected for _, expected in pairs]


def test_later_search_reuses_what_an_expected_failure_needs_only_on_the_same_build(monkeypatch):
    operands = {"x": np.int32([4, 5]), "z": np.int32([8, -15])}
    graph_case = make_graph_case(DIVISION.format("int32", ""), **operands)
    with start_scheduler(backend := make_ort_backend()) as scheduler:
        assert find_expected_case(scheduler, graph_case) == "found/test_reciprocal_times"
        monkeypatch.setattr(ExpectedFailures, "_diagnose_case", lambda *_: None)
        assert find_expected_case(scheduler, graph_case) == "found/test_reciprocal_times"
    with start_scheduler(replace(backend, env={"SETTING": "1"})) as scheduler:
        assert not find_expected_case(scheduler, graph_case)


def test_same_message_about_another_operator_is_not_known():
    graph = """(int4[1, 1, 2, 2] x) => (int4[1, 1, ?, ?] y)
        <int4 z = {1}, float s = {0.5}, float[1, 1, 1, 1] w = {1}>
        { d = DequantizeLinear(x, s, z) t = %s y = QuantizeLinear(t, s, z) }"""
    x = np.ones((1, 1, 2, 2), ml_dtypes.int4)
    with start_scheduler(make_ort_backend()) as scheduler:
        cases = [
            find_expected_case(scheduler, make_graph_case(graph % node, 21, x=x))
            for node in ("ReduceMax(d)", "Conv(d, w)")
        ]
    assert cases == ["found/test_quantized_reduce_4_bit", None]


@pytest.mark.slow
def test_attributes_that_an_expected_failure_does_not_need_are_ignored():
    graph = """(float[1, 1] x) => (float[1, 1] y) { y = ai.onnx.ml.SVMRegressor<n_supports = 1,
        coefficients = [0.5], support_vectors = [0.25], rho = [0.5],
        kernel_params = [0.5, 1.0, 2.0], post_transform = "%s">(x) }"""
    with start_scheduler(make_ort_backend()) as scheduler:
        cases = [
            find_expected_case(
                scheduler, make_graph_case(graph % x, x=np.float32([[1]])), suite="ml"
            )
            for x in ("LOGISTIC", "PROBIT")
        ]
    assert cases[0].startswith("ml/test_SVMRegressor") and not cases[1]
