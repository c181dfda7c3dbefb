"""A conformance tester for ONNX backends.

docs/python.md describes the public names. Each is imported on first use, to keep start-up fast.
PYTEST_DONT_REWRITE prevents a warning if this package is imported before `pytest.main` is called.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx_matrix.api.isolated import backend as backend
    from onnx_matrix.api.runs import read_records as read_records
    from onnx_matrix.api.runs import run as run
    from onnx_matrix.capabilities.analysis import analyze_support as analyze_support
    from onnx_matrix.capabilities.document import Support as Support
    from onnx_matrix.execution.client import BackendError as BackendError
    from onnx_matrix.records.record import Record as Record
    from onnx_matrix.records.result import Outcome as Outcome
    from onnx_matrix.records.result import Result as Result
    from onnx_matrix.reports.support import format_support_markdown as format_support_markdown
    from onnx_matrix.system.errors import MatrixError as MatrixError

__version__ = "0.10.4"
_MODULE_BY_NAME = {
    "run": "api.runs",
    "read_records": "api.runs",
    "backend": "api.isolated",
    "analyze_support": "capabilities.analysis",
    "format_support_markdown": "reports.support",
    "Support": "capabilities.document",
    "Record": "records.record",
    "Result": "records.result",
    "Outcome": "records.result",
    "MatrixError": "system.errors",
    "BackendError": "execution.client",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Import and return the public object `name`. Raise AttributeError if there is none."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
