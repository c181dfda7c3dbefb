"""PyTorch, through onnx2pytorch."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Some containers turn TF32 on, despite PyTorch's flags.

import numpy as np
import onnx
import torch
from model_backend import ModelBackend, infer_option_types, map_inputs_by_name
from onnx.backend.base import BackendRep
from onnx2pytorch import ConvertModel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# onnx2pytorch computes these on Python lists, whatever the device of their tensors.
_PYTHON_OPERATORS = {"TfIdfVectorizer"}


class _KernelTracer(TorchDispatchMode):  # type: ignore[misc]
    """Records each kernel that PyTorch runs, and whether it used a tensor on the GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.kernel_placement: set[tuple[str, str, bool]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        tensors = [item for item in tree_leaves([args, result]) if isinstance(item, torch.Tensor)]
        is_computation = not func.is_view and name != "_to_copy"
        if is_computation and any(tensor.ndim for tensor in tensors):
            self.kernel_placement.add(("", name, any(tensor.is_cuda for tensor in tensors)))
        return result


class TorchRep(BackendRep):
    """A model converted to a PyTorch module on `device`."""

    def __init__(self, model: onnx.ModelProto, device: torch.device, **options: Any) -> None:
        self.model, self.device = model, device
        # Not eval(): in that mode the converted InstanceNormalization stops normalising.
        self.module = ConvertModel(model, **options).to(device)
        self.is_traced = device.type != "cpu"  # The worker turns this off for timing.
        self.kernel_placement: list[tuple[str, str, bool]] | None = None

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Run the model on `inputs`, and return its outputs as arrays."""
        feeds = map_inputs_by_name(self.model, inputs)
        tensors = [_convert_to_torch(feeds[name], self.device) for name in self.module.input_names]
        with torch.no_grad():
            outputs = self._run_traced(tensors) if self.is_traced else self._run_untraced(tensors)
        return tuple(
            map(_convert_to_numpy, [outputs] if len(self.model.graph.output) == 1 else outputs)
        )

    def placement(self) -> list[tuple[str, str, bool]] | None:
        """Return ("", kernel, is on the GPU) for the last traced run, or None if there was none."""
        return self.kernel_placement

    def _run_untraced(self, tensors: list[Any]) -> Any:
        """Call the module on `tensors`, with its device as the default device."""
        with nullcontext() if self.device.type == "cpu" else self.device:
            return self.module(*tensors)

    def _run_traced(self, tensors: list[Any]) -> Any:
        """Call the module on `tensors`, and record where each kernel ran."""
        with self.device, _KernelTracer() as tracer:
            outputs = self.module(*tensors)
        are_outputs_on_gpu = all(
            getattr(item, "is_cuda", item is None) for item in tree_leaves(outputs)
        )
        python_operators = {node.op_type for node in self.model.graph.node} & _PYTHON_OPERATORS
        self.kernel_placement = sorted(
            {
                *tracer.kernel_placement,
                ("", "output", are_outputs_on_gpu),
                *(("", op, False) for op in python_operators),
            }
        )
        return outputs


class TorchBackend(ModelBackend):
    """Options are the keyword parameters of onnx2pytorch's ConvertModel."""

    option_types = infer_option_types(ConvertModel)
    refusal_pattern = (
        r"not implemented for|is not supported in pytorch|Unsupported image file"
        r"|does not import the default ONNX domain"
    )

    @classmethod
    def is_fork_safe(cls, device: str, **options: Any) -> bool:
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> TorchRep:
        # TF32 rounds the inputs of every matrix product to 10 bits, which changes verdicts.
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        return TorchRep(model, torch.device(device.lower()), **options)

    @classmethod
    def set_threads(cls, count: int) -> None:
        torch.set_num_threads(count)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether PyTorch can compute on `device`."""
        try:
            return bool(torch.ones(1, device=device.lower()).sum().item())
        except Exception:
            return False

    @classmethod
    def describe(cls, device: str, **_: Any) -> dict[str, Any]:
        """Return the CPU's instruction set, or the versions of CUDA and cuDNN."""
        if device == "CPU":
            return {"instructions": torch.backends.cpu.get_cpu_capability()}
        torch.ones(1, device=device.lower())  # Raises an error that names what is missing.
        return {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(), "tf32": "off"}


def _convert_to_torch(value: Any, device: torch.device) -> Any:
    """Copy the arrays in `value` to `device`. Raise NotImplementedError for a sub-byte type."""
    if isinstance(value, list):
        return [_convert_to_torch(item, device) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype == object:
        return value  # onnx2pytorch keeps strings in numpy.
    if value.dtype.type.__module__ == "numpy":
        return torch.from_numpy(value.copy()).to(device)
    if not value.dtype.name.startswith(("bfloat16", "float8")):
        raise NotImplementedError(f"PyTorch has no tensors of {value.dtype.name} to compute with")
    bits = torch.from_numpy(value.view(f"int{8 * value.itemsize}").copy())
    return bits.view(getattr(torch, value.dtype.name)).to(device)


def _convert_to_numpy(value: Any) -> Any:
    """Convert the tensors and strings in `value` to arrays."""
    if isinstance(value, (list, tuple)):
        return [_convert_to_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return np.array(value, dtype=object) if isinstance(value, str) else value
    name = str(value.dtype).removeprefix("torch.")
    if not name.startswith(("bfloat16", "float8")):
        return value.numpy(force=True)
    import ml_dtypes  # An environment with an old onnx may lack it.

    bits = value.view(getattr(torch, f"int{8 * value.element_size()}"))
    return bits.numpy(force=True).view(getattr(ml_dtypes, name))
