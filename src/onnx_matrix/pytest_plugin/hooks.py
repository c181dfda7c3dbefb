"""The hooks of a pytest session that has marked tests."""

from collections.abc import Generator
from contextlib import chdir

import msgspec
import pytest

from onnx_matrix.config.project import find_project
from onnx_matrix.pytest_plugin import FIXTURE, RESULTS_KEY
from onnx_matrix.pytest_plugin.marked_test import MarkedTest, OnnxCase
from onnx_matrix.pytest_plugin.recording import ProcessResults, write_record
from onnx_matrix.reports import console
from onnx_matrix.runner.conclusion import compute_conclusion
from onnx_matrix.system.errors import ExitStatus, MatrixError
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.text import escape_control_characters

_CASE_KEY = pytest.StashKey[OnnxCase]()
_IS_SKIPPED_KEY = pytest.StashKey[bool]()


class SessionHooks:
    """The plugin that parametrizes the marked tests, and writes their records."""

    def __init__(self) -> None:
        # Both are keyed by the node id of the test function.
        self._tests: dict[str, MarkedTest] = {}
        self._worker_results: dict[str, list[ProcessResults]] = {}
        self._summary_lines: list[str] = []
        self._is_conclusive = True

    def parametrize_test(self, metafunc: pytest.Metafunc, marker: pytest.Mark) -> None:
        """Make an item for each case that `marker` selects, or fail the test's collection."""
        try:
            test = MarkedTest(marker, metafunc.config)
        except (MatrixError, OSError) as error:
            raise pytest.fail.Exception(_format_error(error), pytrace=False) from None
        self._tests[metafunc.definition.nodeid] = test
        parameters = [(test, case) for case in test.cases]
        metafunc.parametrize(
            FIXTURE, parameters, indirect=True, ids=[case.id for case in test.cases]
        )

    def create_case(self, request: pytest.FixtureRequest) -> OnnxCase:
        """Return the value of the fixture for the item of `request`."""
        request.node.stash[_CASE_KEY] = case = OnnxCase(*request.param)
        return case

    def add_worker_results(self, encoded_results: bytes) -> None:
        """Store the results that an xdist worker has sent."""
        decoded = msgspec.json.decode(encoded_results, type=dict[str, ProcessResults])
        for node_id, results in decoded.items():
            self._worker_results.setdefault(node_id, []).append(results)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Count the selected items of each marked test."""
        for test in filter(None, map(_find_marked_test, session.items)):
            test.results.selected_count += 1

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Fail a marked test that returns without a result, since it has verified nothing."""
        yield
        if (case := item.stash.get(_CASE_KEY, None)) and not case.result:
            pytest.fail(f"the test returned without a result of {FIXTURE}.check()", pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Stop the workers after a test's last item, before its fixtures are torn down."""
        if (test := _find_marked_test(item)) and test is not _find_marked_test(nextitem):
            test.stop_workers()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Note whether `item` is skipped."""
        report = yield
        if report.skipped:
            item.stash[_IS_SKIPPED_KEY] = True
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Count `item` as finished if it has a result or is skipped. Record a finished test.

        An item that fails without a result, as by pytest-timeout, leaves the record incomplete.
        """
        is_handled = yield
        has_result = (case := item.stash.get(_CASE_KEY, None)) and case.result
        if (test := _find_marked_test(item)) and (has_result or _IS_SKIPPED_KEY in item.stash):
            test.results.finished_count += 1
            is_last = test.results.finished_count == test.results.selected_count
            if is_last and not hasattr(item.config, "workeroutput"):
                self._tests = {key: x for key, x in self._tests.items() if x is not test}
                self._record_results([test.results], item.config)
        return is_handled

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Stop any workers. Write the remaining records, or in an xdist worker send the results."""
        for test in self._tests.values():
            test.stop_workers(is_immediate=True)
        own_results = {node_id: test.results for node_id, test in self._tests.items()}
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[RESULTS_KEY] = msgspec.json.encode(own_results)
            return
        for parts in (*([part] for part in own_results.values()), *self._worker_results.values()):
            self._record_results(parts, session.config)
        if not self._is_conclusive and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = ExitStatus.UNFINISHED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print the summary of each record."""
        if self._summary_lines:
            terminalreporter.section("onnx-matrix")
            terminalreporter.write_line("\n".join(self._summary_lines).strip("\n"))

    def _record_results(self, parts: list[ProcessResults], config: pytest.Config) -> None:
        """Write the record of `parts`, and add its summary.

        Note if it cannot be written or is inconclusive, which no test's outcome shows.
        """
        try:
            with chdir(config.rootpath):
                if not (record := write_record(parts)) or not record.results:
                    return
                status, advice_lines = compute_conclusion(find_project(), parts[0].plan, record)
                self._summary_lines.append(console.format_run_summary([record]))
        except (MatrixError, OSError) as error:
            self._summary_lines.append(_format_error(error))
            self._is_conclusive = False
            return
        self._summary_lines += (f"\n{line}" for line in advice_lines if not record.incomplete)
        self._is_conclusive &= status is not ExitStatus.UNFINISHED


def _find_marked_test(item: pytest.Item | None) -> MarkedTest | None:
    """Return the marked test that `item` is a case of, or None."""
    match getattr(item, "callspec", None) and item.callspec.params.get(FIXTURE):  # type: ignore[union-attr]
        case (MarkedTest() as test, _):
            return test
    return None


def _format_error(error: MatrixError | OSError) -> str:
    """Return the message of `error`, with secrets redacted and control characters escaped."""
    return escape_control_characters(f"onnx-matrix: {Secrets().redact(str(error))}")
