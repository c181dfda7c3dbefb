"""Tests of the report.md and repro.py that `reduce` and `fuzz` write."""

import subprocess
import sys

import pytest
from fuzzing_setup import configure_fuzz_target
from reduction_setup import write_reduce_inputs
from sample_models import make_model, write_files
from support import configure_faulty_backends

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project

WRONG_PREPARE = "lambda *_: types.SimpleNamespace(run=lambda inputs: [inputs[0] + 100])"
FUNCTION_ADAPTER = f"import types\nprepare = {WRONG_PREPARE}\n"
CLASS_ADAPTER = f"""import types
import onnx.backend.base
class Subject(onnx.backend.base.Backend):
    prepare = staticmethod({WRONG_PREPARE})
"""
IMPORTING_ADAPTER = "from runtime import Subject as Adapter"
SET_UP_ADAPTER = f"""import types
state = []
set_up = state.append
def prepare(model, device):
    assert state, "set_up has not run"
    return ({WRONG_PREPARE})()
"""


@pytest.mark.slow
def test_optimizer_mismatch_gives_a_report_and_a_failing_script(project):
    name = "test_lossy_twice_uint8_128"
    text = project(
        "reduce",
        "ort-cpu",
        "--suite=fusions",
        f"--include={name}",
        "--against=ort-cpu@1.32.0",
        "--out=bug",
        status=2,
    ).text
    assert "does not get" in text
    project.configure_backend("unoptimized", extends="ort-cpu", options={"optimization": "none"})
    text = project(
        "reduce",
        "ort-cpu",
        "--suite=fusions",
        f"--include={name}",
        "--against=unoptimized",
        "--out=bug",
        status=0,
    ).text

    assert 'goes away with optimisation off, and appears at the level "basic"' in text
    assert "onnxruntime | 1.32.0" in project.read("bug/report.md")
    assert (
        "shrink: onnx-matrix reduce ort-cpu --cases bug"
        in project("run", "ort-cpu", "--cases", "bug", status=1).text
    )
    python = ensure_interpreter(find_backend(find_project(), "ort-cpu"))
    env = project.env | {"ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.run(
        [python, project.directory / "bug/repro.py"], capture_output=True, text=True, env=env
    )
    assert "Not equal to tolerance" in process.stderr


def test_repro_script_fails_if_and_only_if_the_comparison_does(project):
    graph = "(float[2] x) => (float[2] y) <float s = {1e-5}> { a = Mul(x, s) y = Neg(a) }"
    project.write("tiny.onnx", make_model(graph).SerializeToString())
    configure_faulty_backends(project, subject="negates")
    project("reduce", "subject", "--cases=tiny.onnx", "--out=bug", status=0)
    script = project.write("alone/repro.py", project.read("bug/repro.py"))
    for name in ("bug", "tiny.onnx"):
        (project.directory / name).rename(project.directory / f"moved_{name}")
    assert (
        b"Not equal to tolerance"
        in subprocess.run([sys.executable, script], capture_output=True).stderr
    )
    script.write_text(script.read_text().replace("'negates'", "'good'"))
    subprocess.run([sys.executable, script], check=True)


def test_repro_script_omits_a_short_secret(project):
    _, _, *options = write_reduce_inputs(project, "raise KeyError('erf')")
    project.configure_backend("subject", adapter="faulty.py:Faulty", env={"PIN": "q7z"})
    project("reduce", "subject", *options, status=0)
    assert "PIN" in project.read("bug/repro.py") and "q7z" not in project.read("bug/repro.py")


def test_repro_script_calls_the_adapter_by_default(project):
    project(*write_reduce_inputs(project, "raise KeyError('erf')"), status=0)
    process = subprocess.run(
        [sys.executable, project.directory / "bug/repro.py"], capture_output=True, text=True
    )
    assert "KeyError: 'erf'" in process.stderr


def test_finding_omits_secrets_from_the_adapter_header(project):
    header = '# /// script\n# [tool.onnx-matrix]\n# extends = "ort-cpu"\n'
    header += '# env = { KEY = "s3cr3t-key" }\n# ///'
    configure_fuzz_target(
        project, "if node.op_type == 'Tanh': raise KeyError(os.environ['KEY'] + __file__)"
    )
    project.write("subject.py", header + project.read("faulty.py"))
    project("fuzz", "subject.py:Faulty", "--op=Tanh", "--budget=0.5", "-n1", "--out=f", status=1)
    contents = {
        path.name: path.read_bytes()
        for path in (project.directory / "f").rglob("*.*")
        if path.is_file()
    }
    assert b"KEY" in contents["repro.py"] and not [
        name for name, content in contents.items() if b"s3cr3t" in content
    ]
    assert str(project.directory).encode() not in contents["finding.json"] + contents["report.md"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "files"),
    [
        pytest.param({"adapter": "subject.py"}, {"subject.py": CLASS_ADAPTER}, id="class"),
        pytest.param(
            {"adapter": "pkg.backend"},
            {"pkg/backend.py": IMPORTING_ADAPTER, "runtime.py": CLASS_ADAPTER},
            id="module",
        ),
        *(
            pytest.param(keys, files, id=name, marks=pytest.mark.longest)
            for name, keys, files in [
                (
                    "imported",
                    {"adapter": "a/subject.py"},
                    {"a/subject.py": IMPORTING_ADAPTER, "a/runtime.py": CLASS_ADAPTER},
                ),
                (
                    "named",
                    {"adapter": "subject.py:Subject"},
                    {"subject.py": f"{CLASS_ADAPTER}class B(Subject): ..."},
                ),
                (
                    "instance",
                    {"adapter": "subject.py:one"},
                    {"subject.py": f"{CLASS_ADAPTER}one = Subject()"},
                ),
                ("shadowing", {"adapter": "a/numpy.py"}, {"a/numpy.py": FUNCTION_ADAPTER}),
                (
                    "hook",
                    {"adapter": "subject.py", "set_up": "subject.py:set_up"},
                    {"subject.py": SET_UP_ADAPTER},
                ),
            ]
        ),
    ],
)
def test_repro_script_loads_each_form_of_adapter(project, keys, files):
    write_files(project, files)
    project.write(
        "net.onnx", make_model("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
    )
    project.configure_backend("subject", **keys)
    project("reduce", "subject", "--cases=net.onnx", "--out=bug", "--budget=0.01", status=0)
    for name in files:
        (project.directory / name).unlink()
    process = subprocess.run(
        [sys.executable, "repro.py"], cwd=project.directory / "bug", capture_output=True, text=True
    )
    assert "AssertionError: Not equal to tolerance" in process.stderr
