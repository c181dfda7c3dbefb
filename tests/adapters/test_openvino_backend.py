"""The OpenVINO adapter's refusals and its matching of inputs."""

import pytest
from case_directories import write_case
from serialized_files import make_old_model

GRID_SAMPLE_GRAPH = """
(float[1, 1, 2, 2, 2] x, float[1, 2, 2, 2, 3] grid) => (float[1, 1, 2, 2, 2] y) {
    y = GridSample(x, grid)
}
"""


@pytest.mark.longest
@pytest.mark.slow
def test_openvino_rank_limit_is_refusal(project):
    project.write("models/grid.onnx", make_old_model(GRID_SAMPLE_GRAPH, opset=20))
    project("run", "openvino", "--cases=models")
    result = project.read_results()["grid"]
    assert result["outcome"] == "unsupported" and "only supported for 4D" in result["message"]


@pytest.mark.slow
def test_unused_input_does_not_shift_other_inputs(project):
    write_case(
        project,
        "net",
        """(float[2] unread, float[2] x, float[2] w) => (float[2] y, float[2] z)
            { y = Identity(w) z = Neg(x) }""",
    )
    project("run", "openvino", "--cases=net", "--against=ort-cpu")
    assert project.read_outcomes()["net"] in ("pass", "unsupported")
