"""The section of report.md that says in which release a bug began, which `bisect` fills in."""

import re
import shlex
from pathlib import Path

from onnx_matrix.backends.backend import Backend
from onnx_matrix.reports import markdown
from onnx_matrix.system.files import read_text, write_atomically

REPORT_FILE = "report.md"
_HEADING = "## Releases"


def format_bisect_command(backend: Backend, directory: str) -> str:
    """Return the command that dates the bugs in `directory`, or "" if `backend` has no releases."""
    if not backend.package or backend.source_trees or backend.interpreter:
        return ""
    return shlex.join(["onnx-matrix", "bisect", backend.name, "--findings", directory])


def format_untried_releases(backend: Backend, baseline_name: str) -> str:
    """Return the section as it is before `bisect`. The case has passed on any `baseline_name`."""
    passes = f"It passes on {markdown.escape_text(baseline_name)}. " if baseline_name else ""
    parts = [_HEADING, f"{passes}No other release was tried."]
    if command := format_bisect_command(backend, "DIRECTORY"):
        parts[-1] += " This installs some, and writes here the one in which it began:"
        parts.append(markdown.format_code_block(command))
    return "\n\n".join(parts)


def write_release_section(directory: Path, sentences: list[str]) -> None:
    """Replace the section in the report in `directory` by `sentences`, or else append it."""
    section = f"{_HEADING}\n\n" + "".join(f"- {markdown.escape_text(x)}\n" for x in sentences)
    text = read_text(path := directory / REPORT_FILE)
    # A heading inside a code block is text from the model or the backend.
    pattern = r"(?ms)^(`{3,}).*?^\1$|^## [^\n]*"
    headings = [match for match in re.finditer(pattern, text) if not match[1]]
    for heading, following in zip(headings, [*headings[1:], None], strict=False):
        if heading[0] == _HEADING:
            rest = f"\n{text[following.start() :]}" if following else ""
            write_atomically(path, f"{text[: heading.start()]}{section}{rest}")
            return
    write_atomically(path, f"{text}\n{section}")
