"""The options that select which cases run."""

import functools
import os
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import msgspec

from onnx_matrix.cases.case import Case, ModelOptions, RequestedSize
from onnx_matrix.system.errors import UsageError

PINNED_ONNX = "1.24.0"


class Selection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The suites, models and filters that the user requested."""

    suites: tuple[str, ...] = ()
    cases: tuple[str, ...] = ()  # Absolute paths, or addresses on the Hugging Face Hub.
    findings: dict[str, str] = {}  # The directory of each adopted finding, by case id.
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    onnx: str = ""
    shapes: dict[str, tuple[RequestedSize, ...]] = {}
    ranges: dict[str, tuple[float, float]] = {}
    inputs: str = ""
    keep_downloads: bool = False
    casts_inputs: bool = False  # Whether `inputs` serve both a copy and its original.
    has_input_function: bool = False  # Whether a function has yielded `inputs`.
    narrowed_by_pytest: bool = False  # Only in records: options such as -k deselected cases.

    @property
    def release(self) -> str:
        """The onnx release that the official cases come from."""
        return self.onnx or PINNED_ONNX

    @property
    def is_filtered(self) -> bool:
        """Whether it may exclude cases of the suites and directories that it names."""
        return bool(self.include or self.exclude or self.ops or self.narrowed_by_pytest)

    @property
    def model_options(self) -> ModelOptions:
        """The options that apply to the user's models."""
        return ModelOptions(
            self.shapes,
            self.ranges,
            self.inputs,
            self.keep_downloads,
            self.casts_inputs,
            self.has_input_function,
        )


class Shard(msgspec.Struct, frozen=True):
    """Part `index` of a run that is split into `count` parts. `index` starts at 1."""

    index: int = 1
    count: int = 1

    def select_cases(self, cases: list[Case]) -> list[Case]:
        """Return this shard's part of `cases`. Raise UsageError if it is empty.

        The assignment depends only on the ids, so machines agree on it without communicating.
        """
        shard_ids = set(sorted(case.id for case in cases)[self.index - 1 :: self.count])
        if not shard_ids:
            raise UsageError(
                f"shard {self.index}/{self.count} is empty: too few cases are selected"
            )
        return [case for case in cases if case.id in shard_ids]


def resolve_cases_argument(argument: str | Path) -> str:
    """Return a `--cases` argument as an absolute path, or unchanged if it is a URL."""
    return str(argument) if "://" in str(argument) else os.path.abspath(Path(argument).expanduser())  # noqa: PTH100


def split_function_reference(text: str) -> tuple[Path, str] | None:
    """Return the path and the name in "file.py:name", or None. The name of "file.py" is ""."""
    match = re.fullmatch(r"(.+\.py)(?::([^/:]*))?", text, re.DOTALL)
    return (Path(match[1]), match[2] or "") if match and not Path(text).is_dir() else None


@functools.cache
def compile_pattern(text: str) -> re.Pattern[str]:
    """Compile the regular expression `text`. Raise UsageError if it is invalid."""
    try:
        return re.compile(text)
    except re.error as error:
        raise UsageError(f'"{text}" is not a regular expression: {error}') from error


def matches_any_pattern(patterns: Iterable[str], case: Case, *devices: str) -> bool:
    """Return whether any of `patterns` occurs in the id or the name of `case`.

    The names that onnx's BackendTest gives the case on `devices` are searched too.
    """
    suffixed = (f"{case.name}_{device.partition(':')[0].lower()}" for device in devices)
    names = [case.id, case.name, *suffixed]
    return any(compile_pattern(text).search(name) for text in patterns for name in names)


def make_selection(options: Namespace) -> Selection:
    """Return the selection that the parsed command-line `options` specify."""
    return Selection(
        suites=tuple(options.suite),
        include=tuple(options.include),
        exclude=tuple(options.exclude),
        ops=tuple(options.op),
        onnx=options.onnx,
        cases=tuple(map(resolve_cases_argument, options.cases)),
        shapes=dict(options.shape),
        ranges=dict(options.range),
        inputs=str(options.inputs or ""),
        keep_downloads=options.keep_downloads,
    )
