"""The search for generated inputs that can reveal a fault."""

import pytest
from case_directories import write_case
from support import configure_faulty_backends


@pytest.mark.slow
@pytest.mark.longest
def test_alternative_inputs_are_tried_and_saved_on_failure(project):
    graphs = {
        "rare": "(float[n, 9] x) => (float[n, 9] y) <float k = {7}> { a = Sub(x, k) y = Relu(a) }",
        "never": "(float[n, 9] x) => (float[n, 9] y) { a = Abs(x) b = Neg(a) y = Relu(b) }",
        "tall": """(float[n, 3, h, 4] x) => (float[n, 576] y) <int64[2] s = {0, 576}>
            { a = Reshape(x, s) y = Neg(a) }""",
    }
    for name, graph in graphs.items():
        write_case(project, f"tree/{name}", graph)
    project("run", "reference", "--cases=tree", "--against=ort-cpu", status=0)
    results = project.read_results()
    assert project.read_outcomes() == {"rare": "pass", "never": "unverified", "tall": "pass"}
    assert (
        "can show no fault" in results["never"]["message"]
        and "48" in results["tall"]["notes"]["generated"]
    )

    configure_faulty_backends(project, mine="negates")
    output = project("run", "mine", "--cases=tree/tall", "--against=ort-cpu", status=1).text
    saved_inputs = project.read_results("mine")["tall"]["notes"]["kept"]
    assert "on generated inputs" in output and saved_inputs in output
    project(
        "run", "mine", "--cases=tree/tall", "--against=ort-cpu", "--inputs", saved_inputs, status=1
    )
