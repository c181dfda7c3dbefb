"""Validates a backend's options against what its adapter accepts, before any case runs."""

from __future__ import annotations

import ast
import inspect
from contextlib import suppress
from typing import Any

from ..protocol.model_backend import OptionError, require_choice
from .input_shapes import KEYWORD, takes_input_shapes

_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    str: "a string",
    dict: "a table",
    list: "a list",
}


def check_option_names(adapter: Any, options: dict[str, Any]) -> None:
    """Raise OptionError if `adapter` would ignore a key of `options`, or cannot take it."""
    shapes: dict[str, Any] = {KEYWORD: {}} if takes_input_shapes(adapter) else {}
    if shapes and KEYWORD in options:
        raise OptionError(f'"{KEYWORD}" is no option: the shapes come from the inputs of each case')
    if options and (names := _find_option_names(adapter, options)) is not None:
        for key in options:
            require_choice("option", key, names)
    for method, source in (("prepare", "model"), ("prepare_file", "path")):
        arguments = (source, "device")
        if signature := _get_signature(getattr(adapter, method, None)):
            try:
                signature.bind(*arguments, **options, **shapes)
            except TypeError as error:
                keywords = (f"{key}=..." for key in (*options, *shapes))
                call = f"{method}({', '.join([*arguments, *keywords])})"
                raise OptionError(f"its adapter cannot be called as {call}: {error}") from error


def check_option_values(adapter: Any, device: str, options: dict[str, Any]) -> None:
    """Raise OptionError if `options` fail the adapter's `option_types` or `check_options`."""
    for key, expected_type in getattr(adapter, "option_types", {}).items():
        if key in options and not isinstance(options[key], expected_type):
            expected = _TYPE_NAMES.get(expected_type, repr(expected_type))
            raise OptionError(f'the option "{key}" takes {expected}, not {options[key]!r}')
    if hasattr(adapter, "check_options"):
        try:
            adapter.check_options(device, **options)
        except ValueError as error:
            raise OptionError(str(error)) from error


def accepts_option_names(adapter: Any, options: dict[str, Any]) -> bool:
    """Return whether `adapter` accepts every key of `options`."""
    try:
        check_option_names(adapter, options)
    except OptionError:
        return False
    return True


def _find_option_names(adapter: Any, options: dict[str, Any]) -> set[str] | None:
    """Return the keys that `prepare` accepts, or None if it takes any key.

    A `prepare` with `**options` is assumed to forward them to its base class.
    """
    if inspect.isclass(adapter):
        namespaces = list(adapter.__mro__)
    else:
        namespaces = [adapter, *type(adapter).__mro__]
    names: set[str] = set()
    for index, namespace in enumerate(namespaces):
        attributes = getattr(namespace, "__dict__", {})
        function = attributes.get("prepare")
        if hasattr(function, "__get__") and inspect.isclass(namespace):
            instance = None if inspect.isclass(adapter) else adapter
            function = function.__get__(instance, adapter if instance is None else type(adapter))  # type: ignore[union-attr]
        # Inspect the function both with and without its decorators.
        for signature in filter(None, [_get_signature(function), _get_signature(function, True)]):
            parameters = list(signature.parameters.values())
            positional = [item for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
            names.update(item.name for item in positional[2:])
            names.update(item.name for item in parameters if item.kind is item.KEYWORD_ONLY)
            if not any(item.kind is item.VAR_KEYWORD for item in parameters):
                return names | _find_quoted_keys(namespaces[:index], options)
        if "option_types" in attributes:
            names.update(adapter.option_types)
            return names | _find_quoted_keys(namespaces[:index], options)
    return None


def _find_quoted_keys(subclasses: list[Any], options: dict[str, Any]) -> set[str]:
    """Return the keys of `options` that are literals in the modules of `subclasses`.

    A subclass may read an option from `**options`, as in `options.pop("key")`.
    """
    keys = set()
    for subclass in subclasses:
        with suppress(OSError, TypeError, SyntaxError):
            source = inspect.getsource(inspect.getmodule(subclass) or subclass)
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Constant) and node.value in options:
                    keys.add(str(node.value))
    return keys


def _get_signature(function: Any, follow_wrapped: bool = False) -> inspect.Signature | None:
    """Return the signature of `function`, or None if it has none or is not callable."""
    try:
        return inspect.signature(function, follow_wrapped=follow_wrapped)
    except (TypeError, ValueError):
        return None
