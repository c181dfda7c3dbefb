"""Formatting of the errors of an export or a copy, relative to its original."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import astuple, replace

from onnx_matrix.records.result import SOURCE_PREFIX, UNBOUNDED, OutputError, Result
from onnx_matrix.reports.scores import format_owner_measures
from onnx_matrix.system.text import format_count

_STATE_OUTPUT_NAME = re.compile(r"(?i)(^|[_./])(present|past|(kv_?)?cache)([_./\d]|$)|^state")


def is_state_output(name: str) -> bool:
    """Return whether the output `name` suggests a cache or a recurrent state."""
    return bool(_STATE_OUTPUT_NAME.search(name))


def _merge_state_errors(errors: Sequence[OutputError]) -> list[OutputError]:
    """Return `errors` with those of a cache last, and with only the worst of them."""
    states = [error for error in errors if is_state_output(error.name)]
    if len(states) > 1:
        worst = max(states, key=lambda error: error.l2_error)
        states = [replace(worst, name=f"{worst.name}, the worst of {len(states)} states")]
    return [*(error for error in errors if not is_state_output(error.name)), *states]


def format_transform_metrics(result: Result) -> Iterator[str]:
    """Yield lines that compare a transformed model with its original, by output and size."""
    if metrics := result.measures:
        noun = "export" if result.against.startswith(SOURCE_PREFIX) else "copy"
        for error in _merge_state_errors(metrics.outputs):
            name, l2_error, abs_error, row_count, agreeing_count = astuple(error)[:5]
            suffix = (
                f", the same top class in {agreeing_count:,} of {format_count(row_count, 'row')}"
                * bool(row_count)
            )
            errors = f"relative L2 error {l2_error:.2g}, absolute {abs_error:.2g}"
            if error.copy_l2_error is not None and error.runtime_l2_error is not None:
                errors += (
                    f" (the {noun} loses {error.copy_l2_error:.2g}, "
                    f"the runtime adds {error.runtime_l2_error:.2g})"
                )
            yield f"{name}: {errors if l2_error < UNBOUNDED else 'finite on one side only'}{suffix}"
        yield from format_owner_measures(metrics)
        if metrics.size_ratio:
            yield f"{metrics.size_ratio:.3g}x the size of {result.against or 'its original'}"
