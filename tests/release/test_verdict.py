"""Tests of how the gate's verdict is printed."""

from qualification_setup import qualify_faulty_backends
from sample_models import write_model_case


def test_last_line_counts_compared_and_uncompared_cases(project):
    no_data_case = write_model_case(project, "no_data")
    text = qualify_faulty_backends(
        project,
        "good",
        "good",
        *no_data_case,
        "--suite=node",
        "--include=^(no_data|test_abs|test_bernoulli)$",
        status=0,
    )
    assert text.splitlines()[-1] == (
        "QUALIFIED: old -> new (1 case and 1 model compared; 1 case and 0 models not compared)"
    )
