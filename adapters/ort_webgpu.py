"""Selects the Vulkan device of ONNX Runtime's WebGPU provider, and identifies its driver.

The provider does not report its device, and takes a software driver whenever it finds no better
one. So this module restricts the drivers that the loader offers before the provider starts.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from pathlib import Path

import vulkan_devices
from native_code import SOFTWARE_GPU_VARIABLE, is_software_gpu_requested
from vulkan_devices import VulkanDevice

_SOFTWARE_MANIFEST_GLOBS = "*lvp*,*swiftshader*"
_SOFTWARE_LIBRARY = re.compile(r" (/.*/lib(?:vk_swiftshader|vulkan_lvp)\.so)$", re.MULTILINE)
_SWIFTSHADER_MANIFESTS = tuple(
    Path(directory, "vk_swiftshader_icd.json")
    for directory in ("/usr/lib/chromium", "/opt/google/chrome")
)
_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # Older loaders read only the second.
# Dawn's order for the default power preference. Other types come last.
_TYPE_RANKS = {vulkan_devices.DISCRETE_GPU: 0, vulkan_devices.INTEGRATED_GPU: 1}


@functools.cache
def select_drivers() -> list[VulkanDevice]:
    """Restrict the loader to software drivers if the user asks for one, and otherwise to GPUs.

    Return the remaining devices, or none on a system other than Linux, where the provider does not
    use Vulkan. Raise RuntimeError if no suitable device remains, or if an unsuitable one does.
    """
    is_software = is_software_gpu_requested()
    if sys.platform != "linux":
        if is_software:
            raise RuntimeError(f"{SOFTWARE_GPU_VARIABLE} needs Vulkan, on Linux")
        return []
    # ONNX Runtime looks for GPUs in /sys, which may list one without a driver, or none in a
    # container that has one. This turns its check off in favour of the one below.
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    if not is_software:
        disabled_globs = [os.environ.get("VK_LOADER_DRIVERS_DISABLE"), _SOFTWARE_MANIFEST_GLOBS]
        os.environ["VK_LOADER_DRIVERS_DISABLE"] = ",".join(filter(None, disabled_globs))
    elif not any(map(os.environ.get, _DRIVER_VARIABLES)):
        if manifest := next(filter(Path.is_file, _SWIFTSHADER_MANIFESTS), None):
            os.environ.update(dict.fromkeys(_DRIVER_VARIABLES, str(manifest)))
        else:
            os.environ["VK_LOADER_DRIVERS_SELECT"] = _SOFTWARE_MANIFEST_GLOBS
    try:
        devices = vulkan_devices.list_devices()
    except OSError as error:
        raise RuntimeError(
            "WebGPU needs the Vulkan loader, libvulkan.so.1. On Debian or Ubuntu: "
            "apt-get install libvulkan1"
        ) from error
    _check_devices(devices, is_software)
    return devices


def _check_devices(devices: list[VulkanDevice], is_software: bool) -> None:
    """Raise RuntimeError unless there are `devices`, all software or all GPUs by `is_software`."""
    unsuitable = [
        device for device in devices if (device.device_type == vulkan_devices.CPU) != is_software
    ]
    if len(unsuitable) == len(devices):
        raise RuntimeError(
            f"{SOFTWARE_GPU_VARIABLE} is set, and Vulkan finds no software driver. Install "
            "SwiftShader (apt-get install chromium), or set VK_DRIVER_FILES to the manifest of "
            "lavapipe."
            if is_software
            else "WebGPU needs a GPU, and Vulkan finds none. Nothing was run. Install the GPU's "
            f"Vulkan driver, or compute on a software driver with {SOFTWARE_GPU_VARIABLE}=1."
        )
    if unsuitable:
        raise RuntimeError(
            f'Vulkan also offers "{unsuitable[0].name}", which the provider might take. '
            "Set VK_DRIVER_FILES to the manifest of the one driver to test."
        )


def describe_device(provider_options: dict[str, str]) -> dict[str, str]:
    """Return the record's details of the device that `provider_options` select.

    Call it after the provider has started, and so has loaded its driver.
    """
    ranks = _TYPE_RANKS
    if provider_options.get("powerPreference") == "low-power":
        ranks = {device_type: 1 - rank for device_type, rank in ranks.items()}
    devices = sorted(select_drivers(), key=lambda device: ranks.get(device.device_type, len(ranks)))
    if not devices:
        return {}
    device = devices[int(provider_options.get("adapterIndex", 0))]
    details = {
        "gpu": device.name,
        "driver": f"{device.driver_name} {device.driver_version}",
        "driver_name": device.driver_name,
    }
    if device.device_type != vulkan_devices.CPU:
        return details
    # SwiftShader reports one version in all its builds, so only its content identifies it.
    paths = set(_SOFTWARE_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace")))
    digests = [hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12] for path in sorted(paths)]
    return details | {
        "gpu": f"software: {device.name}",
        "software_driver": " ".join([device.driver_name, *digests]),
    }
