"""The file formats that `report` writes.

A format is a module of this package whose `FILES` maps each file name to its render function.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence

from onnx_matrix.records.record import Record
from onnx_matrix.reports.attachments import Attachments
from onnx_matrix.reports.matrix import Matrix

Renderers = dict[str, Callable[[Matrix], str | bytes]]


def load_report_renderers() -> Renderers:
    """Return the render function of each report file, by file name."""
    module_names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    return {
        file_name: render
        for module_name in module_names
        for file_name, render in importlib.import_module(module_name).FILES.items()
    }


def render_reports(records: Sequence[Record], attachments: Attachments) -> dict[str, str | bytes]:
    """Return the content of each report file, by name. A file with nothing to report is empty."""
    matrix = Matrix(records, attachments)
    return {
        name: render(matrix)
        for name, render in load_report_renderers().items()
        if records or name == "index.html"  # Only the page shows attachments.
    }
