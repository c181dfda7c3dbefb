"""Conversion of values that ONNX Runtime cannot take or return as numpy arrays."""

import pytest
from sample_models import make_model
from serialized_files import make_old_model
from support import select_node_cases

CAST_GRAPH = """
(float[3] x) => (float[3] y, bfloat16[3] z) { z = Cast<to = 16>(x) y = Cast<to = 1>(z) }
"""


def test_every_value_kind_passes_through_onnx_runtime(project):
    names = [
        "test_string_concat_utf8",
        "test_strnormalizer_export_monday_casesensintive_upper",
        "test_clip_example",
        "test_reduce_sum_empty_set",
        "test_sequence_insert_at_front",
        "test_identity_opt",
        "test_loop16_seq_none",
        *(
            f"test_cast_{element_type}_to_FLOAT"
            for element_type in ("BFLOAT16", "FLOAT8E5M2", "INT4", "UINT2")
        ),
        *(
            f"test_cast_FLOAT_to_{element_type}"
            for element_type in ("BFLOAT16", "FLOAT8E5M2", "INT4", "UINT2")
        ),
    ]
    project("run", "ort-cpu", *select_node_cases(*names), status=0)
    assert project.read_outcomes() == dict.fromkeys(names, "pass")


@pytest.mark.slow
def test_ort_before_1_23_returns_bfloat16(project):
    project.write("models/cast.onnx", make_old_model(CAST_GRAPH))
    project("run", "ort-cpu@1.22.1", "--cases=models", "--against=reference", status=0)
    assert project.read_outcomes() == {"cast": "pass"}


def test_string_and_bfloat16_outputs_are_returned_together(project):
    graph = """(string[2] s) => (bfloat16[2] y, string[2] t)
        { e = Equal(s, s) y = Cast<to = 16>(e) t = Identity(s) }"""
    project.write("net.onnx", make_model(graph, opset=19).SerializeToString())
    project("run", "ort-cpu", "--cases=net.onnx", "--against=reference", status=0)
    assert project.read_results()["net"]["stage"] == "compare"


@pytest.mark.slow
def test_sequence_beside_a_bfloat16_output_is_unsupported(project):
    graph = """(float[2] x) => (bfloat16[2] y, seq(float[2]) z)
        { y = Cast<to = 16>(x) z = SequenceConstruct(x) }"""
    project.write("net.onnx", make_model(graph, opset=19).SerializeToString())
    project("run", "ort-cpu", "--cases=net.onnx", "--against=reference")
    result = project.read_results()["net"]
    assert result["outcome"] == "unsupported"
    assert "returns only tensors" in result["message"]
