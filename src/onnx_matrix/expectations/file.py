"""The schema of an expectation file, and the lookup and loading of a backend's file."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from onnx_matrix.cases.case import Bound, ModelMetadata
from onnx_matrix.config import toml
from onnx_matrix.config.project import Project
from onnx_matrix.records.crashes import SIGNATURE_PATTERN
from onnx_matrix.records.pins import PIN_PATTERN
from onnx_matrix.records.record import RunContext
from onnx_matrix.records.result import MismatchKind, Outcome
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import UsageError
from onnx_matrix.system.files import format_path
from onnx_matrix.system.versions import BackendName, check_specifiers, matches_specifier

FORMAT = 1


class Condition(toml.Table, frozen=True, omit_defaults=True):
    """An entry's `when` table. An empty field matches any value."""

    version: str = ""
    onnx: str = ""
    machine: str = ""
    system: str = ""
    driver: str = ""

    def matches(self, context: RunContext) -> bool:
        """Return whether `context` satisfies every field."""
        return (
            matches_specifier(context.version, self.version)
            and matches_specifier(context.onnx, self.onnx)
            and self.machine.casefold() in ("", context.machine.casefold())
            and self.system.casefold() in ("", context.system.casefold())
            and self.driver.casefold() in ("", context.driver.casefold())
        )


class Entry(toml.Table, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """The fields that `[[expect]]` and `[[tolerance]]` entries share."""

    reason: str
    when: Condition = Condition()
    cases: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("the reason is empty")
        check_specifiers(self.when.version, self.when.onnx)


class PinnedFailure(toml.Table, frozen=True, kw_only=True, omit_defaults=True):
    """One failure that an entry accepts of one of its cases."""

    case: str
    pin: Annotated[str, msgspec.Meta(pattern=rf"^$|{PIN_PATTERN}")] = ""
    crashes: tuple[Annotated[str, msgspec.Meta(pattern=SIGNATURE_PATTERN)], ...] = ()
    max_wrong_values: Annotated[int, msgspec.Meta(ge=0)] | None = None
    max_l2_error: Bound | None = None  # For an answer that changes from run to run.
    signature: str = ""  # The `cause` of a finding of `fuzz`.
    example: Annotated[str, msgspec.Meta(pattern=r"^\w*$")] = ""  # Its expectations/findings/ID.

    @property
    def has_only_crashes(self) -> bool:
        """Whether it pins crashes, and no wrong answer, error or finding."""
        return bool(self.crashes) and not (self.pin or self.example)


class ExpectEntry(Entry, frozen=True, kw_only=True, dict=True):
    """An `[[expect]]` entry: the accepted outcomes of the cases that it names or selects."""

    outcome: Outcome | tuple[Outcome, ...]
    within: Bound | None = None  # The maximum ratio of a mismatch's error to the tolerance.
    wrong: tuple[MismatchKind, ...] = ()  # The accepted kinds of mismatch.
    l2_error: Bound | None = None  # The maximum relative L2 error of a mismatch.
    pins: tuple[PinnedFailure, ...] = ()
    untriaged: bool = False
    draft: str = ""  # Identifies a generated reason; see `expectations.reasons`.
    ops: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    opset: str | int = ""
    ir_version: str | int = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_specifiers(str(self.opset), str(self.ir_version))
        if not self.outcomes or {Outcome.FLAKY, Outcome.SKIPPED} & set(self.outcomes):
            raise ValueError(
                'name what happens, as in outcome = ["pass", "crash"] for a flaky case. '
                "To skip a case, use `exclude` in the backend's table"
            )
        if self.has_selectors and self.outcomes != (Outcome.UNSUPPORTED,):
            raise ValueError('selectors can only expect "unsupported". Name the cases instead')
        if not self.has_selectors and not self.cases:
            raise ValueError("it names no cases, and has no ops, types, opset or ir_version")

    @property
    def outcomes(self) -> tuple[Outcome, ...]:
        """`outcome` as a tuple."""
        return (self.outcome,) if isinstance(self.outcome, Outcome) else self.outcome

    def find_pins(self, case_id: str) -> list[PinnedFailure]:
        """Return the entry's pins for the case `case_id`, except those of crashes alone."""
        return [x for x in self._pins_by_case.get(case_id, []) if not x.has_only_crashes]

    def find_crashes(self, case_id: str) -> list[str]:
        """Return the crash signatures that the entry pins for the case `case_id`."""
        return [x for failure in self._pins_by_case.get(case_id, []) for x in failure.crashes]

    @functools.cached_property
    def _pins_by_case(self) -> dict[str, list[PinnedFailure]]:
        pins_by_case: dict[str, list[PinnedFailure]] = {}
        for failure in self.pins:
            pins_by_case.setdefault(failure.case, []).append(failure)
        return pins_by_case

    @property
    def has_selectors(self) -> bool:
        """Whether the entry selects cases by operator, type, opset or IR version."""
        return bool(self.ops or self.types or self.opset or self.ir_version)

    def matches_selectors(self, metadata: ModelMetadata) -> bool:
        """Return whether the entry has selectors and `metadata` satisfies each of them.

        A selector that is a list is satisfied by any one of its items.
        """
        return (
            self.has_selectors
            and (not self.ops or _has_any_name(self.ops, metadata.ops))
            and (not self.types or _has_any_name(self.types, metadata.types))
            and (not self.opset or bool(metadata.opset))
            and matches_specifier(str(metadata.opset), str(self.opset))
            and matches_specifier(str(metadata.ir_version), str(self.ir_version))
        )


def _has_any_name(names: tuple[str, ...], candidates: Iterable[str]) -> bool:
    """Return whether any of `names` is in `candidates`, ignoring letter case."""
    return not _casefold_names(names).isdisjoint(map(str.casefold, candidates))


@functools.cache
def _casefold_names(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(str.casefold, names))


class ToleranceEntry(Entry, frozen=True, kw_only=True):
    """A `[[tolerance]]` entry: a relaxed `rtol` or `atol` for the cases that it names."""

    rtol: Bound | None = None
    atol: Bound | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cases or (self.rtol is None and self.atol is None):
            raise ValueError("a tolerance needs cases, and rtol or atol")

    @property
    def limits(self) -> tuple[float, float]:
        """`rtol` and `atol`, with 0 for one that is not set."""
        return self.rtol or 0, self.atol or 0


class ExpectationFile(toml.Table, frozen=True, omit_defaults=True):
    """The content of an expectation file."""

    format: int = FORMAT
    extends: str = ""  # A backend whose entries apply too, where this file has none.
    expect: tuple[ExpectEntry, ...] = ()
    tolerance: tuple[ToleranceEntry, ...] = ()

    def concatenate_entries(self, fallback: ExpectationFile) -> ExpectationFile:
        """Return this file's entries followed by those of `fallback`, which have lower priority."""
        return ExpectationFile(
            expect=self.expect + fallback.expect, tolerance=self.tolerance + fallback.tolerance
        )


def get_project_expectations_path(project: Project, backend_name: str) -> Path:
    """Return the path of the project's file for `backend_name`, which all its releases share."""
    return project.root / "expectations" / f"{BackendName.parse(backend_name).family}.toml"


def find_expectations_path(project: Project, backend_name: str) -> Path | None:
    """Return the project's file for `backend_name`, else the built-in file, else None."""
    project_path = get_project_expectations_path(project, backend_name)
    for directory in (project_path.parent, DEFAULTS_DIRECTORY / "expectations"):
        for path in sorted(directory.glob("*"), key=lambda path: path.name != project_path.name):
            if path.name.casefold() == project_path.name.casefold():
                return path
    return None


def parse_expectations(data: dict[str, object], location: str) -> ExpectationFile:
    """Return the TOML `data` as a file. Raise UsageError, naming `location`, if it is invalid."""
    if isinstance(version := data.get("format"), int) and version > FORMAT:
        raise UsageError(f"{location}: format {version} needs a newer onnx-matrix")
    return toml.convert_table(data, ExpectationFile, location)


def load_expectations(path: Path | None) -> ExpectationFile:
    """Return the expectation file at `path`, or an empty one if `path` is None."""
    return (
        parse_expectations(toml.read_file(path), format_path(path)) if path else ExpectationFile()
    )


def load_inherited_expectations(
    project: Project, file: ExpectationFile, visited_names: tuple[str, ...] = ()
) -> ExpectationFile:
    """Return the entries of the files that `file` extends, directly or indirectly.

    Raise UsageError if one of them is missing, or if they form a cycle.
    """
    if not (name := file.extends):
        return ExpectationFile()
    if name.casefold() in visited_names:
        raise UsageError(f"the expectations of {name} extend themselves")
    if not (path := find_expectations_path(project, name)):
        raise UsageError(
            f'extends = "{name}": there is no '
            f"{format_path(get_project_expectations_path(project, name))}"
        )
    parent = load_expectations(path)
    return parent.concatenate_entries(
        load_inherited_expectations(project, parent, (*visited_names, name.casefold()))
    )


def load_effective_expectations(project: Project, backend_name: str) -> ExpectationFile:
    """Return the entries of the file for `backend_name`, followed by those that it inherits."""
    file = load_expectations(find_expectations_path(project, backend_name))
    return file.concatenate_entries(load_inherited_expectations(project, file))
