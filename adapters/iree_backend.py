"""IREE: `prepare` imports and compiles the model, and `run` loads and calls the module."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from typing import Any

import numpy as np
import onnx
from iree import runtime
from iree.compiler import ir
from iree.compiler.extras import onnx_importer
from iree.compiler.tools.binaries import find_tool
from model_backend import (
    InputShapes,
    ModelBackend,
    OptionError,
    bind_input_shapes,
    has_unknown_rank,
    make_probe_model,
    map_inputs_by_name,
    require_choice,
)
from onnx.backend.base import BackendRep

_HAL_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "bfloat16": "BFLOAT_16",
    **{f"float{bits}": f"FLOAT_{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"INT_{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{
        f"float8_e{kind.replace('_', '')}": f"FLOAT_8_E{kind.upper()}"
        for kind in ("4m3_fn", "4m3_fnuz", "5m2", "5m2_fnuz")
    },
}


class IreeRep(BackendRep):
    """A model compiled to IREE's bytecode."""

    def __init__(self, model: onnx.ModelProto, compiled: bytes, driver: str) -> None:
        self.model, self.compiled, self.config = model, compiled, runtime.Config(driver)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Load the compiled module, call it on `inputs`, and return its outputs."""
        config, feeds = self.config, map_inputs_by_name(self.model, inputs)
        module = runtime.VmModule.copy_buffer(config.vm_instance, self.compiled)
        context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
        arguments, results = runtime.VmVariantList(len(feeds)), runtime.VmVariantList(1)
        for array in feeds.values():
            arguments.push_ref(self._convert_to_iree(array))
        name = next(name for name in module.function_names if not re.search(r"^__|\$async$", name))
        context.invoke(module.lookup_function(name), arguments, results)
        views = [
            results.get_as_object(index, runtime.HalBufferView) for index in range(len(results))
        ]
        return tuple(map(_convert_from_iree, views, self.model.graph.output))

    def _convert_to_iree(self, array: Any) -> Any:
        """Copy `array` to a buffer view on the device."""
        return self.config.device.allocator.allocate_buffer_copy(
            memory_type=runtime.MemoryType.DEVICE_LOCAL | runtime.MemoryType.HOST_VISIBLE,
            allowed_usage=runtime.BufferUsage.DEFAULT | runtime.BufferUsage.MAPPING,
            device=self.config.device,
            buffer=np.array(array, order="C").view(f"u{array.itemsize}"),
            element_type=getattr(runtime.HalElementType, _HAL_ELEMENT_TYPES[array.dtype.name]),
        )


class IreeBackend(ModelBackend):
    """Options: `compiler_flags`, `runtime_flags`, `driver` and `static_shapes`."""

    option_types = {
        "compiler_flags": list,
        "runtime_flags": list,
        "driver": str,
        "static_shapes": bool,
    }
    _runtime_flags: list[str] | None = None
    refusal_pattern = r"failed to legalize|\b(?i:unsupported|not supported|unimplemented)\b"

    @classmethod
    def check_options(cls, device: str, **options: Any) -> None:
        """Raise ValueError if IREE rejects the driver, a runtime flag or a compiler flag."""
        require_choice(
            "driver",
            options.get("driver", "local-sync").partition(":")[0],
            runtime.query_available_drivers(),
        )
        flags = options.get("runtime_flags", [])
        if IreeBackend._runtime_flags not in (None, flags):
            raise OptionError("runtime_flags apply to the whole process. Set them in `options`.")
        IreeBackend._runtime_flags = flags
        runtime.flags.parse_flags(*map(str, flags))  # Raises ValueError for an unknown flag.
        process = cls._run_compiler(make_probe_model(), map(str, options.get("compiler_flags", ())))
        if process.returncode > 0:
            message = process.stderr.decode(errors="replace").strip()[:500]
            raise OptionError(f"iree-compile rejects the compiler_flags: {message}")

    @classmethod
    def needs_input_shapes(cls, model: onnx.ModelProto, device: str, **options: Any) -> bool:
        """Return whether to compile for concrete shapes. IREE needs the rank of each input."""
        return options.get("static_shapes") or has_unknown_rank(model)

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        input_shapes: InputShapes | None = None,
        **options: Any,
    ) -> IreeRep:
        """Compile `model`. Raise RuntimeError with the compiler's first error if that fails."""
        model = bind_input_shapes(model, input_shapes)
        process = cls._run_compiler(model, options.get("compiler_flags", ()))
        if process.returncode:
            stderr = process.stderr.decode(errors="replace")
            if process.returncode < 0:
                # Die by the same signal, so that the outcome is `crash`.
                print(stderr[:1500], file=sys.stderr, flush=True)
                os.kill(os.getpid(), -process.returncode)
            raise RuntimeError(next(iter(re.findall(r"error: (.*)", stderr)), stderr)[:500])
        return IreeRep(model, process.stdout, options.get("driver", "local-sync"))

    @classmethod
    def convert(cls, model: onnx.ModelProto) -> bytes:
        """Return the model as MLIR, as `iree-import-onnx` writes it."""
        info = onnx_importer.ModelInfo(onnx.shape_inference.infer_shapes(model, data_prop=True))
        module = info.create_module(context=ir.Context()).operation
        onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
        module.verify()
        return str(module.get_asm(assume_verified=True)).encode()

    @classmethod
    def describe(cls, device: str, **options: Any) -> dict[str, Any]:
        """Apply the runtime flags, open the device, and return the driver's name."""
        runtime.flags.parse_flags(*options.get("runtime_flags", ()))
        driver = options.get("driver", "local-sync")
        runtime.Config(driver)  # It raises if there is no such device.
        return {"driver": driver}

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
        """Return whether each input and output is a tensor with a byte-sized IREE element type."""
        return all(
            _get_dtype(value).name in _HAL_ELEMENT_TYPES
            for value in (*model.graph.input, *model.graph.output)
        )

    @classmethod
    def _run_compiler(
        cls, model: onnx.ModelProto, flags: Any
    ) -> subprocess.CompletedProcess[bytes]:
        """Run iree-compile on `model` with `flags`. Its stdout is the bytecode."""
        command = [find_tool("iree-compile"), "-", *flags]
        return subprocess.run(command, input=cls.convert(model), capture_output=True)


def _get_dtype(value: onnx.ValueInfoProto) -> Any:
    """Return the dtype of the tensor `value`, or the object dtype if it is not a tensor."""
    element_type = value.type.tensor_type.elem_type or onnx.TensorProto.STRING
    return onnx.helper.tensor_dtype_to_np_dtype(element_type)


def _convert_from_iree(view: Any, value_info: onnx.ValueInfoProto) -> Any:
    """Copy the buffer `view` to an array.

    IREE's integers are signless, so the dtype comes from `value_info` if its element type matches
    the buffer's.
    """
    dtype = _get_dtype(value_info)
    if view.element_type != int(getattr(runtime.HalElementType, _HAL_ELEMENT_TYPES[dtype.name])):
        dtype = runtime.HalElementType.map_to_dtype(view.element_type)
    if 0 in view.shape:
        return np.empty(view.shape, dtype)
    return np.array(view.map().asarray(view.shape, np.dtype(f"u{dtype.itemsize}"))).view(dtype)
