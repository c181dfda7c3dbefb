"""Crash signatures: strings that identify one crash of one case, in any build of a runtime.

A signature is `STAGE: KIND` or `STAGE: KIND: DETAIL`, as in `run: SIGABRT: Check failed: rank < N`.
Users store signatures, so they must never be computed differently.
"""

import re
from collections.abc import Sequence

from onnx_matrix.records.causes import normalize_short_message
from onnx_matrix.records.result import Outcome, Result

SIGNATURE_PATTERN = r"^(load|prepare|run|compare): [^:]+(: .+)?$"
_HEAP_CORRUPTION, _INVALID_ACCESS, _OUT_OF_MEMORY = "heap corruption", "SIGSEGV", "out of memory"
_MEMORY_FAULTS = frozenset({_HEAP_CORRUPTION, _INVALID_ACCESS})
_ABORT_SIGNALS = frozenset({"SIGABRT", "SIGILL", "SIGTRAP"})  # Of abort() and __builtin_trap().
# A record has the last 2,000 characters of an output, fewer after redaction.
_MIN_TRUNCATED_LENGTH = 1900
# What the allocators of glibc and macOS print before they abort.
_ALLOCATOR_MESSAGE = re.compile(
    r"(?m)^(?:(?:free|[mrec]+alloc|munmap_chunk|m\w+_(?:consolidate|chunk)|tcache_\w+)\(\): "
    r"|double free or corruption|corrupted (?:size|double-linked)|Fatal glibc error: malloc)"
    r"|malloc(?:\.c:\d+: |: \*\*\* |: Heap corruption)"
)
# A Rust panic has its message on the next line. A second panic only reports the abort.
_RUST_PANIC = re.compile(r"panicked at (?:.*:\n)?.*")
_FATAL_MESSAGE = re.compile(
    r"(?m)\bwhat\(\): .*|terminating (?:with|due to) .*|\bAssertion\b.*\bfailed\b.*"
    r"|\bCheck failed\b.*|\b(?:LLVM|FATAL) ERROR: .*|UNREACHABLE executed.*"
    r"|^F\d{4,8} [\d:.]+ +\d+ .*"  # The level FATAL of glog.
    r"|(?<=^SUMMARY: )\w+Sanitizer: .*|terminate called .*(?=\n?\Z)"
)
# A frame of LLVM's stack trace that has a symbol, outside the signal handler and libc.
_NATIVE_FRAME = re.compile(
    r"(?m)^ *#\d+ 0x[0-9a-f]+ (?!\(|llvm::sys::|SignalHandler|.*/libc\.so|__restore_rt)"
    r"([^(<\n]+)[(<\n]"
)
_PYTHON_FRAME = re.compile(r'(?m)^Current thread .*\n *File "(.*)", line \d+( in .*)')
# Lines that follow a fatal message: an indented stack trace, and a shell's report of the signal.
_TRAILING_LINE = re.compile(r"\s|$|(.*: +\d+ )?(Aborted|Illegal instruction|Trace/breakpoint trap)")
_WARNING_LINE = re.compile(r"(?i:warn|\binfo\b)|^\W*[IW][\d:]")
# What differs between two runs, builds or machines, and its replacement, in this order.
_SUBSTITUTIONS = [
    (r"^F\d+ [^]]*\] |\x1b\[[0-9;]*[A-Za-z]", ""),  # The prefix of glog, and ANSI escapes.
    (r"\[?(?:\d{4}-\d\d-\d\d[ T]|(?:[A-Z][a-z]{2} +){1,2}\d+ )\d\d:\d\d:[\d.,]+Z?\]?", ""),
    # Directories. In an absolute path, their names may have spaces.
    (r"(?<![\w.])/(?:[\w.@+-]+(?: [\w@+-]+){0,2}/)+(?=[\w.])|[\w.@+-]*/(?=[\w.])", ""),
    (r"(?<=\w)(:\d+)+", ""),  # A line and a column.
    (r"\btmp[.-]?\w{6,}", "tmp"),  # The random name of a temporary file.
    # A UUID, an address, and a hexadecimal id such as that of a commit.
    (r"(?i)\b(?:\w{8}(?:-\w{4}){3}-\w{12}|0x[0-9a-f]+|(?=[a-f]*\d)[0-9a-f]{7,})\b", "N"),
]


def compute_crash_signature(stage: str, signal: str, message: str, output: str) -> str:
    """Return the signature of the crash at `stage` with `signal`, `message` and `output`."""
    kind = _get_crash_kind(signal, message, output)
    if kind in (_HEAP_CORRUPTION, _OUT_OF_MEMORY):  # Any later allocation may be the one to fail.
        return f"{stage}: {kind}"
    detail = _find_detail(output, kind in _ABORT_SIGNALS or kind.startswith("exit"))
    return ": ".join(filter(None, [stage, kind, _normalize_detail(detail)]))


def _get_crash_kind(signal: str, message: str, output: str) -> str:
    """Return how the process ended: its signal or exit status, or a cause that has several."""
    if signal == "SIGKILL" or "of memory" in message:  # The kernel's limit, or the worker's.
        return _OUT_OF_MEMORY
    if _ALLOCATOR_MESSAGE.search(output):
        return _HEAP_CORRUPTION
    if status := re.search(r"exited with status (\d+)", message):
        return f"exit status {status[1]}"
    return _INVALID_ACCESS if signal == "SIGBUS" else signal or "lost worker"


def _find_detail(output: str, is_deliberate: bool) -> str:
    """Return the fatal message in `output`, or else the innermost frame, or "" if it has neither.

    If the process ended itself, as `is_deliberate` says, its last line counts as a fatal message.
    """
    if is_deliberate and (panic := _RUST_PANIC.search(output)):
        return panic[0]
    if is_deliberate and (messages := _FATAL_MESSAGE.findall(output)):
        return str(messages[-1])
    if frame := _NATIVE_FRAME.search(output):
        return f"in {frame[1]}"
    if frame := _PYTHON_FRAME.search(output):
        return frame[1] + frame[2]
    last_line = next((x for x in reversed(output.split("\n")) if not _TRAILING_LINE.match(x)), "")
    return last_line if is_deliberate and not _WARNING_LINE.search(last_line) else ""


def _normalize_detail(detail: str) -> str:
    """Return `detail` on one line, without directories, times, ids, names and numbers."""
    for pattern, replacement in _SUBSTITUTIONS:
        detail = re.sub(pattern, replacement, detail)
    return "".join(normalize_short_message(detail.replace("\n", " ")))


def list_crash_signatures(result: Result) -> tuple[str, ...]:
    """Return the signature of each distinct crash among the attempts of `result`.

    A record may lack `crashes`. A truncated output may then have lost its detail, and is ignored.
    """
    if Outcome.CRASH not in result.attempt_outcomes:
        return ()
    if result.crashes:
        return result.crashes
    output = result.output if len(result.output) < _MIN_TRUNCATED_LENGTH else ""
    return (compute_crash_signature(result.stage, result.signal, result.message, output),)


def is_same_crash(expected: Sequence[str], actual: Sequence[str]) -> bool | None:
    """Return whether one of the signatures `actual` is among those `expected`.

    Return None if they differ in a way that one cause can explain. Several signatures in `actual`
    show that the crash varies from run to run.
    """
    answers = {_compare_signatures(old, new) for old in expected for new in actual}
    if True in answers:
        return True
    return None if None in answers or len(actual) > 1 else False


def _compare_signatures(expected: str, actual: str) -> bool | None:
    """Return whether two signatures are of the same crash, or None if they may be."""
    (old_stage, old_kind, old_detail), (new_stage, new_kind, new_detail) = (
        [*signature.split(": ", 2), ""][:3] for signature in (expected, actual)
    )
    kinds, is_same_stage = {old_kind, new_kind}, old_stage == new_stage
    if expected == actual or kinds == {_OUT_OF_MEMORY}:
        return True
    # The layout of the heap decides when, where and with which signal a memory fault shows.
    if kinds == _MEMORY_FAULTS and is_same_stage:
        return True
    if kinds <= _MEMORY_FAULTS or _HEAP_CORRUPTION in kinds:
        return None
    # A build may omit the symbols or the message that another one prints.
    lacks_detail = not (old_detail and new_detail)
    return None if is_same_stage and len(kinds) == 1 and lacks_detail else False
