"""Tests of the rule for each output: unspecified values, masks and overrides."""

import numpy as np
import pytest
from output_comparison import compare_graph_outputs, get_model_outcome, make_float32

from onnx_matrix.cases.case import Case, OutputOverrides
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.comparison.noise import Noise
from onnx_matrix.comparison.outputs import compare_outputs


@pytest.mark.parametrize(
    ("actual", "outcome"), [((7, 0), "pass"), ((7, 255), "unverified"), ((8, 0), "mismatch")]
)
def test_out_of_range_cast_is_unverified_unless_a_defined_value_differs(actual, outcome):
    graph = "(float[2] x) => (uint8[2] y) { y = Cast<to = 2>(x) }"
    assert (
        compare_graph_outputs(graph, [make_float32(7, 256)], [np.uint8([7, 0])], [np.uint8(actual)])
        == outcome
    )


def test_mask_and_output_overrides_replace_the_default_rule():
    expected = np.random.default_rng(0).standard_normal((2, 5, 30), np.float32)
    mask = np.int64([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    wrong_where_masked = np.where(mask[..., None], expected, 7)
    assert get_model_outcome(wrong_where_masked, expected) == "mismatch"
    assert get_model_outcome(wrong_where_masked, expected, inputs=[mask], mask_input=0) == "pass"
    for overrides in (
        OutputOverrides(cosine=0.999),
        OutputOverrides(top_k=3),
        OutputOverrides(rtol=1.1),
    ):
        assert (
            get_model_outcome(2 * expected, expected, overrides=overrides),
            get_model_outcome(-expected, expected, overrides=overrides),
        ) == (
            "pass",
            "mismatch",
        )
    assert (
        get_model_outcome(expected + 1e-6, expected, overrides=OutputOverrides(atol=1e-7))
        == "mismatch"
    )
    assert (
        get_model_outcome(-expected, expected, overrides=OutputOverrides(ignore=True))
        == "unverified"
    )


def test_vacuous_top_k_or_all_zero_mask_does_not_pass():
    expected = np.float32([[3, 2, 1]])
    assert (
        get_model_outcome(0 * expected, expected, overrides=OutputOverrides(top_k=1)) == "mismatch"
    )
    assert get_model_outcome(-expected, expected, overrides=OutputOverrides(top_k=3)) == "mismatch"
    assert (
        get_model_outcome(-expected, expected, inputs=[np.int64([0])], mask_input=0) == "unverified"
    )


def test_output_below_the_noise_floor_does_not_hide_another_that_is_too_far_off():
    case = Case(id="", suite="", has_derived_tolerance=True)
    y = np.linspace(-1, 1, 1000, dtype=np.float32)
    data_sets = [
        DataSet([], [y, y], {}, None, [Noise(np.full(1000, deviation)), Noise(np.full(1000, 1e-3))])
        for deviation in (10, 1e-3)
    ]
    outputs = [[y + np.float32(70) * (np.arange(1000) == 0), y + np.float32(2e-3)], [y, y]]
    comparison = compare_outputs(outputs, case, CaseData(b"", ["a", "b"], data_sets))
    assert comparison.unverified_reason == "noise"
