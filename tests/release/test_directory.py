"""Tests of the output directory of `qualify`."""

import json

import pytest
from qualification_setup import OLD_AND_NEW, qualify_faulty_backends
from support import configure_faulty_backends, select_node_cases

ABS_CASE = select_node_cases("test_abs")


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    "invalid_arguments",
    [["--candidate=nope"], ["--include=("], ["--no-such-option"], ["--records=nowhere"], []],
)
def test_usage_error_invalidates_the_previous_verdict(project, invalid_arguments):
    qualify_faulty_backends(project, "good", "good", *ABS_CASE, status=0)
    if not invalid_arguments:
        project.write("pyproject.toml", "[tool.onnx-matrix")
    project("qualify", *OLD_AND_NEW, *ABS_CASE, *invalid_arguments, status=2)
    assert (
        json.loads(project.read("reports/qualification/qualification.json"))["verdict"]
        != "QUALIFIED"
    )
    assert not (project.directory / "reports/qualification/qualification.md").exists()


def test_qualifying_stored_records_archives_the_record_in_the_output_directory(project):
    configure_faulty_backends(project, {"required_backends": ["subject"]}, subject="good")
    project("run", "subject", *select_node_cases("test_neg"), "--out=out", status=0)
    before = project.find_record_path(out="out").read_bytes()
    project("run", "subject", *ABS_CASE, "--out=stored", status=0)
    project("qualify", *ABS_CASE, "--records=stored", "--out=out", status=0)
    archived = [path.read_bytes() for path in project.directory.glob("out/subject/history/*")]
    assert archived == [before]
