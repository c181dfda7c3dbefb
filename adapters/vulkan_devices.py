"""Lists the devices of the Vulkan loader. The structures follow the Vulkan specification."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char, c_int32, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

INTEGRATED_GPU, DISCRETE_GPU, CPU = 1, 2, 4  # Values of VkPhysicalDeviceType.
_APPLICATION_INFO, _INSTANCE_CREATE_INFO = 0, 1  # Values of VkStructureType, as on the next line.
_PROPERTIES_2, _DRIVER_PROPERTIES = 1000059001, 1000196000
_VERSION_1_1 = 1 << 22 | 1 << 12
_HEADER: list[Any] = [("structure_type", c_int32), ("next", c_void_p)]


class VulkanDevice(NamedTuple):
    """A physical device. `driver_name` is the same for all releases of its driver."""

    name: str
    device_type: int
    driver_name: str
    driver_version: str


class _ApplicationInfo(ctypes.Structure):
    _fields_ = [
        *_HEADER,
        ("application_name", c_void_p),
        ("application_version", c_uint32),
        ("engine_name", c_void_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    ]


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = [
        *_HEADER,
        ("flags", c_uint32),
        ("application_info", c_void_p),
        ("layers_and_extensions", c_uint64 * 4),
    ]


class _DriverProperties(ctypes.Structure):
    _fields_ = [
        *_HEADER,
        ("driver_id", c_int32),
        ("name", c_char * 256),
        ("info", c_char * 256),
        ("conformance_version", c_uint8 * 4),
    ]


class _Properties(ctypes.Structure):
    _fields_ = [
        *_HEADER,
        ("api_version", c_uint32),
        ("driver_version", c_uint32),
        ("vendor_id", c_uint32),
        ("device_id", c_uint32),
        ("device_type", c_int32),
        ("name", c_char * 256),
        ("unused_fields", c_uint8 * 1024),  # At least the size of the UUID and the limits.
    ]


def list_devices() -> list[VulkanDevice]:
    """Return the devices of the drivers that the environment selects, in the loader's order.

    Raise OSError if the loader is not installed.
    """
    loader, instance = ctypes.CDLL("libvulkan.so.1"), c_void_p()
    application = _ApplicationInfo(_APPLICATION_INFO, api_version=_VERSION_1_1)
    info = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, None, 0, ctypes.addressof(application))
    if loader.vkCreateInstance(byref(info), None, byref(instance)):
        return []  # No driver loads.
    try:
        count = c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), None)
        handles = (c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, byref(count), handles)
        return [_query_device(loader, c_void_p(handle)) for handle in handles if handle]
    finally:
        loader.vkDestroyInstance(instance, None)


def _query_device(loader: ctypes.CDLL, handle: c_void_p) -> VulkanDevice:
    """Return the properties of the physical device `handle`."""
    driver = _DriverProperties(_DRIVER_PROPERTIES)
    properties = _Properties(_PROPERTIES_2, ctypes.addressof(driver))
    loader.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    name, driver_name, driver_info = (
        text.decode(errors="replace") for text in (properties.name, driver.name, driver.info)
    )
    version = properties.driver_version
    return VulkanDevice(
        name,
        properties.device_type,
        driver_name.removesuffix(" driver") or name,
        driver_info or f"{version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}",
    )
