"""Calls a PyTorch module, function or exported program for inference, on numpy arrays."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map, tree_unflatten

from .torch_branches import BranchRecorder
from .user_code import UserCodeError


class TorchSource:
    """The callable `function`, whose parameters are those of `signature`."""

    def __init__(self, function: Any, signature: inspect.Signature) -> None:
        self._function, self.signature = function, signature
        is_module = isinstance(function, torch.nn.Module)
        weights = [x for x in (function.parameters() if is_module else ()) if x.is_floating_point()]
        self._dtype = weights[0].dtype if weights else None
        self._device = weights[0].device if weights else torch.device("cpu")

    def call(self, arguments: list[Any], keywords: dict[str, Any], mode: str) -> Any:
        """Return the result of the source and, in the `mode` "branches", two lists of conditions.

        They are the `branches` and the `size_tests` of a `BranchRecorder`.
        """
        function, dtype = self._function, torch.float64 if mode == "float64" else self._dtype
        is_module = isinstance(function, torch.nn.Module)
        if mode == "float64" and is_module:
            function = self._float64_module
        arguments, keywords = tree_map(
            functools.partial(self._convert_input, dtype), (arguments, keywords)
        )
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            # A function's modules cannot be listed, so each leaves training mode as it is called.
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(_set_eval))
            if mode == "float64" and not is_module:
                stack.enter_context(_Float64Mode())
            if mode != "branches":
                return function(*arguments, **keywords), [[], []]
            if "torch._dynamo" in sys.modules:  # It cannot compile the recorder, and loads slowly.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            recorder = stack.enter_context(BranchRecorder([arguments, keywords]))
            result = function(*arguments, **keywords)
            return result, [sorted(recorder.branches), recorder.size_tests]

    @functools.cached_property
    def _float64_module(self) -> Any:
        return copy.deepcopy(self._function).double()

    def _convert_input(self, dtype: Any, value: Any) -> Any:
        """Return an array `value` as a tensor. Floats get `dtype`, or else 32 bits or more."""
        if not isinstance(value, np.ndarray) or value.dtype == object:
            return value
        is_narrow_float = "float" in value.dtype.name and value.itemsize < 4
        tensor = torch.from_numpy(value.astype(np.float32) if is_narrow_float else value.copy())
        if dtype and tensor.is_floating_point() and tensor.dtype != torch.float64:
            tensor = tensor.to(dtype)
        return tensor.to(self._device)


class _Float64Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Widens each float32 operand and result, for a function whose weights cannot be listed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen_tensor, (args, kwargs or {}))
        return _widen_tensor(func(*args, **kwargs))


def _widen_tensor(value: Any) -> Any:
    is_float32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
    return value.double() if is_float32 else value


class _FlatProgram(torch.nn.Module):  # type: ignore[misc]
    """An exported program that takes its input tensors in order, however it nests them."""

    def __init__(self, program: Any) -> None:
        super().__init__()
        self.program, self._input_spec = program.module(), program.call_spec.in_spec
        arguments = [
            x.arg for x in program.graph_signature.input_specs if x.kind.name == "USER_INPUT"
        ]
        self._names = [item.name for item in arguments]
        self._constants = {x.name: x.value for x in arguments if hasattr(x, "value")}
        self.input_names = [name for name in self._names if name not in self._constants]

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        values = {**self._constants, **dict(zip(self.input_names, arguments)), **keywords}
        nested = tree_unflatten([values[name] for name in self._names], self._input_spec)
        return self.program(*nested[0], **nested[1])


def load_program(path: str) -> TorchSource:
    """Return the program that `torch.export.save` wrote to `path`."""
    return _wrap_program(torch.export.load(path))


def wrap_source(source: Any) -> TorchSource | None:
    """Return `source` in evaluation mode, or None if it cannot be called."""
    if isinstance(source, torch.export.ExportedProgram):
        return _wrap_program(source)
    if isinstance(source, torch.jit.ScriptModule):
        names = [argument.name for argument in source.forward.schema.arguments[1:]]
        return TorchSource(source.eval(), _make_signature(names))
    if isinstance(source, torch.nn.Module):
        return TorchSource(source.eval(), inspect.signature(source.forward))
    return TorchSource(source, inspect.signature(source)) if callable(source) else None


def _wrap_program(program: Any) -> TorchSource:
    """Return the exported `program`. Raise UserCodeError if it was exported in training mode."""
    for node in program.graph.nodes:
        if schema := getattr(node.target, "_schema", None):
            values = {**dict(zip((x.name for x in schema.arguments), node.args)), **node.kwargs}
            updates_statistics = values.get("training") and values.get("running_mean") is not None
            if updates_statistics or (values.get("train") and values.get("p")):
                raise UserCodeError(
                    f"it was exported in training mode, as its {node.name} shows. Call eval() "
                    "before torch.export.export."
                )
    module = _FlatProgram(program)
    return TorchSource(module, _make_signature(module.input_names))


def _make_signature(names: list[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in names])


def _set_eval(module: Any, _: Any) -> None:
    module.training = False
