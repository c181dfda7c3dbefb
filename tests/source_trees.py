"""A source tree's pyproject.toml, and helpers that commit the tree to git."""

import subprocess

PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "tiny"
version = "1"
[tool.uv]
cache-keys = []  # uv would never rebuild it.
[tool.onnx-matrix]
required_backends = ["tiny"]
[tool.onnx-matrix.backends.tiny]
adapter = "adapter.py"
package = "tiny"
requirements = [".", "onnx==1.24.0", "ml-dtypes==0.6.0"]
"""


def run_git(directory, *arguments):
    """Run git with `arguments` in `directory`, and return its output, stripped."""
    settings = ["-c", "user.name=t", "-c", "user.email=t@t", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *settings, *arguments], cwd=directory, text=True).strip()


def commit_all(directory):
    """Commit every file in `directory`, creating the repository if needed. Return the hash."""
    run_git(directory, "init", "-q")
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm.")
    return run_git(directory, "rev-parse", "HEAD")
