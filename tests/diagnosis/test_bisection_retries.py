"""Bisection retries a failure in a new worker."""

import itertools

from in_memory_cases import generate_cases

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.diagnosis import bisection
from onnx_matrix.runner.plan import OracleSettings


def test_bisect_retries_failure_and_reports_flaky(tmp_path, monkeypatch):
    adapter = tmp_path / "once.py"
    adapter.write_text(
        "import types\nuses = iter([1])\ndef prepare(model, device):\n"
        "    next(uses)\n    return types.SimpleNamespace(run=lambda x: [x[1] - x[0]])"
    )
    monkeypatch.setattr(bisection, "select_release", lambda backend, _: backend)
    two_cases, backend = (
        list(itertools.islice(generate_cases([]), 2)),
        Backend(name="", adapter=str(adapter)),
    )
    history = bisection.bisect_releases(
        backend, OracleSettings(), SelectedCases(two_cases, {}), {"1": "1"}, is_exhaustive=False
    )
    assert history.outcomes == {"1": {"0": "pass", "1": "flaky"}}
