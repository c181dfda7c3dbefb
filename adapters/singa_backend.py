"""Apache SINGA, through its ONNX backend `sonnx`."""

from __future__ import annotations

import collections
import collections.abc
import sys
import types
from typing import Any

import onnx
import onnx.utils
from model_backend import ModelBackend, has_only_plain_tensors, map_inputs_by_name
from onnx.backend.base import BackendRep

# `singa.sonnx` uses three names that Python and onnx have since dropped. polish_model checked a
# model, inferred its shapes and optimised it; here it does the first two.
collections.Iterable = collections.abc.Iterable  # type: ignore[attr-defined]
onnx.optimizer = sys.modules["onnx.optimizer"] = types.ModuleType("onnx.optimizer")  # type: ignore[attr-defined]
onnx.utils.polish_model = onnx.shape_inference.infer_shapes  # type: ignore[attr-defined]

from singa import sonnx  # noqa: E402

OPERATORS = sorted(sonnx.SingaBackend._rename_operators)


class SingaRep(BackendRep):
    """A model converted to SINGA's operators."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        self.model, self.converted = model, sonnx.prepare(model, device)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        return tuple(self.converted.run(list(map_inputs_by_name(self.model, inputs).values())))


class SingaBackend(ModelBackend):
    """Apache SINGA, which takes no options."""

    option_types: dict[str, type] = {}
    refusal_pattern = (
        r"(?i)\b(not support(ed)?|not implemented|only (supports?|implemented)|unsupported)\b"
    )

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> SingaRep:
        return SingaRep(model, device)

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether the inputs and outputs of `model` are all tensors of numpy's types.

        sonnx converts each with `astype`, which would take the bits of a float8 for its value.
        """
        return has_only_plain_tensors(model)
