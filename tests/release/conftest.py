"""Fixtures for the tests of the release gate."""

import pytest
from qualification_setup import ABS_AND_NEG_CASES

from onnx_matrix.cli import main


@pytest.fixture
def qualify_stored(project, monkeypatch, capsys):
    """A function that qualifies the records in stored/, in this process.

    It returns the exit status and the output.
    """
    monkeypatch.chdir(project.directory)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    project.write("expectations/ort-cpu.toml", "")

    def run_qualify(*arguments, policy=""):
        project.write("pyproject.toml", f"[tool.onnx-matrix]\n{policy}")
        status = main(["qualify", *arguments, *ABS_AND_NEG_CASES, "--records", "stored"])
        text = capsys.readouterr().out
        assert text.splitlines()[-1].startswith("NOT QUALIFIED" if status else "QUALIFIED")
        return status, text

    return run_qualify
