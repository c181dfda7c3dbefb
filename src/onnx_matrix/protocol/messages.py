"""The host's requests and a worker's replies. Each request gets one reply, in order.

A message is a `wire` frame, which holds its fields and an optional value, followed by a checksum.
"""

from __future__ import annotations

import functools
import math
import struct
import zlib
from collections.abc import Sequence
from typing import IO, Any, NamedTuple, Union, get_args

from . import frames

# Increment this whenever a message changes. The host checks it when a worker starts.
VERSION = 8
# A worker prints this before each reply, so that the host can attribute output to requests.
END_OF_OUTPUT = b"\0onnx-matrix: end of output\0"
# A fork server sends two of these for each worker: its process id, and later its exit status.
FORK_SERVER_MESSAGE = struct.Struct("<i")
_CHECKSUM = struct.Struct("<I")


class Command(NamedTuple):
    """The configuration of a backend that is an external program instead of an adapter."""

    arguments: Sequence[str]
    file_format: str  # The format of its input and output files: "pb" or "npy".
    long_lived: bool  # Whether one process serves many requests.
    version_arguments: Sequence[str]


class Start(NamedTuple):
    """Load the backend. The reply is a WorkerInfo."""

    version: int
    adapter: str
    device: str
    options: dict[str, Any]
    hooks: dict[str, str]
    package: str
    should_hash_code: bool  # Whether to hash the backend's code, which no release identifies.
    load_only: bool = False  # Whether to skip the checks of the options and the device.
    command: Command | None = None
    is_timed: bool = False
    temporary_directory: str = ""  # For the adapter's files. The host removes it.
    # These map a location, such as "levels.none", to all the options that apply there.
    required_options: dict[str, dict[str, Any]] | None = None
    inherited_options: dict[str, dict[str, Any]] | None = None  # The adapter may lack their keys.
    built_in_directory: str = ""  # The built-in adapters, which any adapter may import.
    setting_values: tuple[str, ...] = ()  # Of all options and of `env`. Each may name a library.


class CheckOptions(NamedTuple):
    """Validate options that `Start` did not include."""

    options: dict[str, Any]


class Prepare(NamedTuple):
    """Prepare the model at `path`, or the one in the message's value if `path` is empty."""

    handle: int
    case: str
    options: dict[str, Any]
    path: str
    has_external_data: bool
    is_last: bool  # Whether to release the model afterwards.
    min_threads: int = 0  # Applies only if the adapter has `set_threads`.
    is_untransformed: bool = False  # Whether to skip the backend's transform.
    exposed_tensors: Sequence[tuple[str, int]] = ()  # (name, element type) of inner tensors.


class Run(NamedTuple):
    """Run a prepared model on the message's value. The reply's value is the outputs."""

    handle: int
    is_last: bool  # Whether to release the model afterwards.
    input_names: list[str] | None = None  # If set, the adapter receives the inputs as a dict.
    max_output_bytes: int | None = None  # Tensors beyond this total are described, not sent.
    links: Sequence[Any] | None = None  # The `StateLinks` of a call that is part of a sequence.


class Time(NamedTuple):
    """Run a prepared model repeatedly. The reply's value is a `TimingSample`, as a list."""

    handle: int
    seconds: float  # The last call is the one that exceeds this duration.
    input_names: list[str] | None = None
    # The `StateLinks` of each call of a sequence, which is then timed as one call. The message's
    # value, and each frame of the reply, has a list for each of those calls.
    links: Sequence[Any] = ()


class TimingSample(NamedTuple):
    """The durations, memory use (in bytes) and outputs of consecutive calls of one model."""

    durations: Any  # An array with the duration of each call, in seconds.
    resident_before: int  # Measured before the first call and after the last.
    resident_after: int
    min_peak: int  # Bounds on the peak of the worker and its children, less earlier models.
    max_peak: int
    uses_gpu: bool  # Measured only for a model's first call.
    frames: list[bytes]  # The encoded outputs of each call, without duplicates.
    call_durations: Any = None  # For a sequence, a row of its calls' durations for each run.


class Convert(NamedTuple):
    """Return the model after the backend's transform, or else in the backend's native format."""

    path: str
    has_external_data: bool


class ListCoverage(NamedTuple):
    """Return the adapter's `list_coverage`, or no value if it lacks the coverage hooks."""

    options: dict[str, Any]


class TraceCoverage(NamedTuple):
    """Return the adapter's `trace_coverage` for a model, which is given as for `Prepare`."""

    options: dict[str, Any]
    path: str
    has_external_data: bool


class Release(NamedTuple):
    """Free a prepared model."""

    handle: int


class WorkerInfo(NamedTuple):
    """The reply to `Start`: the worker's environment and the backend's capabilities."""

    version: int
    python: str
    packages: dict[str, str]
    details: dict[str, str]
    computes: bool
    ops: list[str] | None
    code_digest: str  # Empty unless `Start.should_hash_code` is set.
    shadowed_by: str  # A file that is imported instead of the installed package's.
    optimizers: Sequence[str] = ()  # The valid values of `disabled_optimizers`.
    program_version: str = ""
    program_digest: str = ""  # Of the complete output of `version_command`.
    unavailable_options: Sequence[str] = ()  # Locations, from `Start.inherited_options`.
    libraries: dict[str, str] | None = None  # The digest of each that a setting names, by name.


class Success(NamedTuple):
    """The reply to any other request that succeeded."""

    seconds: float
    placement: list[tuple[str, str, bool]] | None = None  # From the adapter's `placement()`.
    threads: int = 0
    is_changed: bool = False  # Whether the backend's transform changed the model.


class Failure(NamedTuple):
    """The reply to a request that raised an exception."""

    seconds: float
    kind: str  # One of the constants below.
    stage: str
    message: str
    traceback: str = ""
    is_fatal: bool = False  # Whether the worker must be replaced before the next case.
    signal: str = ""
    is_of_transformed: bool = False  # Whether the runtime failed on what a transform returned.


REFUSAL, ERROR, ADAPTER_NOT_FOUND, INVALID_OPTION = (
    "refusal",
    "error",
    "adapter not found",
    "invalid option",
)
HARNESS_ERROR = "harness error"  # The worker, a hook or the machine failed.
CRASH = "crash"  # Of a program that the worker has started.

Request = Union[
    Start, CheckOptions, Prepare, Run, Time, Convert, ListCoverage, TraceCoverage, Release
]
Reply = Union[WorkerInfo, Success, Failure]
_MESSAGE_TYPES = {kind.__name__: kind for kind in (*get_args(Request), *get_args(Reply))}


class CorruptMessageError(Exception):
    """The bytes do not come from `encode`, so other code has written to the channel."""


def encode(message: Request | Reply, value: Any = None, max_bytes: float = math.inf) -> list[bytes]:
    """Return the frame and the checksum for `message` and `value`.

    They are not joined, since the frame may be large. `max_bytes` is as for `wire.encode`.
    """
    header = [type(message).__name__, *message]
    if value is None:
        # This avoids `wire`, so that a worker can start while the host imports numpy.
        frame = b"".join(frames.pack_parts(header, ["plain", None], ()))
    else:
        frame = _import_wire().encode(header, value, max_bytes)
    return [frame, _compute_checksum(frame)]


def get_message_size(prefix: bytes | bytearray) -> int:
    """Return the size of a message, from `prefix`, its first `frames.PREFIX.size` bytes.

    Raise CorruptMessageError if `prefix` is not the start of a frame.
    """
    magic, text_size, payload_size = frames.PREFIX.unpack_from(prefix)
    if magic != frames.MAGIC:
        raise CorruptMessageError
    return int(frames.PREFIX.size + text_size + payload_size + _CHECKSUM.size)


def decode(data: bytes | bytearray) -> tuple[Any, Any]:
    """Return the message in `data` and its value.

    Raise CorruptMessageError if the checksum is wrong. Any other exception is an internal error.
    """
    if data[-_CHECKSUM.size :] != _compute_checksum(data):
        raise CorruptMessageError
    (kind, *fields), value = _import_wire().decode(data)
    return _MESSAGE_TYPES[kind](*fields), value


def read(stream: IO[bytes]) -> tuple[Any, Any] | None:
    """Return the next message of `stream` and its value, or None at the end of the stream."""
    if not (prefix := stream.read(frames.PREFIX.size)):
        return None
    data = bytearray(get_message_size(prefix))
    data[: len(prefix)] = prefix
    stream.readinto(memoryview(data)[len(prefix) :])  # type: ignore[attr-defined]
    return decode(data)


@functools.cache
def _import_wire() -> Any:
    """Return `wire`. It imports numpy, which the host's start-up must not wait for."""
    from . import wire

    return wire


def _compute_checksum(frame: bytes | bytearray) -> bytes:
    """Return the CRC-32 of the prefix and the JSON text of `frame`.

    The payload is excluded: bytes inserted into it shift the checksum's offset, and are detected
    that way.
    """
    return _CHECKSUM.pack(zlib.crc32(frame[: frames.get_payload_offset(frame)]))
