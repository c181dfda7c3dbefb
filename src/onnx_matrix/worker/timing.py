"""Times a prepared model in the worker, and keeps each distinct output for the host."""

from __future__ import annotations

import gc
import tempfile
import zlib
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from ..protocol import wire
from ..protocol.messages import TimingSample
from .memory import MemoryMeter, has_open_gpu, release_free_memory

# A model that leaks must not be called until the machine has no memory left.
_MAX_GROWTH_BYTES, _MEMORY_CHECK_SECONDS = 64 << 20, 0.005


class ModelTimer:
    """Measures the duration and the memory use of the calls of one model at a time."""

    def __init__(self) -> None:
        gc.set_threshold(700)  # As in users' programs. `GarbageCollector` has raised it.
        self._memory = MemoryMeter()
        self._sent_checksums: set[int] = set()

    def start_model(self) -> None:
        """Discard the memory measurements and the output checksums of the previous model."""
        gc.collect()
        self._memory.start_model()
        self._sent_checksums.clear()

    def measure_calls(
        self,
        run_model: Callable[[Any], list[Any]],
        inputs: Any,
        seconds: float,
        trims_heap: bool = False,
    ) -> TimingSample:
        """Call `run_model(inputs)` repeatedly for about `seconds`, or once if `seconds` is 0.

        New outputs are stored in a file, so that they take no memory. So is a copy of `inputs`,
        which is reloaded for each call if the first call mutates them. `trims_heap` is for a
        `run_model` that makes large copies itself, whose freed memory must not count as a leak.
        """
        memory, durations, frame_sizes = self._memory, list[float](), list[int]()
        with tempfile.TemporaryFile() as output_file, tempfile.TemporaryFile() as input_file:
            mutates_inputs = False
            if seconds:
                input_file.write(wire.encode(None, inputs))
                input_checksum = _compute_checksum(inputs)
                memory.discard_peak()  # The peak of encoding the previous reply.
            if trims_heap:
                release_free_memory()
            bytes_before, worker_bytes_before = (
                memory.get_resident_bytes(),
                memory.get_worker_resident_bytes(),
            )
            end = last_check = sample_start = perf_counter()
            while not durations or end - sample_start < seconds:
                start = perf_counter()
                outputs = run_model(inputs)
                end = perf_counter()
                durations.append(end - start)
                if (checksum := _compute_checksum(outputs)) not in self._sent_checksums:
                    self._sent_checksums.add(checksum)
                    memory.save_peak()
                    frame_sizes.append(output_file.write(wire.encode(None, outputs)))
                    memory.discard_peak()
                del outputs  # Free them before the next call allocates its outputs.
                if seconds and len(durations) == 1:
                    mutates_inputs = _compute_checksum(inputs) != input_checksum
                if mutates_inputs:
                    memory.save_peak()
                    del inputs
                    input_file.seek(0)
                    inputs = wire.decode(input_file.read())[1]
                    memory.discard_peak()
                if end - last_check > _MEMORY_CHECK_SECONDS:
                    last_check = end
                    if memory.get_worker_resident_bytes() - worker_bytes_before > _MAX_GROWTH_BYTES:
                        break
            gc.collect()  # Uncollected garbage must not count as a leak.
            if trims_heap:
                memory.save_peak()
                release_free_memory()
            bytes_after, (min_peak, max_peak) = (
                memory.get_resident_bytes(),
                memory.get_peak_bounds(),
            )
            output_file.seek(0)
            frames = [output_file.read(size) for size in frame_sizes]
        if not seconds:
            # This was the first call. Reuse of memory that loading freed would mask a leak.
            release_free_memory()
        uses_gpu = not seconds and has_open_gpu()
        return TimingSample(
            np.array(durations), bytes_before, bytes_after, min_peak, max_peak, uses_gpu, frames
        )


def _compute_checksum(values: list[Any] | dict[str, Any]) -> int:
    """Return a CRC-32 of the shapes, types and bytes of `values`."""
    checksum = 0
    for value in values.values() if isinstance(values, dict) else values:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            checksum = zlib.crc32(repr((value.shape, value.dtype.num)).encode(), checksum)
            checksum = zlib.crc32(value.ravel().view(np.uint8).data, checksum)
        elif isinstance(value, list):
            checksum = zlib.crc32(repr((len(value), _compute_checksum(value))).encode(), checksum)
        else:
            checksum = zlib.crc32(wire.encode(None, value), checksum)
    return checksum
