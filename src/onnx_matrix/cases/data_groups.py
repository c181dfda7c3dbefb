"""Groups a model's data files into data sets, and rejects any that would not be read."""

import re
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from onnx_matrix.cases import layout
from onnx_matrix.cases.content import BrokenCaseError
from onnx_matrix.cases.file_kinds import (
    DATA_KINDS,
    DATA_SET_NAME,
    FileKind,
    classify_file,
    list_directory,
)

_READABLE_SUFFIXES = (".pb", ".npy", ".npz")
_DATA_STEM = re.compile(r"(?i)(?:in|out|(?:.*_)?(?:input|output|expected|golden)s?)(?:_.*)?")
_LABELS_STEM = re.compile(r"(?i)labels?(?:\..+)?")
_FORMATS_TEXT = "input_N.pb, output_N.pb, .npy or .npz"


class DataGroup(NamedTuple):
    """The files of one data set."""

    label: str
    files: list[Path]


def list_input_paths(path: Path) -> list[Path]:
    """Return the files and directories that `--inputs path` names."""
    if not path.is_dir():
        return [path]
    listing = list_directory(path)
    if FileKind.SETTINGS in listing.values() and FileKind.MODEL not in listing.values():
        raise BrokenCaseError(f"{path / 'data.json'} is not read. Move it beside the model.")
    return [
        path / name
        for name in layout.sort_naturally(listing)
        if listing[name] in DATA_KINDS or listing[name] is FileKind.DIRECTORY
    ]


def group_data_files(
    graph: onnx.GraphProto,
    paths: Sequence[Path],
    weights: Collection[Path] = (),
    is_explicit: bool = False,
) -> list[DataGroup]:
    """Return a group for each directory and .npz file in `paths`, and one for the other files.

    `weights` are the model's external data files, which may have any name. Unless `is_explicit`, a
    directory is included only if a name shows that it holds data for `graph`.
    """
    paths = [path for path in paths if path not in weights]
    directories = set(filter(Path.is_dir, paths))
    _check_formats(paths, directories)
    groups, tensors = list[DataGroup](), []
    for path in paths:
        if path in directories:
            groups += _group_directory(graph, path, path.name, weights, is_explicit)
        elif path.suffix.casefold() == ".npz":
            groups.append(DataGroup(path.name, [path]))
        elif path.suffix.casefold() in _READABLE_SUFFIXES:
            tensors.append(path)
    if len(groups) == 1 and all(_is_labels_file(path) for path in tensors):
        groups[0].files.extend(tensors)
    elif tensors:
        label = "the files of --inputs" if is_explicit else "the files beside the model"
        if not is_explicit and layout.is_opencv_data_file(tensors[0]):
            label = "../data"
        groups.append(DataGroup(label, tensors))
    return groups


def _group_directory(
    graph: onnx.GraphProto,
    directory: Path,
    label: str,
    weights: Collection[Path],
    is_explicit: bool,
) -> list[DataGroup]:
    """Return the data sets in `directory` and in its subdirectories.

    `label` is its path relative to the model's directory, and has one or two components.
    """
    is_data_set = is_explicit or bool(DATA_SET_NAME.match(directory.name))
    listing, is_nested = list_directory(directory), "/" in label
    if FileKind.MODEL in listing.values() and not is_explicit:
        return []
    paths = [
        path for name in layout.sort_naturally(listing) if (path := directory / name) not in weights
    ]
    subdirectories = [path for path in paths if listing[path.name] is FileKind.DIRECTORY]
    files = [
        path
        for path in paths
        if path.suffix.casefold() in _READABLE_SUFFIXES
        and listing[path.name] is not FileKind.DIRECTORY
    ]
    is_data = (
        is_explicit
        or layout.is_data_directory(directory.name, listing)
        or any(_is_named_after_value(graph, file) for file in files)
    )
    if is_data:
        _check_formats(paths, subdirectories, f"{label}/")
        if FileKind.SETTINGS in listing.values():
            raise BrokenCaseError(f"{label}/data.json is not read. Move it beside the model.")
        if subdirectories and is_nested:
            raise BrokenCaseError(
                f"{label}/{subdirectories[0].name} is beyond the limit of 2 levels of directories"
            )
        if is_data_set or any(file.suffix.casefold() != ".npz" for file in files):
            groups = [DataGroup(label, files)] if files else []
            _check_label_formats([x for x in paths if x not in subdirectories], files, label)
        else:
            groups = [DataGroup(f"{label}/{file.name}", [file]) for file in files]
    else:
        groups = []
        if is_nested and (
            name := layout.find_deep_data(listing, lambda child: list_directory(directory / child))
        ):
            raise BrokenCaseError(f"{label}/{name} is beyond the limit of 2 levels of directories")
    for path in () if is_nested else subdirectories:
        groups += _group_directory(graph, path, f"{label}/{path.name}", weights, is_explicit)
    if not groups and (is_explicit or DATA_SET_NAME.fullmatch(directory.name)):
        raise BrokenCaseError(f"{label}: it holds no {_FORMATS_TEXT} file")
    return groups


def _check_formats(paths: Sequence[Path], directories: Collection[Path], prefix: str = "") -> None:
    """Raise BrokenCaseError if a data file in `paths` is unreadable and has no readable copy."""
    unreadable = [
        path
        for path in paths
        if path not in directories and classify_file(path.name) is FileKind.UNREADABLE_DATA
    ]
    if not unreadable:
        return
    readable = [
        path
        for path in paths
        if path in directories or path.name.casefold().endswith((*_READABLE_SUFFIXES, "data.json"))
    ]
    names = {name for path in readable for name in (path.name, path.stem)}
    for path in unreadable:
        if names.isdisjoint([path.stem, path.stem.removesuffix(".tar")]):
            raise BrokenCaseError(
                f"{prefix}{path.name} is named like the model's data, and cannot be read. "
                f"Data is data.json, and {_FORMATS_TEXT} files, which may be in directories."
            )


def _check_label_formats(paths: Sequence[Path], readable: Sequence[Path], label: str) -> None:
    """Raise BrokenCaseError if `paths` have a file of labels, and none is among `readable`."""
    names = [path.name for path in paths if _is_labels_file(path)]
    if names and readable and not any(map(_is_labels_file, readable)):
        raise BrokenCaseError(
            f"{label}/{names[0]} cannot be read. Save the labels as labels.npy, or move the file "
            "out of the data set."
        )


def _is_labels_file(path: Path) -> bool:
    return bool(_LABELS_STEM.fullmatch(path.stem))


def _is_named_after_value(graph: onnx.GraphProto, file: Path) -> bool:
    """Return whether the name of `file`, or a key in it, is an input or an output of `graph`."""
    keys = [file.stem]
    if file.suffix.casefold() == ".npz":
        try:
            with zipfile.ZipFile(file) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist()]
        except zipfile.BadZipFile, OSError:
            return False
    names = {value.name for value in (*graph.input, *graph.output)}
    return any(
        key in names or _DATA_STEM.fullmatch(key) or layout.NUMBERED_STEM.fullmatch(key)
        for key in keys
    )
