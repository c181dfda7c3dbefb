"""Writes cases in onnx's directory layout: `model.onnx`, `input_N.pb` and `output_N.pb`."""

from __future__ import annotations

import errno
import json
import marshal
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from .model_backend import get_required_inputs

_BUNDLE_FILE = "bundle.marshal"
_MARSHAL_VERSION = 4  # The writer and the reader may be different releases of Python.
_MAX_BUNDLED_CASE_BYTES, _MAX_BUNDLE_BYTES = 1 << 18, 1 << 26
_CONTAINER_CONVERTERS: dict[str | None, Any] = {
    "sequence_type": numpy_helper.from_list,
    "map_type": numpy_helper.from_dict,
    "optional_type": numpy_helper.from_optional,
}


class CaseFiles(NamedTuple):
    """The contents of the files of one case."""

    model: bytes
    settings: bytes
    data_sets: list[dict[str, bytes]]  # For each data set, its files by name.

    def count_bytes(self) -> int:
        """Return the total size of the model and the data."""
        return len(self.model) + sum(
            len(data) for files in self.data_sets for data in files.values()
        )

    def write_directory(self, directory: Path) -> None:
        """Create `directory` with these files."""
        directory.mkdir(parents=True)
        (directory / "model.onnx").write_bytes(self.model)
        (directory / "data.json").write_bytes(self.settings)
        for index, files in enumerate(self.data_sets):
            _write_files(directory / f"test_data_set_{index}", files)


@contextmanager
def open_suite_writer(directory: Path) -> Iterator[Callable[..., None]]:
    """Create `directory`, and yield a function like `write_case` that takes a name for the path.

    A large case gets a subdirectory. The small ones share one file, which `read_bundle` reads,
    since thousands of files would cost more than computing them.
    """
    bundle: dict[str, tuple[Any, ...]] = {}
    names: set[str] = set()
    free_bytes = _MAX_BUNDLE_BYTES

    def write_named_case(
        name: str, model: onnx.ModelProto, data_sets: Sequence[Any], settings: dict[str, Any]
    ) -> None:
        """Write the case `name`. Raise FileExistsError if that name is already used."""
        nonlocal free_bytes
        if name in names:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(directory / name))
        names.add(name)
        files = _serialize_case(model, data_sets, settings)
        if (size := files.count_bytes()) > min(_MAX_BUNDLED_CASE_BYTES, free_bytes) or "/" in name:
            files.write_directory(directory / name)
        else:
            bundle[name] = tuple(files)
            free_bytes -= size

    directory.mkdir()
    yield write_named_case
    (directory / _BUNDLE_FILE).write_bytes(marshal.dumps(bundle, _MARSHAL_VERSION))


def read_bundle(directory: Path) -> dict[str, CaseFiles]:
    """Return, by name, the cases that `open_suite_writer` gave no subdirectory of `directory`."""
    if not (path := directory / _BUNDLE_FILE).exists():
        return {}
    return {name: CaseFiles(*fields) for name, fields in marshal.loads(path.read_bytes()).items()}


def write_case(
    directory: Path, model: onnx.ModelProto, data_sets: Sequence[Any], settings: dict[str, Any]
) -> None:
    """Create `directory` with `model`, `settings` as data.json, and the `data_sets`.

    Each data set is a pair of inputs and outputs.
    """
    _serialize_case(model, data_sets, settings).write_directory(directory)


def write_data_set(
    directory: Path,
    graph: onnx.GraphProto,
    inputs: Sequence[Any] | dict[str, Any],
    outputs: Sequence[Any] | None,
    omitted_outputs: Sequence[int] = (),
) -> None:
    """Create `directory` with one .pb file for each of `inputs` and `outputs`.

    `inputs` is a sequence in the order of `graph`, or a dict by name. `omitted_outputs` holds the
    indices of the outputs that are not written.
    """
    _write_files(directory, _serialize_data_set(graph, inputs, outputs, omitted_outputs))


def _write_files(directory: Path, files: dict[str, bytes]) -> None:
    """Create `directory` with the contents in `files`, by name."""
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def _serialize_case(
    model: onnx.ModelProto, data_sets: Sequence[Any], settings: dict[str, Any]
) -> CaseFiles:
    """Return the files that `write_case` writes for these arguments."""
    return CaseFiles(
        model.SerializeToString(),
        json.dumps(settings).encode(),
        [_serialize_data_set(model.graph, inputs, outputs) for inputs, outputs in data_sets],
    )


def _serialize_data_set(
    graph: onnx.GraphProto,
    inputs: Sequence[Any] | dict[str, Any],
    outputs: Sequence[Any] | None,
    omitted_outputs: Sequence[int] = (),
) -> dict[str, bytes]:
    """Return the files that `write_data_set` writes for these arguments, by name."""
    files = {}
    input_infos = get_required_inputs(graph)
    if isinstance(inputs, dict):
        input_infos = [value for value in graph.input if value.name in inputs]
        inputs = [inputs[value.name] for value in input_infos]
    for prefix, values, value_infos in (
        ("input", inputs, input_infos),
        ("output", outputs or (), graph.output),
    ):
        for index, (value, value_info) in enumerate(zip(values, value_infos)):
            if prefix == "input" or index not in omitted_outputs:
                proto = _convert_to_proto(value, value_info)
                files[f"{prefix}_{index}.pb"] = proto.SerializeToString()
    return files


def _convert_to_proto(value: Any, value_info: onnx.ValueInfoProto) -> Any:
    """Convert `value` to the protobuf message of the type that `value_info` declares."""
    if isinstance(value, onnx.TensorProto):
        return value
    if convert := _CONTAINER_CONVERTERS.get(value_info.type.WhichOneof("value")):
        return convert(value, value_info.name)
    return numpy_helper.from_array(np.asarray(value), value_info.name)
