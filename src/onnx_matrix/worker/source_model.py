"""An adapter that computes an exported model by calling its source, and not from its graph."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import onnx

from ..protocol.model_backend import get_required_inputs
from .source_mapping import match_parameters, select_outputs
from .user_code import (
    UserCodeError,
    convert_to_array,
    describe_type,
    load_function,
    wrap_user_errors,
)


class NumpySource:
    """A source that takes numpy arrays. `TorchSource` has the same interface."""

    def __init__(self, function: Any) -> None:
        self._function, self.signature = function, inspect.signature(function)

    def call(self, arguments: list[Any], keywords: dict[str, Any], mode: str) -> Any:
        """Return the result of the source, and no branches, since arrays are not traced."""
        if mode == "float64":
            raise UserCodeError("only a PyTorch source can be converted to float64")
        return self._function(*arguments, **keywords), [[], []]


class SourceModel:
    """Runs the source `target`, a .pt2 file or a function that returns a callable, as `model`."""

    def __init__(
        self, model: onnx.ModelProto, target: str, mode: str, ignored: Sequence[str]
    ) -> None:
        self._graph, self._mode, self._ignored = model.graph, mode, ignored
        with wrap_user_errors():
            self._source = _load_source(target)
        names = [value.name for value in get_required_inputs(model.graph)]
        self._keywords = match_parameters(names, self._source.signature)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str,
        target: str,
        digest: str,
        mode: str = "",
        ignored: Sequence[str] = (),
    ) -> SourceModel:
        """`mode` is "", "float64" or "branches". The source may lack the outputs in `ignored`."""
        return cls(model, target, mode, ignored)

    @classmethod
    def prepare_file(cls, path: str, device: str, **options: Any) -> SourceModel:
        """Prepare the model at `path`, without reading its external data."""
        return cls.prepare(onnx.load(path, "protobuf", False), device, **options)

    def run(self, inputs: list[Any]) -> list[Any]:
        """Return the source's outputs for `inputs`, in the order of the model's.

        In the mode "branches", the conditions that it meets follow, as `TorchSource` lists them.
        """
        keywords = dict(zip(self._keywords or (), inputs))
        with wrap_user_errors():
            result, branches = self._source.call([] if keywords else inputs, keywords, self._mode)
            names = [value.name for value in self._graph.output]
            outputs = [
                None if name in self._ignored else convert_to_array(value, f'its output "{name}"')
                for name, value in zip(names, select_outputs(names, self._ignored, result))
            ]
        return [*outputs, branches] if self._mode == "branches" else outputs


@functools.cache
def _load_source(target: str) -> Any:
    """Return the source that `target` names. It gets tensors if loading it imports torch."""
    if target.lower().endswith(".pt2"):
        from .torch_source import load_program

        return load_program(target)
    function = load_function(target)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UserCodeError(
            "it must take no arguments, and return a torch.nn.Module or a function"
        ) from error
    source = function()
    if "torch" in sys.modules:
        from .torch_source import wrap_source

        if wrapped := wrap_source(source):
            return wrapped
    if not callable(source):
        raise UserCodeError(
            f"its result is {describe_type(source)}. It must be a torch.nn.Module or a function."
        )
    return NumpySource(source)
