"""The marker `onnx_matrix`, in a project that has tests of its own."""

import re
import sys

import pytest
from junitparser import JUnitXml
from support import ROOT, configure_faulty_backends, get_fake_adapter

from onnx_matrix.records.record import read_record

# -p is redundant where the entry point is installed, and must then be harmless.
PYTEST = [sys.executable, "-m", "pytest", "-ponnx_matrix.pytest_plugin", "-pno:hypothesispytest"]
MARKED_TEST = """
import pytest

@pytest.mark.onnx_matrix({arguments})
def test_case(onnx_case):
    {body}
"""
THREE_CASES = '"mine", suites="node", include="^test_(abs|neg|relu)$"'
WRONG_ON_NEG = {"options": {"fault": "zeros", "only": "neg"}}


@pytest.fixture
def write_tests(project):
    """A function that writes a marked test, a test of the project's own, and the backend `mine`."""

    def write_files(backend="good", is_own_passing=True, arguments=THREE_CASES, body=""):
        configure_faulty_backends(project, mine=backend)
        source = MARKED_TEST.format(arguments=arguments, body=body or "onnx_case.check()")
        project.write("tests/test_onnx.py", source)
        project.write("tests/test_own.py", f"def test_own():\n    assert {is_own_passing}\n")

    return write_files


@pytest.fixture
def run_pytest(project):
    """A function that runs pytest in `project`, checks its exit status, and returns its output."""
    return lambda *arguments, status: project(*arguments, command=PYTEST, status=status).text


def test_plugin_is_inert_without_marker(project, run_pytest):
    project.write(
        "conftest.py", "def pytest_addoption(parser):\n    parser.addoption('--backend')\n"
    )
    project.write(
        "test_own.py",
        "import sys\n"
        "def test_imports():\n"
        "    names = {x for x in sys.modules if x.startswith(('onnx', 'numpy', 'msgspec'))}\n"
        "    assert names == {'onnx_matrix', 'onnx_matrix.pytest_plugin'}\n",
    )
    project.write("pyproject.toml", "[tool.onnx-matrix]\nunknown_key = 1\n")
    assert "1 passed" in run_pytest("--backend=theirs", status=0)
    assert not (project.directory / "reports").exists()


@pytest.mark.slow
@pytest.mark.parametrize("worker_count", [0, pytest.param(2, marks=pytest.mark.longest)])
@pytest.mark.parametrize(
    ("backend", "is_own_passing", "summary"),
    [
        pytest.param("good", True, "= 4 passed", marks=pytest.mark.longest),
        ("good", False, "1 failed, 3 passed"),
        pytest.param(WRONG_ON_NEG, True, "1 failed, 3 passed", marks=pytest.mark.longest),
        pytest.param(WRONG_ON_NEG, False, "2 failed, 2 passed", marks=pytest.mark.longest),
    ],
)
def test_exit_status_reflects_own_tests_and_cases(
    project, write_tests, run_pytest, backend, is_own_passing, summary, worker_count
):
    write_tests(backend, is_own_passing)
    options = [f"-n{worker_count}", "--junitxml=pytest.xml", "--strict-markers", "-Werror"]
    assert summary in run_pytest(*options, status=int("failed" in summary))
    assert JUnitXml.fromfile(str(project.directory / "pytest.xml")).tests == 4
    record = read_record(project.find_record_path())
    assert len(record.results) == 3 and not record.incomplete and record.seconds
    assert len(record.surprises) == (backend != "good")
    assert not project.list_processes()


@pytest.mark.slow
@pytest.mark.longest
def test_xdist_results_are_recorded_and_can_be_expected(project, write_tests, run_pytest):
    write_tests(WRONG_ON_NEG)
    assert "onnx-matrix expect update mine" in run_pytest("-n1", status=1)
    project("expect", "update", "mine", status=0)
    assert "3 passed, 1 xfailed" in run_pytest(status=0)


@pytest.mark.longest
@pytest.mark.slow
def test_pytest_options_select_cases(project, write_tests, run_pytest):
    write_tests(WRONG_ON_NEG, is_own_passing=False)
    node_id = "tests/test_onnx.py::test_case[node/test_abs]"
    assert node_id in run_pytest("--collect-only", "-q", status=0)
    assert "1 failed, 3 deselected" in run_pytest("-m", "not onnx_matrix", status=1)
    assert not (project.directory / "reports").exists()

    assert "1 failed, 1 passed" in run_pytest("-x", status=1)
    assert "did not finish 1 of 3" in read_record(project.find_record_path()).incomplete
    assert "2 failed, 2 passed" in run_pytest(status=1)
    assert "= 1 passed in" in run_pytest(node_id, status=0)
    assert "1 passed, 3 deselected" in run_pytest("-k", "relu", status=0)
    assert project.read_record_lines()[0]["selection"]["narrowed_by_pytest"]
    project("report", status=1)  # The earlier failure is carried over.
    run_pytest("-k", "typo", status=5)

    write_tests("good")
    assert "= 2 passed" in run_pytest("--lf", status=0)
    assert set(project.read_outcomes().values()) == {"pass"}


@pytest.mark.slow
def test_fixtures_and_markers_apply_to_cases(project, write_tests, run_pytest):
    write_tests({"adapter": "adapter.py"})
    project.write(
        "adapter.py",
        "import os\nfrom onnx.reference import ReferenceEvaluator\n"
        "assert os.environ['RUNTIME_IS_BUILT']\n"
        "class prepare(ReferenceEvaluator):\n"
        "    def __init__(self, model, device): super().__init__(model)\n"
        "    def run(self, inputs):\n"
        "        return super().run(None, dict(zip(self.input_names, inputs)))\n",
    )
    project.write(
        "tests/conftest.py",
        "import os, numpy, pytest\n"
        "numpy.seterr(all='raise')\n"
        "@pytest.fixture(scope='session', autouse=True)\n"
        "def build_runtime(): os.environ['RUNTIME_IS_BUILT'] = '1'\n"
        "@pytest.fixture(autouse=True)\n"
        "def change_directory(tmp_path, monkeypatch): monkeypatch.chdir(tmp_path)\n"
        "def pytest_collection_modifyitems(items): items[0].add_marker('skip')\n",
    )
    assert "3 passed, 1 skipped" in run_pytest(status=0)
    assert project.read_outcomes() == {"test_neg": "pass", "test_relu": "pass"}
    assert not read_record(project.find_record_path()).incomplete


@pytest.mark.longest
@pytest.mark.slow
def test_backend_that_cannot_start_fails_only_its_cases(write_tests, run_pytest):
    write_tests({"adapter": get_fake_adapter("CrashesAtStartup")})
    assert "3 failed, 1 passed" in run_pytest(status=1)


@pytest.mark.longest
@pytest.mark.slow
def test_backend_that_skips_every_case_does_not_pass(write_tests, run_pytest):
    write_tests({"exclude": {".": "Not yet."}})
    assert "Cannot tell: mine skipped every case" in run_pytest(status=3)


@pytest.mark.longest
@pytest.mark.slow
def test_crash_of_xdist_worker_leaves_record_incomplete(project, write_tests, run_pytest):
    write_tests(body="onnx_case.check(); 'Neg' in onnx_case.ops and __import__('os')._exit(1)")
    run_pytest("-n1", status=1)
    assert read_record(project.find_record_path()).incomplete


@pytest.mark.slow
def test_external_timeout_leaves_record_incomplete_and_shows_no_secret(
    project, write_tests, run_pytest
):
    write_tests({"adapter": "adapter.py", "options": {"token": "hunter2"}})
    project.write(  # pytest-timeout fails a test from a signal handler in the same way.
        "conftest.py",
        "import os, signal, pytest\n"
        "os.environ['PYTEST_PID'] = str(os.getpid())\n"
        "signal.signal(signal.SIGUSR1, lambda *_: pytest.fail('Timeout'))\n",
    )
    project.write(
        "adapter.py",
        "import os, signal, time\n"
        "def prepare(model, device, token):\n"
        "    if model.graph.node[0].op_type != 'Neg': raise NotImplementedError\n"
        "    os.kill(int(os.environ['PYTEST_PID']), signal.SIGUSR1)\n"
        "    time.sleep(60)\n",
    )
    text = run_pytest("--showlocals", "-vv", status=1)
    assert "Failed: Timeout" in text and "hunter2" not in text
    assert "did not finish 1 of 3" in read_record(project.find_record_path()).incomplete


@pytest.mark.longest
@pytest.mark.slow
def test_record_survives_a_later_crash_of_pytest_and_is_never_stale(
    project, write_tests, run_pytest
):
    write_tests()
    project.write("tests/test_own.py", "import os\ndef test_own(): os._exit(9)\n")
    run_pytest(status=9)
    assert len(project.read_outcomes()) == 3
    project("report", status=0)
    write_tests(body="onnx_case.check(); __import__('os')._exit(9)")
    run_pytest(status=9)
    assert read_record(project.find_record_path()).incomplete


def test_marked_test_without_check_fails(write_tests, run_pytest):
    write_tests(body="pass")
    text = run_pytest(status=1)
    assert "3 failed, 1 passed" in text and "without a result of onnx_case.check()" in text


def test_invalid_markers_are_collection_errors(project, run_pytest):
    messages_by_arguments = {
        '"ort-cpuu"': 'Did you mean "ort-cpu"?',
        '"ort-cpu", suite="node"': 'Did you mean "suites"?',
        '"ort-cpu", suites="node", include="no_such_case"': "matches none",
        '"ort-cpu", "torch"': "takes one backend",
        '"ort-cpu", timeout="30"': "timeout takes a positive number",
        '"ort-cpu", ops=None': "ops takes a string or a list of strings, not None",
        '"ort-cpu")\n@pytest.mark.onnx_matrix("torch"': "has more than one marker",
    }
    for index, arguments in enumerate(messages_by_arguments):
        project.write(f"test_{index}.py", MARKED_TEST.format(arguments=arguments, body="pass"))
    source = MARKED_TEST.format(arguments='"ort-cpu"', body="pass")
    project.write("test_no_fixture.py", source.replace("(onnx_case)", "()"))
    text = run_pytest(status=2)
    assert all(message in text for message in messages_by_arguments.values())
    assert "must take the fixture onnx_case" in text


@pytest.mark.longest
@pytest.mark.slow
def test_documented_examples_run(project, run_pytest):
    configure_faulty_backends(project, mine="good")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text(), re.DOTALL)
    project.write("test_onnx.py", "\n".join(blocks))
    assert " passed" in run_pytest("-k", "test_abs", status=0)
