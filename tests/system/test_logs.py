"""`-v` logs what was installed, run and retried, and why."""

import re
import sys

from support import ROOT, get_fake_adapter, select_node_cases

from onnx_matrix.system.secrets import shorten_locations


def test_verbose_run_logs_environment_cases_and_retry_reason(project):
    project.configure_backend("faulty", adapter=get_fake_adapter("CorruptsState"))
    text = project("run", "ort-cpu", "-v", *select_node_cases("test_abs"), status=0).text
    assert re.search(r"(Reusing|Creating) .*onnxruntime", text)
    assert "ran node/test_abs on ort-cpu: pass" in text
    selection = select_node_cases("test_abs", "test_neg")
    text = project("run", "faulty", "-v", "-n1", *selection, status=1).text
    assert re.search(r"retrying node/test_neg \(\w+\) in a fresh worker: .* node/test_abs", text)


def test_log_is_hidden_by_default_and_shown_by_pytest_verbose(project):
    arguments = ["--backend", "ort-cpu", *select_node_cases("test_abs")]
    command = [sys.executable, "-m", "pytest", str(ROOT / "suites")]
    assert "ran node/test_abs" not in project(*arguments, command=command, status=0).text
    assert "ran node/test_abs" in project(*arguments, "-v", command=command, status=0).text


def test_logged_locations_have_no_directories():
    text = "rt @ https://host/TOKEN/rt.whl, /home/TOKEN/a.whl, file:///TOKEN/b.whl, onnx>=1"
    expected = "rt @ https://host/.../rt.whl, /.../a.whl, file:///.../b.whl, onnx>=1"
    assert shorten_locations(text) == expected
