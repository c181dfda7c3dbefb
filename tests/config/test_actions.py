"""A repeated option is refused or combined, and never replaced by its last value."""

import sys

import pytest
from support import ROOT

from onnx_matrix.cli.parser import make_parser


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run a --shape x=1,2 --shape x=3,2", '--shape: "x" is given twice'),
        ("run a --range x=0:1 --range x=0:2", '--range: "x" is given twice'),
        ("run a --inputs one --inputs two", "--inputs: given twice"),
        ("measure a --threads 1 --threads 4", "--threads: given twice"),
        ("qualify --candidate a --candidate b", "--candidate: given twice"),
    ],
)
def test_conflicting_values_are_refused(project, command, message):
    assert message in project(*command.split(), status=2).text


def test_equal_values_and_other_names_are_accepted():
    arguments = "run a -n2 -n2 --shape x=1 --shape y=2 --shape x=1".split()
    options = make_parser().parse_args(arguments)
    assert (options.workers, dict(options.shape)) == (2, {"x": (1,), "y": (2,)})


def test_pytest_refuses_conflicting_values(project):
    command = [sys.executable, "-m", "pytest", "-ponnx_matrix.plugin", str(ROOT / "suites")]
    output = project("--backend=ort-cpu", "--backend=torch", command=command, status=4).text
    assert "--backend: given twice" in output
