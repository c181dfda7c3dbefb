"""Tests of the gate's limits on time and memory."""

import pytest
from qualification_setup import QUALIFY_MODELS
from sample_models import (
    A,
    B,
    make_case_files,
    serialize_tensor,
    write_files,
    write_network,
    write_tanh_models,
)
from sample_records import make_record, make_result
from support import FAKES_DIRECTORY, configure_faulty_ort

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.config.project import Settings
from onnx_matrix.performance.timing import BenchmarkTarget, PerformanceLimits, measure_timings
from onnx_matrix.records.changes import compare_records
from onnx_matrix.records.result import Outcome, Ratio, Result, Stage, Timing, UnverifiedReason
from onnx_matrix.release.gate import Gate
from onnx_matrix.release.performance import check_performance, evaluate_performance
from onnx_matrix.release.verdict import Verdict
from onnx_matrix.system.errors import ExitStatus

LEAKING_ADAPTER = f"""import sys, time, numpy
sys.path.append({str(FAKES_DIRECTORY)!r})
from misbehaving import Correct
leaked = []

def prepare(model, device):
    rep = Correct.prepare(model)
    run = rep.run
    rep.run = lambda inputs: (time.sleep(0.02), leaked.append(numpy.ones(10**6)), run(inputs))[-1]
    return rep
"""
WRONG_STORED_OUTPUTS = {"outcome": "invalid", "doubt": UnverifiedReason.CONTRADICTED}


def make_timing(slowdown=(1, 1, 1), beside=""):
    """Return a timing whose `slowdown` is a value with its two bounds, or None."""
    metrics = dict.fromkeys(
        ("threads", "calls", "load", "first_call", "median", "p95", "peak_memory"), 1
    )
    ratios = {"slowdown": slowdown and Ratio(*slowdown), "memory_growth": Ratio(1, 1, 1)}
    return Timing(**metrics, **ratios, beside=beside)


def apply_gate(before, after, max_slowdown):
    """Return the status for stored records with the results `before` and `after`."""
    old, new, verdict = make_record("old", [before]), make_record("new", [after]), Verdict()
    gate = Gate(Settings(), set(), verdict)
    gate.check_pair(compare_records(old, new))
    check_performance(gate.writer, new, old, PerformanceLimits(max_slowdown), [], is_stored=True)
    return verdict.status


@pytest.mark.parametrize(
    ("slowdown", "kinds"),
    [
        ((1, 0.9, 1.04), set()),
        ((1.2, 1.06, 1.3), {"block"}),
        ((1.2, 1.04, 1.3), {"gap"}),
        (None, {"gap"}),
    ],
)
def test_slowdown_blocks_only_if_its_entire_interval_exceeds_the_limit(slowdown, kinds):
    timing = make_timing(slowdown)
    timed_result = Result(
        case="m", outcome=Outcome.PASS, stage=Stage.COMPARE, message="", seconds=0, timing=timing
    )
    findings = evaluate_performance(timed_result, None, PerformanceLimits(1.05), [])
    assert {kind for kind, _ in findings} - {"note"} == kinds


@pytest.mark.parametrize(
    ("fields", "limit", "status"),
    [
        ({"timing": make_timing(beside="old")}, 1.1, ExitStatus.OK),
        ({"timing": make_timing(beside="other")}, 1.1, ExitStatus.UNFINISHED),
        (WRONG_STORED_OUTPUTS, None, ExitStatus.OK),
        (WRONG_STORED_OUTPUTS, 1.1, ExitStatus.UNFINISHED),
    ],
)
def test_limit_needs_a_ratio_to_the_baseline_for_each_model(fields, limit, status):
    result = make_result("m", needs_proof=True, **fields)
    assert apply_gate(result, result, limit) is status


def test_ratio_to_a_replaced_record_of_the_baseline_is_a_gap():
    before = make_result("m", needs_proof=True)
    after = make_result("m", needs_proof=True, timing=make_timing(beside="old"))
    assert apply_gate(before, after, 1.1) is ExitStatus.UNFINISHED


def test_regressed_model_blocks_although_it_was_not_timed():
    before, after = (make_result("m", outcome, needs_proof=True) for outcome in ("pass", "crash"))
    assert apply_gate(before, after, 1.1) is ExitStatus.FAILED


@pytest.mark.longest
@pytest.mark.slow
def test_leak_is_always_reported_and_blocks_if_a_limit_is_set(project):
    project.write("leaking.py", LEAKING_ADAPTER)
    write_network(project, "net.onnx")
    arguments = ["qualify", "--baseline=reference", "--candidate=leaking.py", "--cases=net.onnx"]
    assert "leaks on each call" in (text := project(*arguments, status=0).text) and "  8 MB" in text
    assert "Blocks: net leaks" in project(*arguments, "--max-memory-growth=100", status=1).text
    assert "Time and memory" in project.read("reports/qualification/models.md")


def test_memory_limit_on_a_command_backend_is_inconclusive(project):
    write_files(project, make_case_files("net/") | {"y.pb": serialize_tensor(B - A)})
    program = Backend(
        name="p", adapter="", command=("sh", "-c", f"cp {project.directory}/y.pb $2/output_0.pb")
    )
    (case,) = select_cases(Selection(cases=(str(project.directory / "net"),))).cases
    timing = measure_timings([BenchmarkTarget("p", program)] * 2, [(case, [0, 1])])["net"][1]
    for limits, is_gap in (
        (PerformanceLimits(memory_growth=2), True),
        (PerformanceLimits(slowdown=1000), False),
    ):
        findings = evaluate_performance(make_result("net", timing=timing), None, limits, [])
        assert any(kind == "gap" for kind, _ in findings) == is_gap


@pytest.mark.longest
@pytest.mark.slow
@pytest.mark.parametrize(("child", "statuses"), [("live", {1}), ("exited", {1, 3})])
def test_memory_limit_counts_child_processes(project, child, statuses):
    write_tanh_models(project)
    configure_faulty_ort(project, subject={"child": child})
    assert (
        project(*QUALIFY_MODELS, "--include=stored", "--max-memory-growth=1.25").status in statuses
    )


def test_slowdown_limit_without_a_model_is_a_usage_error(project):
    arguments = [*QUALIFY_MODELS[:-1], "--suite=node", "--max-slowdown=2"]
    configure_faulty_ort(project, subject={})
    assert "is for your models" in project(*arguments, status=2).text
