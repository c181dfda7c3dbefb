"""File, process, environment and text functions that do not depend on ONNX."""
