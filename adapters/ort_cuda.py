"""Sets up ONNX Runtime's providers for NVIDIA GPUs: their libraries, precision and allocator."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort

_POISON_BYTE = 0x5A


@functools.cache
def load_libraries() -> None:
    """Load the libraries of NVIDIA's pip packages, which are not on the loader's search path.

    Releases before 1.21 have no `preload_dlls` for this.
    """
    if hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
        return
    library_names = (
        "cudart",
        "nvJitLink",
        "nvrtc",
        "cublasLt",
        "cublas",
        "cufft",
        "curand",
        "cudnn",
    )
    for name in library_names:
        for path in Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/lib{name}.so.*"):
            with suppress(OSError):  # The provider's error will name what is missing.
                ctypes.CDLL(str(path))


@functools.cache
def load_tensorrt_libraries() -> None:
    """Load TensorRT from its pip package, if there is one. `preload_dlls` does not cover it.

    Raise RuntimeError if a library that the provider links is missing.
    """
    provider_path = Path(ort.__file__).with_name("capi") / "libonnxruntime_providers_tensorrt.so"
    if not provider_path.is_file():
        return
    # The major release is part of each name, and depends on the build.
    pattern = rb"\0(libnv(?:infer|infer_plugin|onnxparser)\.so\.\d+)(?=\0)"
    names = sorted({name.decode() for name in re.findall(pattern, provider_path.read_bytes())})
    for name in names:
        path = Path(sysconfig.get_path("purelib"), "tensorrt_libs", name)
        try:
            ctypes.CDLL(str(path) if path.is_file() else name)
        except OSError as error:
            package = f"tensorrt-cu{get_cuda_version().partition('.')[0] or 13}-libs"
            raise RuntimeError(
                f"TensorRT does not load ({error}). Add {package}=={name.rpartition('.')[2]}.* to "
                f"`requirements`, or put the directory of {name} on LD_LIBRARY_PATH."
            ) from error


def is_tf32_allowed() -> bool:
    """Return whether NVIDIA's libraries may compute float32 products in TF32."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def get_cuda_version() -> str:
    """Return the CUDA version that this build is for, or "" if it does not report one."""
    return str(getattr(ort, "cuda_version", "") or "")


def make_provider_options(device_index: int, user_options: dict[str, Any]) -> dict[str, Any]:
    """Return `user_options` with defaults that select `device_index` and turn TF32 off."""
    # TF32 rounds the inputs of every matrix product to 10 bits, which changes verdicts.
    options = {"device_id": device_index, "use_tf32": 0, **user_options}
    if str(options["use_tf32"]).lower() in ("0", "false"):
        # TensorRT has no other switch. The CUDA provider retries with TF32 on when no cuDNN plan
        # builds, which this prevents too.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return options


@functools.cache
def make_poisoning_allocator() -> tuple[dict[str, str], object]:
    """Return the provider options and the callback of an allocator that poisons new GPU memory.

    It fills memory as MALLOC_PERTURB_ does, and the options are empty unless that variable is set.
    The callback must stay alive while the options are in use.
    """
    runtime = ctypes.CDLL(None)
    with suppress(OSError):
        if not hasattr(runtime, "cudaMalloc"):
            runtime = ctypes.CDLL(f"libcudart.so.{get_cuda_version().partition('.')[0]}")
    if "MALLOC_PERTURB_" not in os.environ or not hasattr(runtime, "cudaMalloc"):
        return {}, None

    def allocate(size: int) -> int | None:
        """Return the address of `size` poisoned bytes on the GPU, or None on failure."""
        block = ctypes.c_void_p()
        if runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(size)):
            return None
        runtime.cudaMemset(block, _POISON_BYTE, ctypes.c_size_t(size))
        runtime.cudaDeviceSynchronize()  # The provider's streams do not wait for the default one.
        return block.value

    callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(allocate)
    functions = {"gpu_external_alloc": callback, "gpu_external_free": runtime.cudaFree}
    addresses = {
        key: str(ctypes.cast(function, ctypes.c_void_p).value)
        for key, function in functions.items()
    }
    return addresses, callback


def check_cudnn() -> None:
    """Raise RuntimeError if cuDNN 9 does not load.

    The provider starts without cuDNN, and then refuses every convolution as a missing kernel.
    """
    if get_cuda_version().startswith("11"):
        return  # Such a build is linked to cuDNN 8, and does not load without it.
    library = ctypes.CDLL(None)
    try:
        if not hasattr(library, "cudnnCreate"):
            library = ctypes.CDLL("libcudnn.so.9")
        handle = ctypes.c_void_p()
        if status := library.cudnnCreate(ctypes.byref(handle)):
            raise OSError(f"cudnnCreate gives the status {status}")
        library.cudnnDestroy(handle)
        # Each of these calls loads one of cuDNN's sublibraries.
        for sublibrary in ("Graph", "Ops", "Cnn", "Adv"):
            if status := getattr(library, f"cudnn{sublibrary}VersionCheck")():
                raise OSError(f"cudnn{sublibrary}VersionCheck gives the status {status}")
    except (OSError, AttributeError) as error:
        package = f"nvidia-cudnn-cu{get_cuda_version().partition('.')[0] or 13}"
        raise RuntimeError(
            f"cuDNN 9 is missing or broken ({error}). Install {package} beside the runtime, and "
            "take any other cuDNN off LD_LIBRARY_PATH. To have an environment of onnx-matrix "
            "installed anew, run: onnx-matrix cache clear"
        ) from error
