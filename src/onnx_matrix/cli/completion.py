"""`onnx-matrix completion`: print a shell's completion script, and answer its requests."""

from argparse import Action, ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

import argcomplete
from argcomplete.completers import BaseCompleter, FilesCompleter

from onnx_matrix.system.errors import ExitStatus, MatrixError

_PATH_METAVARS = ("DIR", "PATH", "MODEL", "EXE", "A", "B", "FILE.py:FUNCTION,LIMIT=X")


def main(options: Namespace) -> ExitStatus:
    """Print the script that registers completion in `options.shell`."""
    print(argcomplete.shellcode(["onnx-matrix"], shell=options.shell))
    return ExitStatus.OK


def complete_command_line(parser: ArgumentParser) -> None:
    """Write the completions that the shell's script has requested, and exit the process."""
    argcomplete.autocomplete(
        parser, always_complete_options=False, default_completer=_ValueCompleter()
    )


class _ValueCompleter(BaseCompleter):
    """The completer of every argument that has no `choices`."""

    def __call__(self, *, prefix: str, action: Action, **_: Any) -> list[str]:
        return _list_values(prefix, action)


def _list_values(prefix: str, action: Action) -> list[str]:
    """Return the candidates for a value of `action`: backends, suites or paths."""
    from onnx_matrix.backends.catalog import list_backend_names
    from onnx_matrix.cases.suite import load_all_suites
    from onnx_matrix.config.project import find_project
    from onnx_matrix.records.result import REFERENCE_NAME

    values = FilesCompleter()(prefix) if action.metavar in _PATH_METAVARS else []
    with suppress(MatrixError, OSError):  # The command reports invalid settings when it runs.
        if action.dest == "suite":
            return [*load_all_suites(), "all"]
        if action.metavar in ("BACKEND", "A", "B"):
            names = [*list_backend_names(find_project())]
            names += [REFERENCE_NAME] * (action.dest == "against")
            if matches := [name for name in names if name.startswith(prefix)]:
                return [*matches, *values]
            return values or FilesCompleter("py")(prefix)
    return values
