"""Tests of the release gate: only outputs that were compared and are correct can qualify."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qualification_setup import (
    CUSTOM_OPERATOR_GRAPH,
    ORT_RELEASES,
    QUALIFY_MODELS,
    qualify_faulty_backends,
    store_ort_record,
)
from sample_models import (
    EMBEDDING_GRAPH,
    TANH_GRAPH,
    A,
    B,
    make_case_files,
    make_model,
    serialize_tensor,
    write_files,
    write_model_case,
    write_tanh_models,
)
from sample_records import make_record, make_result, store_record
from support import (
    configure_faulty_backends,
    configure_faulty_ort,
    select_node_cases,
)

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case
from onnx_matrix.cases.content import CaseData, DataSet
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.config.project import Settings, Waiver
from onnx_matrix.execution.client import BackendError
from onnx_matrix.execution.session import ExecutionResult
from onnx_matrix.expectations.file import ExpectEntry, ToleranceEntry
from onnx_matrix.expectations.verdict import apply_expectation
from onnx_matrix.records.changes import compare_records
from onnx_matrix.records.result import Metrics, MismatchKind, Outcome, Stage, UnverifiedReason
from onnx_matrix.records.scores import Score
from onnx_matrix.release.findings import FindingWriter
from onnx_matrix.release.gate import Gate
from onnx_matrix.release.scores import check_stored_accuracy, check_unscored_models
from onnx_matrix.release.verdict import Verdict
from onnx_matrix.runner.classifier import classify_execution
from onnx_matrix.runner.tasks import Task
from onnx_matrix.system.errors import ExitStatus
from onnx_matrix.system.secrets import Secrets

SECRETS = Secrets()
SMALL_ERRORS = {
    "correct": lambda y: y,
    "rounded": lambda y: np.nextafter(y, y * 2) if y.dtype.kind == "f" else y,
    "0.2% off": lambda y: (y * 1.002).astype(y.dtype),
    "one value off": lambda y: np.concatenate([(y[:1] * 1.004).astype(y.dtype), y[1:]]),
    "another type": lambda y: y.astype(np.float64 if y.dtype != np.float64 else np.float32),
    "another rank": lambda y: y[None],
}
GROSS_ERRORS = {
    "zeros": np.zeros_like,
    "negated": np.negative,
    "doubled": lambda y: y * 2,
    "last value negated": lambda y: np.where(
        np.arange(y.size).reshape(y.shape) == y.size - 1, -y, y
    ),
    "not a number": lambda y: y * np.nan,
    "truncated": lambda y: y[..., :-1],
}
OUTCOMES_WITHOUT_OUTPUTS = [
    Outcome.ERROR,
    Outcome.UNSUPPORTED,
    Outcome.CRASH,
    Outcome.TIMEOUT,
    None,
]
ABS_CASE = select_node_cases("test_abs")
EMPTY_OUTPUT_GRAPH = "(float[n, 2] x) => (int64[2, k] y) { z = Sub(x, x) y = NonZero(z) }"
ABS_WAIVER = '[[tool.onnx-matrix.waivers]]\ncases = ["node/test_abs"]\nreason = "Unused."\n'
UNPINNED_CRASH_ENTRY = (
    '[[expect]]\noutcome = "crash"\nreason = "Known."\ncases = ["node/test_abs"]\n'
)
CRASH_ENTRY = (
    UNPINNED_CRASH_ENTRY + 'pins = [{ case = "node/test_abs", crashes = ["run: lost worker"] }]\n'
)


def compute_result(case, expected, outputs=None, failure=None, relax=None):
    """Return the result of `case` if the backend returns `outputs`, or fails with `failure`."""
    content = CaseData(b"", ["a", "b"], [DataSet([], expected, {})])
    error = failure and BackendError(failure, Stage.RUN, "No.")
    execution = ExecutionResult(outputs and [outputs], error, dict.fromkeys(Stage, 0), (), "")
    case_result = classify_execution(
        Task.from_stored_outputs(case, content, Backend(name="subject", adapter="")),
        execution,
        relax,
        SECRETS,
    )
    # The most lenient entry that an expectation file can contain.
    outcomes = tuple(set(Outcome) - {Outcome.FLAKY, Outcome.SKIPPED})
    entry = ExpectEntry(
        outcome=outcomes, reason="Accepted.", cases=(case.id,), wrong=tuple(MismatchKind)
    )
    return apply_expectation(case_result, entry)


def is_qualified(before, after):
    """Return whether the gate accepts the change from the result `before` to `after`."""
    passing = compute_result(Case(id="other", suite="node"), [None, None], [None, None])
    verdict = Verdict()
    records = make_record("old", [before, passing]), make_record("new", [after, passing])
    Gate(Settings(), set(), verdict).check_pair(compare_records(*records))
    return verdict.status is ExitStatus.OK


@pytest.mark.parametrize(
    ("pass_count", "unexplained_count", "gap_count"), [(9, 0, 0), (9, 1, 1), (0, 0, 1)]
)
def test_waived_finding_does_not_waive_other_fuzzing_gaps(pass_count, unexplained_count, gap_count):
    policy, verdict = Settings(waivers=(Waiver(cases=("fuzz/a",), reason="Known."),)), Verdict()
    findings = [make_result("fuzz/a", "mismatch")]
    Gate(policy, set(), verdict).check_fuzz_results(
        make_record("new", []), findings, pass_count, unexplained_count, ""
    )
    assert (len(verdict.gaps), verdict.blockers) == (gap_count, [])


@settings(max_examples=1500)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 17, 300]),
    dtype=st.sampled_from([np.float16, np.float32, np.float64, np.int64]),
    precision=st.sampled_from(["", "float32"]),
    is_model=st.booleans(),
    is_relaxed=st.booleans(),
    baseline_error=st.sampled_from(list(SMALL_ERRORS)),
    fault=st.sampled_from([*GROSS_ERRORS, *OUTCOMES_WITHOUT_OUTPUTS]),
    output_index=st.integers(0, 1),
)
def test_gross_error_or_missing_output_never_qualifies(
    seed, size, dtype, precision, is_model, is_relaxed, baseline_error, fault, output_index
):
    rng = np.random.default_rng(seed)
    expected = [(rng.uniform(1, 9, size) * rng.choice([-1, 1], size)).astype(dtype) for _ in "ab"]
    case = Case(
        id="case",
        suite="node",
        has_derived_tolerance=bool(precision),
        precision=precision,
        requires_verification=is_model,
    )
    relax = ToleranceEntry(reason="Accepted.", atol=1e9, cases=("case",)) if is_relaxed else None
    outputs = [SMALL_ERRORS[baseline_error](y) for y in expected]
    before = compute_result(case, expected, outputs, relax=relax)
    assert is_qualified(before, before) or before.doubt is UnverifiedReason.NOISE

    if fault in GROSS_ERRORS:
        outputs[output_index] = GROSS_ERRORS[fault](outputs[output_index])
        after = compute_result(case, expected, outputs, relax=relax)
    else:
        after = compute_result(case, expected, failure=fault)
    assert not is_qualified(before, after)


@pytest.mark.longest
@pytest.mark.slow
def test_model_that_neither_backend_loads_requires_a_waiver(project):
    no_data_case = write_model_case(project, "no_data")
    custom = make_model(CUSTOM_OPERATOR_GRAPH)
    custom.opset_import.add(domain="com.acme", version=1)
    project.write("custom.onnx", custom.SerializeToString())
    selection = ["--cases", "custom.onnx", *no_data_case]
    assert "1 case of your own not compared" in qualify_faulty_backends(
        project, "good", "good", *selection, status=3
    )
    waiver = {"waivers": [{"cases": ["custom"], "reason": "It needs our plugin."}]}
    assert "1 model not compared" in qualify_faulty_backends(
        project, "good", "good", *selection, status=0, policy=waiver
    )


@pytest.mark.slow
def test_qualification_without_a_comparison_is_inconclusive(project):
    no_data_case = write_model_case(project, "no_data")
    # The exact answer needs no baseline.
    assert "error -> mismatch" in qualify_faulty_backends(
        project, "raises", "zeros", *no_data_case, status=1
    )
    assert "new passes none" in qualify_faulty_backends(
        project, "raises", "raises", *ABS_CASE, status=3
    )
    excludes_all = {"exclude": {".": "Later."}}
    assert "new passes none" in qualify_faulty_backends(
        project, excludes_all, excludes_all, *ABS_CASE, status=3
    )
    assert "skipped every case" in project("run", "new", *ABS_CASE, status=3).text
    assert "can show no fault" in qualify_faulty_backends(
        project, "good", "negates", *write_model_case(project, "e", EMPTY_OUTPUT_GRAPH), status=3
    )
    assert "mismatch" in qualify_faulty_backends(project, "zeros", "zeros", *no_data_case, status=3)


def test_baseline_that_passes_nothing_is_inconclusive(project):
    new = {"options": {"fault": "raises", "only": "neg"}}
    text = qualify_faulty_backends(
        project, "raises", new, *select_node_cases("test_abs", "test_neg"), status=3
    )
    assert "old passes nothing" in text


def test_required_backend_that_computes_nothing_requires_a_waiver(project):
    policy = '[tool.onnx-matrix]\nrequired_backends = ["checker"]\n'
    project.write("pyproject.toml", policy)
    project("qualify", *ABS_CASE, status=3)
    waiver = '[[tool.onnx-matrix.waivers]]\nbackend = "checker"\nreason = "It only checks."'
    project.write("pyproject.toml", policy + waiver)
    project("qualify", *ABS_CASE, status=0)


@pytest.mark.parametrize("stored_output", [(B - A) * np.float32(1.001), A], ids=["stale", "other"])
def test_wrong_stored_output_does_not_exempt_a_regression(project, stored_output):
    write_files(
        project, make_case_files("tree/stale/", y=stored_output) | make_case_files("tree/fresh/")
    )
    qualify_faulty_backends(project, "good", "good", "--cases", "tree", status=0)
    text = qualify_faulty_backends(project, "good", "zeros", "--cases", "tree/stale", status=1)
    assert "--against old" in text


def test_unselected_model_or_excessive_tolerance_does_not_qualify(project):
    no_data_case = write_model_case(project, "no_data")
    configure_faulty_backends(
        project, {"required_backends": ["new"], "required_suites": ["simple"]}, new="good"
    )
    project("run", "new", "--suite=simple", *no_data_case)
    project("expect", "update")
    assert (
        "in the records, and not selected" in project("qualify", "--records=reports", status=3).text
    )

    configure_faulty_backends(
        project, {"required_backends": ["new"]}, new={"options": {"fault": "zeros", "only": "neg"}}
    )
    project.write(
        "expectations/new.toml",
        '[[tolerance]]\nreason = "Accepted."\natol = 99\ncases = ["node/test_neg"]',
    )
    project("qualify", *select_node_cases("test_abs", "test_neg"), status=1)


def test_new_mismatch_is_exempt_only_by_a_pinned_and_triaged_entry(project):
    entry = '[[expect]]\nreason = "Known."\noutcome = "mismatch"\ncases = ["node/test_neg"]\n'
    old, new = ({"options": {"fault": fault, "only": "neg"}} for fault in ("raises", "zeros"))
    selection = select_node_cases("test_abs", "test_neg")
    project.write("expectations/new.toml", entry)
    assert "does not pin the failure" in qualify_faulty_backends(
        project, old, new, *selection, status=3
    )
    project("run", "new", *selection)
    project("expect", "update", "new", status=0)
    qualify_faulty_backends(project, old, new, *selection, status=0)
    pinned = project.read("expectations/new.toml")
    project.write(
        "expectations/new.toml", pinned.replace("[[expect]]", "[[expect]]\nuntriaged = true")
    )
    qualify_faulty_backends(project, old, new, *selection, status=1)


def test_pass_rate_equal_to_min_pass_rate_qualifies(project):
    cases = [case.id for case in select_cases(Selection(suites=("node",))).cases[:100]]
    project.write(
        "expectations/ort-cpu.toml",
        f'[[expect]]\noutcome = "unsupported"\nreason = "No."\ncases = {cases[55:]}',
    )
    results = [
        make_result(case, "pass" if index < 55 else "unsupported")
        for index, case in enumerate(cases)
    ]
    store_record(project, "ort-cpu", results, "stored", version="1.32.0", adapter="ort_backend.py")
    for rate, status in ((0.55, 0), (0.551, 1)):
        policy = f'required_backends = ["ort-cpu"]\nmin_pass_rate = {rate}'
        project.write("pyproject.toml", f"[tool.onnx-matrix]\n{policy}")
        project(
            "qualify",
            "--records=stored",
            "--suite=node",
            f"--include=^({'|'.join(cases)})$",
            status=status,
        )


@pytest.mark.slow
def test_notes_list_identical_and_changed_outputs(project):
    project.write("tree/moves.onnx", make_model(TANH_GRAPH).SerializeToString())
    project.write("tree/stays.onnx", make_model(EMBEDDING_GRAPH).SerializeToString())
    configure_faulty_ort(project, subject={"output": "np.nextafter(y, 9) if y.ndim == 2 else y"})
    arguments = ["qualify", "--cases=tree", "--baseline=ort-cpu", "--candidate=subject"]
    text = project(*arguments, status=0).text
    assert "moved, within tolerance, by " in text and "(2 models compared)" in text

    notes = json.loads(project.read("reports/qualification/qualification.json"))["notes"]
    case_notes = [note for note in notes if note["cases"]]
    assert not any("leaks" in note["text"] for note in notes)
    assert {note["text"]: [item["case"] for item in note["cases"]] for note in case_notes} == {
        "1 case with outputs identical to the baseline's": ["stays"],
        "1 case with outputs that moved, within tolerance": ["moves"],
    }


@pytest.mark.parametrize(
    ("before", "after", "policy", "expectations", "status"),
    [
        ("pass", "pass", "", "", 0),
        ("mismatch", "mismatch", "", "", 0),
        ("pass", "unsupported", "", "", 1),
        ("pass", "crash", "", CRASH_ENTRY, 1),
        ("pass", "crash", ABS_WAIVER, "", 0),
        ("pass", "crash", ABS_WAIVER + 'version = "<2"', "", 1),
        ("pass", "crash", ABS_WAIVER + 'backend = "torch"', "", 1),
        ("unsupported", "crash", "", "", 1),
        ("unsupported", "crash", "", CRASH_ENTRY, 0),
        ("unsupported", "crash", "", UNPINNED_CRASH_ENTRY, 3),
        ("unsupported", "mismatch", "", CRASH_ENTRY, 1),
        ("error", "error", 'required_ops = ["abs"]', "", 1),
        ("error", "error", 'required_ops = ["Neg"]\nmin_pass_rate = 0.5', "", 0),
        ("error", "error", "min_pass_rate = { ort-cpu = 0.51 }", "", 1),
        ("error", "error", "min_pass_rate = { ORT-CPU = 0.51 }", "", 1),
        ("error", "error", "min_pass_rate = { torch = 0.51 }", "", 0),
        ("pass", "pass", 'required_ops = ["Conv"]', "", 3),
        ("pass", "pass", 'required_suites = ["node"]', "", 3),
        ("invalid", "invalid", "", "", 3),
    ],
)
def test_candidate_status_follows_outcomes_waivers_and_policy(
    project, qualify_stored, before, after, policy, expectations, status
):
    store_ort_record(project, "ort-cpu@1.0", before)
    store_ort_record(project, "ort-cpu@2.0", after)
    project.write("expectations/ort-cpu.toml", expectations)
    assert qualify_stored(*ORT_RELEASES, policy=policy)[0] == status


@pytest.mark.parametrize("key", ["ort-cpo", "ort-cpu@2.0"])
def test_min_pass_rate_for_an_unknown_backend_is_a_usage_error(project, key):
    project.write("pyproject.toml", f'[tool.onnx-matrix]\nmin_pass_rate = {{ "{key}" = 0.5 }}')
    assert 'Did you mean "ort-cpu"' in project("qualify", *ORT_RELEASES, status=2).text


@pytest.mark.parametrize(
    ("expectations", "status"),
    [
        ("", 1),
        (CRASH_ENTRY, 0),
        (CRASH_ENTRY + "untriaged = true", 1),
        (UNPINNED_CRASH_ENTRY, 3),
        (CRASH_ENTRY.replace("lost worker", "SIGFPE"), 1),
    ],
)
def test_crash_of_a_required_backend_blocks_without_a_triaged_entry(
    project, qualify_stored, expectations, status
):
    store_ort_record(project, "ort-cpu", "crash")
    project.write("expectations/ort-cpu.toml", expectations)
    assert qualify_stored(policy='required_backends = ["ort-cpu"]')[0] == status


def test_unclear_change_is_a_gap_among_unselected_results_too():
    noisy = make_result("edges/a", "unverified", doubt=UnverifiedReason.NOISE)
    records = make_record("old", [make_result("edges/a")]), make_record("new", [noisy])
    verdict = Verdict(has_evidence=True)
    Gate(Settings(), set(), verdict).check_regressions(compare_records(*records))
    assert verdict.status is ExitStatus.UNFINISHED


@pytest.mark.parametrize("extra_index", [0, 1])
def test_case_that_ran_on_one_side_only_is_a_gap(extra_index):
    results = [[make_result("node/a")], [make_result("node/a")]]
    results[extra_index].append(make_result("node/b"))
    verdict = Verdict()
    comparison = compare_records(make_record("old", results[0]), make_record("new", results[1]))
    Gate(Settings(), set(), verdict).check_pair(comparison)
    assert verdict.status is ExitStatus.UNFINISHED
    assert verdict.compared_counts["case"] == len(results[1])


def test_expected_mismatch_does_not_exempt_a_missed_limit_on_a_score():
    measures = Metrics(scores=(Score(name="f1", value=0.1, failure="below the min of 0.9"),))
    expected = make_result("m", "mismatch", expected=(Outcome.MISMATCH,), measures=measures)
    verdict = Verdict()
    record = make_record("new", [expected, make_result("n")])
    Gate(Settings(), set(), verdict).check_required_backend(record)
    assert verdict.status is ExitStatus.FAILED


@pytest.mark.parametrize(
    ("accuracy", "other", "status"),
    [
        (0.892, "float64", ExitStatus.UNFINISHED),
        (0.893, "float64", ExitStatus.OK),
        (0.892, "old", ExitStatus.OK),
    ],
)
def test_stored_loss_of_eight_labels_needs_a_paired_test(accuracy, other, status):
    records = []
    for name, value, other_name in (("old", 0.9, "float64"), ("new", accuracy, other)):
        score = Score(name="accuracy", value=value, count=1000, other=other_name)
        records.append(make_record(name, [make_result("m", measures=Metrics(scores=(score,)))]))
    verdict = Verdict(has_evidence=True)
    check_stored_accuracy(FindingWriter(Settings(), verdict), compare_records(*records))
    assert verdict.status is status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "status"), [pytest.param(1.005, 0, marks=pytest.mark.longest), (3, 1)]
)
def test_tolerance_excuses_a_new_wrong_answer_of_at_most_one_percent(project, factor, status):
    configure_faulty_ort(
        project,
        old={"replace": {"Abs": "Missing"}},
        new={"output": f"y * ({factor} if y.min() >= 0 else 1)"},
    )
    entry = '[[tolerance]]\ncases = ["node/test_abs"]\nrtol = 10\nreason = "approximate"'
    project.write("expectations/new.toml", entry)
    cases = select_node_cases("test_abs", "test_neg")
    project("qualify", "--baseline=old", "--candidate=new", *cases, status=status)


@pytest.mark.slow
def test_stored_record_is_stale_once_a_model_needs_more_runs(project):
    project.write("models/m/model.onnx", make_model(TANH_GRAPH).SerializeToString())
    np.savez(project.directory / "models/m/inputs.npz", x=np.float32([range(16)]) / 16)
    project.write("models/m/data.json", '{"runs": 1}')
    configure_faulty_ort(
        project, {"required_backends": ["subject"]}, subject={"output": "y * call"}
    )
    project("run", "subject", "--cases=models", "--out=stored")
    arguments = "qualify", "--cases=models", "--records=stored"
    project(*arguments, status=0)
    project.write("models/m/data.json", '{"runs": 50}')
    assert "has changed since" in project(*arguments, status=3).text


@pytest.mark.parametrize(
    ("scores", "metric_names", "needs_accuracy", "status"),
    [
        ((), set(), False, ExitStatus.OK),
        ((), {"f1"}, False, ExitStatus.UNFINISHED),
        ((Score(name="f1", value=1),), {"f1"}, False, ExitStatus.OK),
        ((Score(name="f1", value=1),), {"f1"}, True, ExitStatus.UNFINISHED),
        ((Score(name="accuracy", value=1, count=9),), set(), True, ExitStatus.OK),
    ],
)
def test_limit_on_a_score_needs_that_score(scores, metric_names, needs_accuracy, status):
    model = make_result("m", needs_proof=True, measures=Metrics(scores=scores))
    record, verdict = make_record("new", [model, make_result("n")]), Verdict(has_evidence=True)
    check_unscored_models(FindingWriter(Settings(), verdict), record, metric_names, needs_accuracy)
    assert verdict.status is status


@pytest.mark.longest
@pytest.mark.slow
def test_model_with_wrong_stored_outputs_does_not_qualify_without_its_metric(project):
    write_tanh_models(project)
    project.write("models/stored/output_0.pb", serialize_tensor(np.eye(2, 16, dtype=np.float32)))
    project.write("f.py", "def score(outputs):\n    return 0.1\n")
    configure_faulty_ort(project, subject={})
    text = project(*QUALIFY_MODELS, "--include=stored", "--metric=f.py:score,min=1", status=3).text
    assert "a limit on a score was not checked" in text
    project(*QUALIFY_MODELS, "--include=inputs", "--metric=f.py:score,min=0", status=0)


def test_race_that_misses_the_original_blocks():
    race = make_result("m", "flaky", attempts=(Outcome.PASS, Outcome.MISMATCH), is_race=True)
    verdict = Verdict(has_evidence=True)
    Gate(Settings(), set(), verdict).check_against_original(make_record("new", [race]))
    assert verdict.status is ExitStatus.FAILED
