"""Start programs that cannot outlive this process."""

import contextlib
import itertools
import logging
import marshal
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_matrix.system.errors import RunError
from onnx_matrix.system.secrets import REDACTED, Secrets, shorten_urls

if TYPE_CHECKING:
    import psutil

logger = logging.getLogger(__name__)

# Git settings whose value can be a credential of any form.
_GIT_CREDENTIAL_KEY = re.compile(r"(?i)http\.(.*\.)?extraheader|credential\..+")
_CALLER_VARIABLES = {
    *("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"),
    "PYTHONDONTWRITEBYTECODE",  # Bytecode goes into the cache, and without it every start is slow.
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"),  # Git sets them for a hook.
}
_MIN_SCAN_INTERVAL_SECONDS, _MAX_SCAN_TIME_FRACTION = 0.5, 0.005
_SUPERVISOR_PATH = Path(__file__).with_name("supervisor.py")
_WORKER_LAUNCHER_PATH = Path(__file__).parents[1] / "worker" / "launch.py"


class SupervisedProcess:
    """A program under a supervisor, in a new session, with stdout and stderr on one pipe."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], fds: Sequence[int] = ()
    ) -> None:
        """Start `command` with the variables `env`. It inherits the file descriptors `fds`."""
        self.supervisor = subprocess.Popen(
            [sys.executable, "-P", "-S", str(_SUPERVISOR_PATH)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=fds,
            start_new_session=True,
        )
        assert self.supervisor.stdin and self.supervisor.stdout
        self._supervisor_stdin, self.output = self.supervisor.stdin, self.supervisor.stdout
        self._supervisor_stdin.write(marshal.dumps((list(map(str, command)), dict(env), list(fds))))
        self._supervisor_stdin.flush()
        self._descendants: list[psutil.Process] = []
        self._next_scan_time = 0.0

    def forget_descendants(self) -> None:
        """Make `get_resident_bytes` look for the descendants again."""
        self._descendants = []

    def get_resident_bytes(self, includes_program: bool = True) -> int:
        """Return the resident memory of the descendants, and the program if `includes_program`."""
        import psutil  # Deferred, to keep start-up fast.

        # Finding the descendants reads every process of the machine, so it is done less often.
        if not self._descendants or time.monotonic() > self._next_scan_time:
            start_seconds = time.thread_time()
            with contextlib.suppress(psutil.Error):
                self._descendants = psutil.Process(self.supervisor.pid).children(recursive=True)
            interval = (time.thread_time() - start_seconds) / _MAX_SCAN_TIME_FRACTION
            self._next_scan_time = time.monotonic() + max(_MIN_SCAN_INTERVAL_SECONDS, interval)
        total_bytes = 0
        for process in self._descendants[0 if includes_program else 1 :]:
            with contextlib.suppress(psutil.Error):
                total_bytes += process.memory_info().rss
        return total_bytes

    def terminate(self, grace_seconds: float = 0) -> int:
        """Wait up to `grace_seconds` for the program to exit, then kill it and its descendants.

        Return its exit status, or the negated number of the signal that killed it.
        """
        try:
            self._wait_for_exit(grace_seconds)
        finally:
            self._supervisor_stdin.close()
        self._wait_for_exit(5)
        # The program may have killed or stopped its supervisor.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.supervisor.pid, signal.SIGKILL)
        return self.supervisor.wait()

    def _wait_for_exit(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the supervisor to exit.

        `Popen.wait` doubles its polling interval, so it can take twice as long as necessary.
        """
        deadline = time.monotonic() + timeout
        while self.supervisor.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)


def make_worker_command(python: str, module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module of `onnx_matrix.worker` in another interpreter."""
    return [python, str(_WORKER_LAUNCHER_PATH), module, *arguments]


def get_isolated_variables() -> dict[str, str]:
    """Return `os.environ` without the variables that point Python or git at the caller's files."""
    return {name: value for name, value in os.environ.items() if name not in _CALLER_VARIABLES}


def log_command(command: Sequence[str], secrets: Secrets | None = None) -> None:
    """Log the command line of an external tool, with `secrets` and other credentials redacted."""
    if logger.isEnabledFor(logging.INFO):
        arguments = [
            REDACTED if _GIT_CREDENTIAL_KEY.fullmatch(previous) else argument
            for previous, argument in itertools.pairwise(["", *map(str, command)])
        ]
        # Quoting can change the spelling of a secret, so it comes after redaction.
        redacted = (secrets or Secrets()).redact_settings(arguments)
        logger.info("Running %s", shlex.join(map(shorten_urls, redacted)))


def run_tool(
    command: Sequence[str],
    error_prefix: str,
    env: Mapping[str, str] | None = None,
    secrets: Secrets | None = None,
) -> str:
    """Run `command` to completion, and return its combined stdout and stderr.

    If it fails, raise RunError with `error_prefix` and an excerpt of the output, with `secrets`
    redacted.
    """
    log_command(command, secrets)
    program = SupervisedProcess(command, get_isolated_variables() if env is None else env)
    try:
        with program.output:
            output = program.output.read().decode(errors="replace")
    finally:
        status = program.terminate()
    if status:
        raise make_tool_error(error_prefix, output, secrets or Secrets())
    return output


def make_tool_error(error_prefix: str, output: str, secrets: Secrets) -> RunError:
    """Return an error with `error_prefix` and an excerpt of `output`, with `secrets` redacted."""
    lines = shorten_urls(secrets.redact(output)).strip().splitlines()
    # A compiler's diagnostics come long before the end of a failed build's output.
    error_lines = [line for line in lines[:-12] if re.search(r"(?i)\berror\b( at |[:\[])", line)]
    return RunError("\n  ".join([f"{error_prefix}:", *error_lines[:8], *lines[-12:]]))
