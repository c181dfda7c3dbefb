"""Prepares a model for the concrete shapes of its inputs, for an adapter that asks for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from ..protocol.model_backend import (
    InputShapes,
    get_declared_shapes,
    has_only_static_shapes,
    map_inputs_by_name,
)

KEYWORD = "input_shapes"


def takes_input_shapes(backend: Any) -> bool:
    """Return whether `backend` has the hook `needs_input_shapes`, and `prepare` can take shapes.

    A subclass may inherit the hook, and replace `prepare` with one that has no such parameter.
    """
    if not getattr(backend, "needs_input_shapes", False):
        return False
    try:
        inspect.signature(backend.prepare).bind_partial(**{KEYWORD: {}})
    except TypeError:
        return False
    return True


def prepare_model(
    backend: Any,
    prepare: Callable[..., Any],
    model: onnx.ModelProto,
    device: str,
    options: dict[str, Any],
) -> Any:
    """Return `prepare()`, or its equivalent with `input_shapes` if `backend` needs them."""
    if not takes_input_shapes(backend):
        return prepare()
    hook = backend.needs_input_shapes
    if callable(hook) and not hook(model, device, **options):
        return prepare()
    if has_only_static_shapes(model):
        return prepare(input_shapes=get_declared_shapes(model))
    if not getattr(backend, "computes", True):
        raise NotImplementedError("it needs the shapes of the inputs, and is given no inputs")
    return ShapeSpecializedModel(prepare, model)


class ShapeSpecializedModel:
    """A model that is prepared at its first call, and again whenever its inputs' shapes change."""

    def __init__(self, prepare: Callable[..., Any], model: onnx.ModelProto) -> None:
        self._prepare, self._model = prepare, model
        self._shapes: InputShapes | None = None
        self._prepared: Any = None

    def run(self, inputs: Any) -> Any:
        """Return the outputs for `inputs`, from a model that was prepared for their shapes."""
        shapes = {
            name: value.shape
            for name, value in map_inputs_by_name(self._model, inputs).items()
            if isinstance(value, np.ndarray)
        }
        if shapes != self._shapes:
            self._shapes = self._prepared = None  # Free one before the next is allocated.
            self._prepared, self._shapes = self._prepare(input_shapes=dict(shapes)), shapes
        return self._prepared.run(inputs)

    def placement(self) -> Any:
        """Return the `placement()` of the current prepared model, or None if it has none."""
        return self._prepared.placement() if hasattr(self._prepared, "placement") else None
