"""The messages and file formats that the host and its workers share.

Workers import this package, so it needs only Python 3.9, numpy and onnx, and uses relative imports.
"""
