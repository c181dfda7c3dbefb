"""Tests of the Markdown and CSV files that `report` writes."""

import csv

from sample_records import MARKUP, make_result, store_record

from onnx_matrix.cases.case import ModelMetadata


def store_two_records(project):
    """Store the records of two backends that differ only on node/test_conv."""
    conv_metadata = ModelMetadata(subject="Conv", ops={"Conv": 22}, attributes={"Conv": ("pads",)})
    shared = [
        make_result("node/test_abs"),
        make_result(
            "node/test_odd",
            "mismatch",
            "y: 1 of 2 values differ",
            answer="same",
            facts=conv_metadata,
        ),
        make_result("=cmd|evil", op="", suite="real"),
    ]
    store_record(project, "one", [*shared, make_result("node/test_conv", facts=conv_metadata)])
    mismatch = make_result(
        "node/test_conv", "mismatch", MARKUP, facts=conv_metadata, surprise=True, excess=7
    )
    store_record(project, "two", [*shared, mismatch])


def read_csv_rows(project, name):
    """Return the rows of the CSV report `name`."""
    return list(csv.reader(project.read(f"reports/{name}").splitlines()))


def test_report_writes_escaped_summary_coverage_and_csv_files(project):
    store_two_records(project)
    project.env |= {
        "GITHUB_STEP_SUMMARY": str(project.write("step.md", "Earlier.\n")),
        "GITHUB_SERVER_URL": "https://github.com",
        "GITHUB_REPOSITORY": "a/b",
        "GITHUB_RUN_ID": "7",
        "GITHUB_SHA": "0123456789",
    }
    project("report", status=1)

    summary = project.read("reports/summary.md")
    assert project.read("step.md") == f"Earlier.\n{summary}\n"
    assert "(https://github.com/a/b/actions/runs/7)" in summary and "/commit/0123456789)" in summary
    assert r"\</script\>\<img" in summary and r"\| \*\*bold\*\*" in summary
    assert "| node/test_odd | one, two |" in summary
    assert "| Conv | 22 | 1/2 | 0/2 | pads |" in project.read("reports/coverage.md")
    assert ["Conv", "22", "one", "1", "2", "pads"] in read_csv_rows(project, "coverage.csv")
    assert read_csv_rows(project, "nodes.csv")[-2:] == [
        ["Conv", "Passed!", "Failed!"],
        ["Summary", "3/3 node tests passed", "2/3 node tests passed"],
    ]
    assert read_csv_rows(project, "models.csv")[1] == [
        "'=cmd|evil",
        *["1/1 nodes covered: Passed!"] * 2,
    ]
    assert read_csv_rows(project, "metadata.csv") == [
        ["Latest Update", "2027-01-01 00:00:00+00:00"]
    ]
