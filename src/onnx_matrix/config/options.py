"""The options that the command line and pytest share, and the parsers of their values.

Each parser raises ArgumentTypeError for an invalid value.
"""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx_matrix.config.actions import AppendOncePerName
from onnx_matrix.config.metrics import parse_metric
from onnx_matrix.system.limits import MAX_GENERATED_ELEMENTS
from onnx_matrix.system.sizes import get_bounds, parse_size

AddOption = Callable[..., Any]


def add_selection_options(add_option: AddOption) -> None:
    """Add the options that select cases, by calling `add_option`."""

    def add_repeatable_option(flag: str, metavar: str, help_text: str) -> None:
        """Add the option `flag`, whose values accumulate in a list."""
        add_option(
            flag, action="append", default=[], metavar=metavar, help=f"{help_text} (repeatable)"
        )

    add_repeatable_option("--suite", "NAME", "a suite, or 'all'; the default is the official ones")
    add_repeatable_option(
        "--cases", "PATH", "your own models: a file, directory, archive or hf://org/repo/file"
    )
    add_repeatable_option("--include", "REGEX", "only cases whose id or BackendTest name matches")
    add_repeatable_option("--exclude", "REGEX", "no cases whose id or BackendTest name matches")
    add_repeatable_option("--op", "OP", "only cases that use this operator")
    add_option(
        "--onnx", default="", metavar="VERSION", help="take the official cases from this release"
    )


def add_model_options(add_option: AddOption) -> None:
    """Add the options for the inputs and downloads of the user's models."""
    add_option(
        "--shape",
        action=AppendOncePerName,
        default=[],
        type=_parse_shape,
        metavar="NAME=1,3,224,224",
        help="the shape of a generated input, or the size of a named dimension; "
        "a size may be a range such as 1:512 (repeatable)",
    )
    add_option(
        "--range",
        action=AppendOncePerName,
        default=[],
        type=_parse_range,
        metavar="NAME=LOW:HIGH",
        help="the values of a generated input, both ends included (repeatable)",
    )
    add_option(
        "--inputs",
        type=parse_path,
        metavar="PATH",
        help="data for the models: a directory, an .npz file, or file.py:function",
    )
    add_option(
        "--keep-downloads", action="store_true", help="keep what Git LFS fetches, in the cache"
    )


def add_run_options(add_option: AddOption, timeout_flag: str = "--timeout") -> None:
    """Add the options of a run. `timeout_flag` names the option for a case's timeout."""
    add_comparison_options(add_option, timeout_flag)
    add_original_option(add_option)
    _add_score_options(add_option)
    add_python_option(add_option)
    add_option(
        "--shard", type=_parse_shard, default=(1, 1), metavar="I/N", help="run only part I of N"
    )
    add_out_option(add_option)


def add_comparison_options(add_option: AddOption, timeout_flag: str = "--timeout") -> None:
    """Add --against, --show-values, and `timeout_flag` for a case's timeout."""
    add_option(
        "--against",
        default="",
        metavar="BACKEND",
        help="expect what this backend, or float64, computes in place of stored outputs",
    )
    add_option(
        timeout_flag,
        dest="case_timeout",
        type=parse_seconds,
        metavar="S",
        help="time for each case",
    )
    add_option(
        "--show-values",
        action="store_true",
        help="quote wrong values of your own cases, which may reveal weights and inputs",
    )


def add_failed_option(add_option: AddOption) -> None:
    add_option(
        "--failed", action="store_true", help="run only what was unexpected in the last record"
    )


def add_coverage_option(add_option: AddOption) -> None:
    add_option(
        "--coverage", action="store_true", help="report which optimisers and kernels were reached"
    )


def add_original_option(add_option: AddOption) -> None:
    add_option(
        "--original",
        metavar="MODEL",
        help="expect the outputs of this model: ONNX, a .pt2 file, or file.py:function",
    )


def _add_score_options(add_option: AddOption) -> None:
    """Add the options for the measures of a model's owner."""
    add_option(
        "--metric",
        action="append",
        default=[],
        type=parse_metric,
        metavar="FILE.py:FUNCTION,LIMIT=X",
        help="score the outputs, within a min, max, max-drop or max-rise (repeatable)",
    )
    add_option(
        "--max-accuracy-loss",
        type=_parse_fraction,
        metavar="X",
        help="the loss of accuracy or recall on labels that is acceptable, as in 0.01 (0)",
    )


def _parse_fraction(text: str) -> float:
    """Parse a decimal number from 0 to below 1."""
    if not re.fullmatch(r"\d*\.?\d+(e-\d+)?", text) or float(text) >= 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a fraction such as 0.01')
    return float(text)


def add_timing_options(add_option: AddOption, limits: tuple[str, ...] = ()) -> None:
    """Add --threads, and a --max-NAME ratio for each name in `limits`."""
    add_option(
        "--threads",
        type=_parse_thread_count,
        default=1,
        metavar="N",
        help="threads while timing (1)",
    )
    for name in limits:
        add_option(
            f"--max-{name}",
            type=_parse_ratio,
            metavar="X",
            help="as a ratio: 1.25 allows a quarter more",
        )


def _parse_thread_count(text: str) -> int:
    """Parse a thread count from 1 to 1024."""
    if not text.isdecimal() or not 0 < int(text) <= 1024:
        raise argparse.ArgumentTypeError(f'"{text}" is not a number from 1 to 1024')
    return int(text)


def _parse_ratio(text: str) -> float:
    """Parse a positive decimal ratio."""
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a ratio such as 1.25')
    return float(text)


def add_python_option(add_option: AddOption) -> None:
    add_option("--python", default="", metavar="EXE", help="use this interpreter as it is")


def add_out_option(add_option: AddOption) -> None:
    add_option(
        "--out",
        type=parse_path,
        metavar="DIR",
        help="where records and reports go (default: reports)",
    )


def parse_worker_count(text: str) -> int | None:
    """Parse a worker count from 0 to 1024. Return None for "auto"."""
    if text.casefold() == "auto":
        return None
    if not text.isdecimal() or int(text) > 1024:
        raise argparse.ArgumentTypeError(f'"{text}" is not "auto" or a number up to 1024')
    return int(text)


def parse_day_count(text: str) -> int:
    """Parse a whole number of days, which may be 0."""
    if not re.fullmatch(r"\d{1,6}", text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number of days')
    return int(text)


def parse_remote_spec(text: str) -> str:
    """Return `text` if it is an execnet gateway specification, such as ssh=HOST."""
    if not re.match(r"([1-9]\d{0,2}\*)?(popen|ssh=|socket=|vagrant_ssh=)", text):
        raise argparse.ArgumentTypeError(f'"{text}" starts with neither ssh= nor socket=')
    return text


def parse_path(text: str) -> Path:
    """Return `text` as an absolute path, with "~" expanded."""
    return Path(text).expanduser().absolute()


def parse_seconds(text: str) -> float:
    """Parse a positive decimal number of seconds."""
    if not re.fullmatch(r"\d*\.?\d+", text) or not float(text):
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive number of seconds')
    return float(text)


def _parse_shape(text: str) -> tuple[str, tuple[int | tuple[int, int], ...]]:
    """Parse NAME=1,3,224,224 into the name and the shape. A size may be a range such as 1:512."""
    match = re.fullmatch(r"(.+?)\s*=\s*\[?(\d+(\s*[,x:]\s*\d+)*)\]?\s*", text)
    if not match:
        raise argparse.ArgumentTypeError(
            f'"{text}" is not like pixels=1,3,224,224, batch=4 or seq=1:512'
        )
    try:
        shape = tuple(map(parse_size, re.split(r"[,x]", match[2])))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    if math.prod(get_bounds(size)[1] or 1 for size in shape) > MAX_GENERATED_ELEMENTS:
        raise argparse.ArgumentTypeError(
            f'"{text}" exceeds the limit of {MAX_GENERATED_ELEMENTS:,} generated elements'
        )
    return match[1], shape


def _parse_range(text: str) -> tuple[str, tuple[float, float]]:
    """Parse NAME=LOW:HIGH into the name and the two bounds."""
    number_pattern = r"\s*(-?\d*\.?\d+(?:[eE][-+]?\d{1,2})?)\s*"
    match = re.fullmatch(rf"(.+?)\s*={number_pattern}:{number_pattern}", text)
    if not match or float(match[2]) > float(match[3]):
        raise argparse.ArgumentTypeError(f'"{text}" is not like ids=0:999 or pixels=-1:1')
    return match[1], (float(match[2]), float(match[3]))


def _parse_shard(text: str) -> tuple[int, int]:
    """Parse I/N into the shard's 1-based index and the shard count."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f'"{text}" is not a shard such as 1/3, 2/3 or 3/3')
    return int(match[1]), int(match[2])
