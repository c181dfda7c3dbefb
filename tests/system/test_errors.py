"""An internal error gives exit status 3, and is never the outcome of a case."""

import shutil

import pytest
from sample_models import make_case_files, write_files
from support import ROOT, configure_faulty_backends


@pytest.mark.parametrize(
    ("module_path", "line", "error"),
    [
        (
            "protocol/wire.py",
            "        name = get_type_name(array.dtype)\n",
            "MemoryError if IN_WORKER else None",
        ),
        (
            "protocol/wire.py",
            "        _, shape, name, (start, end) = tree\n",
            "MemoryError if IN_WORKER else None",
        ),
        (
            "protocol/wire.py",
            "        name = get_type_name(array.dtype)\n",
            "KeyError if IN_WORKER else None",
        ),
        (
            "protocol/messages.py",
            "    (kind, *fields), value = _import_wire().decode(data)\n",
            "None if IN_WORKER else KeyError",
        ),
        (
            "protocol/messages.py",
            "    (kind, *fields), value = _import_wire().decode(data)\n",
            "None if IN_WORKER else MemoryError",
        ),
        ("cases/metadata.py", "    opset_versions = get_opset_versions(model)\n", "KeyError"),
        ("cases/data_sets.py", "    fed = get_required_inputs(graph)\n", "KeyError"),
    ],
)
def test_internal_error_exits_with_status_3_and_writes_no_record(project, module_path, line, error):
    for name in ("src", "adapters", "suites"):
        shutil.copytree(ROOT / name, project.directory / "copy" / name)
    path = project.directory / "copy/src/onnx_matrix" / module_path
    indent = line[: -len(line.lstrip())]
    error_expression = error.replace("IN_WORKER", "'_worker' in __name__")
    assert line in path.read_text()
    path.write_text(
        path.read_text().replace(
            line, f"{indent}if fault := ({error_expression}): raise fault\n{line}"
        )
    )
    project.env["PYTHONPATH"] = str(project.directory / "copy/src")
    configure_faulty_backends(project, mine="good")
    write_files(project, make_case_files("net/"))

    assert "onnx-matrix" in project("run", "mine", "--cases", "net", status=3).text
    assert not list(project.directory.glob("reports/**/results.jsonl"))
