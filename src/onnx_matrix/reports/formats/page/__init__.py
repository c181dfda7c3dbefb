"""index.html: a self-contained page, whose scripts render the data that is embedded as JSON."""

import base64
import hashlib
import re
from importlib import resources

import msgspec

from onnx_matrix.reports.formats import Renderers
from onnx_matrix.reports.formats.page.data import build_page_data
from onnx_matrix.reports.formats.page.evidence import EvidenceStore
from onnx_matrix.reports.matrix import Matrix

_STYLES = ("page.css", "evidence.css")
_SCRIPTS = (
    "base.js",
    "navigation.js",
    "plots.js",
    "graph.js",
    "error_map.js",
    "evidence.js",
    "overview.js",
    "models.js",
    "findings.js",
    "coverage.js",
    "operators.js",
    "support.js",
    "filters.js",
    "case_details.js",
    "cases.js",
)


def render_page(matrix: Matrix) -> str:
    """Return index.html, with its style, its scripts and the data of `matrix` inlined."""
    script = f"{_read_files(*_SCRIPTS)}\nstart();"
    store = EvidenceStore()
    parts = {
        "digest": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": _read_files(*_STYLES),
        "script": script,
        # Inside a script element only "<" can end the data, and JSON can escape it.
        "data": msgspec.json.encode(build_page_data(matrix, store))
        .decode()
        .replace("<", "\\u003c"),
        "evidence": store.compress_items(),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], _read_files("page.html"))


def _read_files(*names: str) -> str:
    """Return the joined text of this package's files `names`."""
    return "\n".join(resources.files(__name__).joinpath(x).read_text("utf-8") for x in names)


FILES: Renderers = {"index.html": render_page}
