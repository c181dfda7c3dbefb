"""Tests that only files written by onnx-matrix are deleted or replaced."""

import pytest
from sample_models import make_case_files, read_files, write_files
from support import configure_faulty_backends, select_node_cases

from onnx_matrix.reports.generated_files import GeneratedFiles
from onnx_matrix.system.errors import UsageError

ABS_CASE = select_node_cases("test_abs")


def test_cache_clear_keeps_user_files_in_a_shared_directory(project):
    subdirectories = ("locale", "scratch", "cases", "downloads", "hub", "environments", "archives")
    write_files(
        project,
        {
            f"shared/{subdirectory}/{name}": "User content."
            for subdirectory in subdirectories
            for name in ("a", "b/c")
        },
    )
    before = read_files(project.directory / "shared")
    project.env["ONNX_MATRIX_CACHE"] = str(project.directory / "shared")
    write_files(project, make_case_files("net/"))
    configure_faulty_backends(project, subject="good")
    project("run", "subject", "--cases=net", "--suite=simple", "--include=net|sign", status=0)
    assert "environments" in project("cache", "clear", status=0).text

    after = read_files(project.directory / "shared")
    assert before.items() <= after.items() and not any(
        after[path] for path in after.keys() - before
    )


@pytest.mark.parametrize("name", ["junit.xml", "index.html", "models.md", "nodes.csv"])
def test_user_file_with_the_name_of_a_report_is_not_replaced(project, name):
    configure_faulty_backends(project, subject="good")
    project.write(f"reports/{name}", "Op, user")
    project("run", "subject", *ABS_CASE, status=2 if name == "junit.xml" else 0)
    for _ in range(2):
        project("report", status=0 if name == "models.md" else 2)
    assert project.read(f"reports/{name}") == "Op, user"


def test_edited_summary_is_not_replaced(project):
    configure_faulty_backends(project, subject="good")
    project("run", "subject", *ABS_CASE, status=0)
    project("report", status=0)
    (project.directory / "reports/onnx-matrix-files.json").unlink()
    project("report", status=0)
    project.write("reports/summary.md", project.read("reports/summary.md") + "Signed off.")
    assert "summary.md would be replaced" in project("report", status=2).text


def test_edited_junit_file_is_not_replaced(project):
    configure_faulty_backends(project, subject="good")
    project("run", "subject", *ABS_CASE, status=0)
    project.write(
        "reports/junit.xml", project.read("reports/junit.xml").replace("test_abs", "checked")
    )
    project("run", "subject", *ABS_CASE, status=2)


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("summary.md", "## ONNX backend matrix\n\n1 cases from onnx. Signed off."),
        ("junit.xml", '<?xml version="1.0"?><testsuites name="onnx-matrix">Signed off.'),
    ],
)
def test_report_without_a_recorded_digest_is_backed_up(tmp_path, name, edited):
    (tmp_path / f"{name}.1.bak").write_text("Older.")
    (tmp_path / name).write_text(edited)
    GeneratedFiles(tmp_path).write({name: "New."})
    assert [path.read_text() for path in sorted(tmp_path.glob(f"{name}*"))] == [
        "New.",
        "Older.",
        edited,
    ]


def test_nothing_is_renamed_if_a_user_file_blocks_the_write(tmp_path):
    (tmp_path / "qualification.md").write_text("## QUALIFIED: a -> b")
    (tmp_path / "summary.md").write_text("User content.")
    with pytest.raises(UsageError):
        GeneratedFiles(tmp_path).write({"qualification.md": "New.", "summary.md": "New."})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["qualification.md", "summary.md"]
