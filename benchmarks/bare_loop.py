"""Runs each case on a backend and compares nothing. It runs in the backend's environment."""

import contextlib
import importlib
import sys
from pathlib import Path

import onnx


def main(package_directory: str, frame_path: str) -> None:
    """Run the cases in `frame_path`, ignoring errors. `package_directory` is onnx_matrix's."""
    sys.path.append(package_directory)
    wire, adapter = map(importlib.import_module, ("protocol.wire", "worker.adapter"))
    header, cases = wire.decode(Path(frame_path).read_bytes())
    backend = adapter.load_backend(header["adapter"])
    for model_bytes, options, data_sets in cases:
        with contextlib.suppress(Exception):
            model = onnx.load_model_from_string(model_bytes)
            if adapter.is_compatible(backend, model, "CPU", options):
                prepared = backend.prepare(model, "CPU", **options)
                for inputs in data_sets:
                    prepared.run(inputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
