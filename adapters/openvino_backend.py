# /// script
# dependencies = ["openvino==2026.5.1", "onnx==1.24.0"]
#
# [tool.onnx-matrix]
# description = "OpenVINO on the CPU, in float32"
# package = "openvino"
# vendor_domains = ["com.microsoft"]
# oldest_release = "2023.1.0"
# pins = [
#     "ml-dtypes==0.6.0",
#     "numpy==2.5.5",
#     "openvino-telemetry==2026.5.1",
#     "protobuf==7.37.1",
# ]
# # These were built against numpy 1 and do not say so. With numpy 2 they return garbage.
# releases = [{ version = "<2024.2", requirements = ["numpy<2"] }]
# ///
"""OpenVINO, through its ONNX front end."""

from __future__ import annotations

import functools
import io
import os
from typing import Any

os.environ.setdefault("CI", "true")  # Its telemetry, which starts on import, is off in CI.

import numpy as np
import onnx
import openvino as ov
from model_backend import (
    InputShapes,
    ModelBackend,
    OptionError,
    has_unknown_rank,
    make_probe_model,
    map_inputs_by_name,
    require_choice,
)
from onnx.backend.base import BackendRep
from openvino.frontend import FrontEndManager

_CORE = ov.Core()
_SMALL_TYPES = {
    "bfloat16": ("bf16", onnx.TensorProto.BFLOAT16),
    "float8_e4m3fn": ("f8e4m3", onnx.TensorProto.FLOAT8E4M3FN),
    "float8_e5m2": ("f8e5m2", onnx.TensorProto.FLOAT8E5M2),
    "float8_e8m0fnu": ("f8e8m0", onnx.TensorProto.FLOAT8E8M0),
    "float4_e2m1fn": ("f4e2m1", onnx.TensorProto.FLOAT4E2M1),
    "int4": ("i4", onnx.TensorProto.INT4),
    "uint4": ("u4", onnx.TensorProto.UINT4),
}


class OpenVinoRep(BackendRep):
    """A model compiled by OpenVINO."""

    def __init__(self, model: onnx.ModelProto, compiled: Any) -> None:
        self.model, self.compiled = model, compiled

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        feeds = map_inputs_by_name(self.model, inputs)
        request = self.compiled.create_infer_request()
        for index, port in enumerate(self.compiled.inputs):
            request.set_tensor(
                port, _convert_to_openvino(feeds[self._get_input_name(index, list(feeds))])
            )
        request.infer()
        return tuple(_convert_from_openvino(tensor) for tensor in request.output_tensors)

    def _get_input_name(self, index: int, names: list[str]) -> str:
        """Return which of the ONNX input `names` belongs to the compiled model's port `index`.

        The front end drops unused inputs, and renames an input that is also an output. Raise
        NotImplementedError if the port cannot be identified.
        """
        ports = self.compiled.inputs
        port_names = {*ports[index].names, ports[index].node.friendly_name}
        if len(matches := port_names.intersection(names)) == 1:
            return str(matches.pop())
        if len(ports) == len(names):
            return names[index]
        raise NotImplementedError(f"OpenVINO does not say which input {sorted(port_names)} is")


class OpenVinoBackend(ModelBackend):
    """Options: `target` (OpenVINO's device), `config` (its properties) and `static_shapes`."""

    option_types = {"target": str, "config": dict, "static_shapes": bool}
    threads = os.environ.get("OMP_NUM_THREADS", "")
    refusal_pattern = (
        r"(?i:\b(does ?n.t support|not supported|unsupported|No conversion rule)\b)"
        # Each of these rejects a form that ONNX allows.
        r"|is only supported for 4D input tensors|Only 4D inputs are supported"
        r"|Only 3D, 4D and 5D blobs are supported|Col2Im node supports only 2D"
        r"|bfloat16 isn't supported in opset|Loading strings from raw data isn't supported"
        r"|is supported only for inputs with static rank|must be one of the supported types"
        r"|only supports resize on spatial dimensions"
    )

    @classmethod
    def set_threads(cls, count: int) -> None:
        OpenVinoBackend.threads = str(count)

    @classmethod
    def needs_input_shapes(cls, model: onnx.ModelProto, device: str, **options: Any) -> bool:
        """Return whether to compile for concrete shapes. The CPU plugin needs every rank."""
        return options.get("static_shapes") or has_unknown_rank(model)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> OpenVinoRep:
        return cls._compile_model(model, model.SerializeToString(), options)

    @classmethod
    def prepare_file(cls, path: str, device: str = "CPU", **options: Any) -> OpenVinoRep:
        return cls._compile_model(onnx.load(path, "protobuf", False), path, options)

    @classmethod
    def check_options(cls, device: str, **options: Any) -> None:
        """Raise OptionError if a probe model does not compile with `target` and `config`.

        OpenVINO calls an unknown property "unsupported", which would otherwise count as a refusal.
        """
        if not options.get("config") and "target" not in options:
            return
        probe = make_probe_model()
        target = options.get("target", "CPU")
        try:
            cls._compile_model(probe, probe.SerializeToString(), options)
        except Exception as error:
            if "is not registered" in str(error):
                raise OptionError(f'unknown target "{target}": {error}') from error
            # If this fails too, the cause is the machine and not the config.
            cls._compile_model(probe, probe.SerializeToString(), {"target": target})
            for key in options.get("config", {}):
                if key in str(error) and "nsupported property" in str(error):
                    require_choice("config key", key, _list_properties(target))
            raise OptionError(f"OpenVINO rejects the config: {error}") from error

    @classmethod
    def describe(cls, device: str, **options: Any) -> dict[str, Any]:
        """Return the target and the effective config."""
        return {"target": options.get("target", "CPU"), **_make_config(options)}

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether all inputs and outputs are tensors, as OpenVINO's API requires."""
        values = (*model.graph.input, *model.graph.output)
        return all(value.type.HasField("tensor_type") for value in values)

    @staticmethod
    def _compile_model(model: onnx.ModelProto, source: Any, options: dict[str, Any]) -> OpenVinoRep:
        """Compile `source`, which is the path or the serialized bytes of `model`."""
        target = options.get("target", "CPU")
        config = _make_config(options)
        if target == "CPU" and OpenVinoBackend.threads:
            config = {"INFERENCE_NUM_THREADS": OpenVinoBackend.threads, **config}
            config.setdefault("ENABLE_CPU_PINNING", False)  # Each worker would pin the same core.
            if str(config["INFERENCE_NUM_THREADS"]) == "1":
                # A one-thread stream swallows a kernel's exception, and may crash later.
                config.setdefault("NUM_STREAMS", "0")
        converted = _read_model(source, options.get("input_shapes"))
        return OpenVinoRep(model, _CORE.compile_model(converted, target, config))


def _read_model(source: Any, input_shapes: InputShapes | None) -> Any:
    """Return OpenVINO's model of `source`, a path or bytes, whose inputs have `input_shapes`."""
    if not input_shapes:
        return _CORE.read_model(source)
    # Reshaping afterwards is too late for the operators whose conversion needs a rank.
    front_end = FrontEndManager().load_by_framework("onnx")
    input_model = front_end.load(source if isinstance(source, str) else io.BytesIO(source))
    for name, shape in input_shapes.items():
        place = input_model.get_place_by_tensor_name(name)
        input_model.set_partial_shape(place, ov.PartialShape(list(shape)))
    return front_end.convert(input_model)


def _make_config(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `config` of `options`, with defaults that keep computation in float32."""
    # By default it computes in bfloat16 where the processor can, quantizes activations that are
    # multiplied by compressed weights, and keeps a decoder's cache in 8 bits.
    precision_config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "KV_CACHE_PRECISION": "f32",
    }
    # A release that lacks one of these properties also lacks the behaviour that it turns off.
    properties = _list_properties("CPU")
    precision_config = {key: value for key, value in precision_config.items() if key in properties}
    return {**precision_config, **options.get("config", {})}


@functools.cache
def _list_properties(target: str) -> list[str]:
    """Return the names of the config properties that the device `target` supports."""
    return list(map(str, _CORE.get_property(target, "SUPPORTED_PROPERTIES")))


def _convert_to_openvino(array: Any) -> Any:
    """Copy `array` to an `ov.Tensor`. Raise NotImplementedError if this release lacks its type."""
    if array.dtype == object:
        if not hasattr(ov.Type, "string"):
            raise NotImplementedError("this release has no tensors of strings")
        return ov.Tensor(array.astype(str))
    if array.dtype.name not in _SMALL_TYPES:
        return ov.Tensor(np.array(array, order="C"))
    if not hasattr(ov.Type, _SMALL_TYPES[array.dtype.name][0]):
        raise NotImplementedError(f"this release has no tensors of {array.dtype.name}")
    tensor = ov.Tensor(getattr(ov.Type, _SMALL_TYPES[array.dtype.name][0]), list(array.shape))
    raw = onnx.numpy_helper.from_array(array).raw_data
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(raw, np.uint8)
    return tensor


def _convert_from_openvino(tensor: Any) -> Any:
    """Copy the `ov.Tensor` `tensor` to an array."""
    if hasattr(ov.Type, "string") and tensor.element_type == ov.Type.string:
        return tensor.str_data.astype(object)
    for name, element_type in _SMALL_TYPES.values():
        if hasattr(ov.Type, name) and tensor.element_type == getattr(ov.Type, name):
            raw, dims = tensor.data.tobytes(), list(tensor.shape)
            return onnx.numpy_helper.to_array(
                onnx.TensorProto(data_type=element_type, dims=dims, raw_data=raw)
            )
    return tensor.data.copy()
