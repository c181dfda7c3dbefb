"""ONNX-TF: the model is converted to TensorFlow, and runs there."""

from __future__ import annotations

import logging
import os
import tempfile
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import onnx
from model_backend import ModelBackend, map_inputs_by_name
from onnx.backend.base import BackendRep
from onnx_tf.backend import TensorflowBackend
from onnx_tf.handlers.backend.rnn_mixin import RNNMixin


class OnnxTfRep(BackendRep):
    """A model converted to TensorFlow."""

    def __init__(self, model: onnx.ModelProto, converted: Any) -> None:
        self.model, self.converted = model, converted

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        return tuple(self.converted.run(map_inputs_by_name(self.model, inputs)))


class OnnxTfBackend(ModelBackend):
    """Options are those of `onnx_tf.backend.prepare`, and `export`: also write the SavedModel."""

    option_types = {
        "export": bool,
        "strict": bool,
        "logging_level": object,
        "auto_cast": bool,
        "gen_tensor_dict": bool,
        "training_mode": bool,
    }
    # Conversion happens during tracing, so TensorFlow wraps a refusal in one of its exceptions.
    refusal_pattern = (
        r"BackendIsNotSupposedToImplementIt|NotImplementedError: |is not implemented"
        r"|not supported in Tensorflow|is higher than the checker's"
        r"|No Op registered for"
    )

    @classmethod
    def check_options(cls, device: str, **options: Any) -> None:
        """Raise ValueError if `logging_level` is invalid."""
        logging.NullHandler(options.get("logging_level", "ERROR"))  # Raises ValueError if unknown.

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> OnnxTfRep:
        """Convert `model`, and export it to a temporary SavedModel if `export` is set."""
        options.setdefault("logging_level", "ERROR")
        export = options.pop("export", False)
        # Each handler keeps the first model's cell for the life of the process.
        for handler in RNNMixin.__subclasses__():
            handler.rnn_cell = None
        converted = TensorflowBackend.prepare(model, device, **options)
        if export:
            with tempfile.TemporaryDirectory() as directory:
                converted.export_graph(directory)
        return OnnxTfRep(model, converted)
