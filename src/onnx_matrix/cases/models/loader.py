"""Prepares one of the user's models to run, without loading its weights in this process."""

import functools
import os
import posixpath
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
import onnx
from msgspec.structs import replace

from onnx_matrix.cases import archives, model_files
from onnx_matrix.cases.allowed_values import find_allowed_values
from onnx_matrix.cases.case import (
    Case,
    FileSource,
    ModelNotes,
    ModelOptions,
    Omission,
    OmissionReason,
)
from onnx_matrix.cases.content import BrokenCaseError, CaseData, DataSet, DescribedInputs, ModelFile
from onnx_matrix.cases.data_groups import group_data_files, list_input_paths
from onnx_matrix.cases.data_sets import read_data_sets
from onnx_matrix.cases.decoders.call_files import attach_calls
from onnx_matrix.cases.decoders.calls import get_links
from onnx_matrix.cases.decoders.encoders import DecoderFiles, limit_encoder_inputs
from onnx_matrix.cases.decoders.generation import generate_decoder_calls
from onnx_matrix.cases.decoders.interface import NoDecoderError, has_tokens_and_cache
from onnx_matrix.cases.decoders.prompts import PromptCompleter
from onnx_matrix.cases.decoders.recurrent import add_recurrent_calls, find_recurrent_states
from onnx_matrix.cases.file_kinds import ARCHIVE_EXTENSION, DATA_SET_NAME, FileKind, is_ignored_name
from onnx_matrix.cases.metadata import read_metadata
from onnx_matrix.cases.models import hub, input_options, lfs, text_formats
from onnx_matrix.cases.models.coverage import measure_coverage
from onnx_matrix.cases.models.inputs import InputGenerator
from onnx_matrix.cases.run_counts import choose_run_count
from onnx_matrix.cases.settings import Settings, read_settings
from onnx_matrix.protocol import wire
from onnx_matrix.system.cache import reserve_temporary_directory
from onnx_matrix.system.files import get_file_version

_Fetch = Callable[[Path], Path]


@contextmanager
def open_model(case: Case, files: FileSource) -> Iterator[tuple[Case, CaseData]]:
    """Yield `case`, with its metadata completed, and its data. Temporary files are then deleted."""
    with reserve_temporary_directory() as get_temporary_directory:

        def fetch(path: Path) -> Path:
            return lfs.resolve_pointer(path, get_temporary_directory, files.options.keep_downloads)

        try:
            loaded = _load_case(case, files, fetch, get_temporary_directory)
        except OSError as error:
            raise BrokenCaseError.wrap_error(error, "the case cannot be read") from error
        yield loaded


def read_local_graph(files: FileSource) -> onnx.ModelProto | None:
    """Return the model in `files` without weights, or None if it is invalid or an LFS pointer."""
    if files.is_pointer:
        return None
    with reserve_temporary_directory() as get_temporary_directory:
        try:
            return model_files.read_graph(
                text_formats.ensure_binary(
                    _locate_model(files, Path, get_temporary_directory)[0], get_temporary_directory
                )
            )
        except BrokenCaseError, OSError:
            return None


def has_stored_data(files: FileSource, model: onnx.ModelProto) -> bool:
    """Return whether `files` include a data set for `model`, which `read_local_graph` returned."""
    with reserve_temporary_directory() as get_temporary_directory:
        try:
            source_path, data_paths = _locate_model(files, Path, get_temporary_directory)
            weights = {
                source_path.parent / location
                for location in model_files.detach_external_data(model)
            }
            return bool(group_data_files(model.graph, data_paths, weights))
        except BrokenCaseError, OSError:
            return False  # Opening the case reports it.


def _load_case(
    case: Case, files: FileSource, fetch: _Fetch, get_temporary_directory: Callable[[], Path]
) -> tuple[Case, CaseData]:
    """Return `case`, completed from the model in `files`, and its stored or generated data."""
    source_path, data_paths = _locate_model(files, fetch, get_temporary_directory)
    model = model_files.read_graph(
        path := text_formats.ensure_binary(fetch(source_path), get_temporary_directory)
    )
    external = _resolve_external_files(model, files, source_path, fetch)
    if external and (
        path != source_path
        or path.is_symlink()
        or any(
            file != source_path.parent / name or file.is_symlink()
            for name, file in external.items()
        )
    ):
        path = (
            _copy_files({path.name: path, **external}, get_temporary_directory() / "model")
            / path.name
        )
    settings, checker_error = read_settings(data_paths), _run_checker(model)
    model_paths = [path, *external.values()]
    find_file = functools.partial(_find_sibling, files, source_path)
    try:
        case = settings.apply_with_output_rules(replace(case, metadata=read_metadata(model)), model)
        (data_sets, description, coverage), alternatives = _load_data_sets(
            model,
            DecoderFiles(source_path.name, model_paths, find_file),
            data_paths,
            {source_path.parent / name for name in external},
            settings,
            files.options,
            fetch,
        )
    except (ValueError, LookupError, TypeError) as error:
        # The code above assumes a valid model. If the model is valid, this is an internal error.
        if not checker_error:
            raise
        raise BrokenCaseError(f"the model is not valid: {checker_error}") from error
    size = sum(file.stat().st_size for file in model_paths)
    case = replace(
        case,
        file_versions={file: get_file_version(file) for file in map(os.fsencode, model_paths)},
        fingerprint=_compute_fingerprint(
            model_paths,
            [[x.overrides or x.inputs, x.outputs, *filter(None, [x.labels])] for x in data_sets],
            settings,
        ),
        notes=ModelNotes(files.family, size, checker_error, description, coverage=coverage),
        has_generated_inputs=bool(description),
        runs=settings.runs or choose_run_count(model.graph, data_sets),
        is_repeated=settings.runs != 1,
        has_input_ranges=bool(settings.ranges or files.options.ranges),
        shaped_names=(*settings.shapes, *files.options.shapes),
    )
    output_names = [output.name for output in model.graph.output]
    return case, CaseData(
        ModelFile(str(path), bool(external)), output_names, data_sets, alternatives
    )


def _load_data_sets(
    model: onnx.ModelProto,
    files: DecoderFiles,
    data_paths: list[Path],
    weights: set[Path],
    settings: Settings,
    options: ModelOptions,
    fetch: _Fetch,
) -> tuple[DescribedInputs, Callable[[], Iterator[DescribedInputs]] | None]:
    """Return the stored or else generated data sets, and alternatives.

    Only generated data sets have a description, and a function that yields alternatives to try.
    """
    graph, path = model.graph, files.paths[0]
    shapes = settings.parse_shapes()
    input_options.check_names(graph, shapes, settings.ranges)
    if is_explicit := bool(options.inputs):
        data_paths = list_input_paths(Path(options.inputs))
    if stored := read_data_sets(
        model,
        path,
        data_paths,
        fetch,
        casts_inputs=options.casts_inputs or options.has_input_function,
        ignores_outputs=options.casts_inputs,
        weights=weights,
        is_explicit=is_explicit,
        complete_inputs=PromptCompleter(model, files, shapes | options.shapes).complete_inputs,
    ):
        # `--inputs` replaces what data.json says of inputs, as stored inputs replace `--shape`.
        requested = (options.shapes, options.ranges) if is_explicit else (shapes, settings.ranges)
        input_options.check_stored_inputs(graph, stored, *requested, is_explicit)
        coverage = measure_coverage(graph, [data.inputs for data in stored])
        directory = Path(options.inputs) if is_explicit else data_paths[0].parent
        stored = attach_calls(directory, stored, len(graph.output))
        if has_tokens_and_cache(graph) and not any(get_links(x).fed_inputs for x in stored):
            subject = "steps on its own cache (stored inputs run as single calls)"
            coverage = replace(coverage, omissions=(Omission(subject, OmissionReason.MODE),))
        return DescribedInputs(stored, "", coverage), None
    if is_explicit:
        raise BrokenCaseError(f"--inputs {options.inputs} holds no data for this model")
    shapes, ranges = shapes | options.shapes, settings.ranges | options.ranges
    input_options.check_generation_options(graph, shapes, ranges)
    omissions, states = list[Omission](), find_recurrent_states(graph)
    if has_tokens_and_cache(graph):
        try:
            return generate_decoder_calls(model, files, shapes, ranges), lambda: iter(())
        except NoDecoderError as error:
            omissions = [Omission(f"a decoder's prompts and steps ({error})", OmissionReason.MODE)]
    generator = InputGenerator(model, shapes, ranges)

    def generate_data_sets(skips_first: bool) -> Iterator[DescribedInputs]:
        for input_sets, description, coverage in generator.iterate_candidates(skips_first):
            candidate = DescribedInputs(
                [
                    DataSet(inputs, None, find_allowed_values(model, inputs, None))
                    for inputs in input_sets
                ],
                description,
                replace(coverage, omissions=(*omissions, *coverage.omissions)),
            )
            candidate = limit_encoder_inputs(candidate, files) if not shapes else candidate
            yield add_recurrent_calls(candidate, states)
            del input_sets, candidate  # Free them before the next are generated.

    default = next(generate_data_sets(skips_first=False))
    alternatives = functools.partial(generate_data_sets, skips_first=True)
    return default, alternatives if default.description else None


def _find_sibling(files: FileSource, source_path: Path, name: str) -> Path | None:
    """Return the file `name` beside the model `source_path`, whose source is `files`, or None.

    A model in a directory named `onnx` has its configuration in the parent of that.
    """
    levels = ["", "../"] if source_path.parent.name == "onnx" else [""]
    for relative_path in (level + name for level in levels):
        if (source := os.fsdecode(files.path)).startswith(hub.SCHEME):
            address = hub.parse_address(source)
            file = posixpath.normpath(PurePosixPath(address.file).parent / relative_path)
            with suppress(BrokenCaseError):  # The repository need not have it.
                return hub.download(address._replace(file=file))
        elif (path := source_path.parent / relative_path).is_file():
            return path
    return None


def _locate_model(
    files: FileSource, fetch: _Fetch, get_temporary_directory: Callable[[], Path]
) -> tuple[Path, list[Path]]:
    """Return the path of the model in `files`, which may be a pointer, and its data paths.

    A model on the Hub is downloaded, and one in an archive is unpacked.
    """
    location = os.fsdecode(files.path)
    if location.startswith(hub.SCHEME):
        return hub.download(hub.parse_address(location)), []
    path, names = Path(location), [os.fsdecode(name) for name in files.data]
    if files.member:
        path = archives.unpack_cached(path) / os.fsdecode(files.member)
    elif ARCHIVE_EXTENSION.search(location):
        root = get_temporary_directory() / "unpacked"
        models = archives.find_member_models(members := archives.unpack(fetch(path), root))
        if len(models) != 1:
            raise BrokenCaseError(f"{path.name} holds {len(models)} models. Fetch it, to run each.")
        directory, model = models[0]
        if orphan := _find_orphan_data_set(members, {directory / name for name in model.data}):
            raise BrokenCaseError(f"{path.name}: {orphan} is not beside {directory / model.name}")
        path, names = root / directory / model.name, list(model.data)
    return path, [path.parent / name for name in names]


def _find_orphan_data_set(
    members: dict[str, FileKind], data_paths: set[PurePosixPath]
) -> PurePosixPath | None:
    """Return a data set directory among `members` that is not in `data_paths`, or None."""
    for directory in sorted({PurePosixPath(name).parent for name in members}):
        if (
            DATA_SET_NAME.fullmatch(directory.name)
            and not any(map(is_ignored_name, directory.parts))
            and data_paths.isdisjoint([directory, directory.parent])
        ):
            return directory
    return None


def _resolve_external_files(
    model: onnx.ModelProto, files: FileSource, source_path: Path, fetch: _Fetch
) -> dict[str, Path]:
    """Return the local path of each external data file of `model`, by its location in the model.

    `files` is the model's source, and `fetch` downloads a file that is not local. The tensors of
    `model` lose their references to the files.

    Raise BrokenCaseError if one is missing, truncated or outside the directory of `source_path`.
    """
    paths = {}
    for location, min_size in model_files.detach_external_data(model).items():
        path, relative = source_path.parent / location, PurePosixPath(location)
        is_inside = path.resolve().is_relative_to(
            source_path.parent.resolve()
        ) or _is_hub_cache_blob(source_path, path)
        if ".." in relative.parts or relative.is_absolute() or not is_inside:
            raise BrokenCaseError(
                f'its external data "{location}" is outside the model\'s directory'
            )
        if (source := os.fsdecode(files.path)).startswith(hub.SCHEME):
            address = hub.parse_address(source)
            hub.download(address._replace(file=str(PurePosixPath(address.file).parent / relative)))
        if not path.is_file():
            raise BrokenCaseError(f'its external data "{location}" is missing')
        paths[location] = fetch(path)
        if paths[location].stat().st_size < min_size:
            raise BrokenCaseError(f'its external data "{location}" is truncated')
    return paths


def _is_hub_cache_blob(model_path: Path, data_path: Path) -> bool:
    """Return whether `data_path` links to the `blobs` of the repository that has `model_path`.

    In Hugging Face's cache, each file of a snapshot is such a link.
    """
    blobs = data_path.resolve().parent
    snapshots = [
        directory
        for directory in model_path.parent.resolve().parents
        if directory.name == "snapshots"
    ]
    return blobs.name == "blobs" and any(
        directory.parent == blobs.parent for directory in snapshots
    )


def _copy_files(files: dict[str, Path], directory: Path) -> Path:
    """Copy `files` into `directory`, and return it. Runtimes reject links to external data."""
    for name, source in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)
    return directory


def _run_checker(model: onnx.ModelProto) -> str:
    """Return the first line of the ONNX checker's error for `model`, or "" if it is valid."""
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        return str(error).strip().partition("\n")[0][:300]
    return ""


def _compute_fingerprint(files: list[Path], data: Any, settings: Settings) -> str:
    """Return a digest of the model's `files`, its `data`, and the `settings` that judge it."""
    tolerance = [
        settings.rtol,
        settings.atol,
        *filter(None, [settings.precision, msgspec.to_builtins(settings.outputs)]),
        *filter(None, [msgspec.to_builtins(settings.allowance), settings.runs]),
    ]
    digest = wire.hash_frame({"tolerance": tolerance}, data)
    for path in files:
        # `file_digest` would clear a large buffer for each file, however small.
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(1 << 16):
                digest.update(chunk)
    return digest.hexdigest()[:12]
