# /// script
# dependencies = ["opencv-python-headless==5.1.0.95", "onnx==1.24.0"]
#
# [tool.onnx-matrix]
# description = "OpenCV's DNN module"
# package = "opencv-python-headless"
# oldest_release = "4.5.5.64"
# refusals = [
#     "(?i)\\b(unsupported|not supported|not implemented)\\b",
#     "Can't create layer",
#     "the model cannot be loaded by the DNN engine",
# ]
# pins = [
#     "ml-dtypes==0.6.0",
#     "numpy==2.6.0",
#     "protobuf==7.37.1",
# ]
# # These were built against numpy 1, and do not say so.
# releases = [{ version = "<4.10.0.84", requirements = ["numpy<2"] }]
# ///
"""OpenCV's DNN module."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np
import onnx
from model_backend import ModelBackend, has_only_plain_tensors, map_inputs_by_name
from onnx.backend.base import BackendRep


class OpenCvRep(BackendRep):
    """A model loaded as a `cv2.dnn.Net`."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.net = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        for name, value in map_inputs_by_name(self.model, inputs).items():
            # A plain array of three axes would be interpreted as an image with channels.
            self.net.setInput(cv2.Mat(value, wrap_channels=False), name)
        return tuple(self.net.forward([output.name for output in self.model.graph.output]))


class OpenCvBackend(ModelBackend):
    """OpenCV's DNN module, which takes no options."""

    option_types: dict[str, type] = {}

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> OpenCvRep:
        return OpenCvRep(model)

    @classmethod
    def set_threads(cls, count: int) -> None:
        cv2.setNumThreads(count)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether the inputs and outputs of `model` are all tensors of numpy's types.

        The binding supports no other values.
        """
        return has_only_plain_tensors(model)
