"""Tests of which directories and files `export` may overwrite."""

from sample_models import make_case_files, read_files, write_files
from support import select_node_cases


def test_nonempty_directory_is_rejected_unless_it_is_an_earlier_export(project):
    project.write("user/node/test_abs/notes.txt", "User content.")
    assert "not empty" in project("export", "user", *select_node_cases("test_abs"), status=2).text
    for _ in range(2):
        project("export", "cases", *select_node_cases("test_abs"), status=0)
    assert (project.directory / "cases/node/test_abs/test_data_set_0/output_0.pb").exists()


def test_export_replaces_only_cases_that_it_exported(project):
    write_files(project, make_case_files("net/") | make_case_files("node/"))
    project(
        "export", "ex", "--cases", "net", "--suite=node", "--include=^(net|test_abs)$", status=0
    )
    write_files(
        project,
        make_case_files("ex/user/", model_name="user.onnx") | make_case_files("other/user/"),
    )
    before = (
        read_files(project.directory / "ex/node")
        | read_files(project.directory / "ex/net")
        | read_files(project.directory / "ex/user")
    )

    assert "is being read" in project("export", "ex", "--cases", "ex", status=2).text
    for name in ("node", "other/user"):
        assert "other files" in project("export", "ex", "--cases", name, status=2).text
    project.write("net/model.onnx", b"broken")
    project("export", "ex", "--cases", "net", status=2)
    assert before.items() <= read_files(project.directory / "ex").items()

    write_files(project, make_case_files("net/") | {"net/data.json": '{"atol": 5}'})
    project("export", "ex", "--cases", "net", status=0)
    assert "5" in project.read("ex/net/data.json")
