"""`onnx-matrix debug`."""

import subprocess

from support import get_fake_adapter, select_node_cases


def test_debug_runs_one_case_under_pdb(project):
    process = project.start(
        "debug", get_fake_adapter("OneNan"), *select_node_cases("test_abs"), stdin=subprocess.PIPE
    )
    process.stdin.write("p model.graph.name, data_sets[0][0][0].shape\nc\n")
    output = project.finish(process, status=1).text
    assert "('test_abs', (3, 4, 5))" in output and "worst at [1,2,3]: actual nan" in output
    assert "takes one case" in project("debug", "ort-cpu", "--op", "Add", status=2).text
