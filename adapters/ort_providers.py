"""Resolves a device and options to one of ONNX Runtime's providers, built in or from a plugin."""

from __future__ import annotations

from typing import Any, NamedTuple

import onnxruntime as ort
import ort_cuda
import ort_libraries
import ort_options
import ort_webgpu
from model_backend import OptionError, require_choice

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT, WEBGPU = "TensorrtExecutionProvider", "WebGpuExecutionProvider"
_PROVIDERS_BY_DEVICE_TYPE = {"CPU": CPU, "CUDA": CUDA, "WEBGPU": WEBGPU}


class Provider(NamedTuple):
    """An execution provider with its options. Only a plugin has an `ep_device`."""

    name: str
    options: dict[str, Any]
    ep_device: Any = None


def is_cpu_provider(device: str, options: dict[str, Any]) -> bool:
    """Return whether `device` and `options` select the CPU provider. This loads no library."""
    return not options.get("provider_library") and _get_built_in_name(device, options) == CPU


def _get_built_in_name(device: str, options: dict[str, Any]) -> str:
    """Return the option `provider`, or else the default for `device`, or else ""."""
    default = _PROVIDERS_BY_DEVICE_TYPE.get(device.partition(":")[0], "")
    return str(options.get("provider") or default)


def resolve_provider(device: str, options: dict[str, Any]) -> Provider:
    """Return the provider for `device` and `options`, after loading the libraries that it needs.

    Raise OptionError for an unknown provider, and RuntimeError if the machine cannot run it.
    """
    device_type, _, index = device.partition(":")
    name, ep_device = _get_built_in_name(device, options), None
    if paths := ort_libraries.find_libraries(options, "provider_library"):
        if device_type == "WEBGPU":
            ort_webgpu.select_drivers()
        if device_type == "CUDA":
            ort_cuda.load_libraries()
        ep_device = ort_libraries.select_plugin_device(paths[0], options.get("provider"), device)
        name = ep_device.ep_name
    elif not name:
        raise OptionError(f'the device "{device}" needs a `provider` or a `provider_library`')
    elif name == CPU and device_type != "CPU":
        raise OptionError(f'{CPU} cannot compute on the device "{device}". Set device = "CPU".')
    elif name != CPU:
        require_choice("provider", name, {*ort.get_all_providers(), *ort.get_available_providers()})
        if name not in ort.get_available_providers():
            raise RuntimeError(f"this build of onnxruntime {ort.__version__} has no {name}")
    values = ort_options.format_values(options.get("provider_options", {}), name)
    if name == WEBGPU:
        if device_type != "WEBGPU":
            raise OptionError(f'{name} needs device = "WEBGPU"')
        ort_webgpu.select_drivers()
        values = {"adapterIndex": index, **values} if index else values
    elif name in (CUDA, TENSORRT) or device_type == "CUDA":
        ort_cuda.load_libraries()
        if name == TENSORRT:
            ort_cuda.load_tensorrt_libraries()
        values = ort_cuda.make_provider_options(int(index or 0), values)
        if name != CUDA:
            del values["use_tf32"]  # Only the CUDA provider has this option.
            if ep_device:
                del values["device_id"]  # `ep_device` selects the GPU.
    return Provider(name, values, ep_device)


def describe_provider(provider: Provider) -> dict[str, Any]:
    """Return the record's details of `provider`, which must have run a model."""
    details = {"provider": provider.name, **provider.options}
    if provider.ep_device:
        hardware = provider.ep_device.device
        details["provider_version"] = provider.ep_device.ep_metadata.get("version", "")
        details["onnxruntime"] = ort.__version__
        if provider.name != WEBGPU:
            details["provider_device"] = (
                f"{hardware.type.name} {hardware.vendor} "
                f"{hardware.vendor_id:04x}:{hardware.device_id:04x}"
            )
    if provider.name == WEBGPU:
        details |= ort_webgpu.describe_device(provider.options)
    if provider.name in (CUDA, TENSORRT):
        details["cuda"] = ort_cuda.get_cuda_version()
    if provider.name == TENSORRT:
        details["use_tf32"] = int(ort_cuda.is_tf32_allowed())
    return details
