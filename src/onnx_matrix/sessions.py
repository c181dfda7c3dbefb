"""Define the nox sessions of a project.

This module must not import from onnx_matrix, so that a noxfile can load it by path. onnx-matrix
manages each backend's environment, since nox would reuse one whose requirements have changed.
"""

import argparse
import os
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import nox

# Takes a session, and the arguments of the host's interpreter.
PythonRunner = Callable[..., object]

# These pytest plugins are not needed, and each costs time at start-up or for every case.
_UNUSED_PLUGINS = (
    *("logging", "warnings", "tmpdir", "faulthandler", "legacypath", "doctest"),
    *("unraisableexception", "threadexception", "unittest", "pastebin", "subtests"),
    *("setuponly", "setupplan"),
)


def _run_current_python(session: nox.Session, *arguments: str) -> None:
    """Run nox's interpreter, in which onnx-matrix is installed, with `arguments`."""
    session.run(sys.executable, *arguments)


def add_sessions(python: PythonRunner = _run_current_python) -> None:
    """Add a session for each backend, then `report` and `qualify`. Each runs through `python`.

    Plain `nox` runs the project's backends that set `default = true`, or else the built-in ones
    that do.
    """
    declarations = SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parent / "system/declarations.py"))
    )
    try:
        built_in_tables, project_tables = _read_backend_tables(declarations)
    except ValueError as error:
        print(f"onnx-matrix: {error}", file=sys.stderr)
        raise SystemExit(2) from error
    has_project_defaults = any(table.get("default") for table in project_tables.values())

    def make_backend_session(name: str) -> Callable[[nox.Session], object]:
        """Return the session function that runs the suites on the backend `name`."""

        def run_suites(session: nox.Session) -> None:
            # The user's pytest settings are for their tests, and could deselect cases here.
            session.env.update(PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
            arguments = _make_pytest_arguments(
                declarations.DEFAULTS_DIRECTORY, name, session.posargs
            )
            python(session, "-P", "-m", "pytest", *arguments)

        return run_suites

    def run_report(session: nox.Session) -> None:
        # After plain `nox -- OPTIONS`, the other options were meant for the backends.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--out", default="reports")
        parser.add_argument("--json", action="store_true")
        options, other_arguments = parser.parse_known_args(session.posargs)
        directories = (
            [] if any(argument.startswith("-") for argument in other_arguments) else other_arguments
        )
        arguments = [*directories, "--out", options.out, *["--json"] * options.json]
        python(session, "-P", "-m", "onnx_matrix", "report", *arguments)

    def run_qualify(session: nox.Session) -> None:
        python(session, "-P", "-m", "onnx_matrix", "qualify", *session.posargs)

    for name in sorted(built_in_tables.keys() | project_tables.keys()):
        table = built_in_tables.get(name, {}) | project_tables.get(name, {})
        is_default = (project_tables.get(name, {}) if has_project_defaults else table).get(
            "default", False
        )
        _register_session(
            name, make_backend_session(name), table.get("description", ""), is_default
        )
    _register_session(
        "report",
        run_report,
        "Merge the records into junit.xml, index.html, summary.md and CSV",
        True,
    )
    _register_session("qualify", run_qualify, "Say whether a release may ship", False)


def _make_pytest_arguments(defaults_directory: Path, backend: str, posargs: list[str]) -> list[str]:
    """Return pytest's arguments for running the suites on `backend`, with the user's `posargs`."""
    return [
        *(
            f"--config-file={os.devnull}",
            f"--rootdir={defaults_directory / 'suites'}",
            "--noconftest",
        ),
        f"--override-ini=cache_dir={Path.cwd() / '.nox' / 'pytest-cache' / backend}",
        *("--disable-plugin-autoload", "-pxdist.plugin", "-ponnx_matrix.plugin", "--assert=plain"),
        *(f"-pno:{name}" for name in _UNUSED_PLUGINS),
        *("-q", "-s", "--tb=no", "-rN"),  # The plugin reports each unexpected result.
        f"--backend={backend}",
        # pytest-timeout defines --timeout.
        *(re.sub(r"^--timeout(?==|$)", "--case-timeout", argument) for argument in posargs),
    ]


def _register_session(
    name: str, function: Callable[[nox.Session], object], description: str, is_default: bool
) -> None:
    """Register `function` as the nox session `name`, with no virtualenv."""
    function.__doc__ = description
    session = nox.session(name=name, venv_backend="none", default=is_default)(function)
    # A run takes every core, so `nox --parallel` must not run two at once. This is set as
    # an attribute, since a nox that cannot run in parallel rejects it as an argument.
    session.allow_parallel = False


def _read_backend_tables(
    declarations: SimpleNamespace,
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Any]]]:
    """Return the keys of the built-in backends and those of the project's, each by name.

    `declarations` is the namespace of system/declarations.py. Raise ValueError for an invalid file.
    """
    built_in_tables = {
        name: keys
        for name, (_, keys) in declarations.read_declarations(
            declarations.DEFAULTS_DIRECTORY
        ).items()
    }
    project_declarations = (
        {}
        if Path.cwd() == declarations.DEFAULTS_DIRECTORY
        else declarations.read_declarations(Path.cwd())
    )
    project_tables = {name: keys for name, (_, keys) in project_declarations.items()}
    if (pyproject := Path("pyproject.toml")).exists():
        settings = declarations.get_tool_table(declarations.read_toml(pyproject), pyproject) or {}
        match settings.get("backends", {}):
            case dict(tables) if all(isinstance(keys, dict) for keys in tables.values()):
                for name, keys in tables.items():
                    project_tables[name.casefold()] = project_tables.get(name.casefold(), {}) | keys
            case _:
                raise ValueError(f"{pyproject}: tool.onnx-matrix.backends takes a table for each")
    return built_in_tables, project_tables
