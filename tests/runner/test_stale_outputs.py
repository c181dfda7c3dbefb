"""Tests of outputs that depend on an earlier call, in a model with one set of inputs."""

import numpy as np
import pytest
from qualification_setup import QUALIFY_MODELS
from sample_decoders import write_decoders
from sample_models import make_model, serialize_tensor, write_tanh_models
from support import configure_faulty_ort

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import DataSet
from onnx_matrix.execution.varied_inputs import iterate_varied_data_sets

REPEATED_CASE = Case(id="m", suite="models", is_repeated=True)


def list_variations(*inputs):
    data = DataSet(list(inputs), None, {})
    return [item.inputs for item in iterate_varied_data_sets(REPEATED_CASE, [data])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "output",
    [
        pytest.param("memory.setdefault(0, y)", id="first output"),
        pytest.param(
            "y if call < 2 else memory.setdefault(0, y)", id="captured", marks=pytest.mark.longest
        ),
        pytest.param(
            "np.copyto(buffer := memory.setdefault(0, y), y, where=y > 0) or buffer",
            id="buffer is not cleared",
            marks=pytest.mark.longest,
        ),
    ],
)
def test_stale_output_is_a_mismatch_on_one_data_set(project, output):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": output})
    text = project("run", "subject", "--cases=models", "--include=stored|inputs", status=1).text
    assert project.read_outcomes() == {"stored": "mismatch", "inputs": "mismatch"}
    assert "after a call on other inputs" in text


@pytest.mark.slow
def test_model_that_rejects_or_ignores_the_varied_inputs_passes(project):
    cases = {
        "rejects": ("(int64[2] x) => (float[n] y) <float[3] t = {1, 2, 3}> "
                    "{ a, b = Split(t, x) s = Constant<value = int64[1] {2}>() "
                    "y = Reshape(a, s) }", np.int64([2, 1])),
        "ignores": ("(float[n, 4] x) => (float[n, 1] y) { y = ReduceMax<axes = [1]>(x) }",
                    np.float32([[1, 5, 2, 3], [0, 1, 7, 2]])),
    }  # fmt: skip
    for name, (graph, x) in cases.items():
        project.write(f"models/{name}/model.onnx", make_model(graph).SerializeToString())
        project.write(f"models/{name}/input_0.pb", serialize_tensor(x))
    project("run", "ort-cpu", "--cases=models", status=0)
    assert set(project.read_outcomes().values()) == {"pass"}


@pytest.mark.slow
def test_crash_on_the_varied_inputs_counts_only_if_they_are_valid(project):
    table = "<float[1, 2] t = {1, 2}>"
    graphs = {
        "valid": "(int64[2] x) => (int64[2] y) { y = Neg(x) }",
        "invalid": "(int64[2] x) => (float[n] y, float[m] z) <float[3] t = {1, 2, 3}> "
        "{ y, z = Split(t, x) }",
        "unused": "(int64[2] x) => (int64[2] y) <float[3] t = {1, 2, 3}> "
        "{ a, b = Split(t, x) y = Neg(x) }",
        "static": f"(int64[2] x) => (float[2, 2] y) {table} {{ y = Tile(t, x) }}",
        "symbol": f"(int64[n] x) => (float[n, m] y) {table} {{ y = Tile(t, x) }}",
        "inner": f"(int64[2] x) => (float[?, ?] y) {table[:-1]}, float[2, 2] a> "
        "{ a = Tile(t, x) y = Neg(a) }",
        "dynamic": f"(int64[2] x) => (float[n, m] y) {table} {{ y = Tile(t, x) }}",
    }
    for name, graph in graphs.items():
        project.write(f"models/{name}/model.onnx", make_model(graph).SerializeToString())
        project.write(f"models/{name}/input_0.pb", serialize_tensor(np.int64([2, 1])))
    configure_faulty_ort(project, subject={"inputs": "x if x[0][0] == 2 else os.abort()"})
    text = project("run", "subject", "--cases=models", status=1).text
    assert project.read_outcomes() == {
        name: "crash" if name in ("valid", "dynamic") else "pass" for name in graphs
    }
    assert "on other valid values of its inputs" in text


@pytest.mark.slow
def test_error_on_stored_inputs_in_a_model_that_got_other_inputs_first_is_reported(project):
    graph = "(float[n, 4] x) => (float[n, 4] y) { y = Sign(x) }"
    project.write("models/m/model.onnx", make_model(graph).SerializeToString())
    project.write("models/m/input_0.pb", serialize_tensor(np.float32([[1, 5, 2, 3]])))
    inputs = "x if memory.setdefault(0, x[0][0, 0]) == 1 or x[0][0, 0] != 1 else 1 / 0"
    configure_faulty_ort(project, subject={"inputs": inputs})
    text = project("run", "subject", "--cases=models", status=1).text
    assert list(project.read_outcomes().values()) == ["error"]
    assert "after a call on other inputs, ZeroDivisionError" in text


@pytest.mark.parametrize(
    "x", [np.arange(6).reshape(2, 3), np.ones(4, "float16"), np.zeros(3), np.array(["a", "b"], "O")]
)
def test_only_the_values_of_the_largest_inputs_are_varied(x):
    data = DataSet([x, axis := np.int64([1])], None, {})
    varied, same_axis = next(iterate_varied_data_sets(REPEATED_CASE, [data, data])).inputs
    assert (varied.dtype, varied.shape) == (x.dtype, x.shape) and (varied != x).any()
    assert same_axis is axis
    other = data._replace(inputs=[varied, axis])
    assert not list(iterate_varied_data_sets(REPEATED_CASE, [data, other]))


def test_variation_stays_in_range_and_is_no_permutation():
    random = np.random.default_rng(0)
    for dtype in ("float16", "float32", "uint8", "int8", "int32", "int64"):
        x = random.uniform(0, 100, (6, 2)).astype(dtype)
        ((varied,),) = list_variations(x)
        assert x.min() <= varied.min() and varied.max() <= x.max()
        assert sorted(varied.flat) != sorted(x.flat)
        assert dtype not in ("int32", "int64") or (varied <= x).all()
    (([item],),) = list_variations([np.float32([3e38, -3e38])])
    assert np.isfinite(item).all()


def test_step_becomes_zero_only_in_the_last_variation():
    assert list_variations(np.array(10), np.array(1)) == [[5, 1], [10, 0]]


@pytest.mark.slow
def test_repeated_first_input_is_a_mismatch_whatever_the_largest_input_is(project):
    x = np.float32([1, 5, 2, 3])
    table = "<float[4] t = {3, 1, 4, 9}>"
    cases = {
        "mean": ("(float[4] x) => (float[1] y) { y = ReduceMean(x) }", x),
        "runs": ("(float[4] x) => (float[4] y) { y = Neg(x) }", x),
        "mask": ("(float[4] x, bool[2, 4] m) => (float[2, 4] y) { n = Neg(x) y = Where(m, x, n) }",
                 x, np.ones((2, 4), bool)),
        "ignored": ("(float[4] x, float[8] z) => (float[4] y) { y = Neg(x) }", x, np.tile(x, 2)),
        "bag": (f"(int64[3] i) => (float[1] y) {table} {{ e = Gather(t, i) y = ReduceMean(e) }}",
                np.int64([0, 3, 1])),
    }  # fmt: skip
    for name, (graph, *inputs) in cases.items():
        project.write(f"tree/{name}/model.onnx", make_model(graph).SerializeToString())
        for index, value in enumerate(inputs):
            project.write(f"tree/{name}/input_{index}.pb", serialize_tensor(value))
    project.write("tree/runs/data.json", '{"runs": 2}')
    write_decoders(project, "plain")
    prompt = {"input_ids": [[5, 6, 7], [0, 8, 9]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    np.savez(project.directory / "tree/plain/prompt.npz", **prompt)
    configure_faulty_ort(project, subject={"inputs": "memory.setdefault(0, x)"})
    project("run", "ort-cpu", "subject", "--cases=tree", "-n1", status=1)
    for backend, outcome in (("ort-cpu", "pass"), ("subject", "mismatch")):
        assert project.read_outcomes(backend) == dict.fromkeys([*cases, "plain"], outcome)


@pytest.mark.longest
@pytest.mark.slow
def test_backend_that_repeats_its_first_output_does_not_qualify(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "memory.setdefault(0, y)"})
    text = project(*QUALIFY_MODELS, "--include=stored", status=1).text
    assert "after a call on other inputs" in text
    project("reduce", "subject", "--cases=models/stored", "--out=bug", status=0)
    assert "may not show the failure" in project.read("bug/report.md")


@pytest.mark.slow
def test_tolerance_that_only_the_call_after_other_inputs_needs_is_recorded(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "y * (1.002 if call > 4 else 1)"})
    entry = '[[tolerance]]\ncases = ["inputs"]\nrtol = 0.005\nreason = "drift"'
    project.write("expectations/subject.toml", entry)
    project("run", "subject", "--cases=models", "--include=inputs", status=0)
    assert project.read_results("subject")["inputs"]["relaxed_limits"] == [0.005, 0]
