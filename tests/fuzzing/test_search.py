"""Tests of how a fuzz worker handles crashes, timeouts and internal errors."""

import json

import numpy as np
import pytest
from fuzzing_setup import configure_fuzz_target
from reduction_setup import make_graph_case, make_ort_backend, start_scheduler
from support import FAKES_DIRECTORY

from onnx_matrix.backends.backend import Backend
from onnx_matrix.fuzzing.campaign import FuzzJob, FuzzStatistics
from onnx_matrix.fuzzing.proposal import Proposal
from onnx_matrix.fuzzing.search import FuzzWorker
from onnx_matrix.fuzzing.triage import Triage
from onnx_matrix.reduction.shrinker import Shrinker
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler


@pytest.mark.longest
@pytest.mark.slow
def test_search_records_a_crash_and_continues(project):
    configure_fuzz_target(project, 'if node.op_type == "Tanh": os.abort()')
    text = project(
        "fuzz",
        "faulty",
        "--op=Tanh",
        "--op=Abs",
        "--seed=1",
        "--budget=12",
        "-n1",
        "--out=f",
        status=1,
    ).text
    finding = json.loads(project.read("f/Tanh-crash/finding.json"))
    assert (
        finding["result"]["signal"] == "SIGABRT"
        and " pass" in text
        and "fault of onnx-matrix" not in text
    )


@pytest.mark.longest
@pytest.mark.slow
def test_timeout_after_the_budget_expires_is_reported(project):
    command = configure_fuzz_target(
        project, 'if node.op_type == "Tanh": __import__("time").sleep(99)'
    )
    assert "Tanh-timeout" in project(*command, "--timeout=2", status=1).text


def test_internal_error_while_shrinking_counts_as_unexplained(tmp_path, monkeypatch):
    monkeypatch.setattr(Shrinker, "drop_nodes", lambda _: {}["injected internal error"])
    subject = Backend(name="echo", adapter=str(FAKES_DIRECTORY / "echo.py"), timeout=120)
    job = FuzzJob(
        subject=subject,
        baseline=None,
        seed=1,
        budget=0.2,
        worker_count=1,
        output_directory=str(tmp_path),
        staging_directory=str(tmp_path),
        ops=(),
    )
    statistics = FuzzStatistics()
    with (
        Scheduler(Plan(subject=subject, should_retry=False)) as scheduler,
        np.errstate(all="ignore"),
    ):
        FuzzWorker(
            job, scheduler, None, lambda progress: statistics.add(progress.statistics)
        ).run_until_deadline()
    assert statistics.unexplained_count == statistics.internal_error_count > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        (
            """a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z)
            c = QuantizeLinear(b, r, z) t = DequantizeLinear(c, r, z)""",
            "DoubleQDQPairsRemover-lossy-8c5e66",
        ),
        ("t = LRN<size = 1>(x)", "LRN-error-numdimensions_was_false_9f5d83"),
    ],
)
def test_failure_in_a_branch_is_shrunk_out_of_it(tmp_path, nodes, name):
    graph = f"""(float[1, 1, 4] x) => (float[1, 1, 4] y) <bool f = {{1}}> {{ y = If(f)<
        then_branch = g () => (float[1, 1, 4] t)
            <float s = {{0.5}}, float r = {{0.11}}, uint8 z = {{128}}> {{ {nodes} }},
        else_branch = h () => (float[1, 1, 4] u) {{ u = Neg(x) }}> }}"""
    proposal = Proposal(make_graph_case(graph, x=np.float32([[[0.3, 1.1, 2.2, -0.9]]])), [])
    directories = {"output_directory": str(tmp_path), "staging_directory": str(tmp_path)}
    job = FuzzJob(
        subject=make_ort_backend(), baseline=None, seed=1, budget=1, ops=(), **directories
    )
    messages = []
    with start_scheduler(job.subject) as scheduler:
        triage = Triage(job, scheduler, None, messages.append, 10, None, None)
        triage.triage_failure(proposal, scheduler.run_case(proposal.make_case()), 0, False)
    assert [(x.finding.name, "If" in x.finding.ops) for x in messages] == [(name, False)]
