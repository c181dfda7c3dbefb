"""`onnx_matrix.run`, and the examples in docs/python.md."""

import re
import subprocess
import sys

import pytest
from support import ROOT

import onnx_matrix


def test_run_does_not_import_pytest(project):
    script = "import sys, onnx_matrix as m; "
    script += "m.run('ort-cpu', ops='Abs'); sys.exit('pytest' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=project.directory, check=True)


def test_documented_examples_run(project):
    page = (ROOT / "docs/python.md").read_text()
    script = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    output = project("-c", script, command=[sys.executable], status=0).text
    assert "node/test_dft unverified" in output and output.count("[-1.  2.]") == 2


def test_unknown_backend_raises_matrix_error():
    with pytest.raises(onnx_matrix.MatrixError, match="Did you mean") as caught:
        onnx_matrix.run("ort-cpuu")
    assert caught.value.status == 2
