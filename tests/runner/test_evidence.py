"""Tests of what the records of real runs keep, and withhold, to explain a failure."""

import base64
import io
import re
import zlib

import numpy as np
import pytest
from onnx import numpy_helper
from sample_models import make_model, write_model_case
from support import configure_faulty_backends, configure_faulty_ort, select_node_cases

pytestmark = pytest.mark.slow
PRIVATE_VALUES = np.arange(7101, 7133, 2, dtype=np.float32).reshape(4, 4)
# One of those values or ten times it, to four digits or more. An error's size has only three.
PRIVATE_VALUE = re.compile(r"(?<![\w.])(71[0-3][1-9]0?(?!\w)|7\.1[0-3][1-9]e)")
IMPULSE = np.pad(np.ones((1, 1), np.float32), 3)
COPYING_GRAPHS = {
    "matmul": ("y = MatMul(x, w)", np.eye(4)),
    "gemm": ("y = Gemm<alpha = 10.0>(x, w)", np.eye(4)),
    "conv": (
        "a = Unsqueeze(x, axes) k = Unsqueeze(w, axes) c = Conv(a, k) y = Squeeze(c, axes)",
        IMPULSE,
    ),
    "mul": ("y = Mul(x, w)", np.ones((4, 4))),
    "add": ("s = Add(x, w) d = Cast<to = 11>(s) y = Cast<to = 1>(d)", np.zeros((4, 4))),
    "echo": ("y = Mean(x, x)", PRIVATE_VALUES),
}
ZEROS_AND_OFFSETS = "np.where(np.arange(y.size).reshape(y.shape) % 2, 0, y * 1.5)"


def write_copying_models(project):
    """Write models whose outputs are PRIVATE_VALUES, and return the options that select them."""
    for name, (nodes, values) in COPYING_GRAPHS.items():
        signature = "(float[m, m] x) => (float[4, 4] y) <int64[2] axes = {0, 1}>"
        model = make_model(f"{signature} {{ {nodes} }}")
        model.graph.initializer.append(numpy_helper.from_array(PRIVATE_VALUES, "w"))
        project.write(f"own/{name}/model.onnx", model.SerializeToString())
        np.savez(buffer := io.BytesIO(), x=np.float32(values))
        project.write(f"own/{name}/data.npz", buffer.getvalue())
    return ["--cases=own", "-n1"]


def read_reports(project):
    """Return the text of each file under reports/ by name, with the page's evidence unpacked."""
    paths = filter(lambda path: path.is_file(), (project.directory / "reports").rglob("*"))
    texts = {str(path.relative_to(project.directory)): path.read_text() for path in paths}
    encoded = re.search(r'id="evidence">([^<]*)', texts["reports/index.html"])[1]
    page = texts["reports/index.html"].replace(encoded, "")
    return texts | {
        "reports/index.html": page + zlib.decompress(base64.b64decode(encoded)).decode()
    }


def test_no_output_quotes_weights_or_inputs_unless_they_are_requested(project):
    configure_faulty_ort(project, subject={"output": ZEROS_AND_OFFSETS})
    selection = write_copying_models(project)
    texts = {"run": project("run", "subject", *selection, status=1).text}
    texts |= {"report": project("report", "--json", status=1).text, **read_reports(project)}
    assert {"reports/junit.xml", "reports/summary.md", "reports/models.csv"} < texts.keys()
    assert not [name for name, text in texts.items() if PRIVATE_VALUE.search(text)]
    assert texts["run"].count("--show-values shows the hidden values") == len(COPYING_GRAPHS)
    project("run", "subject", *selection, "--show-values", status=1)
    for result in project.read_results().values():
        assert PRIVATE_VALUE.search(result["message"])
        assert all(
            map(PRIVATE_VALUE.match, np.ravel(result["error_maps"][0]["window"]["expected"]))
        )


def test_built_in_failure_has_values_and_a_pass_has_no_evidence(project):
    write_model_case(project, "own/top", "(float[9, 8] x) => (int64[1, 8] y) { y = ArgMax(x) }")
    configure_faulty_ort(project, subject={"output": "y + 1 if y.dtype == np.float32 else y"})
    selection = [*select_node_cases("test_abs"), "--include=top$", "--cases=own"]
    project("run", "subject", *selection, status=1)
    results = project.read_results()
    assert results["top"]["outcome"] == "pass" and not {"graph", "error_maps"} & {*results["top"]}
    assert results["top"]["measures"]["limit"] == "equality"
    assert "values" in results["test_abs"]["graph"]["tensors"][0]
    window = results["test_abs"]["error_maps"][0]["window"]
    assert np.allclose(np.float32(window["actual"]), np.float32(window["expected"]) + 1, atol=0.01)


def test_map_of_a_wrong_structure_names_both_structures(project):
    configure_faulty_backends(project, subject="list")
    project("run", "subject", *select_node_cases("test_abs"), status=1)
    (error_map,) = project.read_results()["test_abs"]["error_maps"]
    assert error_map["actual_type"] == "a sequence of 3"
    assert error_map["expected_type"] == "float32[3,4,5]"


@pytest.mark.longest
def test_built_in_case_has_the_same_graph_from_the_cache_unless_the_message_differs(project):
    options = select_node_cases("test_softsign_expanded_ver18")
    graphs = []
    for op in ("Abs", "Div", "Abs"):
        configure_faulty_ort(project, subject={"inputs": f"int('while running {op} node')"})
        project("run", "subject", *options, status=1)
        (result,) = project.read_results().values()
        graphs.append(graph := result["graph"])
        assert [graph["nodes"][index]["op"] for index in graph["marked_nodes"]] == [op]
    assert graphs[0] == graphs[2]
