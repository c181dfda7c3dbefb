"""Invalid input gives one error message, the right exit status, and no record."""

import pytest
from support import get_fake_adapter, select_node_cases

from onnx_matrix import __version__
from onnx_matrix.cli import main

BACKEND_TABLE = "[tool.onnx-matrix.backends.ort-cpu]\n"
EXPECT_ENTRY = '[[expect]]\nreason = "Why."\n'


@pytest.fixture
def run_failing_command(tmp_path, monkeypatch, capsys):
    """A function that runs the command in this process and returns its one error line."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=2):
        assert main([str(argument) for argument in arguments]) == status
        assert not list(tmp_path.glob("reports/**/results.jsonl"))
        (line,) = [line for line in capsys.readouterr().err.splitlines() if "(once)" not in line]
        return line

    return run_command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ort-cpuu"], 'no backend is named "ort-cpuu". Did you mean "ort-cpu"?'),
        (["missing.py:Backend"], "there is no file missing.py"),
        (["ort-cpu", "--include", "(abs"], '"(abs" is not a regular expression'),
        (["ort-cpu", "--include", "nothing_at_all"], "matches none of the 2,377 cases"),
        (["ort-cpu", "--suite", "nodes"], 'Did you mean "node"?'),
        (["ort-cpu", "--op", "Rellu"], 'Did you mean "Relu"?'),
        (["ort-cpu", "--onnx", "latest"], "--onnx takes a version"),
        (["ort-cpu", *select_node_cases("test_abs"), "--shard", "2/2"], "shard 2/2 is empty"),
    ],
)
def test_invalid_argument_gives_one_line_error(run_failing_command, arguments, message):
    assert message in run_failing_command("run", *arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.onnx-matrix\n", "pyproject.toml: not valid TOML"),
        ("[tool.onnx-matrix]\nbackend = {}", 'unknown key "backend". Did you mean "backends"?'),
        (
            BACKEND_TABLE + "timeuot = 3",
            'backends.ort-cpu: unknown key "timeuot". Did you mean "timeout"',
        ),
        (BACKEND_TABLE + "timeout = 0", "timeout: Expected `float` > 0"),
        (BACKEND_TABLE + 'requirements = ["a b c"]', "backends.ort-cpu: "),
        (BACKEND_TABLE + 'rules = [{ include = ["("] }]', "is not a regular expression"),
        (BACKEND_TABLE + 'extends = "ort-cpu"', "which is a cycle"),
    ],
)
def test_invalid_configuration_gives_one_line_error(run_failing_command, tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    assert message in run_failing_command("run", "ort-cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[expect]\n", "not valid TOML"),
        (b"# caf\xe9\n", "not UTF-8 text"),
        ("format = 2", "needs a newer onnx-matrix"),
        (
            EXPECT_ENTRY + 'outcome = "fail"\ncases = ["a"]',
            'expect no. 1.outcome: unknown value "fail"',
        ),
        (EXPECT_ENTRY + 'outcome = "error"\ncase = ["a"]', 'Did you mean "cases"?'),
        (EXPECT_ENTRY + 'outcome = "error"', "it names no cases"),
        (
            EXPECT_ENTRY + 'outcome = "mismatch"\nops = ["Abs"]',
            'selectors can only expect "unsupported"',
        ),
        (EXPECT_ENTRY + 'outcome = "unsupported"\nopset = "new"', '"new" is no version range'),
        ('[[expect]]\noutcome = "error"\ncases = ["a"]', "missing required field `reason`"),
        ('[[tolerance]]\nreason = "Why."\natol = inf\ncases = ["a"]', "atol: Expected"),
    ],
)
def test_invalid_expectation_file_gives_one_line_error(
    run_failing_command, tmp_path, text, message
):
    (tmp_path / "expectations").mkdir()
    (tmp_path / "expectations/ort-cpu.toml").write_bytes(
        text if isinstance(text, bytes) else text.encode()
    )
    line = run_failing_command("run", "ort-cpu")
    assert "expectations/ort-cpu.toml: " in line and message in line


def test_missing_interpreter_gives_one_line_error(run_failing_command):
    assert 'no interpreter "/no/python"' in run_failing_command(
        "run", "ort-cpu", "--python", "/no/python", status=3
    )


def test_version_option_prints_version_without_optional_imports(project):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    lines = project("--version", status=0).text.splitlines()
    assert f"onnx-matrix {__version__}" in lines
    assert not {"argcomplete", "numpy"} & {line.rpartition("|")[2].strip() for line in lines}


def test_missing_adapter_module_is_usage_error(project):
    assert 'has no module "no_such.backend"' in project("run", "no_such.backend", status=2).text


def test_unavailable_python_version_stops_run(project):
    project.configure_backend(
        "old", adapter=get_fake_adapter("Correct"), requirements=["onnx"], python="==3.99.*"
    )
    assert "old needs Python ==3.99.*" in project("run", "old", status=3).text


@pytest.mark.parametrize("backend", ["ort-cuda", "torch-cuda"])
def test_cuda_backend_without_gpu_stops_before_installation(project, backend):
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    output = project("run", backend, status=3).text
    assert f"{backend} needs an NVIDIA GPU" in output and "nvidia-smi" in output
    assert f"environment of {backend}" not in output
    assert not list(project.directory.glob("reports/**/results.jsonl"))


def test_non_ascii_output_is_escaped_in_ascii_locale(project):
    project.configure_backend("plain", extends="ort-cpu", description="Café")
    project.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"Caf\xe9" in project("list", "backends", status=0).text


def test_rule_with_unknown_suite_is_usage_error(project):
    project.configure_backend("ort-cpu", rules=[{"suites": ["fusionz"], "timeout": 1}])
    assert 'Did you mean "fusions"' in project("run", "ort-cpu", status=2).text
