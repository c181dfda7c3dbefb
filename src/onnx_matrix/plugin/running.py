"""The hooks of a pytest process that runs cases and emits a test report for each result."""

import itertools
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import msgspec
import pytest

from onnx_matrix.cases.case import Case
from onnx_matrix.plugin.collection import CaseItem
from onnx_matrix.plugin.outcomes import get_pytest_outcome
from onnx_matrix.records.result import Result
from onnx_matrix.runner.host_link import RunFailure
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import Provenance
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.errors import MatrixError
from onnx_matrix.system.text import escape_control_characters

# The attribute of a test report that holds its ResultMessage.
MESSAGE_ATTRIBUTE = "onnx_matrix_result_message"


class ResultMessage(msgspec.Struct, omit_defaults=True):
    """What a test report carries to the process that keeps the record."""

    result: Result | None = None
    provenance: Provenance | None = None
    failure: RunFailure | None = None


class Runner:
    """The plugin that runs `cases` on a scheduler, in place of pytest's test protocol."""

    def __init__(self, plan: Plan, cases: list[Case]) -> None:
        self._plan, self._cases = plan, cases
        self._scheduler: Scheduler | None = None
        self._has_reported = self._has_error = False

    def _ensure_scheduler(self, config: pytest.Config) -> Scheduler:
        """Return the scheduler, creating it on the first call."""
        if not self._scheduler:
            if worker_count := getattr(config, "workerinput", {}).get("workercount"):
                self._scheduler = Scheduler(self._plan, machine_worker_count=worker_count)
            else:
                self._scheduler = Scheduler.from_cases(self._plan, self._cases)
        return self._scheduler

    def pytest_collection(self, session: pytest.Session) -> None:
        """Start loading the backend during collection. The first case reports any error."""
        with suppress(MatrixError, OSError):
            self._ensure_scheduler(session.config)

    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """Run the project's own tests, and then all cases at once, so that they run in parallel.

        Return None, for the default loop, in an xdist worker or after a collection error.
        """
        if hasattr(session.config, "workerinput") or session.testsfailed:
            return None
        own_items = [item for item in session.items if not isinstance(item, CaseItem)]
        for item, next_item in itertools.zip_longest(own_items, own_items[1:]):
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=next_item)
            _raise_if_stopped(session)
        if items := {item.case.id: item for item in session.items if isinstance(item, CaseItem)}:
            with closing(self._run_items(session.config, items)) as reports:
                for report in reports:
                    session.config.hook.pytest_runtest_logreport(report=report)
                    _raise_if_stopped(session)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        """Run `item` alone, as xdist requires. Return None to leave it to pytest.

        A case has no setup and teardown phases, which would take longer than the case. The test
        before it therefore tears down all fixtures, as if it were the last.
        """
        if not isinstance(item, CaseItem):
            if isinstance(nextitem, CaseItem):
                return item.config.hook.pytest_runtest_protocol(item=item, nextitem=None) or True
            return None
        if not self._has_error:
            for report in list(self._run_items(item.config, {item.case.id: item})):
                item.config.hook.pytest_runtest_logreport(report=report)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        """Request the workers' shutdown, or stop them immediately after an interrupt."""
        if self._scheduler and exitstatus == pytest.ExitCode.INTERRUPTED:
            self._scheduler.close(0)
        elif self._scheduler:
            self._scheduler.request_shutdown()

    def pytest_unconfigure(self) -> None:
        """Close the scheduler, if there is one."""
        if self._scheduler:
            self._scheduler.close()

    def _run_items(
        self, config: pytest.Config, items: dict[str, CaseItem]
    ) -> Generator[pytest.TestReport]:
        """Run `items`, which are keyed by case id, and yield a report for each result.

        An exception ends the run with a report that carries it, attributed to the first item.
        """
        try:
            scheduler = self._ensure_scheduler(config)
            with closing(scheduler.run_cases(item.case for item in items.values())) as results:
                for result in results:
                    provenance = None if self._has_reported else scheduler.provenance
                    self._has_reported = True
                    yield _make_report(items[result.case], ResultMessage(result, provenance))
        except Exception as error:
            self._has_error = True
            yield _make_report(
                next(iter(items.values())),
                ResultMessage(failure=RunFailure.from_error(error, self._plan.subject.secrets)),
            )


def _raise_if_stopped(session: pytest.Session) -> None:
    """Raise the exception with which pytest's loop ends if `session` should fail or stop."""
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)


def _make_report(item: CaseItem, message: ResultMessage) -> pytest.TestReport:
    """Return the pytest report for `item`, with `message` attached."""
    path = item.nodeid.partition("::")[0]
    outcome: Any = "passed"
    longrepr: Any = None
    # xdist can serialize only built-in types.
    is_remote = hasattr(item.config, "workerinput")
    extra_attributes: dict[str, Any] = {
        MESSAGE_ATTRIBUTE: msgspec.json.encode(message) if is_remote else message
    }
    if result := message.result:
        outcome, text = get_pytest_outcome(result)
        if outcome == "xfailed":
            outcome, extra_attributes["wasxfail"] = "skipped", text
        longrepr = (path, 0, text) if outcome == "skipped" else text or None
    duration = result.seconds if result else 0
    location = (path, 0, escape_control_characters(item.case.id))
    # A run error is not an outcome of the case, and pytest does not count a passed setup report.
    phase: Any = "call" if result else "setup"
    return pytest.TestReport(
        item.nodeid, location, {}, outcome, longrepr, phase, (), duration, **extra_attributes
    )
