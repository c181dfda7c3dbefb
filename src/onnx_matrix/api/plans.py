"""Plans from the arguments that `onnx_matrix.run` and the pytest marker take."""

import math
from collections.abc import Iterable
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from onnx_matrix.cases.selection import Selection, resolve_cases_argument
from onnx_matrix.config.project import find_project
from onnx_matrix.runner.plan import Plan, make_plan
from onnx_matrix.system.errors import UsageError

Strings = str | Iterable[str]


def make_plan_from_arguments(
    backend: str,
    *,
    suites: Strings = (),
    cases: str | Path | Iterable[str | Path] = (),
    include: Strings = (),
    exclude: Strings = (),
    ops: Strings = (),
    onnx: str = "",
    against: str = "",
    python: str | Path = "",
    timeout: float | None = None,
    workers: int | None = None,
    out: str | Path | None = None,
    show_values: bool = False,
    builds_subject: bool = True,
) -> Plan:
    """Return the plan for `backend` in the current project. Raise UsageError for invalid input."""
    is_valid_timeout = timeout is None or (isinstance(timeout, Real) and 0 < timeout < math.inf)
    if not is_valid_timeout or (workers or 0) not in range(1025):
        raise UsageError(
            f"timeout takes a positive number of seconds, and workers an integer up to 1024: "
            f"{timeout=}, {workers=}"
        )
    selection = Selection(
        suites=_make_tuple("suites", suites),
        cases=tuple(map(resolve_cases_argument, _make_tuple("cases", cases, (str, PathLike)))),
        include=_make_tuple("include", include),
        exclude=_make_tuple("exclude", exclude),
        ops=_make_tuple("ops", ops),
        onnx=onnx,
    )
    return make_plan(
        find_project(),
        backend,
        builds_subject=builds_subject,
        selection=selection,
        python=str(python),
        against=against,
        timeout=timeout,
        workers=workers,
        out=Path(out).absolute() if out else None,
        show_values=show_values,
    )


def _make_tuple(name: str, value: Any, types: tuple[type, ...] = (str,)) -> tuple[Any, ...]:
    """Return `value`, one or several instances of `types`, as a tuple. Else raise UsageError."""
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, types) for item in items):
        raise UsageError(f"{name} takes a string or a list of strings, not {value!r}")
    return items
