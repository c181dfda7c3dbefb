"""The release in which the bug of a report began: the last change before the newest release."""

import os
from collections.abc import Iterator
from pathlib import Path

from onnx_matrix.cases.case import Case, FileSource
from onnx_matrix.cases.suite import SelectedCases
from onnx_matrix.diagnosis.bisection import ReleaseHistory
from onnx_matrix.records.result import Outcome
from onnx_matrix.reduction.release_section import REPORT_FILE, write_release_section
from onnx_matrix.reduction.symptoms import REDUCIBLE_OUTCOMES, is_same_failure_kind
from onnx_matrix.system.errors import UsageError


def select_reported_cases(selected: SelectedCases) -> SelectedCases:
    """Return those of `selected` that a bug report is about. Raise UsageError if there is none."""
    cases = [
        case
        for case in selected.cases
        if (path := _get_model_path(case)).name == "model.onnx"
        and path.with_name(REPORT_FILE).is_file()
    ]
    if not cases:
        raise UsageError(f"--findings: no case there has the {REPORT_FILE} of fuzz or reduce")
    return SelectedCases(cases, selected.corpus_ids)


def _get_model_path(case: Case) -> Path:
    assert isinstance(case.source, FileSource)
    return Path(os.fsdecode(case.source.path))


def _find_onset(history: ReleaseHistory, case_id: str) -> tuple[str, str] | None:
    """Return the last tested release without the newest one's failure, or "", and the next.

    Return None if the newest release does not fail.
    """
    releases = history.tested_releases
    failure = history.results[releases[-1]][case_id]
    if failure.outcome not in REDUCIBLE_OUTCOMES:
        return None
    while len(releases) > 1 and is_same_failure_kind(
        failure, history.results[releases[-2]][case_id]
    ):
        releases.pop()
    return releases[-2] if len(releases) > 1 else "", releases[-1]


def select_onset_releases(history: ReleaseHistory) -> Iterator[str]:
    """Yield, for each case, the middle one of the releases in which its failure may have begun."""
    for case_id in history.results[history.tested_releases[-1]]:
        if (onset := _find_onset(history, case_id)) and onset[0]:
            between = history.list_releases_between(*onset)
            if untested := [x for x in between if x not in history.unusable_releases]:
                yield untested[len(untested) // 2]


def describe_onset(history: ReleaseHistory, case_id: str) -> str:
    """Return sentences on when the failure of `case_id` began, which claim only what was run."""
    newest = history.tested_releases[-1]
    if not (onset := _find_onset(history, case_id)):
        return f"It does not fail on {newest}, where it is {history.outcomes[newest][case_id]}."
    older, first = onset
    if not older:
        return f"It already fails on {first}, the oldest release that was tried."
    if history.results[older][case_id].outcome is not Outcome.PASS:
        outcome, message = history.outcomes[older][case_id], history.messages[older][case_id]
        return f"It fails on {first}, and may be older: on {older} it is {outcome}. {message}"
    if untried := history.list_releases_between(older, first):
        gap = f"{', '.join(untried)} could not be tried"
        return f"It began after {older}, which passes, and by {first}. {gap}."
    return f"It began in {first}: {older} passes."


def write_onsets(history: ReleaseHistory, cases: list[Case], backend_name: str) -> Iterator[str]:
    """Write what `history` shows into the report of each of `cases`, and yield a line for each.

    The section names `backend_name`, since a report may be about another backend.
    """
    for case in cases:
        spans = history.group_releases_by_outcome(case.id)
        tried = "; ".join(f"{outcome} on {', '.join(releases)}" for outcome, releases in spans)
        onset = describe_onset(history, case.id)
        sentences = [onset, f"The releases of {backend_name} that were tried: {tried}."]
        write_release_section(_get_model_path(case).parent, sentences)
        yield f"{case.id}  {onset}"
