"""Loads the user's functions, reports their errors, and converts what they return to numpy."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder
from importlib.machinery import SourceFileLoader as CachingLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import numpy as np

from ..protocol import wire


class UserCodeError(Exception):
    """The user's code failed, or returned something that cannot be used."""


class _SourceLoader(CachingLoader):
    """Neither reads nor writes bytecode, which misses an edit in the same second."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


@functools.cache
def load_function(target: str) -> Any:
    """Return the function that `target`, as in /path/file.py:name, names."""
    location, _, name = target.rpartition(":")
    path = Path(location)

    def make_finder(entry: str) -> FileFinder:
        if not Path(entry).is_relative_to(path.parent) or is_installed_file(entry):
            raise ImportError
        return FileFinder(
            entry, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_SourceLoader, [".py"])
        )

    sys.path_hooks.insert(0, make_finder)
    sys.path_importer_cache.pop(str(path.parent), None)
    sys.path.insert(0, str(path.parent))
    sys.argv = [location]
    # Under its own name, as its siblings and its pickles refer to it.
    module_name = path.stem if path.stem not in sys.modules else f"onnx_matrix_user_{path.stem}"
    spec = spec_from_file_location(module_name, path, loader=_SourceLoader(module_name, location))
    assert spec and spec.loader
    module = sys.modules[module_name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise UserCodeError(f'{path.name} has no function named "{name}"')
    return function


def is_installed_file(path: str) -> bool:
    """Return whether `path` belongs to Python or to an installed package."""
    libraries = (Path(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return "site-packages" in Path(path).parts or any(map(Path(path).is_relative_to, libraries))


@contextmanager
def wrap_user_errors() -> Iterator[None]:
    """Raise any exception or exit as a UserCodeError that names the user's innermost line."""
    try:
        yield
    except UserCodeError:
        raise
    except BaseException as error:
        locations = [
            f", at {Path(frame.filename).name} line {frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).is_file() and not is_installed_file(frame.filename)
            if Path(frame.filename).parent != Path(__file__).parent
        ]
        text = f"it raised {type(error).__name__}{''.join(locations[-1:])}: {error}"
        if isinstance(error, ModuleNotFoundError):
            text += '. List the package under dependencies, in a "# /// script" header.'
        raise UserCodeError(text.removesuffix(": ")) from error


def convert_to_array(value: Any, description: str) -> np.ndarray[Any, Any]:
    """Return a copy of `value` as a tensor. Raise UserCodeError, with `description`, if not one."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            value = value.float()
        value = value.numpy(force=True)
    try:
        array = np.array(None if isinstance(value, Mapping) else value)
    except ValueError as error:
        raise UserCodeError(f"{description} has rows of different lengths") from error
    is_text = array.dtype.kind in "US" or (
        array.dtype == object and all(isinstance(item, (str, bytes)) for item in array.flat)
    )
    if not (is_text or array.dtype.kind in "biufc" or array.dtype.name in wire.SMALL_TYPES):
        raise UserCodeError(f"{description} is {describe_type(value)}, and no tensor")
    return array


def describe_type(value: Any) -> str:
    """Return "None", or a phrase that names the type of `value`."""
    return "None" if value is None else f"of type {type(value).__name__}"
