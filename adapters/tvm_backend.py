# /// script
# dependencies = ["apache-tvm==0.27.0.post1", "onnx==1.24.0"]
#
# [tool.onnx-matrix]
# description = "Apache TVM: its Relax front end, compiled for this CPU"
# package = "apache-tvm"
# oldest_release = "0.25.0"
# pins = [
#     "apache-tvm-ffi==0.1.16",
#     "ml-dtypes==0.6.0",
#     "numpy==2.5.5",  # With 2.6, TVM takes numpy's scalars for tensors, and fails on them.
#     "protobuf==7.37.1",
# ]
# # These do not load with a later apache-tvm-ffi, and do not say so.
# releases = [{ version = "<0.26", requirements = ["apache-tvm-ffi==0.1.12"] }]
# ///
"""Apache TVM: `prepare` converts and compiles the model, and `run` calls the virtual machine."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import tvm
from model_backend import (
    InputShapes,
    ModelBackend,
    bind_input_shapes,
    has_only_plain_tensors,
    has_unnamed_dimension,
    map_inputs_by_name,
)
from onnx.backend.base import BackendRep
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx


class TvmRep(BackendRep):
    """A model compiled for Relax's virtual machine."""

    def __init__(self, model: onnx.ModelProto) -> None:
        module = from_onnx(model)
        if not _has_training_mode(model.graph):  # This pass would override the attribute.
            module = relax.transform.DecomposeOpsForInference()(module)
        self.model = model
        self.virtual_machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        feeds = map_inputs_by_name(self.model, inputs).values()
        outputs = self.virtual_machine["main"](*map(tvm.runtime.tensor, feeds))
        declared = self.model.graph.output
        return tuple(map(_convert_to_numpy, [outputs] if len(declared) == 1 else outputs, declared))


class TvmBackend(ModelBackend):
    """Option: `static_shapes`, which compiles for the shapes of each call's inputs."""

    option_types = {"static_shapes": bool}
    refusal_pattern = (
        r"(?i:\b(unsupported|not (yet |currently )?supported|does not support|not implemented"
        r"|only supports?|supported only)\b)|Only .* supported"
        # The front end rejects these valid forms with ValueError, as it does invalid models.
        r"|cannot handle ShapeExpr inputs|no value in Constant|must be a constant"
        r"|requires (a statically|known input rank)|whose static shape is unknown"
        r"|Cannot broadcast symbolic|has a symbolic extent|sorted must be 1|Scatter is deprecated"
        # These operators have no kernel for a type that ONNX allows.
        r"|power only applies to float|GatherND requires the input indices to have int64"
    )

    @classmethod
    def needs_input_shapes(cls, model: onnx.ModelProto, device: str, **options: Any) -> bool:
        """Return whether to compile for concrete shapes. TVM takes unnamed sizes to be equal."""
        return options.get("static_shapes") or has_unnamed_dimension(model)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        input_shapes: InputShapes | None = None,
        **_: Any,
    ) -> TvmRep:
        return TvmRep(bind_input_shapes(model, input_shapes))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether the inputs and outputs of `model` are all tensors of numpy's types."""
        return has_only_plain_tensors(model)


def _has_training_mode(graph: onnx.GraphProto) -> bool:
    """Return whether a node of `graph` or of its subgraphs sets the attribute `training_mode`."""
    return any(
        (attribute.name == "training_mode" and attribute.i) or _has_training_mode(attribute.g)
        for node in graph.node
        for attribute in node.attribute
    )


def _convert_to_numpy(value: Any, declared: onnx.ValueInfoProto) -> Any:
    """Convert an output to an array.

    TVM returns a shape as a ShapeTuple, and a scalar that is computed from one as a Python number.
    Those have no width, so they get the `declared` type if it is of the same kind.
    """
    if hasattr(value, "numpy"):
        return value.numpy()
    array = np.array(value if np.isscalar(value) else np.fromiter(value, np.int64))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
    is_same_kind = array.dtype.kind == dtype.kind.replace("u", "i")
    return array.astype(dtype) if is_same_kind else array
