"""Finding the entries of an expectation file that are misspelt, repeated or out of date."""

from collections import Counter
from collections.abc import Iterator

from onnx_matrix.cases.case import FUZZ_SUITE, Case
from onnx_matrix.cases.selection import PINNED_ONNX
from onnx_matrix.expectations.file import ExpectationFile
from onnx_matrix.expectations.verdict import (
    Expectations,
    has_unpinned_answer,
    has_unpinned_crash,
    is_unexpected_result,
)
from onnx_matrix.protocol.operators import list_qualified_operator_versions
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import Result
from onnx_matrix.system.errors import format_suggestion
from onnx_matrix.system.versions import matches_specifier

_MAX_SUGGESTIONS = 20


def find_misspelt_names(
    file: ExpectationFile, cases: list[Case], extra_ids: set[str]
) -> Iterator[str]:
    """Yield a message for each case, operator, type or selector in `file` that matches nothing.

    `extra_ids` has the ids of valid cases that belong to no suite, and so are not in `cases`.
    """
    case_ids = {case.id for case in cases} | extra_ids
    suites = {case.suite for case in cases}
    unknown_ids = [
        case
        for entry in (*file.expect, *file.tolerance)
        for case in entry.cases
        if case not in case_ids and matches_specifier(PINNED_ONNX, entry.when.onnx)
        if not case.startswith(f"{FUZZ_SUITE}/")
    ]
    for index, case in enumerate(unknown_ids):
        hint = format_suggestion(case, case_ids) if index < _MAX_SUGGESTIONS else ""
        # Otherwise it is one of the user's models, whose id only a record can confirm.
        if hint or case.partition("/")[0].casefold() in suites:
            yield f'no case is named "{case}".{hint}'
    used_ops = {op for case in cases for op in case.metadata.ops}
    known_names = {
        "operator": used_ops | {op for op, _ in list_qualified_operator_versions()},
        "type": {name for case in cases for name in case.metadata.types},
    }
    for entry in file.expect:
        messages = [
            f'no case has the {kind} "{name}".{format_suggestion(name, known_names[kind])}'
            for kind, names in (("operator", entry.ops), ("type", entry.types))
            for name in names
            if name.casefold() not in map(str.casefold, known_names[kind])
        ]
        yield from messages
        are_ops_used = all(op.casefold() in map(str.casefold, used_ops) for op in entry.ops)
        is_checkable = entry.has_selectors and not messages and are_ops_used
        if is_checkable and not any(entry.matches_selectors(case.metadata) for case in cases):
            yield f'the selectors of "{entry.reason}" match no case'


def find_duplicate_cases(file: ExpectationFile) -> Iterator[str]:
    """Yield a message for each case that `file` lists more than once under the same condition."""
    for kind, entries in (("expect", file.expect), ("tolerance", file.tolerance)):
        counts = Counter((case, entry.when) for entry in entries for case in entry.cases)
        for (case, _), count in counts.items():
            if count > 1:
                yield f'"{case}" is listed {count} times under [[{kind}]]'


def find_stale_entries(
    file: ExpectationFile, results: list[Result], context: RunContext
) -> Iterator[str]:
    """Yield a message for each of `results` that its entry in `file` rejects or has no pin for."""
    expectations = Expectations(file, context)
    for result in results:
        entry = expectations.find_entry(result.partial_case)
        if entry and is_unexpected_result(result, entry):
            expected = " or ".join(entry.outcomes)
            is_same_outcome = result.attempt_outcomes <= set(entry.outcomes)
            actual = "a different failure" if is_same_outcome else result.outcome
            yield f'"{result.case}" is stale: expected {expected}, last {actual}'
        elif entry and (
            (has_unpinned_crash(result, entry) and not entry.find_crashes(result.case))
            or (has_unpinned_answer(result, entry) and not entry.find_pins(result.case))
        ):
            yield f'"{result.case}" has no pin. Run it, and then: onnx-matrix expect update'
