"""Discovers the cases in the arguments of `--cases`, without reading any model."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec

from onnx_matrix.cases import archives, layout
from onnx_matrix.cases.case import (
    FILES_SOURCE,
    MODELS_SUITE,
    Case,
    Corpus,
    Cost,
    FileSource,
    ModelMetadata,
    ModelNotes,
)
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.file_kinds import (
    ARCHIVE_EXTENSION,
    MODEL_EXTENSION,
    FileKind,
    Listing,
    is_ignored_name,
    list_directory,
)
from onnx_matrix.cases.models import hub, lfs, manifest
from onnx_matrix.cases.selection import Selection
from onnx_matrix.system.errors import UsageError, format_suggestion
from onnx_matrix.system.files import format_path
from onnx_matrix.system.text import escape_surrogates, format_truncated_list, print_notice

_FILE_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")  # Not a version, as in "llama-3.2".


class _Candidate(NamedTuple):
    """A discovered model. `error_message` is set if it is already known to be invalid."""

    id: PurePosixPath
    files: FileSource
    error_message: str = ""
    model: layout.ModelEntry | None = None


def find_models(selection: Selection) -> Corpus:
    """Return a case for each model that `selection.cases` names, sorted by id.

    Raise UsageError if an argument has no model, or if two models would have the same id.
    """
    if selection.inputs and not Path(selection.inputs).exists():
        raise UsageError(f"--inputs {selection.inputs}: no such file or directory")
    cases: dict[str, Case] = {}
    unread_directories: set[str] = set()
    for argument in dict.fromkeys(selection.cases):
        if not (candidates := list(_search_argument(argument))):
            raise UsageError(
                f"{format_path(Path(argument))} holds no .onnx file and no archive with one"
            )
        for name, files, error_message, model in candidates:
            if model:
                error_message = model.settings_error or (
                    "" if selection.inputs else model.data_error
                )
                unread_directories.update(
                    str(name.parent / path) for path in model.unread_directories
                )
            case_id = unicodedata.normalize("NFC", escape_surrogates(str(name)))
            existing = cases.setdefault(
                case_id, _make_case(case_id, files, error_message, selection)
            ).source
            assert isinstance(existing, FileSource)
            if (existing.path, existing.member) != (files.path, files.member):
                both_paths = " and ".join(
                    escape_surrogates(os.fsdecode(source.path)) for source in (existing, files)
                )
                raise UsageError(
                    f'{both_paths} would both be the case "{case_id}". '
                    "Rename one, or give a directory that contains both."
                )
    for directory in () if selection.inputs else sorted(unread_directories):
        print_notice(
            f"left out the arrays in {escape_surrogates(directory)}/, since several models "
            "could own them. To use them, pass --inputs."
        )
    if selection.shapes or selection.ranges:
        _check_option_names(selection, cases.values())
    return Corpus(FILES_SOURCE, [cases[case_id] for case_id in sorted(cases)])


def _check_option_names(selection: Selection, cases: Iterable[Case]) -> None:
    """Raise UsageError if a `--shape` or `--range` affects none of `cases`."""
    # These import numpy and onnx, which discovery does not otherwise need.
    from onnx_matrix.cases.models.input_options import list_input_names, list_shape_names
    from onnx_matrix.cases.models.loader import has_stored_data, read_local_graph

    requested = {("--shape", name) for name in selection.shapes}
    requested |= {("--range", name) for name in selection.ranges}
    unused, known_options = set(requested), set[tuple[str, str]]()
    stored_ids = defaultdict[tuple[str, str], list[str]](list)
    for case in cases:
        files = case.source
        assert isinstance(files, FileSource)
        if files.is_pointer:
            unused.clear()  # It may have any name.
        elif (unused or files.data) and (model := read_local_graph(files)):
            options = {("--shape", name) for name in list_shape_names(model.graph)}
            options |= {("--range", name) for name in list_input_names(model.graph)}
            known_options |= options
            if options & requested and not selection.inputs and has_stored_data(files, model):
                for option in options & requested:
                    stored_ids[option].append(case.id)
            else:
                unused -= options
    for flag, name in sorted(requested):
        if ids := stored_ids[flag, name]:
            message = (
                f'{flag} "{name}" does not apply to the stored inputs of '
                f"{format_truncated_list(ids, 3)}"
            )
            if (flag, name) in unused:
                raise UsageError(
                    f"{message}: the data files beside a model are its inputs. "
                    "Move them to another directory to have inputs generated."
                )
            print_notice(message)
        elif (flag, name) in unused:
            kind = "an input or a dimension" if flag == "--shape" else "an input"
            hint = format_suggestion(
                name, (other for other_flag, other in known_options if other_flag == flag)
            )
            raise UsageError(f'{flag}: no model has {kind} "{name}".{hint}')


def _make_case(case_id: str, files: FileSource, error_message: str, selection: Selection) -> Case:
    """Return the case for the model in `files`."""
    metadata = ModelMetadata()
    if selection.ops:  # Only --op needs a model's graph, and so onnx, before it is run.
        from onnx_matrix.cases.metadata import read_metadata
        from onnx_matrix.cases.models.loader import read_local_graph

        metadata = read_metadata(model) if (model := read_local_graph(files)) else metadata
    return Case(
        id=case_id,
        suite=MODELS_SUITE,
        metadata=metadata,
        source=msgspec.structs.replace(files, options=selection.model_options),
        notes=ModelNotes(files.family, files.size),
        error_message=escape_surrogates(error_message),
        cost=_estimate_cost(files),
        needs_oracle=True,
        needs_metrics=True,
        requires_verification=True,
    )


def _estimate_cost(files: FileSource) -> Cost:
    """Return the scheduling cost of the model in `files`, from its size."""
    if not 0 < files.size < 2**20:
        return Cost.HEAVY
    return Cost.SMALL if files.size < 2**14 and files.data and not files.is_pointer else Cost.NORMAL


def _search_argument(argument: str) -> Iterator[_Candidate]:
    """Yield the models in one `--cases` argument: a URL, directory, manifest, archive or model."""
    if argument.startswith(hub.SCHEME):
        address = hub.parse_address(argument)
        name = PurePosixPath(address.repository, layout.get_stem(address.file))
        yield _Candidate(name, FileSource(argument.encode(), family=address.repository))
        return
    path = Path(argument)
    if not path.exists():
        raise UsageError(f"--cases {format_path(path)}: no such file or directory")
    families = manifest.read_families(path)
    if path.is_dir():
        yield from _search_tree(path, families)
    elif path.name.casefold() == manifest.NAME.casefold():
        yield from _search_manifest(path.parent, families)
    elif ARCHIVE_EXTENSION.search(path.name):
        yield from _search_archive(path, PurePosixPath(), "")
    elif MODEL_EXTENSION.search(path.name):
        listing = {
            name: kind
            for name, kind in list_directory(path.parent).items()
            if kind not in (FileKind.ARCHIVE, FileKind.UNSUPPORTED)
        } | {path.name: FileKind.MODEL}
        for candidate in _search_directory(
            path.parent, listing, PurePosixPath(), families, list_directory
        ):
            if candidate.files.path == os.fsencode(path):
                yield candidate
    else:
        raise UsageError(
            f"--cases {format_path(path)}: not a directory, model, .tar.gz, .tgz or .zip file"
        )


def _search_manifest(root: Path, families: dict[Path, str]) -> Iterator[_Candidate]:
    """Yield the models that the manifest in `root` lists, reading each directory once."""
    by_directory: dict[Path, list[Path]] = defaultdict(list)
    for model in families:
        by_directory[model.parent].append(model)
    for directory, models in by_directory.items():
        id_prefix = PurePosixPath(directory.relative_to(root))
        stems = {layout.get_stem(path.name) for path in models}
        listing = {
            name: kind
            for name, kind in (list_directory(directory) if directory.is_dir() else {}).items()
            if kind is not FileKind.ARCHIVE or layout.get_stem(name) in stems
        }
        by_stem = defaultdict(list)
        for candidate in _search_directory(directory, listing, id_prefix, families, list_directory):
            by_stem[layout.get_stem(Path(os.fsdecode(candidate.files.path)).name)].append(candidate)
        for model in models:
            missing_files = FileSource(os.fsencode(model), family=families[model])
            placeholder = _Candidate(
                id_prefix / model.stem, missing_files, "the checkout lacks this model"
            )
            yield from by_stem[layout.get_stem(model.name)] or [placeholder]


def _search_tree(root: Path, families: dict[Path, str]) -> Iterator[_Candidate]:
    """Yield the models under `root`, skipping virtualenvs and links that would form a cycle."""
    list_cached = functools.cache(list_directory)
    pending = [(root, PurePosixPath(), tuple[Path, ...]())]
    while pending:
        directory, id_prefix, link_parents = pending.pop()
        try:
            listing = list_cached(directory)
        except OSError as error:
            raise UsageError(f"{error.filename}: {error.strerror}") from error
        if id_prefix.parts and "pyvenv.cfg" in listing:
            continue
        yield from _search_directory(directory, listing, id_prefix, families, list_cached)
        yield from _find_broken_links(directory, listing, id_prefix)
        for name in (name for name, kind in listing.items() if kind is FileKind.DIRECTORY):
            child, parents = directory / name, link_parents
            if child.is_symlink():
                parents = (*parents, directory.resolve())
                if any(parent.is_relative_to(child.resolve()) for parent in parents):
                    continue
            pending.append((child, id_prefix / name, parents))


def _find_broken_links(
    directory: Path, listing: Listing, id_prefix: PurePosixPath
) -> Iterator[_Candidate]:
    """Yield an invalid case for each broken link in `listing` that is named like a directory.

    Its target may hold models, as on a volume that is not mounted.
    """
    for name, kind in listing.items():
        if kind is FileKind.OTHER and not _FILE_EXTENSION.search(name):
            path = directory / name
            if path.is_symlink() and not path.exists():
                message = f"{format_path(path)} is a broken link, whose target may hold models"
                yield _Candidate(id_prefix / name, FileSource(os.fsencode(path)), message)


def _search_directory(
    directory: Path,
    listing: Listing,
    id_prefix: PurePosixPath,
    families: dict[Path, str],
    list_entries: Callable[[Path], Listing],
) -> Iterator[_Candidate]:
    """Yield the models and archived models in `listing`, the entries of `directory`.

    `id_prefix` is its path relative to the search root. `list_entries` lists a subdirectory.
    """

    def get_family(name: str) -> str:
        listed_family = (
            families.get(directory / f"{layout.get_stem(name)}.onnx") if families else None
        )
        return listed_family or re.sub(
            r"(^|/)models?$|^\.$", "", str(id_prefix), flags=re.IGNORECASE
        )

    def list_subdirectory(name: str) -> Listing:
        try:
            return list_entries(directory / name)
        except OSError:  # A sibling of a named model may be another user's directory.
            return {}

    archives_by_stem: dict[str, Path] = {}
    for name, kind in sorted(listing.items()):
        if kind is FileKind.UNSUPPORTED:
            _report_unsupported(format_path(directory / name))
        elif kind is FileKind.ARCHIVE:
            stem = layout.get_stem(name)
            label = name if stem.casefold() in archives_by_stem else stem
            if candidates := list(
                _search_archive(directory / name, id_prefix / label, get_family(name))
            ):
                archives_by_stem.setdefault(stem.casefold(), directory / name)
                yield from candidates
    for model in layout.find_models(listing, list_subdirectory, _iterate_opencv_roots(directory)):
        path = directory / model.name
        archive = archives_by_stem.get(layout.get_stem(model.name).casefold())
        # An archive holds its model's data too, so it replaces a copy of that model without data.
        if (
            archive
            and not model.data
            and _contains_model(archive, path, is_listed=path in families)
        ):
            continue
        data = tuple(map(os.fsencode, model.data))
        size, is_pointer = lfs.get_size(path)
        family = get_family(model.name)
        if not model.label and family == str(id_prefix):
            family = str(id_prefix.parent).removeprefix(".")
        files = FileSource(
            os.fsencode(path), b"", data, size, is_pointer, escape_surrogates(family)
        )
        case_id = (
            id_prefix / model.name if archive else _make_case_id(id_prefix, model, directory.name)
        )
        yield _Candidate(case_id, files, model=model)


def _iterate_opencv_roots(directory: Path) -> Iterator[str]:
    """Yield the relative path of each parent of `directory`, if it is OpenCV's `models`.

    A symbolic link has two: its own, and that of its target, to which ".." leads.
    """
    target = directory.resolve()
    if layout.OPENCV_MODELS_DIRECTORY in (directory.name.casefold(), target.name.casefold()):
        yield from dict.fromkeys([os.path.relpath(directory.parent.resolve(), target), ".."])


def _report_unsupported(name: str) -> None:
    """Tell the user why the file `name` is skipped."""
    reason = (
        "only ONNX Runtime reads its own .ort format"
        if name.casefold().endswith(".ort")
        else "it must be unpacked first"
    )
    print_notice(f"left out {escape_surrogates(name)}: {reason}")


def _contains_model(archive: Path, model: Path, is_listed: bool) -> bool:
    """Return whether `archive` has a copy of `model`, and any files next to both are equal."""
    if lfs.get_size(archive)[1]:  # Of two pointers, only a manifest says that they are one model.
        return is_listed and lfs.get_size(model)[1]
    with suppress(BrokenCaseError, OSError):
        digests = archives.hash_members(archive)
        for directory, member in archives.find_member_models(archives.list_members(archive)):
            local_paths = {
                name: model.parent / PurePosixPath(name).relative_to(directory)
                for name in digests
                if PurePosixPath(name).is_relative_to(directory)
            } | {str(directory / member.name): model}
            files = ((name, path) for name, path in local_paths.items() if path.is_file())
            if all(lfs.compute_digest(path) == digests[name] for name, path in files):
                return True
    return False


def _search_archive(path: Path, name: PurePosixPath, family: str) -> Iterator[_Candidate]:
    """Yield the models in the archive `path`, whose ids start with `name`.

    A Git LFS pointer or a corrupt archive yields one case.
    """
    size, is_pointer = lfs.get_size(path)
    archive_files = FileSource(
        os.fsencode(path), size=size, is_pointer=is_pointer, family=escape_surrogates(family)
    )
    archive_id = name if name.parts else PurePosixPath(layout.get_stem(path.name))
    try:
        members = {} if is_pointer else archives.list_members(path)
    except BrokenCaseError as error:
        yield _Candidate(archive_id, archive_files, str(error))
        return
    for member, kind in members.items():
        if kind in (FileKind.ARCHIVE, FileKind.UNSUPPORTED) and not any(
            map(is_ignored_name, member.split("/"))
        ):
            _report_unsupported(f"{format_path(path)}/{member}")
    models = archives.find_member_models(members)
    if is_pointer or len(models) == 1:
        yield _Candidate(archive_id, archive_files)
        return
    for directory, model in models:
        files = msgspec.structs.replace(
            archive_files,
            member=os.fsencode(directory / model.name),
            data=tuple(map(os.fsencode, model.data)),
            size=size // len(models),
        )
        yield _Candidate(
            _make_case_id(name / directory, model, archive_id.name), files, model=model
        )


def _make_case_id(
    id_prefix: PurePosixPath, model: layout.ModelEntry, root_name: str
) -> PurePosixPath:
    """Return the case id of `model`, or `root_name` if it is the only case of the search root."""
    return id_prefix / model.label if model.label or id_prefix.parts else PurePosixPath(root_name)
