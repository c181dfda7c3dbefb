"""Runs the `onnx-matrix` command in a fork of a process that has imported it.

Imports take most of a short command's time, and the tests run thousands of commands.
"""

import multiprocessing
import os
import signal
import sys
import tempfile

# A new interpreter reads these variables as it starts, so a fork would ignore a change.
_STARTUP_PREFIXES = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "OPENBLAS_")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["preloaded_modules"])


def _select_startup_variables(env):
    return {name: value for name, value in env.items() if name.startswith(_STARTUP_PREFIXES)}


_INITIAL_VARIABLES = _select_startup_variables(os.environ)


def can_fork(env):
    """Return whether a fork behaves as a new interpreter with the variables `env` would."""
    return all(_select_startup_variables(x) == _INITIAL_VARIABLES for x in (env, os.environ))


class ForkedCommand:
    """A command in a new session, with the part of Popen's interface that waits for it."""

    def __init__(self, arguments, directory, env):
        self._output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self._process = _CONTEXT.Process(
            target=_run_command, args=(arguments, str(directory), env, self._output.name)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout):
        """Wait for the command, and return its standard output and error combined, and None."""
        self._process.join(timeout)
        assert self.returncode is not None, f"the command is still running after {timeout} s"
        with self._output:
            return self._output.read(), None


def _run_command(arguments, directory, env, output_path):
    """Give this process the state of `python -m onnx_matrix`, and run the command."""
    from onnx_matrix.cli import main

    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    output = os.open(output_path, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv[1:], tempfile.tempdir = arguments, None
    sys.exit(main())
