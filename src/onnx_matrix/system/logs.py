"""Showing the package's log, as `-v` asks."""

import logging
import os

from onnx_matrix.system.text import escape_control_characters


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Return the line for `record`, with the control characters in any name escaped."""
        return escape_control_characters(super().format(record))


def enable_verbose_logging() -> None:
    """Write the package's INFO records to standard error, even if pytest captures that later."""
    handler = logging.StreamHandler(open(os.dup(2), "w", errors="backslashreplace"))  # noqa: PTH123, SIM115
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("onnx_matrix")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
