"""Adapters that call the function of `--inputs` or of `--metric`. They ignore the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .user_code import (
    UserCodeError,
    convert_to_array,
    describe_type,
    load_function,
    wrap_user_errors,
)

_END = object()


class InputFunction:
    """Each run returns the next data set of the function `target` by name, and at last nothing."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items, self._index = items, -1

    @classmethod
    def prepare(cls, model: Any, device: str, target: str, digest: str) -> InputFunction:
        with wrap_user_errors():
            items = load_function(target)()
            is_one_item = isinstance(items, (Mapping, str, tuple)) or hasattr(items, "shape")
            if is_one_item or not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
                raise UserCodeError(
                    f"its result is {describe_type(items)}. It must yield each data set, or "
                    "return a list of them."
                )
            return cls(iter(items))

    def run(self, _: Any) -> list[Any]:
        self._index += 1
        with wrap_user_errors():
            if (item := next(self._items, _END)) is _END:
                return []
            values = _name_values(item)
            if not values:
                raise UserCodeError(f"item {self._index} is empty")
            arrays = {
                name: convert_to_array(value, f'"{name}" of item {self._index}')
                for name, value in values.items()
            }
        for name, array in arrays.items():
            if array.dtype != object and (array != array).any():
                raise UserCodeError(
                    f'"{name}" of item {self._index} has NaN. If that is intended, store the '
                    "data in an .npz file."
                )
        return [arrays]


def _name_values(item: Any) -> dict[str, Any]:
    """Return the values of `item` by name. It is inputs, or a pair of inputs and labels."""
    # A torch DataLoader yields a pair as a list.
    is_pair = isinstance(item, (tuple, list)) and len(item) == 2
    if is_pair and (isinstance(item, tuple) or hasattr(item[0], "keys") or _is_tensor(item[0])):
        return {**_name_inputs(item[0]), "labels": item[1]}
    return _name_inputs(item)


def _name_inputs(inputs: Any) -> dict[str, Any]:
    """Return `inputs` by name. They are a mapping, a sequence of tensors, or one tensor."""
    if isinstance(inputs, Mapping):
        return {str(name): value for name, value in inputs.items()}
    is_sequence = isinstance(inputs, (tuple, list)) and all(map(_is_tensor, inputs))
    return {f"input_{index}": x for index, x in enumerate(inputs if is_sequence else [inputs])}


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


class MetricFunction:
    """A run takes arguments by name, and returns what the function `target` makes of them."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @classmethod
    def prepare(cls, model: Any, device: str, target: str, digest: str) -> MetricFunction:
        with wrap_user_errors():
            return cls(load_function(target))

    def run(self, inputs: list[dict[str, Any]]) -> list[Any]:
        """`inputs[0]` has each argument that a metric may take, or None if the case lacks it."""
        available, arguments = inputs[0], {}
        with wrap_user_errors():
            for name, parameter in inspect.signature(self._function).parameters.items():
                is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
                if available.get(name) is not None:
                    arguments[name] = available[name]
                elif parameter.default is parameter.empty and not is_variadic:
                    raise UserCodeError(
                        f'it takes "{name}", and the case has none'
                        if name in available
                        else f'its parameter "{name}" is none of {", ".join(available)}'
                    )
            if "outputs" not in arguments:
                raise UserCodeError('it has no parameter named "outputs"')
            result = self._function(**arguments)
            values = convert_to_array(
                list(result) if isinstance(result, Iterator) else result, "its result"
            )
        if values.dtype.kind not in "biuf" or values.ndim > 1 or not values.size:
            raise UserCodeError(
                f"its result is {describe_type(result)}, with the shape {list(values.shape)}. It "
                "must be a number, or a list with a number for each sample."
            )
        if not np.isfinite(values).all():
            raise UserCodeError("it returned NaN or an infinity")
        return [values.astype(np.float64)]
