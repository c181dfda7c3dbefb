"""Changes between two records, as text, Markdown or JSON."""

import json
from collections.abc import Sequence
from typing import Any

from onnx_matrix.records.changes import Change, ChangeKind, RecordComparison, group_changes
from onnx_matrix.records.record import Record
from onnx_matrix.reports import markdown, messages
from onnx_matrix.system.text import escape_control_characters, format_count, format_truncated_list

# The limits of a section that is not detailed: its groups, and the cases of each group.
_MAX_GROUPS, _MAX_CASES = 8, 3
# A pull request's comment holds 65,536 characters.
_MAX_MARKDOWN_GROUPS, _MAX_MARKDOWN_CASES = 40, 8
REGRESSION_KINDS = (ChangeKind.REGRESSION, ChangeKind.WORSE)

Section = tuple[str, Sequence[Change], bool]  # The heading, the changes, and `is_detailed`.


def format_backend_label(record: Record) -> str:
    """Return the backend's name and version in `record`, without repeating the version."""
    return messages.format_backend_label(record.header.backend, record.header.environment.version)


def make_comparison_sections(comparison: RecordComparison) -> list[Section]:
    """Return a section for each kind of change in `comparison`, then the unchanged count."""
    sections: list[Section] = [
        (f"{kind.capitalize()}: {len(changes):,}", changes, kind in REGRESSION_KINDS)
        for kind, changes in comparison.changes.items()
        if changes or kind is ChangeKind.REGRESSION
    ]
    notes = filter(
        None, map(messages.format_carried_results, (comparison.before, comparison.after))
    )
    footer_lines = [f"Unchanged: {len(comparison.unchanged):,}", *notes]
    return [*sections, *((text, [], False) for text in footer_lines)]


def format_sections_as_text(sections: list[Section]) -> str:
    """Return `sections` as text for a terminal, with their changes grouped by cause."""
    lines = []
    for heading, changes, is_detailed in sections:
        lines += ["", heading]
        groups = group_changes(list(changes))
        for group in groups if is_detailed else groups[:_MAX_GROUPS]:
            cause = f": {group.cause}" if group.cause and is_detailed else ""
            lines.append(f"  {group.operator}, {group.transition}{cause}")
            case_lines = (
                group.cases if is_detailed else [format_truncated_list(group.cases, _MAX_CASES)]
            )
            lines += [f"    {case}" for case in case_lines]
        if len(groups) > _MAX_GROUPS and not is_detailed:
            lines.append(f"  and {format_count(len(groups) - _MAX_GROUPS, 'more group')}")
    return escape_control_characters("\n".join(lines))


def format_sections_as_markdown(title: str, sections: list[Section]) -> str:
    """Return `sections` as Markdown under `title`, with a table of groups for each."""
    parts = [f"## {markdown.escape_text(title)}"]
    for heading, changes, is_detailed in sections:
        parts.append(f"**{markdown.escape_text(heading)}**")
        groups, max_groups = (
            group_changes(list(changes)),
            _MAX_MARKDOWN_GROUPS if is_detailed else _MAX_GROUPS,
        )
        rows = [
            [
                group.operator,
                group.transition,
                format_truncated_list(group.cases, _MAX_MARKDOWN_CASES),
                group.cause[:200],
            ]
            for group in groups[:max_groups]
        ]
        if rows:
            parts.append(markdown.format_table([["operator", "outcome", "cases", "cause"], *rows]))
        if len(groups) > max_groups:
            parts.append(f"And {format_count(len(groups) - max_groups, 'more group')}.")
    return "\n\n".join(parts) + "\n"


def serialize_comparison(comparison: RecordComparison) -> dict[str, Any]:
    """Return `comparison` as the JSON object that `compare` prints."""
    return {
        "format": 1,
        "before": serialize_record_summary(comparison.before),
        "after": serialize_record_summary(comparison.after),
        **{
            kind.name.lower(): serialize_changes(changes)
            for kind, changes in comparison.changes.items()
        },
        "unchanged": len(comparison.unchanged),
    }


def serialize_record_summary(record: Record) -> dict[str, Any]:
    """Return the JSON object that identifies the backend and the run of `record`."""
    header = record.header
    return {
        "backend": header.backend,
        "version": header.environment.version,
        "started": header.started,
        "corpus": header.corpus,
        "packages": header.environment.packages,
        "incomplete": record.incomplete,
    }


def serialize_changes(changes: Sequence[Change]) -> list[dict[str, Any]]:
    """Return a JSON object for each of `changes`."""
    return [
        {
            "case": change.case,
            "operator": change.latest.facts.subject,
            "before": change.before and change.before.raw_outcome,
            "after": change.after and change.after.raw_outcome,
            "drift": change.after and change.after.measures and change.after.measures.drift,
            "message": change.latest.message or (change.before.message if change.before else ""),
        }
        for change in changes
    ]


def format_json(document: dict[str, Any]) -> str:
    """Return `document` as JSON, with `#` escaped so that CI cannot read a log command in it."""
    return json.dumps(document, indent=2).replace("#", "\\u0023")
