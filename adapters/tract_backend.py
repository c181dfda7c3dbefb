# /// script
# dependencies = ["tract==0.23.9", "onnx==1.24.0"]
#
# [tool.onnx-matrix]
# description = "tract, the inference engine in Rust"
# package = "tract"
# oldest_release = "0.20.3"
# pins = [
#     "ml-dtypes==0.6.0",
#     "numpy==2.6.0",
#     "protobuf==7.37.1",
# ]
# ///
"""tract, through its Python binding."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ["RUST_BACKTRACE"] = "0"  # A backtrace adds 0.2 s to every error.

import numpy as np
import onnx
import tract
from model_backend import (
    InputShapes,
    ModelBackend,
    bind_input_shapes,
    has_only_plain_tensors,
    has_unnamed_dimension,
    map_inputs_by_name,
)
from onnx import external_data_helper
from onnx.backend.base import BackendRep


class TractRep(BackendRep):
    """A runnable tract model, loaded from the file at `path`."""

    def __init__(self, model: onnx.ModelProto, path: str) -> None:
        self.model = model
        loader = tract.onnx()
        if hasattr(loader, "load"):
            self.runnable = loader.load(path).into_model().into_runnable()
        else:  # Before 0.23.
            self.runnable = loader.model_for_path(path).into_optimized().into_runnable()

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        outputs = self.runnable.run(list(map_inputs_by_name(self.model, inputs).values()))
        return tuple(np.array(output.to_numpy()) for output in outputs)


class TractBackend(ModelBackend):
    """Option: `static_shapes`, which compiles for the shapes of each call's inputs."""

    option_types = {"static_shapes": bool}
    refusal_pattern = (
        r"(?i)\b(unimplemented|not implemented|not supported|unsupported|only supports?)\b"
        # tract takes the parameters of many operators only as constants.
        r"|\b(be|as|is|not|expects?) (a )?const(ants?)?\b|shape input is variable"
        r"|must be a known scalar|Expected dim and value to be determined|Unknown scatter reduction"
    )

    @classmethod
    def is_fork_safe(cls, device: str, **options: Any) -> bool:
        return True

    @classmethod
    def needs_input_shapes(cls, model: onnx.ModelProto, device: str, **options: Any) -> bool:
        """Return whether to compile for concrete shapes. tract takes only named dynamic sizes."""
        return options.get("static_shapes") or has_unnamed_dimension(model)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        input_shapes: InputShapes | None = None,
        **_: Any,
    ) -> TractRep:
        return _load_model(bind_input_shapes(model, input_shapes))

    @classmethod
    def prepare_file(
        cls, path: str, device: str = "CPU", input_shapes: InputShapes | None = None, **_: Any
    ) -> TractRep:
        model = onnx.load(path, "protobuf", False)
        if not input_shapes:
            return TractRep(model, path)
        # tract reads weights only from the model's own directory, and follows no link out of it.
        model, directory = _copy_weights(path, _get_file_states(model, path))
        return _load_model(bind_input_shapes(model, input_shapes), directory.name)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether the inputs and outputs of `model` are all tensors of numpy's types.

        The binding supports no other values.
        """
        return has_only_plain_tensors(model)


def _load_model(model: onnx.ModelProto, directory: str | None = None) -> TractRep:
    """Load `model` through a temporary file in `directory`, since tract takes a path."""
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=directory) as file:
        file.write(model.SerializeToString())
        file.flush()
        return TractRep(model, file.name)


def _get_file_states(model: onnx.ModelProto, path: str) -> frozenset[tuple[int, int]]:
    """Return the inode and change time of `path`, and of each external data file of its `model`."""
    files = {Path(path)} | {
        Path(path).parent / external_data_helper.ExternalDataInfo(tensor).location
        for tensor in external_data_helper._get_all_tensors(model)
        if external_data_helper.uses_external_data(tensor)
    }
    return frozenset((status.st_ino, status.st_ctime_ns) for status in map(Path.stat, files))


@functools.lru_cache(maxsize=1)
def _copy_weights(
    path: str, file_states: object
) -> tuple[onnx.ModelProto, tempfile.TemporaryDirectory[str]]:
    """Return the model at `path` without its weights, and a temporary directory that has them.

    `file_states` is only part of the cache key. The directory is deleted on eviction.
    """
    directory = tempfile.TemporaryDirectory()
    copy_path = f"{directory.name}/model.onnx"
    onnx.save(
        onnx.load(path, "protobuf"), copy_path, save_as_external_data=True, location="weights"
    )
    return onnx.load(copy_path, "protobuf", False), directory
