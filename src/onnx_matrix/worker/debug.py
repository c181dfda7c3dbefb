"""A worker that runs on the terminal under a debugger, and reads its requests from a file.

A debugger such as gdb can restart the program, which a pipe would not allow.
"""

from __future__ import annotations

import bdb
import pdb
import sys
import traceback
from pathlib import Path
from typing import Any, Callable

import onnx

from ..protocol import messages, wire
from .server import Server


class _PdbServer(Server):
    """A server that stops in pdb before `prepare`, and after an exception in the backend."""

    def __init__(self, data_sets: list[Any]) -> None:
        super().__init__()
        self.data_sets = data_sets

    def call_prepare(
        self, request: messages.Prepare, model: onnx.ModelProto, use_path: bool
    ) -> Any:
        """Stop in pdb with `model` and `data_sets` in scope, then prepare the model."""

        def prepare(model: onnx.ModelProto, data_sets: list[Any]) -> Any:
            print("Here are `model`, and `data_sets` as (inputs, expected outputs). `s` steps in.")
            pdb.set_trace()
            return Server.call_prepare(self, request, model, use_path)

        return _call_with_post_mortem(prepare, model, self.data_sets)

    def call_run(self, prepared: Any, inputs: list[Any]) -> Any:
        """Run `prepared` on `inputs`, and stop in pdb if it raises."""
        return _call_with_post_mortem(prepared.run, inputs)


def _call_with_post_mortem(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`. If it raises, debug the traceback in pdb and re-raise."""
    try:
        return function(*arguments)
    except bdb.BdbQuit:
        raise
    except Exception as error:
        traceback.print_exc()
        pdb.post_mortem(error.__traceback__)
        raise


def main(directory_name: str, debugger: str) -> None:
    """Handle the file `requests` in `directory_name`, and write the file `replies` there.

    `debugger` is "pdb", or empty if an external debugger has started this process.
    """
    directory = Path(directory_name)
    data_sets = wire.decode((directory / "data_sets").read_bytes())[1]
    server = _PdbServer(data_sets) if debugger == "pdb" else Server()
    with (
        (directory / "requests").open("rb") as requests,
        (directory / "replies").open("wb") as replies,
    ):
        while request := messages.read(requests):
            replies.writelines(server.handle_request(*request))
            replies.flush()
    sys.stdout.flush()
