"""Limits on users' TOML files."""

import pytest


@pytest.mark.parametrize("depth", [40, 5000])
def test_deeply_nested_toml_is_refused(project, depth):
    value = "[" * depth + "]" * depth
    project.write("pyproject.toml", f"[tool.onnx-matrix.backends.ort-cpu]\noptions.a = {value}")
    output = project("list", "backends", status=2).text
    assert "pyproject.toml" in output and "nested beyond the limit" in output
