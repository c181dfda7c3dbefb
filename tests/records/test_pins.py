"""Tests of the pins of errors."""

import tomllib

from support import configure_faulty_ort, select_node_cases

from onnx_matrix.records.pins import compute_error_pin
from onnx_matrix.records.result import Outcome, Result, Stage

ABS_AND_NEG_CASES = select_node_cases("test_abs", "test_neg")
REQUIRED_SUBJECT_POLICY = {"required_backends": ["subject"]}


def test_error_pin_rejects_a_different_error(project):
    configure_faulty_ort(project, subject={"output": "x[5]"})
    project("run", "subject", *select_node_cases("test_abs"), status=1)
    project("expect", "update", status=0)
    for output, status in (("x[6]", 0), ("1 / 0", 1)):
        configure_faulty_ort(project, subject={"output": output})
        project("run", "subject", *select_node_cases("test_abs"), status=status)


def test_error_pin_is_independent_of_the_length_of_numbers():
    def compute_message_pin(number):
        message = f"node_{number} " * 12 + "is wrong, " * 20
        error = Result(
            case="a", suite="s", outcome=Outcome.ERROR, stage=Stage.RUN, message=message, seconds=0
        )
        return compute_error_pin(error)

    assert compute_message_pin(7) == compute_message_pin(123456)


def test_short_error_requires_a_pin_that_covers_every_line(project):
    def configure_error(text):
        output = f"y if (y < 0).any() else exec('raise ValueError(\"{text}\")')"
        configure_faulty_ort(project, REQUIRED_SUBJECT_POLICY, subject={"output": output})

    configure_error(r"status 801\\nunsupported layout")
    entry = '[[expect]]\noutcome = "error"\nreason = "Ticket 99."\ncases = ["node/test_abs"]\n'
    project.write("expectations/subject.toml", entry)
    project("qualify", *ABS_AND_NEG_CASES, status=3)
    project("run", "subject", *ABS_AND_NEG_CASES, status=0)
    project("expect", "update", status=0)
    project("qualify", *ABS_AND_NEG_CASES, status=0)

    configure_error(r"status 700\\nillegal memory access")
    project("run", "subject", *ABS_AND_NEG_CASES, status=1)
    project("expect", "update", status=0)
    (changed,) = tomllib.loads(project.read("expectations/subject.toml"))["expect"]
    assert changed["untriaged"] and "Ticket 99." in changed["reason"] and len(changed["pins"]) == 2
