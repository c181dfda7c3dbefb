"""The Python API, which the `onnx_matrix` package re-exports."""
