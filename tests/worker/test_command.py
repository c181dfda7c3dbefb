"""A program as a backend, either started for each case or long-lived."""

import re
import shutil
import subprocess
import sys

import pytest
from sample_models import make_model
from support import ROOT, select_node_cases

# Prints `late_line` only after the next request arrives, so that the test is deterministic.
LATE_OUTPUT_PROGRAM = """
import os, select, sys

late_line, late_case, prints_begin = *sys.argv[1:3], sys.argv[3] == "True"
open("starts", "a").write(".")
for line in sys.stdin:
    if prints_begin:
        print("onnx-matrix begin")
    model, inputs, outputs = line.rstrip("\\n").split("\\t")
    name = open(model, "rb").read()
    if b"test_abs" in name:
        data = open(f"{inputs}/input_0.npy", "rb").read()
        values = bytearray(data[128:])
        values[3::4] = bytes(byte & 127 for byte in values[3::4])
        open(f"{outputs}/output_0.npy", "wb").write(data[:128] + values)
        status = 0
    elif b"test_ceil" in name:
        status = 77
    else:
        print("no kernel for Neg" if b"test_neg" in name else "out of bounds")
        status = 1
    print("onnx-matrix done", status, flush=True)
    if late_case.encode() in name:
        select.select([sys.stdin], [], [])
        print(late_line, flush=True)
"""
LATE_OUTPUT_OUTCOMES = {
    "test_abs": "pass",
    "test_acos": "error",
    "test_ceil": "unsupported",
    "test_exp": "error",
    "test_neg": "unsupported",
}
# With these expectations no result is retried. A retry would hide the fault.
LATE_OUTPUT_EXPECTATIONS = """
[[expect]]
outcome = ["error", "unsupported"]
reason = "Injected."
cases = ["node/test_acos", "node/test_ceil", "node/test_exp", "node/test_neg"]
"""
REFERENCE_PROGRAM = """
import os, sys, onnx, onnx.reference
from onnx import numpy_helper as helper

def run_model(path, inputs, outputs):
    model = onnx.load(path)
    op = model.graph.node[0].op_type
    if op == "Neg": os.abort()
    if op in ("Ceil", "Sqrt", "Floor"):
        print(f"no {op} here", flush=True)
        return {"Ceil": 77, "Sqrt": 1, "Floor": 0}[op]
    def read_input(index, info):
        data = open(f"{inputs}/input_{index}.pb", "rb").read()
        if info.type.HasField("sequence_type"):
            return helper.to_list(onnx.SequenceProto.FromString(data))
        return helper.to_array(onnx.TensorProto.FromString(data))
    feeds = {x.name: read_input(index, x) for index, x in enumerate(model.graph.input)}
    for index, y in enumerate(onnx.reference.ReferenceEvaluator(model).run(None, feeds)):
        y = -y if op == "Tanh" else y
        proto = helper.from_list(y) if isinstance(y, list) else helper.from_array(y)
        open(f"{outputs}/output_{index}.pb", "wb").write(proto.SerializeToString())
    return 0

if sys.argv[1:]: sys.exit(run_model(*sys.argv[1:]))
for line in sys.stdin:
    print("onnx-matrix done", run_model(*line.strip().split("\\t")), flush=True)
"""


def configure_program(project, **settings):
    """Declare `REFERENCE_PROGRAM` as the backend `mine`, with further `settings`."""
    project.write("program.py", REFERENCE_PROGRAM)
    project.configure_backend("mine", command=[sys.executable, "program.py"], **settings)


@pytest.mark.parametrize(
    ("late_line", "late_case", "prints_begin"),
    [
        ("no kernel in the cache", "test_", False),
        ("no kernel for Ceil", "test_ceil", False),
        pytest.param("onnx-matrix done 77", "test_", False, marks=pytest.mark.slow),
        pytest.param("onnx-matrix done 0", "test_", False, marks=pytest.mark.slow),
        ("no kernel in the cache\nonnx-matrix done 77", "test_", True),
    ],
)
def test_late_output_line_changes_no_outcome(project, late_line, late_case, prints_begin):
    project.write("program.py", LATE_OUTPUT_PROGRAM)
    project.write("expectations/mine.toml", LATE_OUTPUT_EXPECTATIONS)
    command = [sys.executable, "program.py", late_line, late_case, str(prints_begin)]
    project.configure_backend(
        "mine", command=command, long_lived=True, files="npy", refusals=["no kernel"]
    )
    project("run", "mine", *select_node_cases(*LATE_OUTPUT_OUTCOMES), "-n1")
    assert project.read_outcomes() == LATE_OUTPUT_OUTCOMES
    assert project.read_results()["test_acos"]["message"] == "ProgramError: out of bounds"
    if prints_begin:
        # The scheduler may confirm results in a second worker.
        assert len(project.read("starts")) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("long_lived", [False, True])
def test_program_status_and_outputs_determine_outcome(project, long_lived):
    configure_program(project, long_lived=long_lived, version_command=["echo", "mine v1.2"])
    expected = {
        "test_abs": "pass",
        "test_identity_sequence": "pass",
        "test_tanh": "mismatch",
        "test_ceil": "unsupported",
        "test_sqrt": "error",
        "test_floor": "error",
        "test_neg": "crash",
    }
    project("run", "mine", *select_node_cases(*expected), status=1)
    assert (
        project.read_outcomes() == expected
        and project.read_results()["test_neg"]["signal"] == "SIGABRT"
    )
    assert project.read_record_lines()[0]["environment"]["version"] == "1.2"


@pytest.mark.slow
@pytest.mark.longest
def test_program_supports_refusal_patterns_and_reduce(project):
    configure_program(project, long_lived=True, refusals=["^ProgramError: no Sq"])
    project("run", "mine", *select_node_cases("test_sqrt"), status=1)
    assert project.read_outcomes() == {"test_sqrt": "unsupported"}
    project.write(
        "net.onnx",
        make_model("(float[4] x) => (float[4] y) { t = Tanh(x) y = Tanh(t) }").SerializeToString(),
    )
    configure_program(project, long_lived=True)
    project("reduce", "mine", "--cases=net.onnx", "--out=bug", status=0)
    assert (
        b"Not equal"
        in subprocess.run(
            [sys.executable, project.directory / "bug/repro.py"], capture_output=True
        ).stderr
    )
    project.configure_backend("mine", command=["./absent"])
    assert (
        "there is no program"
        in project("run", "mine", *select_node_cases("test_abs"), status=3).text
    )


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_documented_c_program_passes(project):
    blocks = dict(
        reversed(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/programs.md").read_text(), re.S))
    )
    project.write("pyproject.toml", blocks["toml"])
    project.write("relu.c", blocks["c"])
    command = blocks["console"].splitlines()[0].removeprefix("$ ")
    build_command, _, run_arguments = command.partition(" && onnx-matrix ")
    subprocess.run(build_command.split(), cwd=project.directory, check=True)
    project(*run_arguments.split(), status=0)
    assert project.read_outcomes()["test_relu"] == "pass"


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("echo no kernel; sh -c 'kill -SEGV $$'; exit $?", "crash"),
        ("echo no kernel; sleep 60 & exit 1", "unsupported"),
        ('printf "$KEY%01990d" 0; exit 1', "error"),
    ],
)
def test_shell_wrapped_program_gets_expected_outcome(project, script, outcome):
    settings = {"refusals": ["no kernel"], "env": {"KEY": "secret-of-the-program"}, "timeout": 30}
    project.configure_backend("mine", command=["sh", "-c", script], **settings)
    project("run", "mine", *select_node_cases("test_abs"), status=1)
    assert project.read_outcomes() == {"test_abs": outcome}
    assert "program0" not in project.find_record_path().read_text()
