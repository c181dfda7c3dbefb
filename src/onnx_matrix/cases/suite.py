"""Loads the suites that the files under suites/ declare, and selects cases from them."""

import dataclasses
import functools
import re
import runpy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from onnx_matrix.cases.case import FUZZ_SUITE, MODELS_SUITE, Case, Corpus, ModelMetadata
from onnx_matrix.cases.pack import PackSpec
from onnx_matrix.cases.selection import Selection, compile_pattern, matches_any_pattern
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.errors import MatrixError, UsageError, resolve_name
from onnx_matrix.system.files import format_path

# A pattern that matches only text that starts with the first group and "/".
_ANCHORED_PATTERN = re.compile(r"\^((?:\w|\\?-)+)/(?![?*{]|\(\?#)[^|]*")


@dataclass(frozen=True)
class Suite:
    """A named source of cases. `load_corpus` is called only if the suite is selected."""

    name: str
    load_corpus: Callable[[Selection], Corpus]
    is_default: bool = False


@dataclass(frozen=True)
class PackedSuite:
    """A suite that is built once into the pack that `make_pack_spec` describes."""

    name: str
    make_pack_spec: Callable[[Selection], PackSpec]
    is_default: bool = False


type AnySuite = Suite | PackedSuite


@dataclass(frozen=True)
class SelectedCases:
    """The cases that a selection matches."""

    cases: list[Case]
    corpus_ids: dict[str, str]  # The corpus id of each suite that the selection can match.


def load_suites(file: Path) -> list[AnySuite]:
    """Return the list `SUITES` of a suite file."""
    return _run_suite_file(file, Path.cwd())


@functools.cache
def _run_suite_file(file: Path, _working_directory: Path) -> list[AnySuite]:
    """Run `file` and return its `SUITES`. Raise UsageError if a project's file fails.

    `_working_directory` is part of the cache key, since it determines the project.
    """
    try:
        return [dataclasses.replace(suite) for suite in runpy.run_path(str(file))["SUITES"]]
    except Exception as error:
        if file.is_relative_to(DEFAULTS_DIRECTORY / "suites") or isinstance(error, MatrixError):
            raise
        raise UsageError(f"{format_path(file)}: {type(error).__name__}: {error}") from error


def declares_suites(path: Path) -> bool:
    """Return whether `path` is a Python file that defines `SUITES`, without running it."""
    return path.suffix == ".py" and bool(re.search(rb"(?m)^SUITES\b", path.read_bytes()))


def find_suite_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that declare suites. Its other files are never run."""
    return sorted(filter(declares_suites, directory.glob("*.py")))


def load_all_suites() -> dict[str, AnySuite]:
    """Return the built-in and the project's suites by name. Raise UsageError on a duplicate."""
    suites: dict[str, AnySuite] = {}
    for suite in (
        suite
        for file in find_suite_files(DEFAULTS_DIRECTORY / "suites")
        for suite in load_suites(file)
    ):
        if suites.setdefault(suite.name, suite) is not suite or suite.name == "all":
            raise UsageError(f'the name "{suite.name}" is taken. Rename your suite in suites/.')
    return suites


def select_cases(selection: Selection, device: str = "CPU") -> SelectedCases:
    """Return the cases that `selection` matches, in suite order. Raise UsageError if none does."""
    for text in (*selection.include, *selection.exclude):
        compile_pattern(text)
    if (selection.shapes or selection.ranges or selection.inputs) and not selection.cases:
        raise UsageError("--shape, --range and --inputs are for the models that --cases names")
    try:
        Version(selection.release)
    except InvalidVersion as error:
        raise UsageError(
            f'--onnx takes a version such as 1.17.0, not "{selection.onnx}"'
        ) from error
    suites = _select_suites(selection)
    corpora = _load_corpora([suite for suite in suites if _can_match(selection, suite)], selection)
    cases = [case for corpus in corpora.values() for case in corpus.cases]
    available_count = len(cases)
    if selection.ops:
        # A model that cannot be read yet may have any operator, so it stays selected.
        unread_ids = {
            case.id
            for case in cases
            if case.requires_verification and case.metadata == ModelMetadata()
        }
        ops = resolve_operator_names(
            selection.ops, cases, _list_standard_operators() if unread_ids else ()
        )
        cases = [
            case
            for case in cases
            if case.id in unread_ids or any(map(case.metadata.uses_operator, ops))
        ]
    if selection.include:
        cases = [
            case for case in cases if matches_any_pattern(selection.include, case, "CPU", "CUDA")
        ]
    if selection.exclude:
        cases = [case for case in cases if not matches_any_pattern(selection.exclude, case, device)]
    if not cases:
        count_text = f"{available_count:,} " if corpora else ""
        suite_names = ", ".join(corpora or [suite.name for suite in suites])
        raise UsageError(
            f"the selection matches none of the {count_text}cases of {suite_names}. "
            "`onnx-matrix list cases` shows their ids."
        )
    return SelectedCases(cases, {name: corpus.source for name, corpus in corpora.items()})


def get_single_case(cases: list[Case]) -> Case:
    """Return the single element of `cases`. Raise UsageError if there are several."""
    first, *others = cases
    if others:
        raise UsageError(
            f"this takes one case, and {len(others) + 1:,} are selected. "
            f"Add, say: --include '^{first.id}$'"
        )
    return first


def resolve_operator_names(
    names: tuple[str, ...], cases: list[Case], extra_ops: Iterable[str] = ()
) -> set[str]:
    """Return the operators of `cases` and `extra_ops` that `names` denote.

    A name may have any letter case, and may omit the domain. An unknown one raises UsageError.
    """
    known_ops = {op for case in cases for op in case.metadata.ops}.union(extra_ops)
    unqualified_ops = {op.rpartition(".")[2] for op in known_ops}
    requested_ops = {
        resolve_name("operator in these cases", name, known_ops | unqualified_ops) for name in names
    }
    return {op for op in known_ops if op in requested_ops or op.rpartition(".")[2] in requested_ops}


def _list_standard_operators() -> list[str]:
    """Return the name of every operator that onnx has a schema for."""
    from onnx.defs import get_all_schemas  # Importing onnx would slow down every selection.

    return [f"{schema.domain}.{schema.name}".lstrip(".") for schema in get_all_schemas()]


def _can_match(selection: Selection, suite: AnySuite) -> bool:
    """Return False if the patterns of `selection` rule out every case of `suite`.

    The id of a packed case is `SUITE/NAME`, and its name has no "/". `--op` is resolved against
    the operators of every selected suite, so it needs them all.
    """
    if selection.ops or not isinstance(suite, PackedSuite):
        return True
    prefix_matches = [_ANCHORED_PATTERN.fullmatch(text) for text in selection.include]
    is_included = not prefix_matches or any(
        not match or match[1].replace("\\", "") == suite.name for match in prefix_matches
    )
    # A pattern of only literal characters that matches the prefix matches every id.
    is_excluded = any(
        re.fullmatch(r"\^?(\w|\\?-)+/", text) and re.search(text, f"{suite.name}/")
        for text in selection.exclude
    )
    return is_included and not is_excluded


def _load_corpora(suites: list[AnySuite], selection: Selection) -> dict[str, Corpus]:
    """Return the corpus of each of `suites` by name, building the missing packs concurrently."""
    specs = {
        suite.name: suite.make_pack_spec(selection)
        for suite in suites
        if isinstance(suite, PackedSuite)
    }
    if missing_specs := [spec for spec in specs.values() if not spec.lease_if_built()]:
        from onnx_matrix.cases.pack_builder import build_packs  # It imports numpy and onnx.

        build_packs(missing_specs)
    return {
        suite.name: suite.load_corpus(selection)
        if isinstance(suite, Suite)
        else specs[suite.name].read_corpus()
        for suite in suites
    }


def _select_suites(selection: Selection) -> list[AnySuite]:
    """Return the suites that `selection` names, or the default suites if it names none."""
    suites = load_all_suites()
    names = {resolve_name("suite", name, [*suites, "all"]) for name in selection.suites}
    if MODELS_SUITE in names and not selection.cases:
        raise UsageError(f"the suite {MODELS_SUITE} is whatever --cases names")
    if "all" in names:
        names = set(suites) - {MODELS_SUITE}
    if not names and not selection.cases:
        names = {name for name, suite in suites.items() if suite.is_default}
    if names == {FUZZ_SUITE} and not selection.findings and not selection.cases:
        raise UsageError(f"the suite {FUZZ_SUITE} is a backend's adopted findings, and has none")
    names.discard(FUZZ_SUITE)
    names.update([MODELS_SUITE] * bool(selection.cases), [FUZZ_SUITE] * bool(selection.findings))
    return [suite for suite in suites.values() if suite.name in names]
