"""Calls to the standard operators, in terms of which those of com.microsoft are defined."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from ..registry import OPERATORS
from ..tensor import Tensor

_OPSET = 23
_get_signature = functools.cache(inspect.signature)


def call_standard(op: str, *inputs: Tensor | None, **attributes: Any) -> Any:
    """Return the result of the standard operator `op`, by default as in opset `_OPSET`."""
    function = OPERATORS[op]
    context = {"version": _OPSET, "output_count": 3, "output_names": ("a", "b", "c")}
    parameters = _get_signature(function).parameters
    declared = {name: value for name, value in context.items() if name in parameters}
    return function(*inputs, **(declared | attributes))


def has_output(output_names: Sequence[str], index: int) -> bool:
    """Return whether a node requests its optional output `index`."""
    return any(output_names[index : index + 1])


def squeeze_scalar[Parameter: (Tensor, Tensor | None)](parameter: Parameter) -> Parameter:
    """Return the optional scale or zero point `parameter`, with rank 0 if it has one element."""
    return parameter.reshape() if parameter and parameter.data.size == 1 else parameter
