"""Stubs of NVIDIA's libraries, on which ONNX Runtime really places nodes and refuses models.

`python tests/gpu_stubs.py DIR` installs `ort-cuda`'s environment, and prints how to run on them.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.backends.machine import ensure_interpreter
from onnx_matrix.config.project import find_project

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
_SOURCE = Path(__file__).with_suffix(".c")
_REQUIRED_DRIVER_FUNCTIONS = ("cuInit", "cuDeviceGet", "cuGetErrorString")
# The header that defines these ships with the compiler, and not with the runtime.
_DEFINES = """
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __cuda_builtin_vector_align8(tag, members) struct __align__(8) tag { members }
#define __device_builtin__
#define __host__
#define __device__
#define __CUDA_DEPRECATED
#define CUDARTAPI
"""


def _list_symbols(library, symbol_type):
    """Return the dynamic symbols of `library` whose `nm` type letter is `symbol_type`."""
    output = subprocess.run(
        ["nm", "-D", library], capture_output=True, text=True, check=True
    ).stdout
    rows = (line.split()[-2:] for line in output.splitlines())
    return {name.partition("@")[0] for row_type, name in rows if row_type == symbol_type}


def _compile_library(target, names, *flags):
    """Compile gpu_stubs.c to `target`, with a weak no-op function for each of `names`."""
    defaults_source = target.with_name("defaults.c")
    defaults_source.write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    )
    link_flags = ["-w", "-shared", "-fPIC", f"-Wl,-soname,{target.name}", "-o", target]
    subprocess.run(["cc", *link_flags, *flags, _SOURCE, defaults_source], check=True)


def build_driver(directory, names=()):
    """Build a stub driver that exports `names`, and return its directory for LD_LIBRARY_PATH.

    With STUB_CUDA=12040 it reports CUDA 12.4.
    """
    (directory / "driver").mkdir(parents=True, exist_ok=True)
    _compile_library(
        directory / "driver/libcuda.so.1", {*_REQUIRED_DRIVER_FUNCTIONS, *names}, "-DDRIVER"
    )
    return directory / "driver"


def build_interpreter(directory):
    """Build all stubs in `directory`, and return a Python that runs onnxruntime-gpu on them."""
    real_interpreter = Path(ensure_interpreter(find_backend(find_project(), "ort-cuda")))
    (packages,) = real_interpreter.parents[1].glob("lib/*/site-packages")
    undefined_symbols = _list_symbols(
        packages / "onnxruntime/capi/libonnxruntime_providers_cuda.so", "U"
    )
    build_driver(
        directory, [name for name in undefined_symbols if name[:2] == "cu" and name[2].isupper()]
    )
    (directory / "crt").mkdir(exist_ok=True)
    (directory / "crt/host_defines.h").write_text(_DEFINES)
    libraries = [
        path
        for name in ("cudart", "cublas", "cublasLt", "cudnn")
        for path in packages.glob(f"nvidia/*/lib/lib{name}.so.*")
    ]
    names = {name for path in libraries for name in _list_symbols(path, "T") if "cu" in name[:4]}
    _compile_library(
        directory / "libcudnn.so.9", names, f"-I{directory}", f"-I{packages}/nvidia/cu13/include"
    )
    launcher = directory / "python"
    launcher.write_text(
        f'#!/bin/sh\nLD_PRELOAD="{directory}/libcudnn.so.9" exec "{real_interpreter}" "$@"\n'
    )
    launcher.chmod(0o755)
    return launcher


if __name__ == "__main__":
    stub_directory = Path(sys.argv[1]).absolute()
    interpreter = build_interpreter(stub_directory)
    print(
        f"LD_LIBRARY_PATH={stub_directory}/driver onnx-matrix run ort-cuda --python {interpreter}"
    )
