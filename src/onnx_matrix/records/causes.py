"""Normalization of a backend's message to its cause, by which failures are grouped.

Users store pins and finding names that are digests of `compute_cause`, so it must not change.
"""

import functools
import re

from msgspec.structs import replace

from onnx_matrix.records.result import Outcome, Result

_OP_PLACEHOLDER = "<op>"
_MAX_LINE_LENGTH = 220
# A wrapping error, as tracing frameworks raise, quotes the real one on a later line.
_INNER_ERROR = re.compile(r"^\s+(\w*(?:Error|Exception|ImplementIt)\w*: .+)", re.MULTILINE)
# A line that only gives the source position of the next line.
_PREAMBLE = re.compile(r"(:\d+:|Failure:|^)\s*$")
# A first line that only introduces the following lines.
_HEADING = re.compile(r"(:|in function '[^']*'|[Ff]ailed\.?)\s*$")
# Words that identify which of those lines states the cause.
_CAUSE_KEYWORDS = re.compile(
    r"(?i)support|implement|No conversion|can't|cannot|expected|must|assert|error"
)
# A line that a runtime prints when it aborts.
_FATAL_LINE = re.compile(
    r"(?im)^.*(?:assert|panicked|check failed|what\(\)|fatal(?! python)|corrupt|free\(\)).*$"
)
_REFUSAL_KEYWORDS = re.compile(r"(?i)support|implement|No conversion")
_STACK_TRACE = re.compile(r"(?i)traceback|stack (back)?trace")
_VERSION_NUMBER = re.compile(r"(?i)(ir.version:?|opset) \d+")
# ANSI escape sequences, and the timestamps of ISO 8601, glog and TVM.
_LOG_DECORATION = re.compile(
    r"\x1b\[[0-9;]*[A-Za-z]"
    r"|\[?(?:\d{4}-\d\d-\d\d[ T]|\b[IWEF]\d{4} |(?<=\[))\d\d:\d\d:\d\d(?:[.,]\d+)?Z?[]:]? ?"
)
_ORT_LOG_PREFIX = re.compile(r"\[[EF]:onnxruntime:[^]\n]*\] ")
_ORT_WARNING = re.compile(r"\[W:onnxruntime:.*\n(?=\S)")
_MAX_LISTED_OPS = 8
_MAX_SHORT_MESSAGE_LINES = 4
_SUBSTITUTIONS = [
    # A C++ source position, with the signature that may follow it.
    (
        r"\S*/[\w./-]+\.(?:cc|cpp|cu|h|hpp|rs):\d+:? ?(?:[^()\n]*?::[^()\n]*\(.*?\)(?: const)? )?",
        "",
    ),
    (r"(?:\[with .*?\] )|(?:^\w+: \[\w+\] : \d+ : \w+ : )", ""),
    (r"(?<![\w.])/(?:[\w.@+-]+/)+([\w.+-]+)", r"\1"),
    (r"0x[0-9a-f]{6,}", "0x..."),
    (r"\s+", " "),
]


def summarize_message(message: str) -> str:
    """Return the line of `message` that states the cause, normalized and truncated."""
    return _truncate_line(_find_cause_line(message))


def _truncate_line(line: str) -> str:
    """Return `line`, cut at a word boundary if it exceeds `_MAX_LINE_LENGTH`."""
    return (
        line
        if len(line) <= _MAX_LINE_LENGTH
        else f"{line[:_MAX_LINE_LENGTH].rpartition(' ')[0]} ..."
    )


@functools.lru_cache(maxsize=4096)
def _find_cause_line(message: str) -> str:
    """Return the normalized line of `message` that states the cause, without truncating it."""
    inner_errors = _INNER_ERROR.findall(message)
    # A Rust error lists its chain of causes, with the root cause last.
    cause_chain = re.findall(
        r"^ +(?:\d+: )?(\S.*)", message.partition("Caused by:")[2].partition("\n\n")[0], re.M
    )
    lines = inner_errors[-1:] or cause_chain[-1:] or message.strip().splitlines()
    lines = [line for line in lines if not _PREAMBLE.search(line)] or [message]
    line = lines[0]
    if _HEADING.search(line):
        line = next(
            (candidate for candidate in lines[1:] if _CAUSE_KEYWORDS.search(candidate)),
            (lines[1:2] and lines[1]) or line,
        )
    return _normalize_line(line)


def _normalize_line(line: str) -> str:
    """Return `line` without source positions, directories, addresses and repeated whitespace."""
    for pattern, replacement in _SUBSTITUTIONS:
        line = re.sub(pattern, replacement, line)
    return line.strip()


def _remove_names(line: str) -> str:
    """Return `line` with each quoted node or tensor name replaced by empty quotes."""
    return re.sub(r"(?<!\w)'[^']*'|\"[^\"]*\"", lambda quoted: _mask_name(quoted[0]), line)


def _remove_numbers(line: str) -> str:
    """Return `line` with each integer that is not part of a word replaced by `N`."""
    return re.sub(r"(?<![A-Za-z\d])-?\d+", "N", line)


def normalize_short_message(message: str) -> list[str]:
    """Return the lines of `message` without paths, names and numbers, or [] if it has many."""
    lines = _normalize_lines(message)
    if len(lines) > _MAX_SHORT_MESSAGE_LINES:
        return []  # It holds a traceback or a dump, which changes with the case that ran before.
    return [_truncate_line(_remove_numbers(_remove_names(line))) for line in lines]


def compute_cause(result: Result) -> str:
    """Return a grouping key that is equal for results that probably have the same cause."""
    if result.outcome is Outcome.MISMATCH:
        mismatch_kinds = (
            " and ".join(result.differences[0].wrong) if result.differences else "output"
        )
        suffix = ", with the right values" if result.has_correct_values else ""
        return f"Wrong {mismatch_kinds} from {_describe_subject(result)}{suffix}"
    if result.outcome is Outcome.FLAKY:
        return f"Changes between {' and '.join(sorted(result.attempt_outcomes))}"
    # An error is truncated last, so that the length of a number in it does not move the end.
    is_error = result.outcome is Outcome.ERROR
    line = _find_cause_line(result.message) if is_error else summarize_message(result.message)
    if result.outcome in (Outcome.CRASH, Outcome.TIMEOUT):
        fatal_lines = _FATAL_LINE.findall(result.output)
        line = (
            f"{line}: {summarize_message(fatal_lines[-1])}"
            if fatal_lines
            else f"{line}, in {_describe_subject(result)}"
        )
    if result.outcome is Outcome.UNSUPPORTED:
        for op in _find_ops_in_line(line, result):
            line = re.sub(rf"\b{re.escape(op)}\b(\(-?\d+\))?", _OP_PLACEHOLDER, line)
        line = re.sub(rf"{_OP_PLACEHOLDER}(, {_OP_PLACEHOLDER})+( \.\.\.)?", _OP_PLACEHOLDER, line)
        line = _VERSION_NUMBER.sub(r"\1 N", line)
    line = _remove_names(line)
    if result.outcome is not Outcome.UNSUPPORTED:
        line = _remove_numbers(line)
    return _truncate_line(line) if is_error else line


def _describe_subject(result: Result) -> str:
    """Return the operator under test, else the model's operators if few, else "a model"."""
    ops = [op for op in result.facts.ops if op != "Constant"]
    return result.facts.subject or (
        ", ".join(ops) if 0 < len(ops) <= _MAX_LISTED_OPS else "a model"
    )


def compute_display_key(result: Result) -> str:
    """Return a key that is equal for results that one line of a report can describe.

    Unlike `compute_cause`, it differs between refusals of different operators.
    """
    result = _remove_log_noise(result)
    if result.outcome is not Outcome.UNSUPPORTED:
        return compute_cause(result)
    cause_line = _find_cause_line(result.message)
    lines = [
        line if line == cause_line else re.sub(r'#\d+ "[^"]*"', "", line)
        for line in _select_refusal_lines(result)
    ]
    return _VERSION_NUMBER.sub(r"\1 N", _remove_names("\n".join(lines)))


def describe_cause(results: list[Result]) -> str:
    """Return a description of `results`, which share a `compute_display_key`.

    For a refusal or an error, it is an excerpt of the message of one of them.
    """
    if results[0].outcome in (Outcome.MISMATCH, Outcome.FLAKY, Outcome.CRASH, Outcome.TIMEOUT):
        return compute_cause(_remove_log_noise(results[0]))
    oldest = _remove_log_noise(min(results, key=lambda x: (x.facts.ir_version, x.facts.opset)))
    if oldest.outcome is Outcome.UNSUPPORTED:
        return " ... ".join(map(_truncate_line, _select_refusal_lines(oldest)))
    return summarize_message(oldest.message)


def _remove_log_noise(result: Result) -> Result:
    """Return `result` without the colours, timestamps and warnings of a runtime's log."""
    return replace(result, message=_clean_log(result.message), output=_clean_log(result.output))


@functools.lru_cache(maxsize=4096)
def _clean_log(text: str) -> str:
    """Return `text` without colours, timestamps, and the warnings that precede another line."""
    return _ORT_WARNING.sub("", _ORT_LOG_PREFIX.sub("", _LOG_DECORATION.sub("", text)))


def _select_refusal_lines(result: Result) -> list[str]:
    """Return the cause line of a refusal and, if that names no operator, a line that says more."""
    cause_line = _find_cause_line(result.message)
    if "\n" not in result.message or _find_ops_in_line(cause_line, result):
        return [cause_line]
    lines = _normalize_lines(result.message)
    # A stack trace and the source code in it say nothing of the model.
    lines = lines[: next((i for i, line in enumerate(lines) if _STACK_TRACE.match(line)), None)]
    cause_index = next((i for i, line in enumerate(lines) if cause_line in line), -1)
    indices = [i for i, line in enumerate(lines) if _find_ops_in_line(line, result)] or [
        i for i, line in enumerate(lines) if i > cause_index and _REFUSAL_KEYWORDS.search(line)
    ]
    if not indices:
        return [cause_line]
    line = lines[indices[-1]]
    return [line, cause_line] if indices[-1] < cause_index else [cause_line, line]


@functools.lru_cache(maxsize=4096)
def _normalize_lines(message: str) -> tuple[str, ...]:
    """Return the normalized lines of `message` that are not empty."""
    return tuple(filter(None, map(_normalize_line, message.splitlines())))


def _find_ops_in_line(line: str, result: Result) -> set[str]:
    """Return the operators of `result` that `line` names, and any that it writes as `Op(13)`."""
    ops = [*result.facts.ops, *(node.partition(" ")[0] for node in result.fallback)]
    case_ops = {op.rpartition(".")[2] for op in ops} & set(re.findall(r"\w+", line))
    return case_ops | set(re.findall(r"\b([A-Z]\w+)\(\d+\)", line))


def _mask_name(quoted: str) -> str:
    """Return empty quotes if `quoted` looks like a node's or a tensor's name, else `quoted`."""
    return "''" if re.search(r"test_|[/:]|(?<![tx\d])\d+$", quoted[1:-1]) else quoted
