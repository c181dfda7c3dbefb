"""Assigns the data files in a directory to its models, using only directory listings."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from onnx_matrix.cases.file_kinds import (
    ARCHIVE_EXTENSION,
    DATA_KINDS,
    DATA_SET_NAME,
    MODEL_EXTENSION,
    NUMBERED_NAME,
    FileKind,
    Listing,
)

NUMBERED_STEM = re.compile(rf"(?:.*[_.-])?{NUMBERED_NAME.pattern}", re.IGNORECASE)
OPENCV_MODELS_DIRECTORY = "models"
_TEST_DATA = re.compile(r"(?<![a-z])test[_ -]?data", re.IGNORECASE)
_OWNED_FILE = re.compile(rf"(.+)\.npz|(.+)[_.-]{NUMBERED_NAME.pattern}\.(?:pb|npy)")
_OWNED_DIRECTORY = re.compile(r"(.+?)(?:[_.-](?:test[_ -]?)?data(?:[_ -]?set)?[_ -]?\d*)?")
# Ids are in users' expectations, so the names that decide them are fixed.
_CASE_DIRECTORY_ENTRY = re.compile(
    rf"test[_ -]?data[_ -]?set[_ -]?\d+$|{NUMBERED_NAME.pattern}", re.IGNORECASE
)
# The directory in which a run saves the generated inputs that a backend failed on.
_SAVED_INPUTS = re.compile(r"\binputs/[0-9a-f]+$")
# A model's sibling directory may be a corpus of images, with a subdirectory for each class.
_SAMPLED_DIRECTORY_COUNT, _SAMPLED_DEEP_DIRECTORY_COUNT = 32, 4

type ListDirectory = Callable[[str], Listing]  # Takes a path relative to the models' directory.


class ModelEntry(NamedTuple):
    """A model file in a directory listing, and the data that belongs to it."""

    name: str
    label: str  # The last part of its id. It is empty if the directory holds only this case.
    data: tuple[str, ...]  # The sibling entries that may hold its data.
    settings_error: str
    data_error: str  # `--inputs` replaces the data, and so avoids it.
    unread_directories: tuple[str, ...]  # They have arrays, and no model that owns them.


def get_stem(name: str) -> str:
    """Return the file name `name` without its model or archive extension."""
    return ARCHIVE_EXTENSION.sub("", MODEL_EXTENSION.sub("", name))


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Return `names` sorted case-insensitively, with numbers by value: 10 comes after 9."""
    return sorted(
        names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())
    )


def is_data_directory(name: str, listing: Listing) -> bool:
    """Return whether names alone show that a directory holds a data set, or several."""
    files = [file for file, kind in listing.items() if kind in DATA_KINDS - {FileKind.SETTINGS}]
    return bool(
        DATA_SET_NAME.fullmatch(name)
        or (files and _TEST_DATA.search(name))
        or any(NUMBERED_STEM.fullmatch(file.rpartition(".")[0]) for file in files)
    )


def parse_opencv_name(name: str, stem: str) -> tuple[str, int] | None:
    """Return the side and index that `input_STEM.npy` or `output_STEM_1.pb` denotes, or None."""
    pattern = rf"(input|output)_{re.escape(stem.casefold())}(?:_(\d+))?\.(?:npy|pb)"
    match = re.fullmatch(pattern, name.casefold())
    return match and (match[1], int(match[2] or 0))


def is_opencv_data_file(path: PurePath) -> bool:
    """Return whether `path` leads from a directory of models to a file in OpenCV's `data`."""
    return path.parent.name.casefold() == "data" and ".." in path.parts


def find_models(
    listing: Listing, list_directory: ListDirectory, opencv_roots: Iterable[str]
) -> list[ModelEntry]:
    """Return the models in `listing`, the entries of one directory.

    Formats of one model, with one stem, share its data. `opencv_roots` are the relative paths of
    the directories that may have OpenCV's `data`. A model's files come from the first that has any.
    """
    names = sorted(name for name, kind in listing.items() if kind is FileKind.MODEL)
    if {"repro.py", "model.onnx"} <= listing.keys():  # A bug report, whose other graph is no case.
        names = [name for name in names if name != "transformed.onnx"]
    if not names and any(map(DATA_SET_NAME.fullmatch, listing)):
        # A corrupt `model.json` is not classified as a model. Opening it reports why.
        names = [
            name for name in listing if MODEL_EXTENSION.search(name) and get_stem(name) == "model"
        ]
    if not names:
        return []
    stems = {get_stem(name).casefold() for name in names}
    binary_stems = {get_stem(name).casefold() for name in names if _is_binary(name)} or stems
    main_stem = min(binary_stems) if len(binary_stems) == 1 else "model" if "model" in stems else ""
    data, uncertain = defaultdict[str, list[str]](list), set[str]()
    for name, kind in listing.items():
        if kind in DATA_KINDS:
            data[_find_owner(_OWNED_FILE, name, stems)].append(name)
        elif kind is FileKind.DIRECTORY and (evidence := _find_data_below(name, list_directory)):
            data[_find_owner(_OWNED_DIRECTORY, name, stems)].append(name)
            uncertain |= set() if any(evidence) else {name}
    opencv_stems = set[str]()
    for root in opencv_roots:
        files = [
            x for x in _find_opencv_data(root, stems, list_directory) if x[0] not in opencv_stems
        ]
        for stem, path in files:
            data[stem].append(path)
            opencv_stems.add(stem)
    unowned = sorted(data.pop("", []))
    is_case_directory = main_stem == "model" or any(map(_CASE_DIRECTORY_ENTRY.match, unowned))
    if main_stem:
        data[main_stem] += unowned
        unowned = []
    settings = [name for name in unowned if listing[name] is FileKind.SETTINGS]
    unowned_data = [name for name in unowned if name not in uncertain and name not in settings]
    have_data = all(set(data[key]) - uncertain for key in stems)
    unread_directories = tuple(name for name in unowned if name in uncertain)
    models, labelled_stems = [], set[str]()
    for name in sorted(names, key=lambda name: not _is_binary(name)):
        key = get_stem(name).casefold()
        label = "" if key == main_stem and is_case_directory else get_stem(name)
        is_ambiguous = have_data or not set(data[key]) - uncertain
        models.append(
            ModelEntry(
                name,
                name if label in labelled_stems else label,
                tuple(sort_naturally(data[key])),
                _describe_ambiguity(settings, len(names)),
                _describe_ambiguity(unowned_data if is_ambiguous else [], len(names)),
                unread_directories,
            )
        )
        labelled_stems.add(label)
    return models


def _is_binary(name: str) -> bool:
    """Return whether `name` has the extension .onnx."""
    return name.casefold().endswith(".onnx")


def _find_owner(pattern: re.Pattern[str], name: str, stems: set[str]) -> str:
    """Return `net` for `net.npz`, `net_input_0.pb` or `net_data/` if it is in `stems`, or ""."""
    match = pattern.fullmatch(name.casefold())
    owner = match and (match[1] or match[2])
    return owner if owner and owner in stems else ""


def _find_opencv_data(
    root: str, stems: set[str], list_directory: ListDirectory
) -> Iterator[tuple[str, str]]:
    """Yield the owner in `stems` and the path of each file of OpenCV's `data`, in `root`."""
    for directory in (f"{root}/{x}" for x in list_directory(root) if x.casefold() == "data"):
        for name in list_directory(directory):
            label = name.casefold().partition("_")[2].rpartition(".")[0]
            # `input_net_2.npy` is the only input of `net_2`, if there is such a model.
            stem = label if label in stems else label.rpartition("_")[0]
            if stem in stems and parse_opencv_name(name, stem):
                yield stem, f"{directory}/{name}"


def _find_data_below(name: str, list_directory: ListDirectory) -> list[bool]:
    """Return `is_data_directory` of `name` and of its subdirectories, for each that may be one."""
    listing = list_directory(name)
    if FileKind.MODEL in listing.values():
        return []
    children = sorted(child for child, kind in listing.items() if kind is FileKind.DIRECTORY)
    listings = [(name, listing)] + [
        (child, list_directory(f"{name}/{child}"))
        for index, child in enumerate(children)
        if index < _SAMPLED_DIRECTORY_COUNT or DATA_SET_NAME.match(child)
    ]
    return [
        is_certain
        for child, entries in listings
        if FileKind.MODEL not in (kinds := set(entries.values()))
        if (is_certain := is_data_directory(child, entries))
        or kinds & {FileKind.TENSOR, FileKind.NPZ}
        or (child != name and find_deep_data(entries, list_directory, f"{name}/{child}/"))
    ]


def find_deep_data(
    listing: Listing, list_directory: ListDirectory, prefix: str = "", depth: int = 3
) -> str:
    """Return the path of a data directory below `listing`, whose own path is `prefix`, or ""."""
    names = [name for name, kind in listing.items() if kind is FileKind.DIRECTORY] if depth else []
    for name in sorted(names)[:_SAMPLED_DEEP_DIRECTORY_COUNT]:
        entries = list_directory(path := prefix + name)
        if FileKind.MODEL in entries.values() or _SAVED_INPUTS.search(path):
            continue
        if is_data_directory(name, entries):
            return path
        if deep_path := find_deep_data(entries, list_directory, f"{path}/", depth - 1):
            return deep_path
    return ""


def _describe_ambiguity(names: list[str], model_count: int) -> str:
    """Return the error message for data files `names` that have no clear owner, or "" if none."""
    if not names:
        return ""
    return (
        f"{model_count} models share a directory with {names[0]}, so it is not clear whose data "
        "that is. Give each model a directory of its own."
    )
