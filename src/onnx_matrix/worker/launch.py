"""Usage: `launch.py MODULE [ARGUMENT...]` calls `main` of a module in this directory.

The module is imported under the package name `onnx_matrix_worker`, and this directory is removed
from `sys.path`, so that none of its modules shadows one of a backend.
"""

import gc
import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 9):  # noqa: UP036
        sys.exit(f"a worker needs Python 3.9 or later, and this is {sys.version.split()[0]}")
    worker_directory = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != worker_directory]
    package = sys.modules["onnx_matrix_worker"] = types.ModuleType("onnx_matrix_worker")
    package.__path__ = [str(worker_directory.parent)]
    module_name, *arguments = sys.argv[1:]
    del sys.argv[1:]
    gc.disable()  # Collections would take a tenth of the time of the imports, and free nothing.
    module = importlib.import_module(f"onnx_matrix_worker.worker.{module_name}")
    gc.freeze()
    gc.enable()
    module.main(*arguments)
