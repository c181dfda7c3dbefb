"""Records where a PyTorch model's Python code depends on the values or sizes of its inputs.

A tracing exporter keeps only what happened there for its example.
"""

from __future__ import annotations

import ast
import builtins
import functools
import linecache
import math
import operator
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .conversions import intercept_conversions
from .user_code import is_installed_file

_CONDITIONS = {"__bool__", "is_nonzero", "equal", "allclose"}
_READS = {"item", "tolist", "numpy", "__int__", "__float__", "__index__"}
_SIZE_READS = {"size", "numel"}
_TORCH_DIRECTORY = Path(torch.__file__).parent
_COMPARISONS = ("__eq__", "__ne__", "__gt__", "__ge__", "__lt__", "__le__")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_MAX_STEP_COUNT = 8  # A longer calculation, such as a running sum, counts as a size of its own.
_get_plain_length = len


class BranchRecorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Collects `branches` on the tensors in `inputs`, and on those that are computed from them.

    Each is a location, whether that is in an installed package, and "True", "False" or, if a
    number was read, "". Each of `size_tests` is a location, which evaluation of a comparison there
    it is, a size of such a tensor, and the steps from that size to the outcome, as in `_Size`.
    """

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.branches: set[tuple[str, bool, str]] = set()
        self.size_tests: list[tuple[str, str, int, Any]] = []
        self._evaluation_counts: Counter[tuple[str, int]] = Counter()
        self._dependent = WeakIdKeyDictionary(dict.fromkeys(_list_tensors(inputs)))
        self._exit_stack = ExitStack()

    def __enter__(self) -> Any:
        self._exit_stack.enter_context(intercept_conversions(_convert_number))
        # The built-in function converts whatever `__len__` returns to a plain int.
        builtins.len = self._get_length
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        builtins.len = _get_plain_length
        self._exit_stack.close()
        super().__exit__(*exception)

    def _get_length(self, value: Any, /) -> int:
        """Return `len(value)`, as a size if `value` depends on the inputs."""
        length = _get_plain_length(value)
        is_dependent = isinstance(value, torch.Tensor) and value in self._dependent
        return _Size.wrap(length, self) if is_dependent else length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if any(tensor in self._dependent for tensor in _list_tensors([args, kwargs])):
            written = args[0] if name == "__setitem__" else result
            self._dependent.update(dict.fromkeys(_list_tensors(written)))
            if name in _CONDITIONS or name in _READS:
                self._record_branch(str(result) if name in _CONDITIONS else "")
            if isinstance(result, torch.Size):
                return torch.Size([_Size.wrap(size, self) for size in result])
            if name in _SIZE_READS:
                return _Size.wrap(result, self)
        return result

    def record_size_test(self, size: _Size, name: str, constant: float, frame: FrameType) -> None:
        """Add the comparison `name` to `size_tests`, if `frame` is at a condition of the user's."""
        path, line = frame.f_code.co_filename, frame.f_lineno
        if line in _find_condition_lines(path):
            key = (f"{Path(path).name} line {line}", frame.f_lasti)
            self._evaluation_counts[key] += 1  # Each layer may call the line with another size.
            evaluation = f"{frame.f_lasti} {self._evaluation_counts[key]}"
            steps = (*size.steps, (name, constant))
            self.size_tests.append((key[0], evaluation, size.origin, steps))

    def _record_branch(self, outcome: str) -> None:
        """Add the innermost line outside torch, unless it only validates something."""
        frame = sys._getframe(2)
        while frame.f_back and (
            frame.f_code is _convert_number.__code__
            or Path(frame.f_code.co_filename).is_relative_to(_TORCH_DIRECTORY)
        ):
            frame = frame.f_back
        path, line = frame.f_code.co_filename, frame.f_lineno
        if Path(path).is_file() and line not in _find_validation_lines(path):
            self.branches.add((f"{Path(path).name} line {line}", is_installed_file(path), outcome))


class _Size:
    """A function of a size, which tells `recorder` when it is compared with a constant.

    It is the size `origin` after `steps`. Each is the name of a method and its operand, or the name
    of a unary function of numpy and None.
    """

    recorder: BranchRecorder
    origin: int
    plain: Any  # Its value, as an int or a float.
    steps: tuple[tuple[str, float | None], ...] = ()

    @staticmethod
    def wrap(value: Any, recorder: BranchRecorder) -> Any:
        """Return `value` as a size of `recorder` if it is an int, and else unchanged."""
        if type(value) is not int:
            return value
        size = _IntSize(value)
        size.recorder, size.origin, size.plain = recorder, value, value
        return size

    def derive(self, value: Any, name: str, operand: float | None = None) -> Any:
        """Return `value`, which the step `name` with `operand` has computed from this size."""
        if type(value) not in (int, float) or len(self.steps) >= _MAX_STEP_COUNT:
            return _Size.wrap(value, self.recorder)
        size = _IntSize(value) if type(value) is int else _FloatSize(value)
        size.recorder, size.origin, size.plain = self.recorder, self.origin, value
        size.steps = (*self.steps, (name, operand))
        return size

    def __bool__(self) -> bool:
        self.recorder.record_size_test(self, "__ne__", 0, sys._getframe(1))
        return bool(self.plain)

    def __neg__(self) -> Any:
        return self.derive(-self.plain, "__mul__", -1)

    def __abs__(self) -> Any:
        return self.derive(abs(self.plain), "abs")

    def __divmod__(self, other: Any) -> Any:
        if type(other) not in (int, float):
            return self.plain.__divmod__(other)
        return operator.floordiv(self, other), operator.mod(self, other)

    def __floor__(self) -> Any:
        return self.derive(math.floor(self.plain), "floor")

    def __ceil__(self) -> Any:
        return self.derive(math.ceil(self.plain), "ceil")

    def __trunc__(self) -> Any:
        return self.derive(math.trunc(self.plain), "trunc")

    def __round__(self, ndigits: int | None = None) -> Any:
        result = round(self.plain, ndigits)
        return self.derive(result, "rint") if ndigits is None else result

    def __hash__(self) -> int:
        return hash(self.plain)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A module that has stored a size is copied without the recorder.
        return type(self.plain), (self.plain,)


class _IntSize(_Size, int):  # type: ignore[misc]
    """A `_Size` whose value is an int."""

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count) if type(count) is int else self.plain.__lshift__(count)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count) if type(count) is int else self.plain.__rshift__(count)


class _FloatSize(_Size, float):  # type: ignore[misc]
    """A `_Size` whose value is a float."""


def _convert_number(number_type: Any, value: Any) -> Any:
    """Return `number_type(value)`, as a size if `value` is one."""
    result = number_type(value)
    if not isinstance(value, _Size) or number_type not in (int, float):
        return result
    if isinstance(value, number_type):
        return value
    return value.derive(result, "trunc")  # That changes no int.


def _make_comparison(name: str) -> Any:
    """Return the method `name` of `_Size`, which records a comparison with a constant."""

    def compare(self: _Size, other: Any) -> Any:
        constant = other.item() if isinstance(other, np.number) else other
        if type(constant) in (int, float):
            self.recorder.record_size_test(self, name, constant, sys._getframe(1))
        return getattr(self.plain, name)(other)

    return compare


def _make_arithmetic(name: str) -> Any:
    """Return the method `name` of `_Size`, whose result is a size too."""

    def calculate(self: _Size, other: Any) -> Any:
        # A modulus counts as a constant even if it is a size, such as that of a window.
        is_constant = type(other) in (int, float) or name == "__mod__"
        operand = other.plain if isinstance(other, _Size) else other
        # The methods of int leave a float operand to that operand's reflected method.
        value = float(self.plain) if type(operand) is float else self.plain
        result = getattr(value, name)(operand)
        if is_constant and type(operand) in (int, float):
            return self.derive(result, name, operand)
        return _Size.wrap(result, self.recorder)

    return calculate


for _name in _COMPARISONS:
    setattr(_Size, _name, _make_comparison(_name))
for _name in (f"__{prefix}{stem}__" for stem in _ARITHMETIC for prefix in ("", "r")):
    setattr(_Size, _name, _make_arithmetic(_name))


def _list_tensors(value: Any) -> list[Any]:
    return [item for item in tree_leaves(value) if isinstance(item, torch.Tensor)]


@functools.cache
def _find_validation_lines(path: str) -> set[int]:
    """Return the lines of `path` with an assertion, or a condition that only raises or logs."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse("".join(linecache.getlines(path)))):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _is_validation(node)):
            lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return lines


@functools.cache
def _find_condition_lines(path: str) -> set[int]:
    """Return the lines of `path` that choose a branch, if it is a file of the user's own."""
    if not Path(path).is_file() or is_installed_file(path):
        return set()
    return {
        line
        for node in ast.walk(ast.parse("".join(linecache.getlines(path))))
        for condition in _list_conditions(node)
        for line in range(condition.lineno, (condition.end_lineno or condition.lineno) + 1)
    } - _find_validation_lines(path)


def _list_conditions(node: ast.AST) -> list[Any]:
    """Return the children of `node` that are conditions. An exporter may trace `min` or `max`."""
    if isinstance(node, (ast.If, ast.IfExp, ast.While)):
        return [node.test]
    if isinstance(node, ast.comprehension):
        return node.ifs
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Return)):
        return [node.value] if isinstance(node.value, (ast.Compare, ast.BoolOp)) else []
    # Python 3.9 lacks the class of a `case`.
    return [x for name in ("pattern", "guard") if (x := getattr(node, name, None))]


def _is_validation(node: ast.If) -> bool:
    """Return whether `node` can change no result, as its body raises or only writes messages."""
    if isinstance(node.body[-1], ast.Raise):
        return True
    return not node.orelse and all(
        ast.unparse(statement).startswith(("print(", "warnings.", "logger.", "logging."))
        for statement in node.body
    )
