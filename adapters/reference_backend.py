# /// script
# dependencies = ["onnx==1.24.0", "pillow"]
#
# [tool.onnx-matrix]
# description = "onnx.reference, the evaluator that ships with onnx"
# default = true
# package = "onnx"
# oldest_release = "1.13.0"
# pins = [
#     "ml-dtypes==0.6.0",
#     "numpy==2.6.0",
#     "pillow==13.1.0",
#     "protobuf==7.37.1",
# ]
# ///
"""onnx's reference evaluator, which is written in numpy."""

from __future__ import annotations

from typing import Any

import onnx
import onnx.reference.ops  # Otherwise each forked worker would import every operator again.
from model_backend import ModelBackend, infer_option_types, map_inputs_by_name
from onnx.backend.base import BackendRep
from onnx.reference import ReferenceEvaluator

_USES_ML_DTYPES = tuple(map(int, onnx.__version__.split(".")[:2])) >= (1, 19)


class ReferenceRep(BackendRep):
    """A model loaded into a ReferenceEvaluator."""

    def __init__(self, model: onnx.ModelProto, **options: Any) -> None:
        self.model, self.evaluator = model, ReferenceEvaluator(model, **options)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        feeds = map_inputs_by_name(self.model, inputs)
        if not _USES_ML_DTYPES and any(map(_has_small_type, feeds.values())):
            raise NotImplementedError("before onnx 1.19, it takes only inputs of numpy's own types")
        return tuple(self.evaluator.run(None, feeds))


class ReferenceBackend(ModelBackend):
    """Options are the keyword parameters of ReferenceEvaluator."""

    option_types = infer_option_types(ReferenceEvaluator)
    overrides_initializers = True
    refusal_pattern = r"No (registered )?implementation for"

    @classmethod
    def is_fork_safe(cls, device: str, **options: Any) -> bool:
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> ReferenceRep:
        return ReferenceRep(model, **options)

    @classmethod
    def is_refusal(cls, error: Exception) -> bool:
        """Return whether `error` says that the evaluator does not implement an operator."""
        return type(error).__name__ == "RuntimeImplementationError" or super().is_refusal(error)


def _has_small_type(value: Any) -> bool:
    """Return whether `value` is a tensor of a type that numpy lacks.

    Without ml_dtypes, such a tensor has a structured dtype.
    """
    dtype = getattr(value, "dtype", None)
    return dtype is not None and bool(dtype.names or dtype.type.__module__ == "ml_dtypes")
