"""Distinguishes ONNX Runtime's refusals of unsupported models from its errors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx

# Match complete phrases: "not supported" alone also appears in every failure inside cuDNN.
_REFUSAL = re.compile(
    r"NOT_IMPLEMENTED|Unsupported model IR version|only \*guarantees\* support"
    r"|is not a registered function/op|No Op registered for|fallback to CPU EP"
    r"|Provider type for \w+ node .* is not set|\(layout == 1\) are not supported"
    r"|Dilation not supported for AutoPadType|Unsupported pooling size|does not support double"
    r"|Training mode of BatchNormalization is not supported|Only support GridSample"
    r"|' mode only supports|Training mode does not support BN opset"
    r"|Non per-tensor quantization is not supported|data type is not supported with"
    r"|Training mode only supports spatial BN|Training mode is not supported in this build"
    r"|Unsupported kernel dimension|Only 1D, 2D, and 3D pooling are supported"
    r"|Only 4-D or 5-D tensor is supported|Only support GirdSample|' mode only support 2-D inputs"
    r"|Resize only supports mode `LINEAR` and `CUBIC`|QuantizeLinear only supports precision"
    r"|DequantizeLinear into BFLOAT16 is not implemented yet"
    r"|The implementation does not support past_(key|value) provided"
    r"|Einsum op: Unsupported data type for Diagonal|Unsupported input type in \w+To\w+ op"
    r"|Unsupported value attribute datatype|Unsupported input data type of"
    r"|(Data|Output|Input data) type (is )?not supported in this build"
    r"|MLDataType for: \S+ is not currently registered or supported"
    r"|MemberShip values is only implemented for integers"
    # The OpenVINO provider forwards this from OpenVINO.
    r"|is only supported for 4D input tensors"
    # The WebGPU provider.
    r"|requires [\w-]+ but the device does not support it|not implemented for webgpu"
    r"|(trainingMode|Indices output|storage_order|group_idx as input) is not supported yet"
    r"|Conv3D does not support grouped|is not supported on webgpu|activation for WebGPU"
    r"|Reduction is not supported for data type|\(WebGPU\): .* not (supported|implemented)"
    r"|WebGPU [\w -]+ does not support|Only bilinear/trilinear and bicubic modes are supported"
)
_NAMED_OP = re.compile(r"(?:implementation for|type for|while running) (\w+)")


class OptimiserError(Exception):
    """The optimizer has rewritten a supported model into one that the runtime refuses."""


def is_refusal(error: BaseException) -> bool:
    """Return whether `error` says that ONNX Runtime does not support the original model."""
    return not isinstance(error, OptimiserError) and bool(_REFUSAL.search(str(error)))


@contextmanager
def detect_optimizer_error(
    model: onnx.ModelProto, run_unoptimized: Callable[[], object]
) -> Iterator[None]:
    """Convert a refusal inside the block to OptimiserError if the optimizer caused it.

    A refused operator that is not in `model` comes from a function's body or from a rewrite. It
    comes from a rewrite if `run_unoptimized()` succeeds.
    """
    try:
        yield
    except Exception as error:
        operator_match = _NAMED_OP.search(str(error)) if is_refusal(error) else None
        if not operator_match or any(
            node.op_type == operator_match[1] for node in model.graph.node
        ):
            raise
        try:
            run_unoptimized()
        except Exception:
            raise error from None
        raise OptimiserError(f"only with optimisation on: {error}") from error
