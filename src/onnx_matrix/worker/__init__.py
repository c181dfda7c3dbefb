"""Programs that run in backends' environments, where onnx-matrix is not installed.

They need only Python 3.9, numpy and onnx, and use relative imports.
"""
