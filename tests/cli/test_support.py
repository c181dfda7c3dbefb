import json

import msgspec
import pytest
from sample_records import make_result, store_record
from support import FAKES_DIRECTORY, ROOT

from onnx_matrix import Support

# The expanded Mish needs both Softplus and Tanh, and the expanded Softplus needs Exp.
SELECTION = (
    "^test_(abs|mul|add|log|gelu_tanh_1|tanh|mish_expanded"
    "|(exp|softplus)(_example)?(_expanded_ver18)?|relu_expanded_ver18)$"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "message",
    ["cannot load the model", pytest.param("no kernel for {}", marks=pytest.mark.longest)],
)
def test_removed_operators_are_ranked_first(project, message):
    removed = {"Tanh", "Softplus", "Exp"}
    project.configure_backend(
        "reduced",
        extends="ort-cpu",
        adapter=str(FAKES_DIRECTORY / "reduced_ort.py"),
        options={"removed": sorted(removed), "message": message},
    )
    project("run", "reduced", "--suite=node", f"--include={SELECTION}", "-n1", status=1)
    graphs = [set(result["facts"]["ops"]) for result in project.read_results().values()]
    counts = {op: sum(ops & removed == {op} for ops in graphs) for op in removed}
    assert len(set(counts.values())) == 3
    support = json.loads(project("support", "reduced", "--json", status=0).text)
    assert [(gap["name"], len(gap["unlocked_cases"])) for gap in support["gaps"]] == sorted(
        counts.items(), key=lambda item: -item[1]
    )
    entries = {(item["operator"], item["types"].get("T")): item for item in support["entries"]}
    assert entries["Tanh", "float32"]["status"] == "unsupported"
    assert entries["Abs", "float32"]["max_ulps"] == 0 < entries["Gelu", "float32"]["max_ulps"]


def test_incomplete_record_is_marked_and_exits_3(project):
    results = [make_result("node/test_abs"), make_result("node/test_det", "unsupported", op="Det")]
    store_record(project, "ort-cpu", results, cases=3)
    text = project("support", "ort-cpu", status=3).text
    assert "The record is incomplete" in text and "\nDet " in text


def test_models_that_cannot_be_loaded_are_counted_apart_and_named(project):
    model = {"op": "", "suite": "models", "needs_proof": True}
    broken = make_result("secret/net", "invalid", "not an ONNX model", **model)
    store_record(project, "ort-cpu", [make_result("good", **model), broken])
    text = project("support", "ort-cpu", status=0).text
    assert "0 cases and 1 model\n" in text and "impossible to load: 1 model." in text
    assert "secret/net is invalid: not an ONNX model" in text
    document = json.loads(project("support", "ort-cpu", "--json", status=0).text)
    assert document["invalid_models"] == [{"case": "secret/net", "message": "not an ONNX model"}]
    assert "secret" not in project("support", "ort-cpu", "--markdown", status=0).text


def test_missing_record_names_the_command_that_makes_one(project):
    assert "onnx-matrix run ort-cpu" in project("support", "ort-cpu", status=2).text


def test_stored_document_keeps_every_field():
    stored = (ROOT / "tests/formats/1-json/support.json").read_bytes()
    support = msgspec.json.decode(stored, type=Support)
    assert support.format == 1 and support.gaps and support.entries and support.blocked_models
    assert json.loads(msgspec.json.encode(support)).items() >= json.loads(stored).items()
