"""Intercepts the calls of `int` and `float` in the user's functions.

Those calls never return a subclass. The built-in names cannot be replaced, since they are also
types, as in `dtype=int`. So each function gets code that is compiled with only its calls changed.
"""

from __future__ import annotations

import ast
import builtins
import functools
import gc
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from .user_code import is_installed_file

_HOOK_NAME = "__onnx_matrix_convert__"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


@contextmanager
def intercept_conversions(convert: Callable[[Any, Any], Any]) -> Iterator[None]:
    """Make the user's functions call `convert(int, x)` for `int(x)`, and likewise for `float`."""
    setattr(builtins, _HOOK_NAME, convert)  # It stays, for closures that outlive this context.
    functions = [*_list_initial_functions(), *_find_functions()]
    originals = {function: function.__code__ for function in functions}
    for function, code in originals.items():
        function.__code__ = _compile_file(code.co_filename)[code]
    try:
        yield
    finally:
        for function, code in originals.items():
            function.__code__ = code


@functools.cache
def _list_initial_functions() -> list[FunctionType]:
    """Return `_find_functions` of all objects, and freeze those so that later searches are fast."""
    gc.unfreeze()
    functions = _find_functions()
    gc.freeze()
    return functions


def _find_functions() -> list[FunctionType]:
    """Return the functions that `_compile_file` has other code for, except frozen ones."""
    return [
        item
        for item in gc.get_objects()
        if type(item) is FunctionType
        and (replacements := _compile_file(item.__code__.co_filename))
        and item.__code__ in replacements
    ]


@functools.cache
def _compile_file(path: str) -> dict[CodeType, CodeType]:
    """Return the replacement of each code object of the user's file `path` that has such a call."""
    file = Path(path)
    if not file.is_file() or is_installed_file(path) or file.is_relative_to(_PACKAGE_DIRECTORY):
        return {}
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # Generated code may name a file that is not Python, such as a template.
        return {}
    original = compile(tree, path, "exec", dont_inherit=True)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call) and _is_conversion(node):
            node.args.insert(0, node.func)
            node.func = ast.copy_location(ast.Name(_HOOK_NAME, ast.Load()), node.func)
    changed = compile(tree, path, "exec", dont_inherit=True)
    pairs = zip(_iterate_code(original), _iterate_code(changed))
    return {old: new for old, new in pairs if old != new}


def _is_conversion(call: ast.Call) -> bool:
    """Return whether `call` is of `int` or `float`, with exactly one argument."""
    return (
        isinstance(call.func, ast.Name)
        and call.func.id in ("int", "float")
        and len(call.args) == 1
        and not (call.keywords or isinstance(call.args[0], ast.Starred))
    )


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of the functions and classes that it defines, recursively."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)
