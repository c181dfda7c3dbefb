"""Parsing of the script header that declares a backend."""

import pytest

from onnx_matrix.backends.catalog import find_backend
from onnx_matrix.config.project import Project, Settings
from onnx_matrix.system.errors import UsageError

SCRIPT_HEADER = """\
# /// script
# requires-python = ">=3.9"
# dependencies = ["onnx"]
# [tool.onnx-matrix]
# description = "Café"
# ///
"""


def find_declared_backend(directory, content, **settings):
    """Write `content` as an adapter in `directory`, and return its backend with `settings`."""
    (directory / "adapters").mkdir()
    (directory / "adapters/mine_backend.py").write_bytes(content)
    return find_backend(Project(directory, Settings(backends={"Mine": settings})), "MINE")


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT_HEADER,
        SCRIPT_HEADER.replace("\n", "\r\n"),
        SCRIPT_HEADER.replace("\n", " \n"),
        SCRIPT_HEADER.replace("onnx-matrix", "ONNX_Matrix"),
        "\ufeff" + SCRIPT_HEADER.rstrip(),
        f'"""Docstring."""\n{SCRIPT_HEADER}# Comment.\n',
    ],
)
def test_script_header_formatting_variants_are_parsed(tmp_path, text):
    backend = find_declared_backend(tmp_path, text.encode(), timeout=7)
    assert (backend.requirements, backend.python) == (("onnx",), ">=3.9")
    assert (backend.description, backend.timeout) == ("Café", 7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SCRIPT_HEADER.encode("latin-1"), "not UTF-8"),
        (SCRIPT_HEADER.removesuffix("# ///\n").encode(), 'and then "# ///"'),
        (SCRIPT_HEADER.replace('"onnx"', "onnx").encode(), "at line 3"),
        (SCRIPT_HEADER.replace("description", "descripton").encode(), 'Did you mean "description"'),
        (SCRIPT_HEADER.replace("description", "python").encode(), "gives the python twice"),
    ],
)
def test_malformed_script_header_raises_usage_error(tmp_path, content, message):
    with pytest.raises(UsageError, match=f"mine_backend.py: .*{message}"):
        find_declared_backend(tmp_path, content)
