"""JUnit XML that Jenkins and GitLab read. Only a pass is a plain test case."""

import functools
import html
from collections import Counter
from collections.abc import Sequence

from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Outcome, Result
from onnx_matrix.reports import messages
from onnx_matrix.reports.formats import Renderers
from onnx_matrix.reports.generated_files import append_checksum
from onnx_matrix.system.text import escape_control_characters

_ERROR_OUTCOMES = {Outcome.ERROR, Outcome.CRASH, Outcome.TIMEOUT, Outcome.INVALID}
_TAGS_BY_COUNT_ATTRIBUTE = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_DOCUMENT_START = b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="onnx-matrix">\n'
_DOCUMENT_END = b"</testsuites>\n"


def render_junit(records: Sequence[Record]) -> bytes:
    """Return a JUnit document with a test suite for each of `records`."""
    return append_checksum(
        b"".join(
            [
                _DOCUMENT_START,
                *(_render_suite(record).encode() for record in records),
                _DOCUMENT_END,
            ]
        )
    )


def merge_junit(documents: Sequence[bytes]) -> bytes:
    """Return one document with the test suites of `documents`, which `render_junit` made."""
    suites = (
        document.removeprefix(_DOCUMENT_START).rpartition(_DOCUMENT_END)[0]
        for document in documents
    )
    return append_checksum(b"".join([_DOCUMENT_START, *suites, _DOCUMENT_END]))


def _render_suite(record: Record) -> str:
    """Return the `testsuite` element of `record`, with an error case if it is incomplete."""
    header, cases, tag_counts = record.header, [], Counter[str]()
    for result in record.results:
        tag, content = _render_case_content(record, result)
        # Jenkins splits the class name at its last dot, which files each suite under its backend.
        class_name = f"{header.backend}.{result.suite.replace('.', '_')}"
        cases.append(
            _render_element(
                "testcase",
                content,
                classname=class_name,
                name=result.name,
                time=f"{result.seconds:.3f}",
            )
        )
        tag_counts[tag] += 1
    if record.incomplete:
        reason = f"The record is incomplete: {record.incomplete}"
        error = _render_element("error", _escape_text(reason), message=reason, type="incomplete")
        cases.append(
            _render_element(
                "testcase", error, classname=f"{header.backend}.run", name="is_complete"
            )
        )
        tag_counts["error"] += 1
    pairs = _collect_properties(record).items()
    properties = _render_element(
        "properties",
        "".join(_render_element("property", name=name, value=value) for name, value in pairs),
    )
    counts = {key: str(tag_counts[tag]) for key, tag in _TAGS_BY_COUNT_ATTRIBUTE.items()}
    attributes = {
        "name": header.backend,
        "timestamp": header.started[:19],
        "tests": str(len(cases)),
    }
    return (
        _render_element(
            "testsuite",
            "".join([properties, *cases]),
            **attributes,
            **counts,
            time=f"{record.seconds:.3f}",
        )
        + "\n"
    )


def _render_case_content(record: Record, result: Result) -> tuple[str, str]:
    """Return the status tag of `result`, which is "" for a pass, and its `testcase`'s content."""
    details = messages.format_result_details(record, result)
    if result.outcome is Outcome.PASS and not result.surprise:
        return "", _render_element(
            "system-out", _escape_text("\n".join(details))
        ) if details else ""
    message = messages.format_outcome(result)
    # GitLab shows the text and not the message.
    text = _escape_text("\n".join([message, *details]))
    if not result.surprise:
        return "skipped", _render_element(
            "skipped", text, message=f"{message}: {result.reason or result.message}"
        )
    tag = "error" if result.outcome in _ERROR_OUTCOMES else "failure"
    return tag, _render_element(tag, text, message=message, type=result.outcome)


def _render_element(tag: str, content: str = "", /, **attributes: str) -> str:
    """Return an XML element with `attributes` and the already escaped `content`.

    ElementTree would take twice as long, at the end of every run.
    """
    pairs = "".join([f' {key}="{_escape_attribute(value)}"' for key, value in attributes.items()])
    return f"<{tag}{pairs}>{content}</{tag}>" if content else f"<{tag}{pairs} />"


def _escape_text(text: str) -> str:
    """Return `text` escaped as the content of an XML element."""
    return html.escape(escape_control_characters(text), quote=False)


@functools.lru_cache(maxsize=1024)
def _escape_attribute(text: str) -> str:
    """Return `text` escaped as the value of an XML attribute."""
    return _escape_text(text).replace('"', "&quot;").replace("\n", "&#10;").replace("\t", "&#09;")


def _collect_properties(record: Record) -> dict[str, str]:
    """Return the JUnit properties of `record`: its backend, environment, corpora and packages."""
    header, environment = record.header, record.header.environment
    return {
        "backend": header.backend,
        "version": environment.version,
        "device": header.device,
        "python": environment.python,
        "platform": f"{environment.system} {environment.machine}",
        "onnx-matrix": header.onnx_matrix,
        **environment.details,
        **{f"corpus.{suite}": source for suite, source in header.corpus.items()},
        **{f"package.{name}": version for name, version in environment.packages.items()},
        **({"note": messages.format_carried_results(record)} if header.carried else {}),
    }


FILES: Renderers = {"junit.xml": lambda matrix: render_junit(matrix.records)}
