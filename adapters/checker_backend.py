"""The ONNX checker and shape inference. It computes no outputs, so no case can pass on it."""

from __future__ import annotations

import math
import unittest
from pathlib import Path
from typing import Any

import onnx
from model_backend import ModelBackend
from onnx import external_data_helper
from onnx.backend.base import BackendRep


class CheckedRep(BackendRep):
    """A model that has passed the checks."""

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Raise SkipTest, since there are no outputs."""
        # onnx's runner would count BackendIsNotSupposedToImplementIt as a pass.
        raise unittest.SkipTest("the model is valid; the checker computes nothing")


class CheckerBackend(ModelBackend):
    """By default `strict_mode` and `check_type` are on, and `static_shapes` is off."""

    option_types = {"strict_mode": bool, "check_type": bool, "static_shapes": bool}
    computes = False

    @classmethod
    def is_fork_safe(cls, device: str, **options: Any) -> bool:
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> CheckedRep:
        """Run the checker and shape inference on `model`, which raise if it is invalid."""
        onnx.checker.check_model(model)
        return cls._infer_shapes(model, options)

    @classmethod
    def prepare_file(cls, path: str, device: str = "CPU", **options: Any) -> CheckedRep:
        """Check the model at `path` as `prepare` does, without loading its large tensors."""
        onnx.checker.check_model(path)
        model = onnx.load(path, "protobuf", load_external_data=False)
        for tensor in model.graph.initializer:
            # Shape inference reads small initializers, such as the shape input of Reshape.
            if external_data_helper.uses_external_data(tensor) and math.prod(tensor.dims) < 1024:
                external_data_helper.load_external_data_for_tensor(tensor, str(Path(path).parent))
                tensor.data_location = onnx.TensorProto.DEFAULT
        return cls._infer_shapes(model, options)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether this onnx release supports the IR version and the opset of `model`."""
        opsets = (item.version for item in model.opset_import if item.domain in ("", "ai.onnx"))
        latest_opset = onnx.defs.onnx_opset_version()
        return model.ir_version <= onnx.IR_VERSION and max(opsets, default=0) <= latest_opset

    @staticmethod
    def _infer_shapes(model: onnx.ModelProto, options: dict[str, Any]) -> CheckedRep:
        """Run shape inference on `model` with the strictness that `options` select."""
        inferred = onnx.shape_inference.infer_shapes(
            model,
            check_type=options.get("check_type", True),
            strict_mode=options.get("strict_mode", True),
        )
        if options.get("static_shapes"):
            _require_static_shapes(inferred.graph)
        return CheckedRep()


def _require_static_shapes(graph: onnx.GraphProto) -> None:
    """Raise ValueError if a node's output in `graph` lacks a type or a static shape."""
    tensor_types = {
        value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)
    }
    for node in graph.node:
        # Old versions of Dropout infer nothing for their mask.
        for name in filter(None, node.output[:1] if node.op_type == "Dropout" else node.output):
            tensor = tensor_types.get(name)
            if tensor is None or not tensor.elem_type:
                raise ValueError(f'no type is inferred for output "{name}" of {node.op_type}')
            is_static_by_axis = [dim.HasField("dim_value") for dim in tensor.shape.dim]
            if not tensor.HasField("shape") or not all(is_static_by_axis):
                raise ValueError(f'no static shape is inferred for "{name}" of {node.op_type}')
