"""Collect suites as pytest collectors, and cases as pytest items."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from onnx_matrix.cases.case import Case
from onnx_matrix.cases.suite import declares_suites, find_suite_files, load_suites
from onnx_matrix.plugin import SUITES_DIRECTORY, is_suites_directory
from onnx_matrix.runner.scheduler import get_schedule_key


class SuiteFile(pytest.Collector):
    """The collector of a file that declares suites.

    It is not a `pytest.File`, since --lf would skip one that is outside the root directory.
    """

    def __init__(self, *, cases_by_suite: dict[str, list[Case]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cases_by_suite = cases_by_suite

    def collect(self) -> Iterator[pytest.Collector]:
        """Yield a collector for each suite in the file that has selected cases."""
        for suite in load_suites(self.path):
            if cases := self.cases_by_suite.get(suite.name):
                yield SuiteCases.from_parent(self, name=suite.name, cases=cases)


class SuiteCases(pytest.Collector):
    """The collector of one suite's selected cases."""

    def __init__(self, *, cases: list[Case], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cases = cases

    def collect(self) -> Iterator[pytest.Item]:
        """Yield an item for each case."""
        return (CaseItem.from_parent(self, name=case.name, case=case) for case in self.cases)


class CaseItem(pytest.Item):
    """The pytest item of one case."""

    def __init__(self, *, case: Case, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case = case

    def runtest(self) -> None:
        """Raise AssertionError: pytest requires this method, but `Runner` runs the case."""
        raise AssertionError("plugin.running.Runner runs this item")


class Collection:
    """The plugin that collects `cases` as pytest items."""

    def __init__(self, cases: list[Case], collects_all_suites: bool) -> None:
        self._collects_all_suites = collects_all_suites
        self._cases_by_suite: dict[str, list[Case]] = {}
        for case in cases:
            self._cases_by_suite.setdefault(case.suite, []).append(case)

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Ignore suites/rules/, whose files are not tests and run in another environment."""
        return collection_path.parts[-2:] == ("suites", "rules") or None

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> SuiteFile | None:
        """Return a collector if `file_path` is a built-in file that declares suites, else None.

        The file project.py collects a project's own suites.
        """
        is_requested = not self._collects_all_suites and is_suites_directory(file_path.parent)
        if not is_requested or not declares_suites(file_path):
            return None
        return self._make_suite_file(file_path, parent)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Add the built-in suites to the session, if no argument of pytest names any of them.

        As an argument, their directory would be skipped if it is in the project's virtualenv.
        """
        report = yield
        if self._collects_all_suites and isinstance(collector, pytest.Session):
            paths = find_suite_files(SUITES_DIRECTORY)
            report.result += [self._make_suite_file(path, collector) for path in paths]
        return report

    def _make_suite_file(self, path: Path, parent: pytest.Collector) -> SuiteFile:
        """Return the collector of the file `path`, whose node ID is the same on every machine."""
        is_checkout = path.parents[1] == parent.config.rootpath
        return SuiteFile.from_parent(
            parent,
            name=path.name,
            path=path,
            nodeid=f"suites/{path.name}" if is_checkout else path.name,
            cases_by_suite=self._cases_by_suite,
        )

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        """Put the cases last, heavy ones first, and distribute them among xdist's workers."""
        cases = [item for item in items if isinstance(item, CaseItem)]
        cases.sort(key=lambda item: get_schedule_key(item.case))
        # xdist gives each worker a contiguous slice of the list.
        worker_count = getattr(config, "workerinput", {}).get("workercount", 1)
        items[:] = [
            *(item for item in items if not isinstance(item, CaseItem)),
            *(item for start in range(worker_count) for item in cases[start::worker_count]),
        ]
