"""The page's data for a finding of `fuzz`: its graph, its script and its bug report."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.records.causes import summarize_message
from onnx_matrix.records.evidence import GraphSummary
from onnx_matrix.records.findings import GENERATED_ORIGIN, Finding
from onnx_matrix.reports import messages
from onnx_matrix.reports.formats.page.evidence import EvidenceStore, serialize_result
from onnx_matrix.reports.privacy import hide_values
from onnx_matrix.system.text import escape_control_characters, escape_surrogates
from onnx_matrix.system.versions import BackendName

_MAX_FILE_BYTES = 200_000


def serialize_finding(store: EvidenceStore, directory: Path, finding: Finding) -> dict[str, Any]:
    """Return the page's data for the `finding` in `directory`, whose evidence goes into `store`.

    Values are included only if its report says that it was generated. Any other may have been cut
    from a user's model, and then holds weights.
    """
    report, result = _read_text(directory / "report.md"), finding.result
    is_public = any(line.startswith(GENERATED_ORIGIN) for line in report.splitlines()[:3])
    graph = _summarize_model(directory / "model.onnx", finding, is_public)
    result = replace(result if is_public else hide_values(result), graph=graph)
    script = _read_text(directory / "repro.py") if is_public else ""
    evidence = serialize_result(store, result) | {
        "notes": "\n".join(messages.format_result_notes(result)),
        "script": script,
        "reads_files": "SCRIPT_DIRECTORY" in script,
        "report": report if is_public else "",
        "is_public": is_public,
    }
    return {
        "id": escape_surrogates(f"{directory.parent.name}/{directory.name}"),
        "name": escape_surrogates(finding.name),
        "backend": f"{BackendName.parse(finding.backend).family} {finding.circumstances.version}",
        "outcome": result.outcome,
        "ops": ", ".join(finding.ops),
        "optimizer": finding.optimizer,
        "text": escape_control_characters(
            f"Lossy by design: {finding.lossy}"
            if finding.is_lossy
            else summarize_message(result.message)
        ),
        "evidence": store.add_item(evidence),
    }


def _read_text(path: Path) -> str:
    """Return the text of the file `path`, or "" if it is missing or too large for the page."""
    is_readable = path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
    return path.read_text("utf-8-sig", errors="replace") if is_readable else ""


def _summarize_model(path: Path, finding: Finding, is_public: bool) -> GraphSummary | None:
    """Return the graph of `finding` from the file `path`, or None if that is missing or corrupt."""
    # These import onnx.
    from onnx_matrix.cases.model_files import read_graph
    from onnx_matrix.reports.graph_summary import Focus, summarize_graph

    names = [item.output for item in finding.result.differences]
    focus = Focus(names, "" if names else finding.result.message)
    with suppress(OSError, BrokenCaseError, ValueError):
        return summarize_graph(read_graph(path), {}, focus, is_public)
    return None
