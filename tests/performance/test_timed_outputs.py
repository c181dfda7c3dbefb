"""Tests of comparing the outputs of timed calls."""

import pytest
from qualification_setup import QUALIFY_MODELS
from sample_models import write_tanh_models
from support import configure_faulty_ort


@pytest.mark.slow
@pytest.mark.parametrize(
    "output", ["y * 1.001 if call == 40 else y", "y if 'MALLOC_PERTURB_' in os.environ else 0 * y"]
)
def test_each_timed_call_is_compared(project, output):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": output})
    project(*QUALIFY_MODELS, status=1)
    results = project.read_results("subject", "reports/qualification").values()
    assert {(x["outcome"], "expected (hidden)" in x["message"]) for x in results} == {
        ("flaky", True)
    }


def test_timed_call_that_differs_within_tolerance_is_not_reported_as_identical(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "np.nextafter(y, 9) if call > 9 else y"})
    text = project(*QUALIFY_MODELS, "--include=stored", status=0).text
    assert "moved, within tolerance" in text and "identical" not in text


def test_backend_may_overwrite_its_inputs_during_timing(project):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"output": "x[0].fill(3) or y"})
    project(*QUALIFY_MODELS, "--include=stored", status=0)
