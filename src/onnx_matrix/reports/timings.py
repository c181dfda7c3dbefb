"""Formatting of timings and memory use."""

from collections.abc import Sequence

from onnx_matrix.records.record import Record
from onnx_matrix.records.result import Timing
from onnx_matrix.system.text import format_byte_size, format_count

HEADINGS = (
    "model",
    "backend",
    "threads",
    "load",
    "first call",
    "median",
    "95th",
    "peak memory",
    "growth",
    "time ratio",
    "memory ratio",
    "ratios to",
)
TOKEN_HEADINGS = ("decoder", "backend", "prompt tokens", "first token", "tokens per second")


def format_duration(seconds: float) -> str:
    """Return `seconds` in s or ms, or "" if it is 0."""
    return "" if not seconds else f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def make_timing_row(case: str, backend: str, timing: Timing) -> list[str | int]:
    """Return the cells of `timing`, in the order of `HEADINGS`."""
    times = map(format_duration, (timing.load, timing.first_call, timing.median, timing.p95))
    growth = f"{format_byte_size(timing.leak)} a call" if timing.leak else "none"
    ratios = (str(ratio or "") for ratio in (timing.slowdown, timing.memory_growth))
    return [
        case,
        backend,
        timing.threads,
        *times,
        format_byte_size(timing.peak_memory),
        growth,
        *ratios,
        timing.beside if timing.slowdown else "",
    ]


def make_timing_rows(records: Sequence[Record]) -> list[list[str | int]]:
    """Return a row for each timed result in `records`, sorted by case."""
    timing_rows = [
        make_timing_row(result.case, record.header.backend, result.timing)
        for record in records
        for result in record.results
        if result.timing
    ]
    return sorted(timing_rows, key=lambda cells: str(cells[0]))


def make_token_rows(records: Sequence[Record]) -> list[list[str | int]]:
    """Return the cells of TOKEN_HEADINGS for each timed decoder in `records`, sorted by case."""
    rows: list[list[str | int]] = [
        [
            result.case,
            record.header.backend,
            timing.prompt_tokens or "",
            format_duration(timing.first_token),
            f"{timing.tokens_per_second:,.1f}",
        ]
        for record in records
        for result in record.results
        if (timing := result.timing) and timing.tokens_per_second
    ]
    return sorted(rows, key=lambda cells: str(cells[0]))


def format_timing(timing: Timing) -> str:
    """Return `timing` as a sentence, with any ratio to the baseline and any leak."""
    threads, memory = format_count(timing.threads, "thread"), format_byte_size(timing.peak_memory)
    text = f"{format_duration(timing.median)} a call on {threads}, and {memory}"
    if timing.slowdown:
        growth = f" and {timing.memory_growth} the memory" if timing.memory_growth else ""
        text += f": {timing.slowdown} the time{growth} of {timing.beside}"
    return f"{text}. It leaks {format_byte_size(timing.leak)} on each call" if timing.leak else text
