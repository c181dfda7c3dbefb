"""Decides which results may be cached, and computes the keys that bind them to their conditions."""

import functools
import hashlib
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from onnx_matrix import __version__
from onnx_matrix.backends import machine
from onnx_matrix.cases.case import Case, PackedSource
from onnx_matrix.expectations.file import ToleranceEntry
from onnx_matrix.records.record import Environment
from onnx_matrix.runner.plan import Plan
from onnx_matrix.system import cgroups
from onnx_matrix.system.declarations import DEFAULTS_DIRECTORY
from onnx_matrix.system.files import read_bytes
from onnx_matrix.worker.libraries import find_setting_libraries, select_library_variables

_ADAPTERS_DIRECTORY = DEFAULTS_DIRECTORY / "adapters"
# A name with optional extras and versions. It matches no path, URL, archive or git reference.
_PUBLISHED_REQUIREMENT = re.compile(r"(?!.*\.(whl|zip|gz)$)\w[^@/]*")
# These identify a shell, a terminal or a CI job. Any other variable may configure some library.
_SESSION_VARIABLE = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|HOSTNAME|WINDOWID|STY|GPG_TTY|INVOCATION_ID|JOURNAL_STREAM"
    r"|SYSTEMD_EXEC_PID|(TERM|TMUX)(_.*)?"
    r"|(SSH|XDG_SESSION|DBUS|ITERM|VSCODE|GITHUB|ACTIONS|RUNNER|CI)_.*"
)
_PROCESSOR_FIELD = re.compile(
    r"(?m)^(?:vendor_id|cpu family|model|model name|stepping|flags|Features|CPU \w+)\s*:.*"
)
_HOST_PACKAGES = ("numpy", "ml_dtypes", "onnx")  # The comparison depends on them.


def is_cacheable_plan(plan: Plan) -> bool:
    """Return whether `plan` runs only published packages and a built-in adapter, locally."""
    backend = plan.subject
    return (
        not (plan.remotes or backend.command or backend.hooks or backend.has_local_code)
        and Path(backend.adapter.partition(":")[0]).parent == _ADAPTERS_DIRECTORY
        and all(map(_PUBLISHED_REQUIREMENT.fullmatch, (*backend.requirements, *backend.pins)))
        and not any(map(_may_name_file, backend.setting_values))
        and not any(name in backend.env or os.getenv(name) for name in ("LD_PRELOAD", "LD_AUDIT"))
    )


def is_cacheable_case(plan: Plan, case: Case) -> bool:
    """Return whether `case` is of a suite, and `plan` compares one run with its stored outputs."""
    return (
        isinstance(case.source, PackedSource)
        and bool(case.fingerprint)
        and not (case.needs_oracle or case.requires_verification or plan.oracle.applies_to(case))
        and case.count_runs(1) == 1  # Repeated runs look for a race, which timing decides.
    )


def compute_run_key(plan: Plan, environment: Environment, worker_count: int) -> str:
    """Return the key of all that the cases of `plan` share, on one of `worker_count` workers.

    `environment` is what the worker reports. Settings and variables may contain secrets, so their
    digest is slow and short, like that in a record: a search is costly and ambiguous.
    """
    backend, secrets = plan.subject, plan.subject.secrets
    variables = machine.make_worker_variables(backend, worker_count)
    virtualenv = Path(machine.ensure_interpreter(backend)).parents[1]
    conditions = [
        _describe_host(),
        environment,
        [virtualenv.name, int((virtualenv / "pyvenv.cfg").stat().st_mtime)],
        [cgroups.get_processor_count(), cgroups.get_memory_limit(), worker_count > 1],
        plan.shows_values,
        _describe_libraries(variables),
    ]
    # The name and `xfail` affect only labels and expectations.
    settings = replace(backend, name="", description="", xfail={})
    inherited = {
        name: secrets.redact_settings(value, name)
        for name, value in sorted(variables.items())
        if not _SESSION_VARIABLE.fullmatch(name)
    }
    salt = hashlib.sha256(ascii(conditions).encode()).digest()
    text = ascii([settings, inherited]).encode()
    return f"{salt[:12].hex()}-{hashlib.scrypt(text, salt=salt, n=2**13, r=8, p=1, dklen=4).hex()}"


def compute_case_key(case: Case, corpus_id: str, relaxation: ToleranceEntry | None) -> bytes:
    """Return a digest of `case` with its fingerprint, of `corpus_id`, and of any `relaxation`."""
    content = msgspec.msgpack.encode([replace(case, source=None), corpus_id, relaxation])
    return hashlib.sha256(content).digest()[:16]


@functools.cache
def _describe_host() -> list[Any]:
    """Return what identifies onnx-matrix, its source and packages, the system and the processor."""
    from importlib.metadata import version  # Deferred, to keep start-up fast.

    paths = [
        *sorted(Path(__file__).parents[1].rglob("*.py")),
        *sorted(_ADAPTERS_DIRECTORY.glob("*.py")),
    ]
    cpuinfo = Path("/proc/cpuinfo")
    return [
        [__version__, sys.version, *map(version, _HOST_PACKAGES)],
        [(path.name, hashlib.sha256(read_bytes(path)).hexdigest()) for path in paths],
        [platform.release(), platform.libc_ver()],
        sorted(set(_PROCESSOR_FIELD.findall(cpuinfo.read_text())))
        if cpuinfo.exists()
        else platform.node(),
    ]


def _describe_libraries(variables: dict[str, str]) -> list[tuple[str, int, float]]:
    """Return the name, size and modification time of each shared library that `variables` name.

    That includes all those in the directories of LD_LIBRARY_PATH.
    """
    search_path = variables.get("LD_LIBRARY_PATH", "")
    paths = [
        path
        for directory in (search_path.split(os.pathsep) if search_path else ())
        for path in sorted(Path(directory).glob("*.so*"))
    ]
    paths += find_setting_libraries(select_library_variables(variables).values())
    return [
        (path.name, path.stat().st_size, path.stat().st_mtime) for path in paths if path.is_file()
    ]


def _may_name_file(setting: str) -> bool:
    """Return whether `setting` may name a file, such as a library, or a directory."""
    return bool(re.search(r"/|\.(so|dylib)\b", setting)) or os.path.exists(setting)  # noqa: PTH110
