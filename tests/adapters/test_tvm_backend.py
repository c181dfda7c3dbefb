"""The passes, the refusals and the output conversion of the TVM adapter."""

import pytest
from serialized_files import make_old_model
from support import select_node_cases

TRAINING_GRAPH = """
(float[4, 2, 3, 3] x) => (float[4, 2, 3, 3] y)
<float[2] scale = {1, 2}, float[2] bias = {0, 1}, float[2] mean = {5, 6}, float[2] var = {7, 8}> {
    y, running_mean, running_var = BatchNormalization<training_mode = 1>(x, scale, bias, mean, var)
}
"""


@pytest.mark.longest
@pytest.mark.slow
def test_batch_normalization_keeps_training_mode(project):
    project.write("models/training.onnx", make_old_model(TRAINING_GRAPH, opset=15))
    project("run", "tvm", "--cases=models")
    assert project.read_outcomes() == {"training": "pass"}


@pytest.mark.longest
@pytest.mark.slow
def test_scalars_computed_from_a_shape_keep_their_values_and_types(project):
    graph = """(float[n, 3] x) => (float y, int32 z, int64[2] s)
        <int64 axis = {0}, float factor = {0.3}> {
        s = Shape(x) size = Gather(s, axis) z = Cast<to = 6>(size)
        c = Cast<to = 1>(size) y = Mul(c, factor)
    }"""
    project.write("models/size.onnx", make_old_model(graph))
    project("run", "tvm", "--cases=models")
    assert project.read_outcomes() == {"size": "pass"}


@pytest.mark.longest
@pytest.mark.slow
def test_explicit_limits_are_refusals_and_other_exceptions_are_errors(project):
    expected = {
        "test_affine_grid_2d_align_corners_expanded": "unsupported",
        "test_split_variable_parts_1d_opset13": "unsupported",
        "test_top_k": "unsupported",
        "test_pow_types_int32_int32": "unsupported",
        "test_constant_pad": "error",
        "test_gemm_high_rank_transpose": "error",
    }
    project("run", "tvm", *select_node_cases(*expected))
    assert project.read_outcomes() == expected
