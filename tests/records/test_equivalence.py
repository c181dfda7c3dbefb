"""Tests of whether two mismatches of one case count as the same failure."""

import pytest
from qualification_setup import qualify_faulty_backends
from support import configure_faulty_backends, select_node_cases

ABS_CASE = select_node_cases("test_abs")


@pytest.mark.parametrize(
    "exemption",
    [
        "",
        '[[tolerance]]\nreason = "Accepted."\natol = 100\ncases = ["node/test_abs"]',
        '[[expect]]\nreason = "Ok."\noutcome = "mismatch"\nwithin = 1e9\ncases = ["node/test_abs"]',
    ],
    ids=["none", "tolerance", "within"],
)
def test_small_baseline_mismatch_does_not_exempt_a_gross_one(project, exemption):
    for name in ("old", "new"):
        project.write(f"expectations/{name}.toml", exemption)
    assert "1 case regressed" in qualify_faulty_backends(
        project, "noisy", "zeros", *ABS_CASE, status=1
    )
    record_directories = [f"reports/qualification/{name}" for name in ("old", "new")]
    project("compare", *record_directories, status=1)
    project("compare", *reversed(record_directories), status=0)


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["int32", "extra-axis", "list"])
def test_expected_type_or_shape_mismatch_does_not_exempt_wrong_values(project, fault):
    case = select_node_cases("test_argmax_keepdims_random")
    configure_faulty_backends(project, new=fault)
    assert "the values are right" in project("run", "new", *case, status=1).text
    project("expect", "update", status=0)
    adopted = project.read("expectations/new.toml")
    without_wrong_key = "".join(
        line for line in adopted.splitlines(True) if not line.startswith("wrong")
    )
    for text in (adopted, without_wrong_key):
        project.write("expectations/new.toml", text)
        for current_fault, status in ((fault, 0), (f"{fault}-wrong", 1)):
            configure_faulty_backends(project, new=current_fault)
            project("run", "new", *case, status=status)
    qualify_faulty_backends(project, fault, f"{fault}-wrong", *case, status=1)


def test_rounding_difference_is_a_note_and_a_small_fault_blocks(project):
    float16_cases = select_node_cases("test_max_float16", "test_min_float16")
    assert "no more than rounding" in qualify_faulty_backends(
        project, "good", "two-ulps", *float16_cases, status=0
    )
    qualify_faulty_backends(project, "good", "noisy", *ABS_CASE, status=1)
