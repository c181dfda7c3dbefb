"""Expectations that are recorded on one driver of a device."""

from sample_expectations import RUN_CONTEXT, find_unexpected_cases, update_text

from onnx_matrix.records.result import Outcome, Result, Stage

SOFTWARE, GPU = (RUN_CONTEXT._replace(driver=name) for name in ("SwiftShader", "NVIDIA"))


def make_result(case, outcome, stage):
    """Return a result of `case` whose message is its id."""
    return Result(case=case, outcome=Outcome(outcome), stage=Stage(stage), message=case, seconds=0)


FAILURES = [
    make_result("fallback", "unsupported", "prepare"),
    make_result("no_float16", "unsupported", "run"),
    make_result("crash", "crash", "run"),
]
PASSES = [make_result(result.case, "pass", "compare") for result in FAILURES]


def test_only_refusals_of_prepare_hold_for_another_driver():
    text = update_text("", FAILURES, SOFTWARE)
    assert find_unexpected_cases(text, FAILURES, SOFTWARE) == []
    assert find_unexpected_cases(text, FAILURES, GPU) == ["no_float16", "crash"]
    assert find_unexpected_cases(text, PASSES, GPU) == ["fallback"]


def test_update_on_another_driver_keeps_entries_of_first():
    gpu_results = [FAILURES[0], *PASSES[1:]]
    text = update_text(update_text("", FAILURES, SOFTWARE), gpu_results, GPU)
    assert find_unexpected_cases(text, FAILURES, SOFTWARE) == []
    assert find_unexpected_cases(text, gpu_results, GPU) == []


def test_new_kernel_removes_refusal_for_every_driver():
    text = update_text(update_text("", FAILURES, SOFTWARE), PASSES, SOFTWARE)
    assert "[[expect]]" not in text
