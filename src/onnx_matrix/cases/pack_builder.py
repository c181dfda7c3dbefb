"""Builds packs concurrently. For each, a thread runs a worker and then packs its output."""

import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from queue import SimpleQueue

import msgspec

from onnx_matrix.cases.pack import DATA_FILE, INDEX_FILE, PackSpec
from onnx_matrix.cases.pack_writer import write_pack
from onnx_matrix.system.cache import build_once, reserve_temporary_directory
from onnx_matrix.system.cgroups import get_memory_limit, get_processor_count
from onnx_matrix.system.environments import ensure_environment
from onnx_matrix.system.errors import RunError
from onnx_matrix.system.processes import (
    SupervisedProcess,
    get_isolated_variables,
    log_command,
    make_tool_error,
    make_worker_command,
)
from onnx_matrix.system.secrets import Secrets
from onnx_matrix.system.text import print_notice

# These compute the expected values, so a corpus depends on them as much as on onnx.
_GENERATOR_PINS = ("numpy==2.4.6", "ml-dtypes==0.6.0")
# Long builds start first. `forms` and `opsets` would wait for the cases that `node` computes.
_PRIORITIES = {
    "networks": 7,
    "node": 6,
    "coverage": 5,
    "edges": 4,
    "forms": 3,
    "opsets": 2,
    "fusions": 1,
}
_MEMORY_PER_BUILD = 1 << 30
_CLEANUP_SECONDS = 2
_WORKER_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",  # Idle BLAS threads spin on the other builds' processors.
    # These keep glibc from returning each large array to the kernel, which would zero it again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


def build_packs(specs: Sequence[PackSpec]) -> None:
    """Build the packs of `specs` in the cache, unless another process does.

    The first error or an interrupt kills every worker, and is raised.
    """
    interpreters = {
        release: ensure_environment(f"onnx {release}", [f"onnx=={release}"], _GENERATOR_PINS)
        for release in dict.fromkeys(spec.onnx_release for spec in specs)
    }
    with reserve_temporary_directory() as get_directory:
        _Build(specs, interpreters, get_directory()).run_threads()


def _compute_max_thread_count() -> int:
    """Return how many builds the processors and memory support, within a container's limits."""
    return max(1, min(get_processor_count(), get_memory_limit() // _MEMORY_PER_BUILD))


class _Build:
    """The pending packs and the running workers of one call of `build_packs`."""

    def __init__(
        self, specs: Sequence[PackSpec], interpreters: dict[str, str], shared_directory: Path
    ) -> None:
        """Queue `specs`. `interpreters` is by onnx release. Workers share `shared_directory`."""
        self._pending = deque(sorted(specs, key=lambda spec: -_PRIORITIES.get(spec.suite, 0)))
        self._interpreters = interpreters
        self._variables = {
            **_WORKER_VARIABLES,
            **get_isolated_variables(),
            "ONNX_MATRIX_BUILD_DIRECTORY": str(shared_directory),
        }
        self._lock = threading.Lock()  # For `_pending`, the next two, and notices.
        self._workers: set[SupervisedProcess] = set()
        self._is_cancelled = False
        self._thread_results: SimpleQueue[BaseException | None] = SimpleQueue()

    def run_threads(self) -> None:
        """Build the pending packs, and raise the first error. No worker outlives the call."""
        # Daemons, since one that waits for another process's lock cannot be interrupted.
        threads = [
            threading.Thread(target=self._build_pending, daemon=True)
            for _ in range(min(len(self._pending), _compute_max_thread_count()))
        ]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                if error := self._thread_results.get():
                    raise error
        finally:
            with self._lock:
                self._is_cancelled = True
                self._pending.clear()
                for worker in self._workers:
                    worker.terminate()
            deadline = time.monotonic() + _CLEANUP_SECONDS
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join(deadline - time.monotonic())

    def _build_pending(self) -> None:
        """Build packs until none is pending. Report the error, or None, to `run_threads`."""
        try:
            while spec := self._pop_pending():
                build_once(spec.directory, lambda _: self._build_pack(spec), DATA_FILE)
        except BaseException as error:
            self._thread_results.put(error)
        else:
            self._thread_results.put(None)

    def _pop_pending(self) -> PackSpec | None:
        """Remove and return the next pending pack, or return None if there is none."""
        with self._lock:
            return self._pending.popleft() if self._pending else None

    def _build_pack(self, spec: PackSpec) -> None:
        """Fill the empty cache entry of `spec`."""
        case_root = spec.directory / "unpacked"
        corpus_id = None if spec.rules_digest else f"onnx {spec.onnx_release}"
        python = self._interpreters[spec.onnx_release]
        self._run_worker(
            make_worker_command(python, *spec.worker_arguments, str(case_root)),
            f"the {spec.suite} cases" + (f" of {corpus_id}" if corpus_id else ""),
        )
        corpus = write_pack(
            spec.suite, case_root, spec.directory / DATA_FILE, corpus_id, spec.is_built_in
        )
        shutil.rmtree(case_root, ignore_errors=True)
        (spec.directory / INDEX_FILE).write_bytes(msgspec.msgpack.encode(corpus))

    def _run_worker(self, command: list[str], description: str) -> None:
        """Run `command`, which writes the cases `description`, so that it can be cancelled.

        Raise RunError, with an excerpt of its output, if it fails.
        """
        with self._lock:
            if self._is_cancelled:
                raise RunError(f"the build of {description} was cancelled")
            print_notice(f"Building {description} (once)")
            log_command(command)
            self._workers.add(worker := SupervisedProcess(command, self._variables))
        try:
            with worker.output:
                output = worker.output.read().decode(errors="replace")
        finally:
            with self._lock:
                self._workers.remove(worker)
                status = worker.terminate()
        if status:
            raise make_tool_error(f"could not get {description}", output, Secrets())
