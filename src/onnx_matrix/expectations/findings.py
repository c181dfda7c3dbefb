"""Adopted `fuzz` findings: an entry pins each one's cause, and its case is stored as an example."""

import shutil
from pathlib import Path

from onnx_matrix.cases.case import FUZZ_SUITE, Case
from onnx_matrix.expectations.file import ExpectationFile, ExpectEntry, PinnedFailure
from onnx_matrix.expectations.verdict import Expectations
from onnx_matrix.records.findings import Finding, compute_example_id, find_case_files
from onnx_matrix.records.pins import matches_pin
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import FATAL_OUTCOMES, Outcome
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path

_EXAMPLES_DIRECTORY = "findings"
_GITIGNORE = """\
# These are test cases, and belong in the repository even if it ignores models.
!model.onnx
!data.json
!test_data_set_*
!*.pb
"""


def get_adopted_findings(file: ExpectationFile, context: RunContext) -> list[PinnedFailure]:
    """Return the pins of the findings that `file` expects in `context`, and not the fixed ones."""
    return [
        failure
        for entry in file.expect
        if entry.when.matches(context) and entry.outcomes != (Outcome.PASS,)
        for failure in _list_finding_pins(entry)
    ]


def _list_finding_pins(entry: ExpectEntry) -> list[PinnedFailure]:
    return [
        x
        for x in entry.pins
        if x.case.startswith(f"{FUZZ_SUITE}/") and x.case in entry.cases and not x.has_only_crashes
    ]


def list_examples(file: ExpectationFile) -> dict[str, str]:
    """Return the example of each finding in `file` by case id, whether it is fixed or not."""
    pins = [failure for entry in file.expect for failure in _list_finding_pins(entry)]
    return {failure.case: failure.example for failure in reversed(pins) if failure.example}


def is_known_finding(finding: Finding, file: ExpectationFile) -> bool:
    """Return whether `file` has adopted `finding`, or expects a failure that it duplicates."""
    examples = {finding.example, finding.duplicate_of} - {""}
    if any(
        failure.example in examples and failure.signature
        for failure in get_adopted_findings(file, finding.circumstances)
    ):
        return True
    case = Case(id=finding.expected_case, suite="")
    entry = Expectations(file, finding.circumstances).find_entry(case)
    return bool(
        entry and identifies_failure(entry, case.id, finding.result.outcome, finding.expected_pin)
    )


def identifies_failure(entry: ExpectEntry, case_id: str, outcome: Outcome, pin: str) -> bool:
    """Return whether `entry` identifies this failure of `case_id`. A crash has no `pin`."""
    outcome = Outcome.MISMATCH if outcome is Outcome.FLAKY else outcome
    is_pinned = any(matches_pin(failure.pin, pin) for failure in entry.find_pins(case_id))
    return outcome in entry.outcomes and (outcome in FATAL_OUTCOMES or bool(pin and is_pinned))


def get_example_directory(expectations_directory: Path, example: str) -> Path:
    """Return the directory that stores the case of the adopted finding with the id `example`."""
    return expectations_directory / _EXAMPLES_DIRECTORY / example


def check_example(finding_directory: Path, finding: Finding) -> None:
    """Raise UsageError unless `finding_directory` has the case that `finding` was found with.

    That also keeps the target of a symbolic link, such as a secret, out of the project.
    """
    is_complete = all(path.is_file() for path in find_case_files(finding_directory))
    if not is_complete or compute_example_id(finding_directory, finding.result) != finding.example:
        raise UsageError(
            f"{format_path(finding_directory)}: model.onnx, data.json or a data set is missing "
            "or has changed since fuzz wrote it. Restore the files, or delete the directory."
        )


def save_example(finding_directory: Path, example_directory: Path) -> None:
    """Copy the model and the data of a finding, which later searches run again."""
    example_directory.mkdir(parents=True, exist_ok=True)
    if not (gitignore := example_directory.with_name(".gitignore")).exists():
        gitignore.write_text(_GITIGNORE)
    for source in find_case_files(finding_directory):
        target = example_directory / source.relative_to(finding_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
