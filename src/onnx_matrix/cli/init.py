"""`onnx-matrix init`: set up a project that tests a new backend."""

import re
from argparse import Namespace
from importlib import resources
from pathlib import Path

from onnx_matrix.backends.catalog import list_built_in_names
from onnx_matrix.config import toml
from onnx_matrix.system.declarations import get_tool_table
from onnx_matrix.system.errors import ExitStatus, UsageError
from onnx_matrix.system.files import read_text


def main(options: Namespace) -> ExitStatus:
    """Write the starter files for the backend `options.name` to the current directory."""
    name = options.name.casefold()
    if not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UsageError(f'"{options.name}": a name takes letters, digits, - and _')
    if name in list_built_in_names():
        raise UsageError(f"{name} is a built-in backend. Choose another name.")
    adapter_path = f"adapters/{name.replace('-', '_')}_backend.py"
    templates_by_path = {
        "pyproject.toml": "pyproject.toml",
        "noxfile.py": "noxfile.py",
        adapter_path: "adapter.py",
        f"expectations/{name}.toml": "expectations.toml",
        ".github/workflows/onnx-matrix.yml": "workflow.yml",
        "reports/.gitignore": "gitignore",
    }
    for path, template in templates_by_path.items():
        text = resources.files("onnx_matrix").joinpath("starter", f"{template}.in").read_text()
        _write_template(Path(path), text.replace("@NAME@", name).replace("@ADAPTER@", adapter_path))
    print(f"\nList your runtime's packages in pyproject.toml and fill in {adapter_path}. Then:")
    print(f"  onnx-matrix run {name}")
    return ExitStatus.OK


@toml.raise_as_usage_error()
def _write_template(path: Path, text: str) -> None:
    """Write `text` to a new file `path`, and print the action taken. Never overwrite a file.

    Append `text` to an existing pyproject.toml that has no onnx-matrix table.
    """
    if not path.exists() and not path.is_symlink():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(text)
        print(f"wrote     {path}")
    elif path.name == "pyproject.toml" and get_tool_table(toml.read_file(path), path) is None:
        with path.open("a") as file:
            file.write(f"\n\n{text}")
        print(f"added to  {path}")
    elif path.name in ("pyproject.toml", "noxfile.py") and text not in read_text(path):
        print(f"kept      {path}. Add this to it:\n\n{text}")
    else:
        print(f"kept      {path}")
