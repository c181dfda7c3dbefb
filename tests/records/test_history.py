"""Tests of merging a partial run into the current record, and of archiving earlier records."""

import pytest
from sample_models import make_case_files, write_files
from support import (
    configure_faulty_backends,
    get_fake_adapter,
    parse_printed_command,
    select_node_cases,
)

import onnx_matrix

pytestmark = pytest.mark.slow
THREE_CASES = select_node_cases("test_abs", "test_neg", "test_relu")


def make_faulty_table(substring):
    """Return the table of a backend that returns zeros if a graph's name contains `substring`."""
    return {"options": {"fault": "zeros", "only": substring}}


@pytest.mark.longest
@pytest.mark.slow
def test_rerun_of_one_case_is_merged_into_the_complete_record(project):
    configure_faulty_backends(project, subject="good")
    project("run", "subject", *THREE_CASES, status=0)
    configure_faulty_backends(project, subject=make_faulty_table("e"))
    rerun_arguments = parse_printed_command(
        project("run", "subject", *THREE_CASES, status=1).text, "again"
    )
    for _ in range(2):
        project(*rerun_arguments, status=1)
        assert list(project.read_outcomes().values()) == ["mismatch"] * 3
        assert "Regressions: 3" in project("compare", "subject", status=1).text

    configure_faulty_backends(project, subject="good")
    project(*rerun_arguments, status=0)
    text = project("report", status=1).text
    assert "1 result from the last run, and 2 from" in text and "mixture of builds" in text
    assert "combines runs" in project.read("reports/summary.md")
    assert 'tests="3"' in project.read("reports/junit.xml")
    assert "Regressions: 2" in project("compare", "subject", status=1).text


@pytest.mark.longest
@pytest.mark.slow
def test_partial_reruns_do_not_evict_the_complete_record(project, monkeypatch):
    configure_faulty_backends(project, subject="good")
    write_files(project, make_case_files("tree/a/") | make_case_files("tree/b/"))
    monkeypatch.chdir(project.directory)
    onnx_matrix.run("subject", cases="tree")
    complete_record = project.find_record_path().read_bytes()
    for _ in range(13):
        assert len(onnx_matrix.run("subject", cases="tree", include="^a$").results) == 1

    archived = [path.read_bytes() for path in project.directory.glob("reports/subject/history/*")]
    assert (
        complete_record in archived
        and len(archived) <= 11
        and set(project.read_outcomes()) == {"a", "b"}
    )


def test_deleted_model_is_dropped_from_the_record_and_other_suites_remain(project):
    configure_faulty_backends(project, subject="good")
    write_files(project, make_case_files("tree/a/") | make_case_files("tree/b/"))
    project("run", "subject", *select_node_cases("test_abs"), status=0)
    project("run", "subject", "--cases", "tree", status=0)
    (project.directory / "tree/b/model.onnx").unlink()
    project("run", "subject", "--cases", "tree", status=0)
    assert set(project.read_outcomes()) == {"a", "test_abs"}


def test_failed_run_does_not_discard_earlier_results(project):
    configure_faulty_backends(project, subject="good")
    project("run", "subject", *THREE_CASES, status=0)
    project("run", "subject", *THREE_CASES, "--python", "/no/python", status=3)
    project("run", "subject", *select_node_cases("test_abs"), status=0)
    assert len(project.read_outcomes()) == 3
    project("report", status=0)


def test_shard_can_be_joined_after_a_partial_rerun(project):
    configure_faulty_backends(project, subject="good")
    for index in (1, 2):
        project(
            "run", "subject", *THREE_CASES, f"--shard={index}/2", f"--out=shards/{index}", status=0
        )
    project("run", "subject", *select_node_cases("test_abs"), "--out=shards/1", status=0)
    project("report", "shards", "--out=all", status=0)
    assert 'tests="3"' in project.read("all/junit.xml")


def test_order_dependent_failure_is_reproduced_and_survives_an_isolated_pass(project):
    cases = select_node_cases("test_abs", "test_acos", "test_add")
    rerun_arguments = parse_printed_command(
        project("run", get_fake_adapter("CorruptsState"), *cases, "-n1", status=1).text, "again"
    )
    assert "test_acos  flaky" in project(*rerun_arguments, status=1).text
    project("run", get_fake_adapter("CorruptsState"), *select_node_cases("test_acos"), status=0)
    assert project.read_outcomes()["test_acos"] == "flaky"
