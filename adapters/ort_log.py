"""Captures ONNX Runtime's log, which its native code writes to standard error."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable


def capture_log(function: Callable[[], object]) -> bytes:
    """Call `function`, and return what the process writes to standard error meanwhile."""
    stderr_fd = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            function()
        finally:
            os.dup2(stderr_fd, 2)
            os.close(stderr_fd)
        log.seek(0)
        return log.read()
