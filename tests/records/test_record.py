"""Tests of reading records and their trend."""

from sample_records import make_result, store_record
from support import select_node_cases

from onnx_matrix.records.record import read_record, read_trend


def test_truncated_or_inconsistent_record_is_incomplete(project):
    store_record(project, "old", [make_result("a"), make_result("b")])
    path = store_record(project, "new", [make_result("a"), make_result("b")])
    header, first, _, ending = path.read_bytes().splitlines(keepends=True)
    for corrupted in (header + first, header + first + ending, header + first + first + ending):
        path.write_bytes(corrupted)
        assert "incomplete" in project("compare", "old", "new", status=3).text


def test_trend_includes_only_archived_runs_of_the_same_cases(project):
    for cases in (["test_abs", "test_neg"], ["test_abs"], ["test_abs", "test_neg"]):
        project("run", "ort-cpu", *select_node_cases(*cases), status=0)
    assert [point.passes for point in read_trend(read_record(project.find_record_path()))] == [2, 2]
