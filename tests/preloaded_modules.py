"""Imports the host's modules. The fork server of `forked_command.py` imports this one."""

import gc
import importlib
import pkgutil

import onnx_matrix
from onnx_matrix.system.tuning import configure_process

# These run in other processes, or need pytest or nox.
_EXCLUDED_PACKAGES = {"__main__", "plugin", "pytest_plugin", "sessions", "starter", "worker"}

configure_process()
for package in pkgutil.iter_modules(onnx_matrix.__path__):
    if package.name not in _EXCLUDED_PACKAGES:
        module = importlib.import_module(f"onnx_matrix.{package.name}")
        for item in pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}."):
            importlib.import_module(item.name)
gc.freeze()
