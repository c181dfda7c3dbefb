"""Identifying the build and environment that a run tests, from its workers and files."""

import platform
import re
from pathlib import Path

import msgspec

from onnx_matrix.backends import machine
from onnx_matrix.backends.backend import Backend
from onnx_matrix.backends.digests import compute_backend_digests, strip_library_directories
from onnx_matrix.backends.releases import get_commit_details
from onnx_matrix.execution.client import Worker
from onnx_matrix.protocol.native_code import is_software_gpu_requested
from onnx_matrix.records.record import Build, Environment
from onnx_matrix.system.errors import RunError


class Provenance(msgspec.Struct, frozen=True):
    """The environment of the subject, and the build of any oracle backend."""

    environment: Environment = Environment()
    oracle: Build | None = None

    @property
    def build_key(self) -> tuple[object, ...]:
        """What must be equal for all workers of a run."""
        environment = self.environment
        driver = environment.details.get("driver_name")
        return environment.version, environment.code, environment.libraries, driver, self.oracle

    def check_same_as(self, other: Provenance, backend_name: str) -> None:
        """Raise RunError if `other` is of another build of `backend_name`, or of its oracle."""
        if self.build_key != other.build_key:
            raise RunError(
                f"the workers have different builds of {backend_name} or different drivers, "
                "or a version_command prints something else each time"
            )


def collect_provenance(subject: Worker, oracle: Worker | None = None) -> Provenance:
    """Wait for the workers, and return their provenance. Also check the subject's GPU driver."""
    gpu, info = machine.find_required_gpu(subject.backend), subject.wait_until_ready()
    if gpu and (cuda_major := re.match(r"\d+", info.details.get("cuda", ""))):
        machine.check_driver(subject.backend, gpu, int(cuda_major[0]))
    cpuinfo = Path("/proc/cpuinfo")
    processor_names = re.findall(
        r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else ""
    )
    environment = Environment(
        version=subject.version,
        packages=info.packages,
        python=info.python,
        system=platform.system(),
        machine=platform.machine(),
        processor=processor_names[0] if processor_names else "",
        details=info.details
        | get_commit_details(subject.backend)
        | ({"gpu": gpu.name, "driver": gpu.driver} if gpu else {}),
        code=_read_code_digest(subject),
        libraries=info.libraries or {},
    )
    return Provenance(environment, _read_build(oracle) if oracle else None)


def make_build(backend: Backend) -> Build:
    """Return the record's description of `backend`, as far as it is known without a worker."""
    return Build(
        backend=backend.name,
        adapter=Path(backend.adapter).name,
        device=backend.device,
        options=msgspec.to_builtins(strip_library_directories(backend.public_options)),
        digests=compute_backend_digests(backend),
        software_driver=backend.device.startswith("WEBGPU")
        and is_software_gpu_requested(backend.env),
    )


def get_current_build(backend: Backend) -> Build:
    """Return the build of `backend` that a run would test.

    A worker is started only for local code, libraries or a `version_command`. Otherwise the version
    is "".
    """
    if not (backend.has_local_code or backend.has_library_settings or backend.version_command):
        return make_build(backend)
    with Worker(backend) as worker:
        worker.launch_process(load_only=True)
        return _read_build(worker)


def _read_build(worker: Worker) -> Build:
    """Wait for `worker`, and return the build that it has loaded."""
    libraries = worker.wait_until_ready().libraries or {}
    return msgspec.structs.replace(
        make_build(worker.backend),
        version=worker.version,
        code=_read_code_digest(worker),
        libraries=libraries,
    )


def _read_code_digest(worker: Worker) -> str:
    """Wait for `worker`, and return the digest of the code of its backend."""
    info = worker.wait_until_ready()
    # A program that npm installs is identified by its pinned versions instead.
    return info.code_digest + ("" if worker.backend.npm else info.program_digest)
