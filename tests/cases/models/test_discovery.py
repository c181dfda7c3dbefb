"""Discovery of the models that `--cases` names."""

import pytest
from case_directories import SINGLE_MODEL_FILES, TWO_MODEL_FILES
from sample_models import A, B, make_case_files, make_model, write_files
from serialized_files import LFS_POINTER, make_external_data_model, make_npz, make_tar, make_zip

from onnx_matrix.cases.models.discovery import find_models
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases


def find_case_ids(directory, **selection_fields):
    """Return the ids of the cases in `directory` that `selection_fields` select."""
    return [
        case.id
        for case in select_cases(Selection(cases=(str(directory),), **selection_fields)).cases
    ]


def test_skipped_files_are_listed(project):
    write_files(project, TWO_MODEL_FILES | {"data/0.npz": make_npz(a=A, b=B), "c.onnx.gz": ""})
    project.write(
        "outer.zip", make_zip(SINGLE_MODEL_FILES | {"inner.tgz": make_tar(SINGLE_MODEL_FILES)})
    )
    output = project("list", "cases", "--cases=.", status=0).text
    for name in ("the arrays in data/", "c.onnx.gz", "outer.zip/inner.tgz"):
        assert f"left out {name}" in output


def test_invalid_cases_argument_is_usage_error(project):
    write_files(project, make_case_files("a/net/") | make_case_files("b/net/") | {"notes.txt": ""})
    (project.directory / "none").mkdir()
    for sources, message in [
        (["missing"], "no such file"),
        (["none"], "holds no .onnx"),
        (["notes.txt"], "not a directory"),
        (["hf://org/model.onnx"], "is no address"),
        (["a", "b"], 'both be the case "net"'),
    ]:
        assert (
            message
            in project("list", "cases", *(f"--cases={source}" for source in sources), status=2).text
        )


@pytest.mark.parametrize(
    ("adjacent_files", "extra_ids"),
    [
        ({}, []),
        ({"net.onnx": make_model().SerializeToString()}, ["net.onnx"]),
        ({"w.bin": B.tobytes()}, ["net.onnx"]),
        ({"net.npz": make_npz(x=A[0])}, ["net.onnx"]),
        ({"net.tgz": LFS_POINTER}, ["net.onnx", "net.zip"]),
    ],
)
def test_archive_replaces_only_identical_adjacent_model(project, adjacent_files, extra_ids):
    files = {"net.onnx": make_external_data_model("w.bin"), "w.bin": A.tobytes()}
    write_files(
        project,
        files
        | {"net.zip": make_zip({f"a/{name}": files[name] for name in files})}
        | adjacent_files,
    )
    assert find_case_ids(project.directory) == ["net", *extra_ids]


def test_op_filter_keeps_unreadable_models(project):
    write_files(
        project,
        {
            "sub.onnx": make_model().SerializeToString(),
            "pointer.onnx": LFS_POINTER,
            "cut.onnx": b"",
        },
    )
    assert find_case_ids(project.directory, ops=("conv",)) == ["cut", "pointer"]
    assert find_case_ids(project.directory, ops=("Sub",)) == ["cut", "pointer", "sub"]


def test_broken_link_to_a_directory_is_an_invalid_case(tmp_path):
    (tmp_path / "net.onnx").touch()
    for name in ("llama-3.2", "notes.txt"):
        (tmp_path / name).symlink_to("unmounted")
    link, model = find_models(Selection(cases=(str(tmp_path),))).cases
    assert (link.id, model.id) == ("llama-3.2", "net") and "broken link" in link.error_message


def test_symlinked_directories_are_searched_and_cycles_terminate(tmp_path):
    for name in ("top/zero", "a/one", "a/.hidden/ignored", "b/two"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.onnx").touch()
    for link, target in {"top/a": "a", "a/b": "b", "b/back": "a", "b/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    cases = find_models(Selection(cases=(str(tmp_path / "top"),))).cases
    assert [case.id for case in cases] == ["a/b/two", "a/one", "zero"]
