"""Loads an ONNX backend, and calls the optional hooks of the adapter interface."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import operator
import sys
from pathlib import Path
from typing import Any


class TargetNotFoundError(Exception):
    """The name of an adapter or a hook is wrong, as opposed to its code or its environment."""


class FallbackFinder:
    """An item of `sys.meta_path` that finds modules in `directory`, after all of `sys.path`.

    The directories of adapters and hooks are added to `sys.path` later, and must take precedence.
    """

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """Return the spec of the top-level module `name`, or None."""
        return None if path else importlib.machinery.PathFinder.find_spec(name, [self._directory])


def import_target(target: str) -> Any:
    """Import `target` and return the module, or the attribute that a `:name` suffix selects.

    `target` is `package.module[:name]` or `path/file.py[:name]`. Raise TargetNotFoundError if the
    named module or the attribute does not exist.
    """
    location, _, attribute = target.partition(":")
    module = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    try:
        return operator.attrgetter(attribute)(module) if attribute else module
    except AttributeError as error:
        raise TargetNotFoundError(f'{location} has nothing named "{attribute}"') from error


def load_backend(target: str) -> Any:
    """Return the object with a `prepare` that `target` names, or raise TargetNotFoundError.

    If `target` is a module without `prepare`, return its only backend class.
    """
    backend = module = import_target(target)
    if inspect.ismodule(module) and not hasattr(module, "prepare"):
        classes = [
            item
            for item in vars(module).values()
            if inspect.isclass(item) and item.__module__ == module.__name__
            if hasattr(item, "prepare")
        ]
        # The class may also be imported, as by `from runtime import Backend as Adapter`.
        classes = classes or [
            item
            for item in dict.fromkeys(filter(inspect.isclass, vars(module).values()))
            if hasattr(item, "prepare") and not item.prepare.__module__.startswith("onnx.backend")
        ]
        if len(classes) != 1:
            raise TargetNotFoundError(
                f"{target} has no prepare(). Name its backend: {target}:Class"
            )
        backend = classes[0]
    if not hasattr(backend, "prepare"):
        raise TargetNotFoundError(f"{target} is no ONNX backend: it has no prepare()")
    return backend


@functools.cache
def _import_file(path: Path) -> Any:
    """Import the Python file at `path`, and make its sibling files importable."""
    # Appended, so that an adapter named after its runtime does not shadow the runtime.
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"onnx_matrix_adapter_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> Any:
    """Import the module `name`, searching the working directory last."""
    sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise TargetNotFoundError(
                f'{sys.executable} has no module "{name}". '
                "Pass --python with the interpreter that has it."
            ) from error
        raise


def is_compatible(backend: Any, model: Any, device: str, options: dict[str, Any]) -> bool:
    """Return the result of the `is_compatible` hook of `backend`, or True if it has none."""
    hook = getattr(backend, "is_compatible", None)
    if hook is None:
        return True
    # onnx's runner passes only the model, and some backends accept no other argument.
    return bool(
        hook(model, device, **options)
        if _accepts_device_and_options(hook, *options)
        else hook(model)
    )


@functools.cache
def _accepts_device_and_options(hook: Any, *option_names: str) -> bool:
    """Return whether `hook` accepts a model, a device and the keywords `option_names`."""
    try:
        inspect.signature(hook).bind("model", "device", **dict.fromkeys(option_names))
    except (TypeError, ValueError):
        return False
    return True


def is_refusal(backend: Any, error: BaseException) -> bool:
    """Return whether `error` means that `backend` does not support the model."""
    # onnx's BackendIsNotSupposedToImplementIt is a SkipTest; pytest.skip raises Skipped.
    refusal_class_names = {"NotImplementedError", "SkipTest", "Skipped"}
    if any(base_class.__name__ in refusal_class_names for base_class in type(error).__mro__):
        return True
    return hasattr(backend, "is_refusal") and bool(backend.is_refusal(error))
