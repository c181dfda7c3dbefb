"""Detection of failures that duplicate a known finding, either stored or adopted.

A failure is a duplicate if it needs the same operators and traits for the same symptom, and if the
known finding's case still fails as it did. Otherwise that bug was fixed or changed, and this one
is new.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from onnx_matrix.cases.case import FUZZ_SUITE
from onnx_matrix.cases.selection import Selection
from onnx_matrix.cases.suite import select_cases
from onnx_matrix.expectations.file import PinnedFailure
from onnx_matrix.expectations.findings import get_adopted_findings, get_example_directory
from onnx_matrix.fuzzing.campaign import FuzzJob
from onnx_matrix.fuzzing.expected import ExpectedFailures
from onnx_matrix.fuzzing.naming import Diagnosis, describe_finding_cause
from onnx_matrix.records.findings import FINDING_FILE, Finding, choose_finding_name, read_findings
from onnx_matrix.records.pins import matches_pin
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import Result
from onnx_matrix.runner.scheduler import Scheduler


class KnownFinding(NamedTuple):
    """A finding that is stored in the output directory, or adopted in an expectation file."""

    name: str
    example_id: str
    pin: str
    directory: Path  # Holds its model and data.


class DuplicateDetector:
    """Matches failures to known findings, and runs each of their cases at most once to confirm."""

    def __init__(self, job: FuzzJob, context: RunContext, scheduler: Scheduler) -> None:
        self._job, self._scheduler = job, scheduler
        self._adopted = get_adopted_findings(job.expectations, context)
        self._expected = ExpectedFailures(job, context, scheduler)
        self._results_by_example: dict[str, Result] = {}
        self._stored_by_name: dict[str, Finding] = {}

    def identify_failure(
        self, diagnosis: Diagnosis
    ) -> tuple[str, KnownFinding | None, Result | None]:
        """Return a failure's cause, and the adopted finding or else the suite's result like it."""
        cause, root = describe_finding_cause(diagnosis), Path(self._job.expectations_directory)

        def iterate_adopted(is_match: Callable[[PinnedFailure], bool]) -> Iterator[KnownFinding]:
            for item in filter(is_match, self._adopted):
                if item.example and item.signature:
                    directory = get_example_directory(root, item.example)
                    yield KnownFinding(_get_finding_name(item), item.example, item.pin, directory)

        candidates = iterate_adopted(lambda item: item.signature == cause)
        if adopted := self._find_reproducible(candidates, diagnosis.result):
            return cause, adopted, None
        if not (expected := self._expected.find_same_failure(diagnosis)):
            return cause, None, None
        candidates = iterate_adopted(
            lambda item: item.case == expected.case and matches_pin(item.pin, expected.pin)
        )
        adopted = next(candidates, None)
        # The match is finer than the cause, so a failure that has none must not be its duplicate.
        return f"{cause} expected", adopted, None if adopted else expected

    def find_stored(self, cause: str, failure: Result) -> KnownFinding | None:
        """Return the finding in the output directory that `failure` duplicates."""
        root = Path(self._job.output_directory)
        new_findings = read_findings(root, self._job.subject.name, self._stored_by_name.keys())
        self._stored_by_name |= {finding.name: finding for finding in new_findings}
        candidates = (
            KnownFinding(name, finding.example, finding.result.pin, root / name)
            for name, finding in self._stored_by_name.items()
            if finding.cause == cause
        )
        return self._find_reproducible(candidates, failure)

    def cache_result(self, finding: Finding) -> None:
        """Cache the result of the newly confirmed `finding`, so that its case is not run again."""
        self._results_by_example[finding.example] = finding.result

    def choose_name(self, finding: Finding, adopted: KnownFinding | None) -> str:
        """Return a name for `finding` that no stored or adopted finding of another cause has."""
        preferred_name = adopted.name if adopted else finding.name
        reserved = set(map(_get_finding_name, self._adopted)) - {adopted.name if adopted else ""}
        if self._job.baseline and not adopted:
            reserved.add(preferred_name)  # A waiver of this name must not match another cause.
        return choose_finding_name(
            replace(finding, name=preferred_name),
            lambda name: (
                name in reserved or Path(self._job.output_directory, name, FINDING_FILE).exists()
            ),
        )

    def _find_reproducible(
        self, candidates: Iterator[KnownFinding], failure: Result
    ) -> KnownFinding | None:
        """Return the first candidate that still has its pin and the outcome of `failure`."""
        for candidate in candidates:
            if not (candidate.directory / "model.onnx").is_file():
                continue
            if failure.is_race:  # A race may not reproduce.
                return candidate
            if candidate.example_id not in self._results_by_example:
                (case,) = select_cases(Selection(cases=(str(candidate.directory),))).cases
                self._results_by_example[candidate.example_id] = self._scheduler.run_case(case)
            result = self._results_by_example[candidate.example_id]
            if result.outcome is failure.outcome and matches_pin(candidate.pin, result.pin):
                return candidate
        return None


def _get_finding_name(failure: PinnedFailure) -> str:
    """Return the case id of the adopted `failure`, without its suite."""
    return failure.case.removeprefix(f"{FUZZ_SUITE}/")
