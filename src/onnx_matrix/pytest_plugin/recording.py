"""The results of a marked test in each pytest process, and the record that joins them."""

from collections.abc import Sequence

import msgspec

from onnx_matrix.records.record import Header, Record
from onnx_matrix.records.result import Result
from onnx_matrix.runner.plan import Plan
from onnx_matrix.runner.provenance import Provenance
from onnx_matrix.runner.runs import RecordedRun


class ProcessResults(msgspec.Struct):
    """What one pytest process has run of one marked test.

    The plan may contain secrets, so this is not attached to test reports, which plugins store.
    """

    plan: Plan
    header: Header | None = None  # None until the backend is started.
    provenance: Provenance | None = None
    results: list[Result] = []
    error: str = ""  # Why the backend cannot run.
    seconds: float = 0
    selected_count: int = 0  # The items that pytest has selected, for all processes together.
    finished_count: int = 0  # The items that have a result in this process, or are skipped.

    def add_result(self, result: Result, provenance: Provenance) -> None:
        """Append `result`. Raise RunError if `provenance` is not that of the earlier results."""
        self.provenance = self.provenance or provenance
        provenance.check_same_as(self.provenance, self.plan.subject.name)
        self.results.append(result)


def invalidate_record(plan: Plan, header: Header) -> None:
    """Replace any earlier record with an incomplete one, which remains if pytest is killed."""
    run = RecordedRun(plan, header)
    run.start_recording()
    run.finish_recording("pytest has not finished")


def write_record(parts: Sequence[ProcessResults]) -> Record | None:
    """Write and return the record of `parts`, or return None if no backend was started.

    Raise MatrixError or OSError if it cannot be written, or if `parts` are of different builds.
    """
    if not (first := next((part for part in parts if part.header), None)):
        return None
    assert first.header
    # Another parameter or a rerun can repeat a case. Its unexpected result takes precedence.
    all_results = (result for part in parts for result in part.results)
    results = {result.case: result for result in sorted(all_results, key=lambda x: x.surprise)}
    provenances = [part.provenance for part in parts if part.provenance]
    for provenance in provenances:
        provenance.check_same_as(provenances[0], first.plan.subject.name)
    unfinished_count = first.selected_count - sum(part.finished_count for part in parts)
    reason = next((part.error for part in parts if part.error), "")
    if not reason and unfinished_count > 0:
        reason = f"pytest did not finish {unfinished_count:,} of {first.selected_count:,} tests"
    run = RecordedRun(first.plan, first.header)
    case_count = first.selected_count if reason else len(results)
    if case_count < first.header.cases:
        run.narrow_selection(case_count)
    run.start_recording(elapsed_seconds=max(part.seconds for part in parts))
    for result in results.values():
        run.add_result(result, provenances[0])
    run.finish_recording(reason)
    return run.record
