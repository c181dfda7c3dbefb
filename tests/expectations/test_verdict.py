"""Tests of which entry applies to a case, and which results that entry accepts."""

import re

import numpy as np
import pytest
from sample_expectations import (
    OVERLAPPING_ENTRIES,
    RUN_CONTEXT,
    load_expectations,
    make_minimal_result,
)
from sample_models import A, B, make_case_files, write_files
from support import configure_faulty_backends, configure_faulty_ort, select_node_cases

from onnx_matrix.cases.case import Case, ModelMetadata
from onnx_matrix.cases.loading import open_case
from onnx_matrix.cases.selection import Selection
from onnx_matrix.config.project import find_project
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.expectations.file import ExpectEntry
from onnx_matrix.expectations.verdict import is_unexpected_result
from onnx_matrix.records.result import Outcome, Stage
from onnx_matrix.runner.classifier import classify_execution
from onnx_matrix.runner.plan import make_plan
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.secrets import Secrets

# Those in which a correct backend may miss the tolerance.
EXEMPT_CASES = re.compile(r"(?i)dft|stft|_small_lo|geglu|softplus|casts_|castmap|ceil_counted")
MASKED_ATTENTION_CASE = "test_attention_4d_with_past_and_present_qk_matmul_bias_3d_mask_causal"
ABS_AND_NEG_CASES = select_node_cases("test_abs", "test_neg")
WRONG_ABS_TEMPLATE = "y + {} if (y >= 0).all() else y"
REQUIRED_SUBJECT_POLICY = {"required_backends": ["subject"]}


def make_replacements(output, rng):
    """Yield other values for a tensor, or for the first tensor of a sequence."""
    if isinstance(output, list):
        yield from ([replacement, *output[1:]] for replacement in make_replacements(output[0], rng))
        return
    if output.dtype == object:
        yield from [np.full(output.shape, "another string", object)] * bool(output.size)
        return
    candidates = [
        np.full(output.shape, 77),
        np.zeros(output.shape),
        rng.normal(0, 9, output.shape),
    ]
    if "float" in output.dtype.name:
        candidates += [np.full(output.shape, np.nan), -output]
    for candidate in (item.astype(output.dtype) for item in candidates):
        if not np.allclose(candidate.astype(float), output.astype(float), 0.05, 0.01, True):
            yield candidate


@pytest.mark.parametrize("actual", Outcome)
@pytest.mark.parametrize(
    ("expected", "accepted"),
    [
        (None, {"pass", "unverified", "skipped"}),
        *((kind, {kind, "skipped"}) for kind in Outcome if kind not in ("flaky", "skipped")),
        ((Outcome.PASS, Outcome.CRASH), {"pass", "crash", "flaky", "skipped"}),
    ],
)
def test_entry_accepts_only_its_outcomes_and_skipped(expected, accepted, actual):
    entry = expected and ExpectEntry(outcome=expected, reason="Why.", cases=("a",))
    attempts = (Outcome.CRASH, Outcome.PASS) if actual == "flaky" else ()
    assert is_unexpected_result(make_minimal_result("a", actual, attempts=attempts), entry) == (
        actual not in accepted
    )


def test_conditional_entry_overrides_named_entry_which_overrides_selector():
    def get_reason(case, opset, context=RUN_CONTEXT):
        entry = load_expectations(OVERLAPPING_ENTRIES, context).find_entry(
            Case(id=case, suite="", metadata=ModelMetadata(ops={"DFT": 17}, opset=opset))
        )
        return entry and entry.reason

    assert [get_reason(case, 20) for case in "abc"] == ["named", "conditional", "selector"]
    assert get_reason("c", 19) is None
    assert get_reason("b", 20, RUN_CONTEXT._replace(version="2.4.1")) == "named"


def test_relaxed_tolerance_is_reported_in_the_record_and_in_junit(project):
    text = '[[tolerance]]\nreason = "Noise in zeros."\natol = 1e-3\ncases = ["node/test_dft"]'
    project.write(
        "expectations/ORT-CPU.toml", b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    )
    project("run", "Ort-Cpu", *select_node_cases("test_dft", "test_dft_axis"), status=0)

    assert project.read_outcomes() == {"test_dft": "pass", "test_dft_axis": "unverified"}
    assert project.read_results()["test_dft"]["relaxed"] == "Noise in zeros."
    assert "relaxed tolerance: Noise in zeros." in project.read("reports/junit.xml")


def test_adopted_small_mismatch_does_not_accept_a_gross_one(project):
    configure_faulty_backends(project, new="good")
    write_files(project, make_case_files("stale/", y=(B - A) * np.float32(1.01)))
    project("run", "new", "--cases", "stale", status=1)
    project("expect", "update", status=0)
    project("run", "new", "--cases", "stale", status=0)
    configure_faulty_backends(project, new="zeros")
    project("run", "new", "--cases", "stale", status=1)


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(
    "suites", [("node",), pytest.param(("all",), marks=pytest.mark.slow)], ids=str
)
def test_replacing_any_output_of_an_exempted_case_is_unexpected(suites):
    plan = make_plan(find_project(), "ort-cpu", selection=Selection(suites=suites))
    rng, checked_count = np.random.default_rng(0), 0
    with Scheduler(plan) as scheduler, np.errstate(all="ignore"):
        context = scheduler.provenance.environment.get_run_context(plan.selection)
        expectations = plan.resolve_expectations(context)
        for case in plan.select_cases().cases:
            entry = expectations.find_entry(case)
            if not (Outcome.MISMATCH in entry.outcomes if entry else EXEMPT_CASES.search(case.id)):
                continue
            with open_case(case) as (_, content):
                outputs = scheduler.compute_outputs(case, content)
            for data_set_index, values in enumerate(outputs):
                for index, output in enumerate(values):
                    for replacement in make_replacements(output, rng):
                        changed = [list(item) for item in outputs]
                        changed[data_set_index][index] = replacement
                        execution = ExecutionResult(
                            changed, None, {Stage.PREPARE: 0, Stage.RUN: 0}, (), ""
                        )
                        actual = classify_execution(
                            Task.from_stored_outputs(case, content, plan.subject),
                            execution,
                            None,
                            Secrets(),
                        )
                        # Zeros may be correct, and an entry for a rounding error accepts a pass.
                        assert is_unexpected_result(actual, entry) or actual.outcome == "pass", (
                            case.id
                        )
                        checked_count += 1
    assert checked_count > 200


def test_built_in_mismatch_entry_rejects_a_different_output(project):
    output = "np.where(y < -1e30, 77, y)"
    configure_faulty_ort(project, same={}, other={"output": output})
    for name, status in (("same", 0), ("other", 1)):
        project.write(f"expectations/{name}.toml", 'extends = "ort-cpu"')
        text = project("run", name, *select_node_cases(MASKED_ATTENTION_CASE), status=status).text
    assert "mismatch (expected a different failure)" in text
    assert "Regressions: 1" in project("compare", "same", "other", status=1).text


def test_unpinned_entry_loads_but_qualifies_only_after_update_pins_it(project):
    configure_faulty_ort(
        project, REQUIRED_SUBJECT_POLICY, subject={"output": WRONG_ABS_TEMPLATE.format(1)}
    )
    entry = (
        '[[expect]]\noutcome = "mismatch"\nreason = "Bug."  # Note.\ncases = ["node/test_abs"]\n'
    )
    project.write("expectations/subject.toml", entry)
    assert "has no pin" in project("run", "subject", *ABS_AND_NEG_CASES, status=0).text
    assert "has no pin" in project("expect", "check", status=1).text
    assert "does not pin the failure" in project("qualify", *ABS_AND_NEG_CASES, status=3).text
    assert "1 pinned" in project("expect", "update", status=0).text
    assert project.read("expectations/subject.toml").startswith(entry)
    project("qualify", *ABS_AND_NEG_CASES, status=0)
    configure_faulty_ort(
        project, REQUIRED_SUBJECT_POLICY, subject={"output": WRONG_ABS_TEMPLATE.format(1.01)}
    )
    project("qualify", *ABS_AND_NEG_CASES, status=1)


@pytest.mark.longest
@pytest.mark.parametrize(("wrong_values", "status"), [("(y > 2)", 0), ("1", 3)])
@pytest.mark.slow
def test_nondeterministic_mismatch_is_bounded_by_max_wrong_values(project, wrong_values, status):
    noise = f"{wrong_values} * np.random.uniform(1, 9, y.shape)"
    configure_faulty_ort(
        project, REQUIRED_SUBJECT_POLICY, subject={"output": WRONG_ABS_TEMPLATE.format(noise)}
    )
    project("run", "subject", *ABS_AND_NEG_CASES, status=1)
    project("expect", "update", status=0)
    text = re.sub("untriaged.*", "", project.read("expectations/subject.toml"))
    project.write("expectations/subject.toml", text)
    assert ("max_wrong_values" in text) == (status == 0)
    project("qualify", *ABS_AND_NEG_CASES, status=status)
    configure_faulty_ort(
        project, REQUIRED_SUBJECT_POLICY, subject={"output": WRONG_ABS_TEMPLATE.format(77)}
    )
    project("qualify", *ABS_AND_NEG_CASES, status=status or 1)
    configure_faulty_ort(
        project, REQUIRED_SUBJECT_POLICY, subject={"output": "np.where(y > 2, np.nan, y)"}
    )
    project("qualify", *ABS_AND_NEG_CASES, status=status or 1)
