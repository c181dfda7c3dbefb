"""Finds the libraries that ONNX Runtime's options name, and registers plugin providers."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import onnxruntime as ort
from model_backend import OptionError, require_choice
from native_code import is_library_path

_NVIDIA_VENDOR_ID = 0x10DE
_devices_by_path: dict[str, list[Any]] = {}  # Of the registered plugins.


def find_libraries(options: dict[str, Any], key: str) -> list[str]:
    """Return the path of each library in `options[key]`, a path, a package or a list of those."""
    value = options.get(key) or []
    return [_find_library(key, item) for item in (value if isinstance(value, list) else [value])]


def _find_library(key: str, reference: Any) -> str:
    """Return the path that `reference` gives. Raise OptionError, naming `key`, if it gives none."""
    if not isinstance(reference, str) or not reference:
        raise OptionError(f"{key} takes a path or the name of a package, not {reference!r}")
    path = reference
    if not is_library_path(reference):
        module_name = reference.replace("-", "_")
        if not all(map(str.isidentifier, module_name.split("."))):
            raise OptionError(f'{key}: "{reference}" names no package. For a file, prefix "./".')
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise OptionError(
                f'{key}: no package "{reference}" is installed. Add it to `requirements`, '
                "or give the path of a library."
            ) from error
        if not hasattr(module, "get_library_path"):
            raise OptionError(f'{key}: the package "{reference}" has no get_library_path()')
        path = module.get_library_path()
    if not Path(path).is_file():
        raise OptionError(f"{key}: there is no file {path}")
    return str(Path(path).absolute())


def _register_plugin(path: str, provider: str | None) -> list[Any]:
    """Register the plugin library at `path` once, and return the OrtEpDevices that it adds."""
    if path in _devices_by_path:
        return _devices_by_path[path]
    if not hasattr(ort, "register_execution_provider_library"):
        raise OptionError(f"provider_library: onnxruntime {ort.__version__} loads no plugins")
    previous_count = len(ort.get_ep_devices())
    try:
        # A plugin may name its provider after the registration.
        ort.register_execution_provider_library(provider or f"plugin_{len(_devices_by_path)}", path)
    except Exception as error:
        raise OptionError(f"provider_library {path} does not load: {error}") from error
    return _devices_by_path.setdefault(path, list(ort.get_ep_devices()[previous_count:]))


def select_plugin_device(path: str, provider: str | None, device: str) -> Any:
    """Return the OrtEpDevice of the plugin at `path` for `device`, such as "NPU" or "CUDA:1".

    `provider` may be None if the plugin has only one. Raise RuntimeError if there is no such
    device.
    """
    offered = _register_plugin(path, provider)
    if not offered:
        raise RuntimeError(f"provider_library {path} finds no device that it supports")
    names = {item.ep_name for item in offered}
    if provider:
        require_choice("provider of provider_library", provider, names)
    elif len(names) > 1:
        raise OptionError(f"set `provider` to one of {', '.join(sorted(names))}")
    offered = [item for item in offered if provider in (None, item.ep_name)]
    device_type, _, index_text = device.partition(":")
    index = int(index_text or 0)
    if device_type == "WEBGPU":
        return offered[0]  # The provider ignores it, and reads the option `adapterIndex`.
    if device_type == "CUDA":
        matches = [item for item in offered if item.device.vendor_id == _NVIDIA_VENDOR_ID]
        # ONNX Runtime's order need not be CUDA's, so a provider's own index takes precedence.
        if indexed := {item.ep_options.get("device_id"): item for item in matches}.get(str(index)):
            return indexed
    else:
        matches = [item for item in offered if item.device.type.name == device_type]
    if index >= len(matches):
        listing = ", ".join(f"{item.device.type.name} ({item.device.vendor})" for item in offered)
        raise RuntimeError(
            f'{offered[0].ep_name} has no device "{device}". Set `device` to one of: {listing}'
        )
    return matches[index]
