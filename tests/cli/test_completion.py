"""Completion in real shells."""

import shutil
import sys
from pathlib import Path

import pytest

# Each script prints the completions of the command line in its first argument.
SCRIPTS = {
    "bash": """
        eval "$(onnx-matrix completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
        _python_argcomplete onnx-matrix
        printf '%s\\n' "${COMPREPLY[@]}"
    """,
    "fish": "onnx-matrix completion fish | source; complete --do-complete $argv[1]",
}


@pytest.fixture
def complete(project):
    """A function that returns the words that `shell` offers after `onnx-matrix` and `arguments`."""
    project.env["PATH"] = f"{Path(sys.executable).parent}:{project.env['PATH']}"

    def list_completions(arguments, shell="bash"):
        script = project.write(f".script.{shell}", SCRIPTS[shell])
        text = project(script, f"onnx-matrix {arguments}", command=[shell], status=0).text
        return sorted(line.split()[0] for line in text.splitlines() if line.strip())

    return list_completions


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("qu", ["qualify"]),
        ("run mi", ["mine"]),
        ("run mine --js", ["--json"]),
        ("list cases --suite no", ["node"]),
        ("run mine --cases mod", ["models/"]),
        ("run mine --against fl", ["float64"]),
        ("run mine --timeout mod", []),
    ],
)
def test_bash_completes_commands_options_and_values(project, complete, arguments, expected):
    project.configure_backend("mine", extends="ort-cpu")
    project.write("models/a.onnx", "")
    assert complete(arguments) == expected


def test_invalid_settings_give_no_completion(project, complete):
    project.write("pyproject.toml", "[tool.onnx-matrix\n")
    assert complete("run ort") == []


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes_backends(project, complete):
    project.env["HOME"] = str(project.directory)
    project.write(".local/share/fish/generated_completions/.keep", "")
    assert complete("run ort-cp", "fish") == ["ort-cpu"]
