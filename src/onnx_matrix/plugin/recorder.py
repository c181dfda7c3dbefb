"""The hooks of the pytest process that writes the record and sets the exit status."""

import signal
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import msgspec
import pytest

from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.config.project import Project
from onnx_matrix.plugin import PLAN_KEY
from onnx_matrix.plugin.collection import CaseItem
from onnx_matrix.plugin.running import MESSAGE_ATTRIBUTE, ResultMessage
from onnx_matrix.records.record import Record
from onnx_matrix.reports import console
from onnx_matrix.runner.conclusion import compute_conclusion
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import Provenance
from onnx_matrix.runner.runs import RecordedRun, make_header
from onnx_matrix.system.errors import (
    ExitStatus,
    MatrixError,
    RunError,
    UsageError,
    format_internal_error,
    report_error,
)

_ABORT_MESSAGE = "the run cannot continue"


class Recorder:
    """The plugin that writes each test report's result to the record, and sets the exit status."""

    def __init__(
        self, project: Project, plan: Plan, selected: SelectedCases, is_distributed: bool
    ) -> None:
        self._project, self._plan, self._is_distributed = project, plan, is_distributed
        self._run = RecordedRun(plan, make_header(plan, selected))
        self._cases = plan.shard.select_cases(selected.cases)
        self._expected_count: int | None = None  # Known once pytest has selected its items.
        self._item_count = 0  # The cases that this process has collected.
        self._provenance: Provenance | None = None
        self._error: MatrixError | OSError | None = None
        self._crash_counts: Counter[str] = Counter()
        self._summary_lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None]:
        """Treat SIGTERM as an interrupt, and exit if pytest's workers cannot start."""
        self._session = session
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield
        except Exception as error:
            status = report_error(RunError(f"could not start pytest's workers: {error}"))
            pytest.exit("onnx-matrix ran nothing", status)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """Begin the record, unless xdist distributes the run or an error has occurred.

        If the project's own tests run first, the first case's report begins it.
        """
        self._item_count = sum(isinstance(item, CaseItem) for item in session.items)
        if not self._is_distributed and not self._error and self._item_count == len(session.items):
            self._begin_record(self._item_count)
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Abort the session if collection failed."""
        if report.failed:
            self._abort_session(
                RunError(f"pytest could not collect {report.nodeid}: {report.longreprtext}")
            )

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Store pytest's internal error, unless an earlier error is stored."""
        self._error = self._error or RunError(format_internal_error(excinfo.value))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Record the result in `report`. Abort the session if it carries or causes an error."""
        if self._error or not (message := getattr(report, MESSAGE_ATTRIBUTE, None)):
            return
        if isinstance(message, bytes):
            message = msgspec.json.decode(message, type=ResultMessage)
        self._begin_record(self._item_count)
        try:
            self._record_result(message)
        except (MatrixError, OSError) as error:
            self._abort_session(error)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        """Finish the record, report the first error, and set the exit status."""
        if self._expected_count:
            self._finish_record(session, exitstatus)
        elif exitstatus in (pytest.ExitCode.NO_TESTS_COLLECTED, pytest.ExitCode.USAGE_ERROR):
            self._error = self._error or UsageError("pytest selected no case")
        elif exitstatus == pytest.ExitCode.INTERRUPTED and not session.testsfailed:
            self._error = self._error or RunError("interrupted")
        if self._error:
            session.exitstatus = report_error(self._error)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Print the summary of the run."""
        for line in self._summary_lines:
            terminalreporter.write_line(line)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Send the plan to the xdist worker `node`."""
        node.workerinput[PLAN_KEY] = msgspec.json.encode(self._plan)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        """Use work stealing for `--dist load`, since cases' durations differ a thousandfold."""
        from xdist.scheduler import WorkStealingScheduling

        return WorkStealingScheduling(config, log) if config.option.dist == "load" else None

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Begin the record, for the cases among the node `ids` that an xdist worker collected."""
        case_node_ids = {f"{case.suite}::{case.name}" for case in self._cases}
        self._begin_record(sum(node_id.partition("::")[2] in case_node_ids for node_id in ids))

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        """Reschedule `crashitem`, whose pytest process died. Abort the session the second time.

        The death of a pytest process is not an outcome of the case.
        """
        self._crash_counts[crashitem] += 1
        if self._crash_counts[crashitem] > 1:
            self._abort_session(RunError(f"two pytest processes died while running {crashitem}"))
        else:
            sched.mark_test_pending(crashitem)
            report.outcome = "rerun"  # type: ignore[assignment]

    def _begin_record(self, collected_count: int) -> None:
        """Begin a record of `collected_count` cases, unless that is 0. Only the first call counts.

        The old record is replaced only after collection, so that `-k typo` leaves it intact.
        """
        if self._expected_count is not None:
            return
        if collected_count:
            if collected_count != len(self._cases):
                self._run.narrow_selection(collected_count)
            try:
                self._run.start_recording()
            except (MatrixError, OSError) as error:
                self._error = error
                pytest.exit(_ABORT_MESSAGE)
        self._expected_count = collected_count

    def _record_result(self, message: ResultMessage) -> None:
        """Add the result in `message` to the record, unless its case has one already.

        Raise MatrixError if `message` carries an error, or a provenance unlike the first message's.
        """
        if message.failure:
            message.failure.raise_error()
        self._provenance = self._provenance or message.provenance
        assert message.result and self._provenance
        if message.provenance:
            message.provenance.check_same_as(self._provenance, self._plan.subject.name)
        # A process may die between sending a result and marking its item as complete.
        if message.result.case not in self._run.recorded_case_ids:
            self._run.add_result(message.result, self._provenance)

    def _finish_record(self, session: pytest.Session, exitstatus: int) -> None:
        """Close the record, as incomplete if necessary, and set the exit status and the summary."""
        result_count, reason = len(self._run.recorded_case_ids), str(self._error or "")
        if result_count != self._expected_count and not reason:
            max_failures = session.config.option.maxfail or bool(session.shouldstop)
            if max_failures and session.testsfailed >= max_failures:
                reason = "pytest was told to stop at a failure"
            else:
                name = self._plan.subject.name
                reason = (
                    f"{name} was interrupted after {result_count:,} "
                    f"of {self._expected_count:,} cases"
                )
                self._error = RunError(reason)
        try:
            self._run.finish_recording(reason)
        except (MatrixError, OSError) as error:
            self._error = self._error or error
        if (record := self._run.record) and record.results:
            if self._plan.oracle.original and not (reason or self._error):
                record = self._add_timings(record)
            status, advice_lines = compute_conclusion(self._project, self._plan, record)
            # Other tests in the same session may have failed too.
            session.exitstatus = max(status, ExitStatus.FAILED if exitstatus else ExitStatus.OK)
            self._summary_lines = [console.format_run_summary([record])]
            if session.config.option.coverage and not reason:
                from onnx_matrix.coverage.summary import report_coverage  # Keeps start-up fast.

                advice_lines = [report_coverage(self._plan, self._cases, record), *advice_lines]
            self._summary_lines += (f"\n{line}" for line in advice_lines if not reason)

    def _add_timings(self, record: Record) -> Record:
        """Return `record` with each model timed against the original, or store the error."""
        from onnx_matrix.performance.timed_runs import add_timings  # Keeps start-up fast.

        try:
            (record,) = add_timings([self._plan], [record], self._cases, 1, None).records
        except (MatrixError, OSError) as error:
            self._error = error
        except KeyboardInterrupt:
            self._error = RunError("interrupted")
        return record

    def _abort_session(self, error: MatrixError | OSError) -> None:
        """Stop the session, and store `error` unless an earlier error is stored."""
        self._error = self._error or error
        self._session.shouldstop = _ABORT_MESSAGE
        if self._is_distributed:
            # xdist would let its workers finish all that is queued for them.
            pytest.exit(_ABORT_MESSAGE)
