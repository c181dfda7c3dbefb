"""Tests of a guided search on ONNX Runtime."""

import json
import time

import numpy as np
import pytest
from fuzzing_setup import WRONG_TANH_FAULT, configure_fuzz_target

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import find_project
from onnx_matrix.coverage.tracer import Tracer
from onnx_matrix.fuzzing import proposer, search
from onnx_matrix.fuzzing.campaign import FuzzJob
from onnx_matrix.generation.graphs import OPERATOR_NAMES
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.scheduler import Scheduler


@pytest.mark.slow
def test_seed_repeats_a_guided_search_whatever_the_batch_size(tmp_path, monkeypatch):
    subject, runs = find_backend(find_project(), "ort-cpu"), []
    propose_graph = proposer.Proposer.propose_graph

    def record_proposal(self):
        if len(runs[-1]) == 200:
            raise KeyboardInterrupt
        proposal = propose_graph(self)
        runs[-1].append(proposal and (proposal.target, proposal.make_case().source.content.model))
        return proposal

    monkeypatch.setattr(proposer.Proposer, "propose_graph", record_proposal)
    monkeypatch.setattr(proposer, "_RAMP_LENGTH", 20)
    monkeypatch.setattr(search.Triage, "triage_failure", lambda *_: time.sleep(0.001))
    directories = {"output_directory": str(tmp_path), "staging_directory": str(tmp_path)}
    job = FuzzJob(subject=subject, baseline=None, seed=1, budget=600, ops=("Gemm",), **directories)
    for batch_seconds in (0, 100):
        monkeypatch.setattr(search, "_TARGET_BATCH_SECONDS", batch_seconds)
        runs.append([])
        with (
            Scheduler(Plan(subject=subject, should_retry=False)) as scheduler,
            Tracer(subject, 1) as tracer,
            np.errstate(all="ignore"),
            pytest.raises(KeyboardInterrupt),
        ):
            search.FuzzWorker(job, scheduler, None, lambda _: None, [tracer]).run_until_deadline()
    targets = {item[0] for item in runs[0] if item}
    assert runs[0] == runs[1]
    assert targets & set(OPERATOR_NAMES) and targets - {"", *OPERATOR_NAMES}  # And optimisers.


@pytest.mark.slow
def test_search_reports_coverage_and_its_findings_still_run_as_cases(project):
    command = configure_fuzz_target(project, WRONG_TANH_FAULT, budget=4)
    assert "never reached" in project(*command, "--op=Abs", "--op=Add", "--out=f", status=1).text
    assert json.loads(project.read("f/coverage.json"))["kinds"]["operator versions"]["reached"]
    project("run", "faulty", "--cases=f", status=1)
    assert set(project.read_outcomes("faulty").values()) == {"mismatch"}
