"""Tests of which runs of the reference are kept, and of the limits on them."""

import numpy as np
import pytest
from sample_models import make_model

from onnx_matrix.cases.case import Case, FileSource, InMemorySource
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.loading import open_case
from onnx_matrix.oracles import exact_cache
from onnx_matrix.oracles.exact_cache import ExactCache
from onnx_matrix.system import cache, memos

CASE = Case(id="m", suite="models")


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "get_cache_directory", lambda: tmp_path)


def make_content(model=b"model", value=0):
    return CaseData(model, ["y"], [DataSet([np.float32([value])], None, {})])


def test_run_is_kept_only_for_its_model_inputs_and_kind():
    ExactCache(CASE, make_content()).store_runs("exact", {0: "run"}, 0.01)
    assert ExactCache(CASE, make_content()).load_run("exact", 0) == "run"
    assert ExactCache(CASE, make_content()).load_run("noise", 0) is None
    for other in (make_content(b"other"), make_content(value=-0.0)):
        assert ExactCache(CASE, other).load_run("exact", 0) is None


def test_run_is_not_kept_if_the_model_is_replaced_while_it_is_open(tmp_path):
    model = make_model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with open_case(Case(id="m", suite="models", source=FileSource(bytes(path)))) as opened:
        ExactCache(*opened).store_runs("before", {0: "run"}, 1)
        model.graph.node[0].op_type = "Relu"
        path.write_bytes(model.SerializeToString())
        ExactCache(*opened).store_runs("after", {0: "run"}, 1)
        assert [ExactCache(*opened).load_run(x, 0) for x in ("before", "after")] == ["run", None]


def test_quick_run_of_a_candidate_in_memory_is_not_kept():
    case = Case(id="m", suite="fuzz", source=InMemorySource(content := make_content()))
    ExactCache(case, content).store_runs("exact", {0: "run"}, 0.01)
    assert not cache.list_section_entries(memos.SECTION)


def test_eviction_limits_the_entries_that_no_process_uses(tmp_path, monkeypatch):
    for index in range(5):
        (entry := tmp_path / memos.SECTION / str(index)).mkdir(parents=True)
        (entry / ".onnx-matrix").touch()
    monkeypatch.setattr(exact_cache, "_MAX_ENTRY_COUNT", 3)
    monkeypatch.setattr(exact_cache, "_STORES_PER_EVICTION", 1)
    ExactCache(CASE, make_content()).store_runs("exact", {0: "run"}, 1)
    assert len(cache.list_section_entries(memos.SECTION)) == 3
    assert ExactCache(CASE, make_content()).load_run("exact", 0) == "run"


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:4096] + bytes(4096) + data[8192:],
        lambda data: data[:-1],
        lambda data: bytes(4),
        lambda data: b"",
    ],
)
def test_corrupt_run_is_not_loaded(tmp_path, corrupt):
    ExactCache(CASE, make_content()).store_runs("exact", {0: np.ones(4096)}, 1)
    (path,) = tmp_path.glob(f"{memos.SECTION}/*/[0-9a-f]*")
    path.write_bytes(corrupt(path.read_bytes()))
    assert ExactCache(CASE, make_content()).load_run("exact", 0) is None
