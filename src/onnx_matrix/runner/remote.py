"""Runner processes on other machines, which execnet reaches as it does for pytest-xdist."""

import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from onnx_matrix import __version__
from onnx_matrix.backends.backend import Backend
from onnx_matrix.runner.host_link import GRACE_SECONDS, Envelope, RunFailure, start_local_process
from onnx_matrix.runner.plan import Plan
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY

# It checks the version first, since another one may lack the function.
_REMOTE_SOURCE = f"""
import platform, onnx_matrix
version = onnx_matrix.__version__
if version != {__version__!r}:
    raise SystemError(f"{{platform.node()}} has onnx-matrix {{version}}, and not {__version__}")
from {__name__} import relay_to_local
relay_to_local(channel)
"""


def expand_specs(specs: Sequence[str]) -> list[tuple[str, int]]:
    """Return each worker's execnet specification, with the number of workers on its machine.

    `3*popen` stands for three workers.
    """
    matches = (re.fullmatch(r"(?:(\d+)\*)?(.*)", spec, re.DOTALL) for spec in specs)
    expanded = [match[2] for match in matches if match for _ in range(int(match[1] or 1))]
    hosts = list(map(_get_host, expanded))
    return [(spec, hosts.count(_get_host(spec))) for spec in expanded]


def relay_to_remote(spec: str, requests: Connection, replies: Connection) -> None:
    """Connect the two pipes to a runner process on the machine `spec`, until that exits."""
    import execnet  # Deferred, to keep start-up fast.

    group, has_started = execnet.Group(), False
    with replies:
        try:
            channel = group.makegateway(spec).remote_exec(_REMOTE_SOURCE)
            has_started = channel.receive()
            arguments = (requests, channel)
            threading.Thread(target=_forward_pipe, args=arguments, daemon=True).start()
            while envelope := channel.receive():
                replies.send_bytes(envelope)
        except Exception as error:
            cause = str(error).strip().rpartition("\n")[2] or "the connection closed"
            failure = RunFailure(f"could not start the worker {spec}: {cause}")
            if not has_started:
                with requests, suppress(OSError):
                    replies.send_bytes(msgspec.msgpack.encode(Envelope(failure=failure)))
        finally:
            group.terminate(timeout=GRACE_SECONDS)


def relay_to_local(channel: Any) -> None:
    """Connect the execnet `channel` to a new runner process on this machine, until that exits."""
    (child_requests, requests), (replies, child_replies) = Pipe(False), Pipe(False)
    pid = start_local_process(child_requests, child_replies, may_fork=False)

    def forward_request(request: bytes) -> None:
        """Write `request` to the process. An empty one closes its pipe."""
        with suppress(OSError):
            requests.send_bytes(request) if request else requests.close()

    channel.send(True)
    channel.setcallback(forward_request, endmarker=b"")
    _forward_pipe(replies, channel)
    os.waitpid(pid, 0)


def _forward_pipe(pipe: Connection, channel: Any) -> None:
    """Send each message of `pipe` on `channel`, and an empty one at the end."""
    with pipe, suppress(EOFError, OSError):
        while True:
            channel.send(pipe.recv_bytes())
    with suppress(OSError):
        channel.send(b"")


def localize_plan(plan: Plan) -> Plan:
    """Return another machine's `plan` with this machine's built-in adapters, and no remotes."""
    source, backend = plan.defaults_directory, plan.oracle.backend
    oracle = replace(plan.oracle, backend=backend and localize_backend(backend, source))
    return replace(plan, subject=localize_backend(plan.subject, source), oracle=oracle, remotes=())


def localize_backend(backend: Backend, defaults_directory: str) -> Backend:
    """Return `backend` with this machine's adapter, if its own is under `defaults_directory`."""
    adapter = Path(backend.adapter)
    if not adapter.is_relative_to(Path(defaults_directory, "adapters")):
        return backend
    local_adapter = DEFAULTS_DIRECTORY / adapter.relative_to(defaults_directory)
    return replace(backend, adapter=str(local_adapter))


def _get_host(spec: str) -> str:
    """Return the part of the execnet `spec` that identifies its machine."""
    address = spec.partition("//")[0]
    return address.rpartition(":")[0] if address.startswith("socket=") else address
