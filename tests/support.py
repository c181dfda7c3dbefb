"""Helpers that run the real `onnx-matrix` command in a temporary project."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomlkit
from forked_command import ForkedCommand, can_fork

ROOT = Path(__file__).parents[1]
FAKES_DIRECTORY = ROOT / "tests" / "fakes"
COMMAND = [sys.executable, "-m", "onnx_matrix"]
PYTEST_COMMAND = [sys.executable, "-m", "pytest", str(ROOT / "suites"), "-pno:cacheprovider"]


def get_fake_adapter(class_name):
    """Return the adapter reference of the class `class_name` in fakes/misbehaving.py."""
    return f"{FAKES_DIRECTORY / 'misbehaving.py'}:{class_name}"


def select_node_cases(*names):
    """Return the options that select the node cases `names`."""
    return ["--suite", "node", "--include", f"^({'|'.join(names)})$"]


def wait_until(condition, timeout=60):
    """Poll `condition` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
    return value


def restore_sigint():
    """Give SIGINT its default action. A shell starts background jobs with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@dataclass
class CommandResult:
    """A command's exit status, and its standard output and error combined."""

    status: int
    text: str


class TemporaryProject:
    """A project directory in which tests write files, run commands and read records."""

    def __init__(self, directory):
        self.directory, self._session_ids = directory, set()
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTEST_", "GITHUB_"))
        }
        self.env["TEST_PROJECT_DIRECTORY"] = str(directory)
        # Variables are part of the key of cached results, so no test reuses those of another.
        self.env["TEST_INSTANCE_ID"] = uuid.uuid4().hex

    def write(self, name, content):
        """Write `content`, text or bytes, to the relative path `name`. Return the full path."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, name):
        """Return the text of the file at the relative path `name`."""
        return (self.directory / name).read_text()

    def configure_backend(self, name, **settings):
        """Overwrite pyproject.toml so that it declares the backend `name` with `settings`."""
        self.write(
            "pyproject.toml",
            tomlkit.dumps({"tool": {"onnx-matrix": {"backends": {name: settings}}}}),
        )

    def start(self, *arguments, command=COMMAND, **options):
        """Start `command` with `arguments` in a new session. `options` are passed to Popen."""
        return subprocess.Popen(
            [*command, *map(str, arguments)],
            cwd=self.directory,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            **options,
        )

    def finish(self, process, status=None):
        """Wait for `process`. Assert that it printed no traceback, and check `status` if set."""
        text, _ = process.communicate(timeout=900)
        assert "Traceback (most recent call last)" not in text, text
        assert status is None or process.returncode == status, text
        return CommandResult(process.returncode, text)

    def __call__(self, *arguments, status=None, **options):
        """Run a command to completion, as `start` and `finish` do, but in a fork if possible.

        With `command=COMMAND`, it always starts in a new interpreter.
        """
        if options or not can_fork(self.env):
            return self.finish(self.start(*arguments, **options), status)
        process = ForkedCommand([*map(str, arguments)], self.directory, self.env)
        self._session_ids.add(process.pid)
        return self.finish(process, status)

    def find_record_path(self, backend="*", out="reports"):
        """Return the one record in the directory `out` that matches the glob `backend`."""
        (path,) = (self.directory / out).glob(f"{backend}/results.jsonl")
        return path

    def read_record_lines(self, backend="*", out="reports"):
        """Return each line of the record of `backend`, parsed as JSON."""
        return [
            json.loads(line)
            for line in self.find_record_path(backend, out).read_bytes().splitlines()
        ]

    def read_results(self, backend="*", out="reports"):
        """Return the results by case id, without `node/`. Assert that no id is repeated."""
        lines = [line for line in self.read_record_lines(backend, out) if "case" in line]
        assert len({line["case"] for line in lines}) == len(lines)
        return {line["case"].removeprefix("node/"): line for line in lines}

    def read_outcomes(self, backend="*", out="reports"):
        """Return the outcomes by case id, without `node/`."""
        return {name: line["outcome"] for name, line in self.read_results(backend, out).items()}

    def list_processes(self):
        """Return every live process that was started by a command in this project."""
        return list(filter(self._is_own_process, psutil.process_iter(["environ", "status"])))

    def _is_own_process(self, process):
        """Return whether `process` has this project's variable, or is a fork of its commands."""
        with suppress(ProcessLookupError):  # The system reports a fork's original variables.
            if os.getsid(process.pid) in self._session_ids:
                return process.info["status"] != psutil.STATUS_ZOMBIE
        return (process.info["environ"] or {}).get("TEST_PROJECT_DIRECTORY") == str(self.directory)


def write_starter_noxfile(project):
    """Write the noxfile.py that `onnx-matrix init` creates into `project`."""
    project.write("noxfile.py", (ROOT / "src/onnx_matrix/starter/noxfile.py.in").read_text())


def configure_faulty_backends(project, policy=None, **backends):
    """Declare `backends` of fakes/faulty.py, each by a fault's name or a table of settings.

    `policy` holds further keys of the `[tool.onnx-matrix]` table.
    """
    tables = {
        name: {"adapter": str(FAKES_DIRECTORY / "faulty.py")}
        | ({"options": {"fault": settings}} if isinstance(settings, str) else settings)
        for name, settings in backends.items()
    }
    tool_table = {**(policy or {}), "backends": tables}
    project.write("pyproject.toml", tomlkit.dumps({"tool": {"onnx-matrix": tool_table}}))


def parse_printed_command(text, label):
    """Return the arguments of the `onnx-matrix` command that follows `label` in `text`."""
    return shlex.split(text.partition(f"{label}: onnx-matrix ")[2].splitlines()[0])


def configure_faulty_ort(project, policy=None, **backends):
    """Declare `backends` of fakes/faulty_ort.py, each by a table of its options."""
    adapter = str(FAKES_DIRECTORY / "faulty_ort.py")
    tables = {
        name: {"extends": "ort-cpu", "adapter": adapter, "options": options}
        for name, options in backends.items()
    }
    configure_faulty_backends(project, policy, **tables)
