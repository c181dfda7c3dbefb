"""Runs an external program as a backend. docs/reference/programs.md has the protocol."""

from __future__ import annotations

import hashlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ..protocol.data_files import write_data_set
from ..protocol.messages import Command
from ..protocol.model_backend import has_only_plain_tensors

_UNSUPPORTED_STATUS = 77
_BEGIN_MARKER = re.compile(rb"onnx-matrix begin\s*?\n")
_DONE_MARKER = re.compile(rb"onnx-matrix done +(-?\d+)\s*\n")
_MAX_OUTPUT_BYTES, _MAX_MESSAGE_BYTES = 32_000, 2000
_EXIT_TIMEOUT = 1  # Seconds for a long-lived program to exit at the end of its input.
# A shell exits with 128 plus the number of the signal that killed its child.
_CRASH_STATUSES = {
    128 + getattr(signal, f"SIG{name}") for name in ("SEGV", "ABRT", "BUS", "FPE", "ILL")
}
_READERS: dict[str | None, Any] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


class ProgramCrashError(Exception):
    """The program was killed by the signal `signal_name`."""

    def __init__(self, message: str, signal_name: str = "") -> None:
        super().__init__(message)
        self.signal_name = signal_name


class ProgramError(Exception):
    """The program failed, or violated the calling convention."""


class CommandBackend:
    """An adapter that exchanges models and tensors with `command` through files.

    It starts one process for each call or, if `command.long_lived` is set, one server process for
    many calls.
    """

    def __init__(self, command: Command, temporary_directory: str) -> None:
        self._command, self._request_directory = command, Path(temporary_directory, "call")
        self._server: subprocess.Popen[bytes] | None = None
        self._first_model: onnx.ModelProto | None = None  # The first model sent to `_server`.
        self._request_count = 0
        # On the instance: `options` would take this module's strings for a subclass's option names.
        self.option_types: dict[str, type] = {}
        self._prints_begin = self._has_late_output = self._matches_new_process = False
        if not shutil.which(command.arguments[0]):
            raise FileNotFoundError(
                f'there is no program "{command.arguments[0]}", or it cannot be run'
            )

    def query_version(self) -> tuple[str, str]:
        """Return the version that `version_command` prints, and a digest of its complete output.

        Both are empty if there is no `version_command`. Raise ProgramError if it fails or prints
        nothing.
        """
        if not self._command.version_arguments:
            return "", ""
        result = subprocess.run(self._command.version_arguments, capture_output=True)
        if result.returncode:
            message = _truncate_to_last_lines(
                result.stdout + result.stderr, _MAX_MESSAGE_BYTES
            ).decode(errors="replace")
            raise ProgramError(f"version_command exited with status {result.returncode}: {message}")
        if not (tokens := (result.stdout or result.stderr).decode(errors="replace").split()):
            raise ProgramError("version_command printed nothing")
        versions = (token.strip("v,()") for token in tokens if token.lstrip("v(")[:1].isdigit())
        return next(versions, ""), hashlib.sha256(result.stdout + result.stderr).hexdigest()[:16]

    def prepare(self, model: onnx.ModelProto, device: str, **_: Any) -> SimpleNamespace:
        """Return an object whose `run(inputs)` calls the program on `model`."""
        return SimpleNamespace(run=partial(self.run_model, model, None))

    def prepare_file(self, path: str, device: str, **_: Any) -> SimpleNamespace:
        """Return an object whose `run(inputs)` calls the program on the model file at `path`."""
        model = onnx.load(path, "protobuf", load_external_data=False)
        return SimpleNamespace(run=partial(self.run_model, model, Path(path)))

    def run_model(self, model: onnx.ModelProto, path: Path | None, inputs: list[Any]) -> list[Any]:
        """Run the program on `model` and `inputs`, and return the outputs.

        `path` is the model's file, or None if it has to be written.
        """
        arguments = self._write_request(model, path, inputs)
        if not self._command.long_lived:
            return self._read_response(model, *self._run_process(arguments))
        if not self._server or self._server.poll() is not None:
            self._restart_server(model)
        status, output = self._send_request(arguments)
        if self._prints_begin or self._first_model is model or _is_crash(status):
            return self._read_response(model, status, output)
        # `status` and `output` may be late lines about an earlier model. Complete outputs
        # confirm a success.
        if status == 0:
            with suppress(Exception):
                return self._read_response(model, status, b"")
        response = self._confirm_failure(
            (status, output),
            model,
            lambda: self._send_request(self._write_request(model, path, inputs)),
        )
        self._read_response(model, *response)
        raise ProgramError(
            f"it failed after earlier models (status {status}), and succeeded in a new process. "
            "Either an earlier model corrupted its state, or it printed `onnx-matrix done` twice."
        )

    def _confirm_failure(
        self,
        response: tuple[int, bytes],
        model: onnx.ModelProto,
        resend_request: Callable[[], tuple[int, bytes]],
    ) -> tuple[int, bytes]:
        """Repeat a failed request, and return a (status, output) that concerns only `model`.

        The first `response` may contain late output about an earlier model, which a second response
        from the same process lacks. Late output that follows every model is in both, so the second
        response counts only once a new process has given an equal one.
        """
        second_response = None
        if (
            response[0]
            and not self._has_late_output
            and self._server
            and self._server.poll() is None
        ):
            second_response = resend_request()
            is_refusal = response[0] == second_response[0] == _UNSUPPORTED_STATUS
            is_repeated = self._matches_new_process and second_response == response
            if (is_refusal or is_repeated) and not self._has_late_output:
                return second_response
        self._restart_server(model)
        new_response = resend_request()
        self._matches_new_process = new_response == response == second_response
        return new_response

    def _write_request(
        self, model: onnx.ModelProto, path: Path | None, inputs: list[Any]
    ) -> list[str]:
        """Write the program's input files, and return its three arguments."""
        directory = self._request_directory
        shutil.rmtree(directory, ignore_errors=True)  # Remove the previous call's outputs.
        (directory / "outputs").mkdir(parents=True)
        if not path:
            (path := directory / "model.onnx").write_bytes(model.SerializeToString())
        if self._command.file_format == "npy":
            _write_npy_inputs(directory / "inputs", model, inputs)
        else:
            write_data_set(directory / "inputs", model.graph, inputs, None)
        return [str(path), str(directory / "inputs"), str(directory / "outputs")]

    def _read_response(self, model: onnx.ModelProto, status: int, output: bytes) -> list[Any]:
        """Print `output`, then return the program's tensors or raise the error for `status`."""
        output = _truncate_to_last_lines(output, _MAX_OUTPUT_BYTES)
        sys.stdout.buffer.write(output)
        sys.stdout.flush()
        message_tail = (
            _truncate_to_last_lines(output, _MAX_MESSAGE_BYTES).strip()
            or output.strip().rpartition(b"\n")[2]
        )
        if _is_crash(status):
            name = signal.Signals(abs(status) % 128).name
            raise ProgramCrashError(f"its program was killed by signal {name}", name)
        if status:
            raise (NotImplementedError if status == _UNSUPPORTED_STATUS else ProgramError)(
                message_tail.decode(errors="replace") or f"exit status {status}"
            )
        directory, suffix = self._request_directory / "outputs", self._command.file_format
        outputs = [
            _read_value(directory / f"output_{index}.{suffix}", value_info)
            for index, value_info in enumerate(model.graph.output)
        ]
        if (directory / f"output_{len(outputs)}.{suffix}").exists():
            raise ProgramError(f"it wrote more than the model's {len(outputs)} outputs")
        return outputs

    def _run_process(self, arguments: list[str]) -> tuple[int, bytes]:
        """Run a new process with `arguments`, and return its exit status and its last output."""
        with self._start_process(arguments, subprocess.DEVNULL) as process:
            output = b""
            for chunk in _iterate_output(process):
                output = (output + chunk)[-_MAX_OUTPUT_BYTES:]
        return process.returncode, output

    def _restart_server(self, model: onnx.ModelProto) -> None:
        """Stop the long-lived process, if any, and start one whose first model is `model`."""
        if self._server:
            with self._server as server:  # This closes its pipes, and waits for it.
                assert server.stdin
                with suppress(BrokenPipeError):
                    server.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_EXIT_TIMEOUT)
                server.kill()
        self._server, self._first_model = self._start_process([], subprocess.PIPE), model
        self._request_count = 0

    def _send_request(self, arguments: list[str]) -> tuple[int, bytes]:
        """Send `arguments` to the long-lived process, and return its status and its output."""
        server, output = self._server, b""
        assert server and server.stdin
        if self._request_count:
            # Discard the output since the previous response, which is not about this case.
            for chunk in _iterate_output(server, poll_interval=0):
                self._has_late_output |= bool(chunk.strip())
        self._request_count += 1
        with suppress(BrokenPipeError):  # The process has exited, which is handled below.
            server.stdin.write("\t".join(arguments).encode() + b"\n")
            server.stdin.flush()
        has_begun = False
        for chunk in _iterate_output(server):
            output += chunk
            if not has_begun and (begin := _BEGIN_MARKER.search(output)):
                has_begun = self._prints_begin = True
                output = output[begin.end() :]
            if (has_begun or not self._prints_begin) and (done := _DONE_MARKER.search(output)):
                self._has_late_output |= bool(output[done.end() :].strip())
                return abs(int(done[1])), output[: done.start()]
            output = output[-_MAX_OUTPUT_BYTES:]
        # An exit without the done marker is a failure, even with status 0.
        status = server.wait() or 1
        if self._prints_begin and not has_begun and self._request_count > 1:
            return status if _is_crash(status) else 1, b"it ended before `onnx-matrix begin`"
        return status, output or b"it ended without an answer"

    def _start_process(self, arguments: list[str], stdin: int) -> subprocess.Popen[bytes]:
        """Start the program with `arguments`, with its stdout and stderr on one pipe."""
        return subprocess.Popen(
            [*self._command.arguments, *arguments],
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


def _is_crash(status: int) -> bool:
    """Return whether the exit `status` means death by a signal, directly or under a shell."""
    return status < 0 or status in _CRASH_STATUSES


def _iterate_output(
    process: subprocess.Popen[bytes], poll_interval: float = 0.05
) -> Iterator[bytes]:
    """Yield chunks of output until `process` exits, even if its child keeps the pipe open.

    If `poll_interval` is 0, yield only the output that is already available.
    """
    assert process.stdout
    while True:
        is_last_poll = not poll_interval or process.poll() is not None
        if select.select([process.stdout], [], [], 0 if is_last_poll else poll_interval)[0]:
            if not (chunk := os.read(process.stdout.fileno(), 1 << 16)):
                return
            yield chunk
        elif is_last_poll:
            return


def _truncate_to_last_lines(output: bytes, max_bytes: int) -> bytes:
    """Return the last complete lines of `output` that fit in `max_bytes`.

    A cut inside a line could leave part of a secret, which redaction would not recognize.
    """
    return output if len(output) < max_bytes else output[-max_bytes:].partition(b"\n")[2]


def _write_npy_inputs(directory: Path, model: onnx.ModelProto, inputs: list[Any]) -> None:
    """Write `inputs` as .npy files. Raise NotImplementedError if `model` uses other types."""
    if not has_only_plain_tensors(model):
        raise NotImplementedError(".npy files hold only tensors of numpy's own number types")
    directory.mkdir()
    for index, array in enumerate(inputs):
        np.save(directory / f"input_{index}.npy", np.asarray(array, order="C"))


def _read_value(path: Path, value_info: onnx.ValueInfoProto) -> Any:
    """Return the value in the .npy or .pb file at `path`. Raise ProgramError if it is missing."""
    if not path.is_file():
        raise ProgramError(f"it wrote no {path.name}")
    if path.suffix == ".npy":
        return np.load(path, allow_pickle=False)
    proto_type, convert = _READERS.get(
        value_info.type.WhichOneof("value"), (onnx.TensorProto, numpy_helper.to_array)
    )
    return convert(proto_type.FromString(path.read_bytes()))
