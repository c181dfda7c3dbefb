"""Provide what a backend needs from the machine: interpreter, variables, GPU and workers."""

import ctypes
import locale
import os
import re
import shutil
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from packaging.version import Version

from onnx_matrix.backends.backend import Backend
from onnx_matrix.cases.case import Case, Cost, FileSource
from onnx_matrix.config.project import find_project_root
from onnx_matrix.system.cache import build_once, get_cache_directory
from onnx_matrix.system.cgroups import get_memory_limit, get_processor_count
from onnx_matrix.system.environments import (
    EnvironmentSpec,
    check_system_packages,
    ensure_node_modules,
)
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.processes import get_isolated_variables
from onnx_matrix.system.snapshots import take_snapshot

GB = 2**30
# Enough for a context, cuDNN's workspaces and the largest official model.
_GPU_MEMORY_PER_WORKER = 4 * GB
# A GPU time-slices between processes, so more workers do not add throughput.
_MAX_GPU_WORKERS = 4
_MEMORY_PER_WORKER = 2 * GB
# In operator cases. A user's model is also checked, and computed by the reference.
_WORK_PER_EXTRA_WORKER, _WORK_PER_MODEL_FILE = 150, 15
_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
)
_LOCALE_LOCK = threading.Lock()  # The locale belongs to the whole process.
_MALLOC_TUNABLES = {
    "tcache_count": 0,  # This cache would return small blocks that are not poisoned.
    # The rest stop the heap from being returned to the kernel, and zeroed, after each case.
    "hugetlb": 1,
    "mmap_threshold": 32 << 20,
    "trim_threshold": 64 << 20,
    "top_pad": 16 << 20,
}
# These poison allocated memory, so that a read of uninitialized memory cannot pass by chance.
MEMORY_POISONING_VARIABLES = {
    "MALLOC_PERTURB_": "165",
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{key}={value}" for key, value in _MALLOC_TUNABLES.items()
    ),
}


class Gpu(NamedTuple):
    """An NVIDIA GPU and its driver. `memory` is in bytes."""

    name: str
    driver: str
    memory: int
    cuda: int  # The newest major release that the driver can run.


def ensure_interpreter(backend: Backend) -> str:
    """Return the path of the Python interpreter of `backend`, installing its packages if needed."""
    if backend.interpreter:
        # Not resolved: a virtualenv's python is a link, whose target is outside the virtualenv.
        if executable := shutil.which(backend.interpreter):
            return str(Path(executable).absolute())
        raise RunError(
            f'there is no interpreter "{backend.interpreter}". Give the path of a python program.'
        )
    backend.check_release(backend.pinned_version)
    if not backend.requirements:
        check_system_packages(backend.name, backend.system)
        return sys.executable
    backend = pin_sources(backend)
    return _make_environment_spec(backend).ensure_installed(backend.snapshots, is_pinned=True)[0]


def pin_sources(backend: Backend) -> Backend:
    """Build the current source trees of `backend`, and return a backend bound to that build.

    A later edit of a tree then has no effect on the workers of the returned backend.
    """
    if backend.snapshots or not backend.source_trees:
        return backend
    find_required_gpu(backend)
    snapshots = [take_snapshot(tree, find_project_root()) for tree in backend.source_trees]
    _, built_snapshots = _make_environment_spec(backend).ensure_installed(snapshots)
    return replace(backend, snapshots=built_snapshots)


def _make_environment_spec(backend: Backend) -> EnvironmentSpec:
    """Return the specification of the virtualenv of `backend`."""
    return EnvironmentSpec(
        backend.name,
        [*backend.requirements, "onnx"],  # The worker needs it, and numpy with it.
        backend.pins,
        backend.python,
        drop_conflicting_pins=backend.name != backend.family,
        needs_gpu=backend.device != "CPU",
        build_requirements=backend.build_requirements,
        system=backend.system,
    )


def list_environments(backend: Backend) -> list[Path]:
    """Return the cache entries with the packages of `backend`, installing them if needed."""
    directories = []
    if backend.requirements and not backend.interpreter:
        directories.append(Path(ensure_interpreter(backend)).parents[1])
    if backend.npm:
        directories.append(Path(ensure_node_modules(backend.name, backend.npm)).parent)
    return directories


def make_worker_variables(backend: Backend, worker_count: int) -> dict[str, str]:
    """Return the environment variables for one of `worker_count` workers of `backend`."""
    uses_cached_environment = backend.requirements and not backend.interpreter
    return {
        **dict.fromkeys(_THREAD_VARIABLES, str(max(1, get_processor_count() // worker_count))),
        **MEMORY_POISONING_VARIABLES,
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        **_ensure_english_locale(),
        **(get_isolated_variables() if uses_cached_environment else os.environ),
        # These disable the telemetry that some runtimes send by default.
        "ORT_DISABLE_TELEMETRY": "1",
        "CI": "true",
        **({"NODE_PATH": ensure_node_modules(backend.name, backend.npm)} if backend.npm else {}),
        **backend.env,
    }


def make_timing_variables(
    variables: dict[str, str], backend: Backend, thread_count: int
) -> dict[str, str]:
    """Return `variables` for a timed worker: `thread_count` threads and no memory poisoning.

    Poisoning variables that the user or `backend` sets are retained, and `backend.env` overrides
    the thread count.
    """
    explicit_names = os.environ.keys() | backend.env.keys()
    retained_variables = {
        key: value
        for key, value in variables.items()
        if key in explicit_names or key not in MEMORY_POISONING_VARIABLES
    }
    return retained_variables | dict.fromkeys(_THREAD_VARIABLES, str(thread_count)) | backend.env


def _ensure_english_locale() -> dict[str, str]:
    """Return the variables that alias en_US.UTF-8 to C.UTF-8, or {} if that locale exists.

    It is missing in most containers. It is StringNormalizer's default, and its absence must not
    count as a backend's failure.
    """
    try:
        with _LOCALE_LOCK:
            current_locale = locale.setlocale(locale.LC_COLLATE)
            locale.setlocale(locale.LC_COLLATE, "en_US.UTF-8")
            locale.setlocale(locale.LC_COLLATE, current_locale)
    except locale.Error:
        for c_locale_path in Path("/usr/lib/locale").glob("C.[uU][tT][fF]*8"):
            directory = get_cache_directory() / "locale" / "stand-in-for-en_US"
            link = directory / "en_US.UTF-8"
            build_once(directory, lambda _: link.symlink_to(c_locale_path), link.name)  # noqa: B023
            return {"LOCPATH": str(directory)}
    return {}


def compute_default_worker_count(cases: Sequence[Case], backends: Sequence[Backend]) -> int:
    """Return the number of workers for `cases` on `backends` when the user specifies none."""
    useful_count = 1 + sum(map(_estimate_work, cases)) // _WORK_PER_EXTRA_WORKER
    return max(1, min(len(cases), useful_count, compute_max_worker_count(backends)))


def _estimate_work(case: Case) -> int:
    """Return the time that `case` takes at least, in operator cases."""
    if case.cost is Cost.HEAVY:
        return _WORK_PER_EXTRA_WORKER
    return _WORK_PER_MODEL_FILE if isinstance(case.source, FileSource) else 1


def compute_max_worker_count(backends: Sequence[Backend]) -> int:
    """Return how many workers the processors, the memory and the devices of `backends` support."""
    limits = [get_processor_count(), get_memory_limit() // _MEMORY_PER_WORKER]
    for backend in backends:
        if backend.device != "CPU":
            limits.append(_MAX_GPU_WORKERS)
        if gpu := find_required_gpu(backend):
            limits.append(gpu.memory // _GPU_MEMORY_PER_WORKER)
    return max(1, min(limits))


def find_required_gpu(backend: Backend) -> Gpu | None:
    """Return the GPU of `backend`, or None if its device is not CUDA.

    Raise RunError if the GPU is unusable. This queries the driver, and needs no installed packages.
    """
    device_type, _, index = backend.device.partition(":")
    if device_type != "CUDA":
        return None

    def make_error(cause: str, remedy: str) -> RunError:
        """Return the error for an unusable GPU."""
        return RunError(
            f"{backend.name} needs an NVIDIA GPU, and {cause}. Nothing was run. {remedy}"
        )

    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise make_error(
            "this machine has no NVIDIA driver (libcuda.so.1 does not load)",
            "Install the driver, or in a container pass the GPU in (docker run --gpus all); "
            "`nvidia-smi` should then list it.",
        ) from error
    device, memory_bytes, version = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    status = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), int(index or 0))
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceTotalMem_v2(ctypes.byref(memory_bytes), device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    if status:
        cause = ctypes.c_char_p(b"")
        driver.cuGetErrorString(status, ctypes.byref(cause))
        raise make_error(
            f"the driver says: {(cause.value or b'error').decode()} ({status})",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
        )
    version_path = Path("/proc/driver/nvidia/version")
    release = re.findall(
        r" (\d{3,}\.[\d.]+) ", version_path.read_text() if version_path.exists() else ""
    )
    cuda = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    gpu = Gpu(
        name.value.decode(),
        ", ".join([*release[:1], cuda]),
        memory_bytes.value,
        version.value // 1000,
    )
    if not backend.interpreter:
        check_driver(backend, gpu, backend.cuda)
    return gpu


def check_driver(backend: Backend, gpu: Gpu, cuda: int) -> None:
    """Raise RunError if the driver of `gpu` is too old for the major CUDA release `cuda`.

    A driver runs any build for its major release of CUDA, or an earlier one.
    """
    if cuda <= gpu.cuda:
        return
    compatible_specifiers = [item.version for item in backend.releases if 0 < item.cuda <= gpu.cuda]
    newest_version = max(
        re.findall(r"<=([\d.]+)", " ".join(compatible_specifiers)), key=Version, default=""
    )
    suggestion = (
        newest_version
        and f", or test a release that suits this one, such as {backend.family}@{newest_version}"
    )
    raise RunError(
        f"{backend.name} is built for CUDA {cuda}, and this machine's driver ({gpu.driver}) is too "
        f"old for that. Nothing was run. Update the driver{suggestion}."
    )
