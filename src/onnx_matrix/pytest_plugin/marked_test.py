"""A test function with the marker `onnx_matrix`: its cases, its workers and its results."""

import inspect
import time
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

from onnx_matrix.api.plans import make_plan_from_arguments
from onnx_matrix.backends import machine
from onnx_matrix.cases.case import Case
from onnx_matrix.plugin.outcomes import get_pytest_outcome
from onnx_matrix.pytest_plugin import MARKER
from onnx_matrix.pytest_plugin.recording import ProcessResults, invalidate_record
from onnx_matrix.records.result import Result
from onnx_matrix.runner.runs import check_destination, make_header
from onnx_matrix.runner.scheduler import Scheduler
from onnx_matrix.system.errors import MatrixError, UsageError, format_internal_error, resolve_name

_INTERNAL_PARAMETERS = {"backend", "workers", "builds_subject"}


class MarkedTest:
    """The cases that a marker selects. The backend is built and started by the first that runs."""

    def __init__(self, marker: pytest.Mark, config: pytest.Config) -> None:
        """Select the cases of `marker`. Raise MatrixError if its arguments are invalid."""
        if len(marker.args) != 1 or not isinstance(marker.args[0], str):
            raise UsageError(f'the marker takes one backend, as in {MARKER}("ort-cpu", ops="Abs")')
        names = inspect.signature(make_plan_from_arguments).parameters.keys() - _INTERNAL_PARAMETERS
        options = {
            resolve_name("option of the marker", name, names): value
            for name, value in marker.kwargs.items()
        }
        self._root = config.rootpath
        self._worker_count: int = getattr(config, "workerinput", {}).get("workercount", 1)
        with _isolate_from_tests(self._root):
            plan = make_plan_from_arguments(marker.args[0], builds_subject=False, **options)
            check_destination(plan)
            self._selected = plan.select_cases()
        self.cases = self._selected.cases
        self.results = ProcessResults(plan)
        self._scheduler: Scheduler | None = None

    def run_case(self, case: Case) -> Result | None:
        """Run `case`, and store and return its result.

        Return None if the backend cannot run, now or earlier. `results.error` then has the reason.
        """
        # pytest prints the arguments and local variables of a traceback's frames. So no variable
        # here holds the plan, which has secrets, and no exception keeps the frames below this one.
        start_time = time.monotonic()
        if self.results.error:
            return None
        try:
            with _isolate_from_tests(self._root):
                scheduler = self._ensure_scheduler()
                result = scheduler.run_case(case)
                self.results.add_result(result, scheduler.provenance)
        except Exception as error:
            is_internal = not isinstance(error, MatrixError | OSError)
            self.results.error = self.results.plan.subject.secrets.redact(
                format_internal_error(error) if is_internal else str(error)
            )
            return None
        except BaseException as error:  # An interrupt, or the failure that pytest-timeout raises.
            raise error.with_traceback(None) from None
        finally:
            self.results.seconds += time.monotonic() - start_time
        return result

    def _ensure_scheduler(self) -> Scheduler:
        """Return the scheduler. If there is none, build the backend's source trees and start it."""
        if not self._scheduler:
            results = self.results
            results.plan = replace(results.plan, subject=machine.pin_sources(results.plan.subject))
            if not results.header:
                results.header = make_header(results.plan, self._selected)
                invalidate_record(results.plan, results.header)
            self._scheduler = Scheduler(results.plan, machine_worker_count=self._worker_count)
        return self._scheduler

    def stop_workers(self, is_immediate: bool = False) -> None:
        """Stop the backend's workers, if they run. A later case starts new ones."""
        if scheduler := self._scheduler:
            self._scheduler = None
            scheduler.close(0) if is_immediate else scheduler.close()


class OnnxCase:
    """The value of the fixture `onnx_case`."""

    def __init__(self, test: MarkedTest, case: Case) -> None:
        self._test, self._case = test, case
        self.id = case.id
        self.suite = case.suite
        self.ops = frozenset(case.metadata.ops)
        self.result: Result | None = None  # Set by `check`.

    def __repr__(self) -> str:
        return f"<OnnxCase {self.id}>"

    def check(self) -> None:
        """Run the case. Return if it passes as expected, and else fail, xfail or skip the test."""
        __tracebackhide__ = True
        self.result = self._test.run_case(self._case)
        if not self.result:
            pytest.fail(f"onnx-matrix: {self._test.results.error}", pytrace=False)
        match get_pytest_outcome(self.result):
            case "failed", message:
                pytest.fail(message, pytrace=False)
            case "xfailed", message:
                # pytest.xfail would format a traceback, which takes longer than most cases.
                raise pytest.xfail.Exception(message, pytrace=False)
            case "skipped", message:
                pytest.skip(message)


@contextmanager
def _isolate_from_tests(root: Path) -> Iterator[None]:
    """Work in the directory `root`, whatever the project's tests and settings have changed.

    `filterwarnings = error` or `np.seterr` would otherwise raise exceptions in the comparison.
    """
    with (
        chdir(root),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="warn", under="ignore"),
    ):
        yield
